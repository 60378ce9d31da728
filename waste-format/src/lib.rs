//! The WASTE container format: model descriptions, validated views and the writer.
//!
//! A container is a folder with a manifest, a trunk (every tensor that is not a routed expert),
//! one bank of expert records per mixture-of-experts layer, and codebooks if the experts' format has
//! any. `docs/format.md` gives the bytes.
//!
//! - [`Model`] turns a `config.json` into layers with named tensors.
//! - [`Manifest`] says how those tensors are stored. It is read from a container, or predicted from
//!   a config and conversion [`Settings`].
//! - [`Container`] is a manifest that has been checked against the files beside it.
//! - [`ExpertRecord`] views one expert without copying it.
//! - [`Table`] finds, checks and decodes the rows of an n-gram table, in the models that have one.
//! - [`synth`] writes containers with random weights.
//!
//! ```
//! use waste_format::{Container, ExpertRecord, Part, synth};
//!
//! let dir = tempfile::tempdir()?;
//! let shape = synth::Shape::Tiny;
//! synth::write(dir.path(), &shape.config(), &shape.settings(), 7)?;
//!
//! let container = Container::open(dir.path())?;
//! let layout = container.manifest().record_layout();
//! let bank = std::fs::read(container.bank_path(1).expect("layer 1 has experts"))?;
//! let expert = ExpertRecord::parse(&bank[..layout.record_bytes()], 1, 0, layout)?;
//! expert.verify_crc()?;
//! assert_eq!(expert.matrix(Part::Down).rows, layout.width());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blocks;
mod container;
mod error;
mod families;
mod files;
mod formats;
pub mod model;
mod random;
pub mod synth;

pub use container::{
    Bank, Container, EmbeddingBlocks, ExpertMatrix, ExpertRecord, GenerationConfig, Manifest,
    NEWEST_VERSION, NgramHash, PAGE, RecordChecksums, RecordError, RecordLayout, Settings, Table,
    TableEntry, TableFormat, TableSealer, TrunkEntry, page_crc,
};
pub use error::{Error, FieldError};
pub use files::{
    AtomicFile, decode_text, parse_json, read_json, remove_abandoned, sync_file, write_atomic,
};
pub use formats::{
    Codebooks, ExpertFormat, GROUP, INDEX_BLOCK, Part, Storage, Trellis, VECTOR, Vq,
};
pub use model::{Model, Role, Tensor};

/// The file that describes a container. A folder without it is unfinished.
pub const MANIFEST_FILE: &str = "manifest.json";
/// The file with every tensor that is not a routed expert.
pub const TRUNK_FILE: &str = "trunk.bin";
/// The file with the codebooks of all layers.
pub const CODEBOOKS_FILE: &str = "codebooks.bin";

const _: () = assert!(usize::BITS >= 64, "the bounds on dimensions assume 64-bit sizes");
