//! The weight formats: how stored bytes become a matrix that the kernels can multiply.
//!
//! Each format of routed experts is a module that implements [`ExpertFormat`], and a row in
//! [`expert_format`].

mod bf16;
mod f32;
mod mxfp4;
mod rvq;
mod storage;
mod trellis;

use std::ops::Range;

use waste_format::{Part, RecordLayout, VECTOR};
use waste_kernels::{Form, Matrix, Method};

pub(crate) use self::storage::{FloatLayout, TrunkFormat};
use crate::{Error, Result};

/// The stored codebooks for one of an expert's matrices. Most formats have none.
pub(crate) type CodebookEntries<'a> = &'a [[u16; VECTOR]];

/// All that running a model needs to know about one format of routed experts.
pub(crate) trait ExpertFormat {
    /// Prepares to view one of the three matrices of every expert in a layer.
    fn viewer(&self, part: Part, codebooks: CodebookEntries) -> Box<dyn MatrixViewer>;

    /// The memory that one such viewer holds.
    fn viewer_bytes(&self) -> usize {
        0
    }

    /// The most bytes that one token's input of `cols` columns takes, once it is prepared for
    /// products by `method`.
    fn operand_bytes(&self, method: Method, cols: usize) -> usize {
        Form::max_bytes(method, cols, false)
    }
}

/// Views the sections of a stored matrix, without copying them.
pub(crate) trait MatrixViewer: Send + Sync {
    fn view<'a>(&'a self, stored: StoredMatrix<'a>) -> Matrix<'a>;
}

/// The bytes of one matrix.
#[derive(Clone, Copy)]
pub(crate) struct StoredMatrix<'a> {
    pub rows: usize,
    pub cols: usize,
    pub values: &'a [u8],
    pub scales: &'a [u8],
}

/// The implementation of a container's format, or an error that names the format.
pub(crate) fn expert_format(layout: &RecordLayout) -> Result<Box<dyn ExpertFormat>> {
    Ok(match layout.format() {
        waste_format::ExpertFormat::Vq(vq) => Box::new(rvq::Rvq(vq)),
        waste_format::ExpertFormat::Bf16 => Box::new(bf16::Bf16),
        waste_format::ExpertFormat::Mxfp4 => Box::new(mxfp4::Mxfp4),
        waste_format::ExpertFormat::F32 => Box::new(f32::F32),
        waste_format::ExpertFormat::Trellis(bits) => Box::new(trellis::Trellis(bits)),
        other => return Err(Error::unsupported("expert format", &other)),
    })
}

/// Views the records of one layer's experts as matrices.
pub(crate) struct ExpertViewer([PartViewer; 3]);

/// Where the gate, up or down matrix lies in a record, and how to view it.
struct PartViewer {
    rows: usize,
    cols: usize,
    values: Range<usize>,
    scales: Range<usize>,
    viewer: Box<dyn MatrixViewer>,
}

impl ExpertViewer {
    /// # Panics
    /// If [`expert_format`] refuses `layout`.
    pub fn new<'a>(layout: &RecordLayout, codebooks: impl Fn(Part) -> CodebookEntries<'a>) -> Self {
        let format = expert_format(layout).expect("the architecture has accepted the format");
        Self(Part::ALL.map(|part| {
            let (rows, cols) = layout.shape(part);
            let (values, scales) = (layout.values(part), layout.scales(part));
            PartViewer { rows, cols, values, scales, viewer: format.viewer(part, codebooks(part)) }
        }))
    }

    /// One matrix of a record that has been read and checked.
    pub fn matrix<'a>(&'a self, record: &'a [u8], part: Part) -> Matrix<'a> {
        let &PartViewer { rows, cols, ref values, ref scales, ref viewer } = &self.0[part as usize];
        let (values, scales) = (&record[values.clone()], &record[scales.clone()]);
        viewer.view(StoredMatrix { rows, cols, values, scales })
    }
}
