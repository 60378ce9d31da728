//! Session files, which hold one whole sequence, and perhaps the work on its next prompt.
//! `docs/format.md` gives their layout.

pub(crate) mod backup;
mod blobs;
mod c_file;
pub(crate) mod contents;
pub(crate) mod layout;
mod lock;
pub(crate) mod resealing;
pub(crate) mod save;
mod soundness;
mod turn;
pub(crate) mod unfinished;
mod update;
mod v1;

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use bytemuck::{cast_slice, cast_slice_mut};
use serde_json::Value;
use waste_io::AlignedBuf;

use self::contents::{Turn, Work};
use self::layout::{Stored, damaged};
use self::lock::SaveLock;
use self::save::{Destination, SessionFile};
use super::invalid;
use crate::state::{ImageEmbeddings, ImagePlace, Session};
use crate::{Error, Image, Model, Observer, Result};

pub(super) const MAGIC: [u8; 8] = *b"WASTESES";

/// What a file holds besides images and state.
#[derive(PartialEq)]
struct Loaded {
    /// The tokens that have been through the model, and then those that have not.
    tokens: Vec<u32>,
    /// How many of them have been through the model.
    seen: usize,
    /// A conversation's settings, or null.
    note: Value,
}

impl Model {
    /// Writes `session` to a file that is tied to these weights. `pending` are tokens that follow it
    /// and have not been through the model, such as the last of a reply.
    ///
    /// If the file holds the start of this very session, only what is new is written. A save that
    /// fails or is cut short leaves the one before it. Only its owner can read the file. It replaces
    /// only a session file or an empty one. For a container of the C engine, the first save or load
    /// reads the trunk to identify the weights.
    pub fn save_session(
        &self,
        session: &Session,
        pending: &[u32],
        path: impl AsRef<Path>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let seen = session.tokens().len();
        let turn = Turn { session, seen, backup: None, pending, note: &Value::Null };
        self.save_turn(&turn, Destination::Path(path.as_ref()), observer)
    }

    /// Replaces `session` by that in a file, ours or the C engine's, and gives its pending tokens.
    /// The C engine's has no token ids, so each is then [`Session::UNKNOWN_TOKEN`]. Rows of another
    /// [width](crate::Options::kv_bits) are converted.
    ///
    /// # Errors
    ///
    /// [`Error::State`] if the file cannot be read, and [`Error::Session`] if it is damaged, of
    /// other weights or too long for the context. The whole file is checked before anything
    /// changes. Only if it then changes or fails while it is read again, or if the system refuses
    /// the memory, is the session left empty.
    pub fn load_session(
        &self,
        session: &mut Session,
        path: impl AsRef<Path>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<u32>> {
        Ok(self.load_noted(session, path.as_ref(), false, observer)?.0)
    }

    pub(crate) fn save_turn(
        &self,
        turn: &Turn,
        mut destination: Destination,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.check_own(turn.session)?;
        let context = turn.session.context;
        let (needed, room) = (turn.pending.len(), context - turn.seen);
        if needed > room {
            return Err(Error::ContextFull { needed, room, context });
        }
        self.check_ids(turn.pending)?;
        let fingerprint = self.fingerprint_for_saving(destination.path(), observer)?;
        destination.save(&fingerprint, turn).map_err(|cause| failure(destination.path())(cause))
    }

    /// Saves the work on a prompt as [`SessionFile::save_work`] does.
    pub(crate) fn save_work(
        &self,
        file: &mut SessionFile,
        work: &Work,
        turn: Option<&Turn>,
        may_replace: bool,
    ) -> Result<()> {
        let fingerprint = self.fingerprint_for_saving(file.path(), &mut ())?;
        let saved = file.save_work(&fingerprint, work, turn, may_replace);
        saved.map_err(|cause| failure(file.path())(cause))
    }

    fn fingerprint_for_saving(&self, path: &Path, observer: &mut dyn Observer) -> Result<[u8; 32]> {
        if !self.identity.may_store_state() {
            let reason = "not saved, since the session was computed from damaged weights".into();
            return Err(Error::State { path: path.to_owned(), reason });
        }
        self.fingerprint(observer)
    }

    /// Loads a session, and returns its pending tokens and its note. With `may_overflow`, a sequence
    /// that is too long for the context gives the session only its images, and every token is pending.
    pub(crate) fn load_noted(
        &self,
        session: &mut Session,
        path: &Path,
        may_overflow: bool,
        observer: &mut dyn Observer,
    ) -> Result<(Vec<u32>, Value)> {
        self.check_own(session)?;
        // If this load finds damage, the next save must look for it too.
        session.digests.set_file(None);
        let fail = failure(path);
        let mut file =
            BufReader::new(require_regular(path).and_then(|()| File::open(path)).map_err(&fail)?);
        let start: [u32; 3] = numbers(&mut file).map_err(&fail)?;
        let loaded = match start[2] {
            _ if start[0] == c_file::MAGIC => c_file::load(self, session, &mut file),
            _ if cast_slice::<u32, u8>(&start[..2]) != MAGIC => Err(invalid("not a session file")),
            v1::VERSION => {
                v1::load(self, session, &mut file, &self.fingerprint(observer)?, may_overflow)
            }
            layout::VERSION => {
                let fingerprint = self.fingerprint(observer)?;
                // Nobody saves in a folder that cannot be written, so the lock is not needed there.
                let _lock = SaveLock::take(&resolve(path));
                Stored::read(file.into_inner(), &fingerprint).and_then(|stored| {
                    warn_of_damage(&stored, path);
                    turn::load(self, session, &stored, may_overflow)
                        .inspect(|_| stored.mark_as_known(session))
                })
            }
            version => Err(invalid(&format!(
                "its version is {version}, and this reads up to {}",
                layout::VERSION
            ))),
        };
        let Loaded { mut tokens, seen, note } = loaded.map_err(fail)?;
        Ok((tokens.split_off(seen), note))
    }
}

fn warn_of_damage(stored: &Stored, path: &Path) {
    let path = path.display();
    if stored.has_lost_work {
        tracing::warn!("{path}: its unfinished prompt starts over: it is cut short or damaged");
    }
    if stored.has_damaged_root {
        tracing::warn!(
            "{path}: a save was cut short, or one of two roots is damaged; using the other"
        );
    }
}

/// Empties `session`, and has `fill` put a file of so many `positions` in it. A failure leaves it empty.
fn refill<T>(
    session: &mut Session,
    positions: usize,
    fill: impl FnOnce(&mut Session) -> io::Result<T>,
) -> io::Result<T> {
    session.reset();
    let room = session.make_room(positions).map_err(io::Error::other);
    room.and_then(|()| fill(session)).inspect_err(|_| session.reset())
}

pub(super) fn numbers<const N: usize>(source: &mut dyn Read) -> io::Result<[u32; N]> {
    let mut numbers = [0; N];
    source.read_exact(cast_slice_mut(&mut numbers)).map(|()| numbers)
}

/// Whether so many positions fit the context. That they do not is an error, unless they `may_overflow`.
fn check_room(positions: usize, model: &Model, may_overflow: bool) -> io::Result<bool> {
    let context = model.plan().ctx;
    if positions <= context || may_overflow {
        return Ok(positions <= context);
    }
    let advice = model.context_advice(positions);
    Err(invalid(&format!(
        "its {positions} positions do not fit the context of {context}; {advice}"
    )))
}

fn check_tokens(tokens: &[u32], model: &Model) -> io::Result<()> {
    let vocab = model.manifest().model().vocab;
    let are_known = tokens.iter().all(|&id| (id as usize) < vocab || id == Session::UNKNOWN_TOKEN);
    let lacking = || invalid("it holds a token that the model lacks, so it is damaged");
    are_known.then_some(()).ok_or_else(lacking)
}

/// Checks that the images lie in order, apart, and among so many `tokens`.
fn check_images<'a>(
    images: impl IntoIterator<Item = &'a ImagePlace>,
    tokens: usize,
) -> io::Result<()> {
    let follow = |end: usize, &ImagePlace { start, positions, .. }: &ImagePlace| {
        (start >= end && positions > 0).then_some(start + positions)
    };
    images
        .into_iter()
        .try_fold(0, follow)
        .filter(|&end| end <= tokens)
        .map(drop)
        .ok_or_else(damaged)
}

fn image_bytes(place: &ImagePlace, model: &Model) -> usize {
    4 * place.positions * model.manifest().model().hidden
}

fn read_image(place: &ImagePlace, model: &Model, source: &mut dyn Read) -> io::Result<Image> {
    let _loan = model.borrow(image_bytes(place, model) as u64);
    let mut rows = AlignedBuf::zeroed(image_bytes(place, model)).map_err(io::Error::other)?;
    source.read_exact(&mut rows)?;
    let (ImagePlace { positions, size, placeholder, .. }, digest) = (*place, OnceLock::new());
    let model = model.identity.clone();
    Ok(Image::new(ImageEmbeddings { model, placeholder, size, positions, rows, digest, _loan }))
}

fn failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let is_cut = cause.kind() == io::ErrorKind::UnexpectedEof;
        match cause.kind() {
            _ if is_cut => Error::Session { path: path.into(), reason: "it is cut short".into() },
            io::ErrorKind::InvalidData => {
                Error::Session { path: path.into(), reason: cause.to_string() }
            }
            _ => Error::State { path: path.into(), reason: cause.to_string() },
        }
    }
}

/// The file that `path` leads to, if it exists.
fn resolve(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or(path.into())
}

/// Refuses anything but a regular file. Reading a pipe may never end, and a rename would replace it.
fn require_regular(path: &Path) -> io::Result<()> {
    let is_other = fs::metadata(path).is_ok_and(|found| !found.is_file());
    if is_other { Err(io::Error::other("not a regular file")) } else { Ok(()) }
}

/// Fails if `path` holds something that a mistyped name should not destroy.
fn require_replaceable(path: &Path) -> io::Result<()> {
    require_regular(path)?;
    let (Ok(file), mut start) = (File::open(path), Vec::new()) else { return Ok(()) };
    (&file).take(MAGIC.len() as u64).read_to_end(&mut start)?;
    let is_session = MAGIC.starts_with(&start) || start.starts_with(&c_file::MAGIC.to_le_bytes());
    let refusal = |reason| Err(io::Error::new(io::ErrorKind::AlreadyExists, reason));
    match (is_session, file.metadata()?.permissions().readonly()) {
        (false, _) => refusal("not a session file, so it is not replaced"),
        (_, true) => refusal("read-only, so it is not replaced"),
        _ => Ok(()),
    }
}
