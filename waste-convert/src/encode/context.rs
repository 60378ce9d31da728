//! The threads and the input that all encoders work with.

use std::sync::Arc;

use rayon::{ThreadPool, ThreadPoolBuilder};
use waste_kernels::encode::{Beam, Isa};

use crate::progress::Reporter;
use crate::source::{SourceFiles, Span, WeightStream, Weights};
use crate::{Effort, Error, Options, Result};

const MAX_THREADS: usize = 1024;

/// What one run of a conversion encodes with, and where its weights come from.
pub(crate) struct ConversionContext<'a> {
    pub pool: ThreadPool,
    /// The instruction set of the encoding kernels.
    pub isa: Isa,
    /// How widely a quantizer searches, which follows from the effort.
    pub beam: Beam,
    pub reporter: Reporter<'a>,
    input: WeightStream,
}

impl<'a> ConversionContext<'a> {
    /// Starts the threads, and starts reading `reads` in the background.
    pub fn start(
        files: &Arc<SourceFiles>,
        reads: Vec<Span>,
        options: &Options,
        reporter: Reporter<'a>,
    ) -> Result<Self> {
        let threads = match options.threads {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            threads => threads.min(MAX_THREADS),
        };
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        Ok(Self {
            pool: pool.map_err(|cause| Error::Thread(cause.to_string()))?,
            isa: Isa::detect(),
            beam: if options.effort == Effort::Fast { Beam::Greedy } else { Beam::Wide },
            reporter,
            input: WeightStream::start(files, reads)?,
        })
    }

    /// The next of the reads: a chunk of a trunk tensor or a table, or a matrix of an expert.
    pub fn next_weights(&mut self) -> Result<Weights> {
        self.input.next(&mut self.reporter)
    }
}
