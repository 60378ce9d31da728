//! One expert's record: its layout, a validated view, and its assembly.

use std::ops::Range;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::formats::{MatrixFault, Sections, largest};
use crate::{ExpertFormat, FieldError, Model, Part};

/// Every record's size and offset is a multiple of this.
pub const PAGE: usize = 4096;
pub(crate) const HEADER_BYTES: usize = size_of::<Header>();
const MAGIC: [u8; 4] = *b"WEXP";

/// The bytes that start an expert's record, as they are stored.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    magic: [u8; 4],
    pub layer: U16,
    expert: U16,
    format: u8,
    flags: u8,
    pub codebook: U16,
    lowrank: U16,
    reserved: U16,
    pages: U32,
    offsets: [U32; 4],
    crc: U32,
    tail: [U32; 2],
}

impl Header {
    pub fn find(bytes: &[u8]) -> Option<&Self> {
        Self::ref_from_prefix(bytes).ok().map(|(header, _)| header).filter(|h| h.magic == MAGIC)
    }
}

/// Why bytes are not the expert they should be. The caller adds the file and the expert.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RecordError {
    /// Fewer bytes than a record has.
    #[error("only {found} of the record's {expected} bytes are there; the bank is cut short")]
    #[non_exhaustive]
    Short {
        /// The size of a record.
        expected: usize,
        /// The bytes given.
        found: usize,
    },
    /// The magic number is absent.
    #[error("no expert header here; the bank is damaged or incomplete")]
    NoHeader,
    /// The record of another expert.
    #[error("this is expert {expert} of layer {layer}; the bank is swapped or out of order")]
    #[non_exhaustive]
    WrongExpert {
        /// The layer in the header.
        layer: usize,
        /// The expert in the header.
        expert: usize,
    },
    /// A field of the header contradicts the manifest.
    #[error("the header's {field} is {found} where {expected} belongs")]
    #[non_exhaustive]
    Header {
        /// The field.
        field: &'static str,
        /// The value that the manifest implies.
        expected: usize,
        /// The value in the header.
        found: usize,
    },
    /// A scale is NaN or infinite.
    #[error("a scale of the {} matrix is not a finite number", .0.name())]
    NonFiniteScale(Part),
    /// An index lies beyond a codebook of fewer than 256 entries.
    #[error("an index of the {} matrix lies beyond its codebook", .0.name())]
    IndexOutOfRange(Part),
    /// The content is not what was written.
    #[error("the checksum is {computed:08x}, not the stored {stored:08x}; the record is damaged")]
    #[non_exhaustive]
    Checksum {
        /// The CRC in the header.
        stored: u32,
        /// The CRC of the content.
        computed: u32,
    },
    /// A byte that no reader uses is not zero.
    #[error("its padding is not zero; the record is damaged")]
    Padding,
}

/// What every record of a bank looks like, and which codebooks each layer's records use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecordLayout {
    format: ExpertFormat,
    width: usize,
    inner: usize,
    values: [Range<usize>; 3],
    scales: [Range<usize>; 3],
    pub(crate) codebook_bases: Vec<usize>,
}

impl RecordLayout {
    /// The layout of a fresh conversion, whose codebooks are in layer order.
    pub(crate) fn new(model: &Model, format: ExpertFormat) -> Result<Self, FieldError> {
        let (width, inner) = (model.moe().width, model.moe().inner);
        let fault = |reason: &str| {
            FieldError::invalid(
                "expert_quant",
                format!("cannot hold {inner} x {width} experts: {reason}"),
            )
        };
        let (encoding, multiple) = (format.encoding(), format.encoding().side_multiple());
        if width % multiple != 0 || inner % multiple != 0 {
            let name = encoding.name();
            return Err(fault(&format!("{name} needs sides that are multiples of {multiple}")));
        }
        let sizes = Part::ALL.map(|part| {
            let (rows, cols) = part.shape(width, inner);
            encoding.matrix_bytes(part, rows, cols)
        });
        let alignment = if encoding.version() == 0 { 1 } else { 64 };
        let mut end = HEADER_BYTES;
        let mut section = |bytes| {
            let start = end.next_multiple_of(alignment);
            end = start + bytes;
            start..end
        };
        let values = sizes.each_ref().map(|size| section(size.values));
        let scales = sizes.each_ref().map(|size| section(size.scales));
        if end > u32::MAX as usize {
            return Err(fault("a record is at most 4 GiB"));
        }
        let mut codebook_bases = vec![0; model.layers.len()];
        for (position, (layer, _)) in model.moe_layers().enumerate() {
            codebook_bases[layer] = position * format.vq().map_or(0, |vq| 3 * vq.stages);
        }
        Ok(Self { format, width, inner, values, scales, codebook_bases })
    }

    /// The encoding.
    pub fn format(&self) -> ExpertFormat {
        self.format
    }

    /// The width of an expert's input and output.
    pub fn width(&self) -> usize {
        self.width
    }

    /// An expert's inner width.
    pub fn inner(&self) -> usize {
        self.inner
    }

    /// The size of a record. Expert `e` starts `e` times this far into its bank.
    pub fn record_bytes(&self) -> usize {
        self.content().end.next_multiple_of(PAGE)
    }

    /// The rows and columns of `part`.
    pub fn shape(&self, part: Part) -> (usize, usize) {
        part.shape(self.width, self.inner)
    }

    /// Where in a record the indices or values of `part` lie.
    pub fn values(&self, part: Part) -> Range<usize> {
        self.values[part as usize].clone()
    }

    /// Where in a record the scales of `part` lie.
    pub fn scales(&self, part: Part) -> Range<usize> {
        self.scales[part as usize].clone()
    }

    /// The id of the first codebook of `layer`, which every record of its bank carries. It is 0 for
    /// layers and formats that have no codebooks.
    pub fn codebook_base(&self, layer: usize) -> usize {
        self.codebook_bases.get(layer).copied().unwrap_or(0)
    }

    /// Writes the header and checksum of a record whose sections are filled in.
    ///
    /// # Panics
    /// If `record` is not [`record_bytes`](Self::record_bytes) long, or a number exceeds 16 bits.
    pub fn seal(&self, record: &mut [u8], layer: usize, expert: usize) {
        assert_eq!(record.len(), self.record_bytes());
        let short = |n: usize| U16::new(n.try_into().expect("ids have 16 bits"));
        let header = Header {
            magic: MAGIC,
            layer: short(layer),
            expert: short(expert),
            format: self.format.encoding().record_codes()[0],
            flags: 0,
            codebook: short(self.codebook_base(layer)),
            lowrank: U16::ZERO,
            reserved: U16::ZERO,
            pages: U32::new((record.len() / PAGE) as u32),
            offsets: self.offsets().map(|offset| U32::new(offset as u32)),
            crc: U32::new(crc32fast::hash(&record[self.content()])),
            tail: [U32::ZERO; 2],
        };
        record[..HEADER_BYTES].copy_from_slice(header.as_bytes());
    }

    fn offsets(&self) -> [usize; 4] {
        [self.values[0].start, self.values[1].start, self.values[2].start, self.scales[0].start]
    }

    /// What the checksum covers.
    pub(super) fn content(&self) -> Range<usize> {
        HEADER_BYTES..self.scales[2].end
    }

    fn check(&self, header: &Header, layer: usize) -> Result<(), RecordError> {
        let codes = self.format.encoding().record_codes();
        let code = if codes.contains(&header.format) { header.format } else { codes[0] };
        let (offsets, found) = (self.offsets(), header.offsets.map(|offset| offset.get() as usize));
        let fields = [
            ("format code", code.into(), header.format.into()),
            ("flags byte", 0, header.flags.into()),
            ("codebook id", self.codebook_base(layer), header.codebook.into()),
            ("low-rank id", 0, header.lowrank.into()),
            ("page count", self.record_bytes() / PAGE, header.pages.get() as usize),
            ("gate offset", offsets[0], found[0]),
            ("up offset", offsets[1], found[1]),
            ("down offset", offsets[2], found[2]),
            ("scales offset", offsets[3], found[3]),
        ];
        match fields.into_iter().find(|(_, expected, found)| expected != found) {
            Some((field, expected, found)) => Err(RecordError::Header { field, expected, found }),
            None => Ok(()),
        }
    }
}

/// One matrix of an expert, as stored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertMatrix<'a> {
    /// The number of outputs.
    pub rows: usize,
    /// The number of inputs.
    pub cols: usize,
    /// Codebook indices, bfloat16 values or MXFP4 nibbles.
    pub values: &'a [u8],
    /// A little-endian f16 per row, nothing for bfloat16, or an E8M0 byte per 32 columns.
    pub scales: &'a [u8],
}

/// A record that agrees with its manifest: its scales are finite and its indices in range.
#[derive(Clone, Copy, Debug)]
pub struct ExpertRecord<'a> {
    matrices: [ExpertMatrix<'a>; 3],
    codebook_id: usize,
    content: &'a [u8],
    unused: [&'a [u8]; 3],
    crc: u32,
}

impl<'a> ExpertRecord<'a> {
    /// Checks that `bytes` start with `expert` of `layer`. Sizes come from `layout`, never from the
    /// record. The checksum is left to [`verify_crc`](Self::verify_crc).
    pub fn parse(
        bytes: &'a [u8],
        layer: usize,
        expert: usize,
        layout: &RecordLayout,
    ) -> Result<Self, RecordError> {
        if bytes.len() < layout.record_bytes() {
            return Err(RecordError::Short { expected: layout.record_bytes(), found: bytes.len() });
        }
        let header = Header::find(bytes).ok_or(RecordError::NoHeader)?;
        let found = (header.layer.into(), header.expert.into());
        if found != (layer, expert) {
            return Err(RecordError::WrongExpert { layer: found.0, expert: found.1 });
        }
        layout.check(header, layer)?;
        let matrices = Part::ALL.map(|part| {
            let (rows, cols) = layout.shape(part);
            let (values, scales) = (&bytes[layout.values(part)], &bytes[layout.scales(part)]);
            ExpertMatrix { rows, cols, values, scales }
        });
        for (part, ExpertMatrix { values, scales, .. }) in Part::ALL.into_iter().zip(matrices) {
            match layout.format.encoding().find_fault(Sections { values, scales }) {
                Some(MatrixFault::NonFiniteScale) => return Err(RecordError::NonFiniteScale(part)),
                Some(MatrixFault::IndexOutOfRange) => {
                    return Err(RecordError::IndexOutOfRange(part));
                }
                None => {}
            }
        }
        let (codebook_id, crc) = (header.codebook.into(), header.crc.get());
        let padding = &bytes[layout.content().end..layout.record_bytes()];
        let unused = [header.reserved.as_bytes(), header.tail.as_bytes(), padding];
        Ok(Self { matrices, codebook_id, content: &bytes[layout.content()], unused, crc })
    }

    /// One of its matrices.
    pub fn matrix(&self, part: Part) -> ExpertMatrix<'a> {
        self.matrices[part as usize]
    }

    /// The id of its first codebook: always its layer's [`RecordLayout::codebook_base`].
    pub fn codebook_id(&self) -> usize {
        self.codebook_id
    }

    /// Checks that the bytes which neither [`parse`](Self::parse) nor the CRC covers are zero.
    pub fn verify_padding(&self) -> Result<(), RecordError> {
        let is_blank = self.unused.iter().all(|bytes| largest(bytes) == 0);
        if is_blank { Ok(()) } else { Err(RecordError::Padding) }
    }

    /// Checks the CRC of everything after the header.
    pub fn verify_crc(&self) -> Result<(), RecordError> {
        match crc32fast::hash(self.content) {
            computed if computed == self.crc => Ok(()),
            computed => Err(RecordError::Checksum { stored: self.crc, computed }),
        }
    }
}
