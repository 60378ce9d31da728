//! Runs of a tensor's weights: where they lie in the checkpoint, and their values once read.

use std::ops::Range;
use std::sync::Arc;

use waste_format::{ExpertFormat, FieldError};
use waste_kernels::Backend;

use super::SourceFiles;
use super::encodings::stacked::Spread;
use super::encodings::{Decoder, Encoding, Sections};
use super::shard_header::StoredTensor;
use crate::{Error, Result};

/// The location of some weights of one tensor. They are consecutive, unless they are a [`Spread`].
#[derive(Clone)]
pub(crate) struct Span {
    /// The name of the stored tensor that holds the values.
    pub name: Arc<str>,
    /// The number of weights.
    pub elements: usize,
    /// The number of the first weight within the tensor.
    first: usize,
    spread: Option<Spread>,
    encoding: &'static Encoding,
    decoder: Arc<dyn Decoder>,
    values: TensorStart,
    scales: Option<TensorStart>,
}

#[derive(Clone)]
struct TensorStart {
    file: Arc<str>,
    offset: u64,
}

/// A range of bytes in a file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Extent<'a> {
    file: &'a str,
    start: u64,
    end: u64,
}

impl Span {
    /// All `elements` weights of a tensor. `stored` is in the order of [`Encoding::stored_names`].
    pub(super) fn new(
        stored: &[&StoredTensor],
        encoding: &'static Encoding,
        decoder: Arc<dyn Decoder>,
        elements: usize,
    ) -> Self {
        let start = |stored: &StoredTensor| TensorStart {
            file: stored.file.clone(),
            offset: stored.offset,
        };
        let (values, scales) = (start(stored[0]), stored.get(1).copied().map(start));
        Self {
            name: stored[0].name.clone(),
            elements,
            first: 0,
            spread: None,
            encoding,
            decoder,
            values,
            scales,
        }
    }

    /// The part of it that has `elements` weights from number `first` on.
    pub fn slice(&self, first: usize, elements: usize) -> Self {
        Self { first: self.first + first, elements, ..self.clone() }
    }

    /// The matrix that is spread over the weights from number `first` on. It cannot be sliced.
    pub(super) fn spread(&self, first: usize, spread: Spread) -> Self {
        Self { spread: Some(spread), ..self.slice(first, spread.rows * spread.cols) }
    }

    /// Whether it has no scales, so that each weight has bytes of its own.
    pub(super) fn is_unquantized(&self) -> bool {
        self.scales.is_none()
    }

    /// Whether its rows alternate with those of the span before it, so that one read fetches both.
    pub(super) fn shares_previous_read(&self) -> bool {
        self.spread.is_some_and(|spread| spread.phase > 0)
    }

    /// The weight format that has the very same bytes, if there is one.
    pub fn same_bytes_as(&self) -> Option<ExpertFormat> {
        self.encoding.same_bytes_as
    }

    /// Its size in the source.
    pub fn bytes(&self) -> u64 {
        self.extents().map(|extent| extent.end - extent.start).sum::<u64>() / self.step() as u64
    }

    /// The number of matrices that share its bytes.
    fn step(&self) -> usize {
        self.spread.map_or(1, |spread| spread.step)
    }

    /// The files that it lies in.
    pub fn shards(&self) -> impl Iterator<Item = &Arc<str>> {
        std::iter::once(&self.values).chain(&self.scales).map(|tensor| &tensor.file)
    }

    fn locate(&self) -> Sections<Range<usize>> {
        self.decoder.locate(self.first..self.first + self.elements * self.step())
    }

    /// Where its values lie, then its scales if it has any.
    fn extents(&self) -> impl Iterator<Item = Extent<'_>> {
        let Sections { values, scales } = self.locate();
        let tensors = std::iter::once(&self.values).chain(&self.scales);
        tensors.zip([values, scales]).map(|(tensor, bytes)| Extent {
            file: &tensor.file,
            start: tensor.offset + bytes.start as u64,
            end: tensor.offset + bytes.end as u64,
        })
    }

    /// Reads several spans. Bytes that are next to each other in a file are read with one request,
    /// because a request to a hub takes longer than the transfer of a megabyte.
    pub fn read_all(files: &SourceFiles, spans: &[Self]) -> Result<Vec<Weights>> {
        let mut extents: Vec<(Extent, usize)> =
            spans.iter().flat_map(Self::extents).zip(0..).collect();
        extents.sort_unstable();
        let mut contents = vec![Vec::new(); extents.len()];
        let mut rest = &extents[..];
        while let Some(&(mut request, first_slot)) = rest.first() {
            let joins = |(next, _): &&(Extent, usize)| {
                let touches = next.file == request.file && next.start <= request.end;
                if touches {
                    request.end = request.end.max(next.end);
                }
                touches
            };
            let count = rest.iter().take_while(joins).count();
            let run = rest.split_off(..count).expect("counted within the rest");
            let (mut bytes, _) = files.read_range(request.file, request.start..request.end)?;
            let offset = |position: u64| (position - request.start) as usize;
            for &(extent, slot) in &run[1..] {
                contents[slot] = bytes[offset(extent.start)..offset(extent.end)].to_vec();
            }
            bytes.truncate(offset(run[0].0.end));
            bytes.shrink_to_fit();
            contents[first_slot] = bytes;
        }
        let mut contents = contents.into_iter();
        let weights = spans.iter().map(|span| {
            let mut next = || {
                let bytes = contents.next().unwrap_or_default();
                span.spread.map(|spread| spread.gather(&bytes)).unwrap_or(bytes)
            };
            Weights {
                // Once it is gathered, a matrix decodes like a run of consecutive weights.
                span: Self { spread: None, ..span.clone() },
                values: next(),
                scales: if span.is_unquantized() { Vec::new() } else { next() },
                location: files.locate(&span.values.file),
            }
        });
        Ok(weights.collect())
    }
}

/// The size of some spans in the source.
pub(crate) fn total_bytes(spans: &[Span]) -> u64 {
    spans.iter().map(Span::bytes).sum()
}

/// The bytes of a [`Span`], still in their source encoding.
pub(crate) struct Weights {
    pub span: Span,
    pub values: Vec<u8>,
    pub scales: Vec<u8>,
    /// The path or address of the file, for errors.
    location: String,
}

impl Weights {
    /// An error that names the file and the tensor.
    pub fn error(&self, reason: &str) -> Error {
        Error::checkpoint(&self.location, format!("{} {reason}", self.span.name))
    }

    /// The same for a fault that names the tensor already.
    pub fn field_error(&self, fault: FieldError) -> Error {
        Error::checkpoint(&self.location, fault.to_string())
    }

    /// Decodes `count` weights from number `first` on, and fails unless all are finite.
    pub fn decode(&self, first: usize, count: usize) -> Result<Vec<f32>> {
        let wanted = self.span.first + first..self.span.first + first + count;
        let (all, part) = (self.span.locate(), self.span.decoder.locate(wanted.clone()));
        let bytes = Sections {
            values: &self.values[part.values.start - all.values.start..][..part.values.len()],
            scales: &self.scales[part.scales.start - all.scales.start..][..part.scales.len()],
        };
        let weights = self.span.decoder.decode(wanted, bytes);
        // The bits of magnitudes order as the floats do, with NaN above infinity.
        let peak = Backend::best().vectorize(
            #[inline(always)]
            || weights.iter().fold(0, |peak, weight| weight.abs().to_bits().max(peak)),
        );
        if f32::from_bits(peak).is_finite() {
            Ok(weights)
        } else {
            Err(self.error("holds a weight that is NaN or infinite"))
        }
    }
}
