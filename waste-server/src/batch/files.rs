//! The input and the output of a batch.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Error, Shard};

/// Where a batch finds its requests, which of them it answers, and where it puts the rows.
#[must_use]
pub struct Files {
    pub(super) reader: Box<dyn Read + Send>,
    /// The input's name in messages.
    pub(super) input: PathBuf,
    pub(super) output: PathBuf,
    pub(super) shard: Shard,
}

impl Files {
    /// Opens the file `input`, which may be a pipe. Nothing is written to `output` yet.
    pub fn new(input: impl AsRef<Path>, output: impl AsRef<Path>) -> Result<Self, Error> {
        let (input, output) = (input.as_ref(), output.as_ref());
        let reader = File::open(input).map_err(Error::input(input))?;
        // The comparison opens both, which for a pipe could wait for ever.
        let are_files = input.is_file() && output.is_file();
        if are_files && same_file::is_same_file(input, output).unwrap_or(false) {
            return Err(Error::wrong_output(output, "this is the input; name another output"));
        }
        Ok(Self { input: input.into(), ..Self::from_reader(reader, output) })
    }

    /// Takes the requests from `reader`, which is read to its end before the first is answered.
    pub fn from_reader(reader: impl Read + Send + 'static, output: impl AsRef<Path>) -> Self {
        let (reader, output) = (Box::new(reader), output.as_ref().into());
        Self { reader, input: "the input".into(), output, shard: Shard::default() }
    }

    /// Answers only the lines of one shard. Each shard needs an output of its own.
    pub fn shard(self, shard: Shard) -> Self {
        Self { shard, ..self }
    }
}

impl fmt::Debug for Files {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { input, output, shard, .. } = self;
        let mut files = f.debug_struct("Files");
        files.field("input", input).field("output", output).field("shard", shard).finish()
    }
}
