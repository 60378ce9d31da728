//! Session files, which hold one whole sequence. `docs/format.md` gives their layout.

mod c_file;
mod lock;
pub(crate) mod save;

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use serde_json::Value;
use waste_io::AlignedBuf;

use self::save::Destination;
use super::{Checked, invalid};
use crate::state::{ImageEmbeddings, Session};
use crate::{Error, Image, KvBits, Model, Observer, Result};

pub(super) const MAGIC: [u8; 8] = *b"WASTESES";
const VERSION: u32 = 1;
const NOTE_BYTES: usize = 64 << 20;

/// All of a session file that comes before the floats.
struct Header {
    /// The tokens that have been through the model, and then those that have not.
    tokens: Vec<u32>,
    /// How many of them have been through the model.
    seen: usize,
    has_logits: bool,
    /// The first position, the positions, the width, the height and the placeholder of each image.
    images: Vec<[u32; 5]>,
    /// A conversation's settings, or null.
    note: Value,
}

pub(super) fn numbers<const N: usize>(source: &mut dyn Read) -> io::Result<[u32; N]> {
    let mut numbers = [0; N];
    source.read_exact(cast_slice_mut(&mut numbers)).map(|()| numbers)
}

pub(super) fn check_room(positions: usize, context: usize) -> io::Result<()> {
    let reason =
        || invalid(&format!("its {positions} positions do not fit the context of {context}"));
    (positions <= context).then_some(()).ok_or_else(reason)
}

impl Header {
    fn write(&self, fingerprint: &[u8; 32], out: &mut dyn Write) -> io::Result<()> {
        let note = self.note.to_string();
        let counts =
            [self.tokens.len(), self.seen, self.has_logits.into(), self.images.len(), note.len()];
        let counts = counts.map(|count| count as u32);
        let lists = [&counts[..], &self.tokens, self.images.as_flattened()].concat();
        let parts =
            [&MAGIC[..], &VERSION.to_le_bytes(), fingerprint, cast_slice(&lists), note.as_bytes()];
        parts.into_iter().try_for_each(|part| out.write_all(part))
    }

    /// Reads what follows the version.
    fn read(source: &mut dyn Read, fingerprint: &[u8; 32], model: &Model) -> io::Result<Self> {
        if cast_slice::<u32, u8>(&numbers::<8>(source)?) != fingerprint {
            return Err(invalid("it was saved with other weights, or is damaged"));
        }
        let [total, seen, has_logits, images, note] = numbers(source)?.map(|count| count as usize);
        check_room(total, model.plan().ctx)?;
        let damaged = || invalid("it is damaged");
        if seen > total || has_logits > seen.min(1) || images > total || note > NOTE_BYTES {
            return Err(damaged());
        }
        let (mut tokens, mut images, mut text) = (vec![0; total], vec![[0; 5]; images], Vec::new());
        source.read_exact(cast_slice_mut(&mut tokens))?;
        source.read_exact(cast_slice_mut(&mut images))?;
        source.take(note as u64).read_to_end(&mut text)?;
        let vocab = model.manifest().model().vocab;
        if tokens.iter().any(|&id| id as usize >= vocab && id != Session::UNKNOWN_TOKEN) {
            return Err(invalid("it holds a token that the model lacks, so it is damaged"));
        }
        let follow = |end: usize, &[start, positions, ..]: &[u32; 5]| {
            (start as usize >= end && positions > 0).then(|| start as usize + positions as usize)
        };
        images.iter().try_fold(0, follow).filter(|&end| end <= total).ok_or_else(damaged)?;
        let note = serde_json::from_slice(&text).map_err(|_| damaged())?;
        Ok(Self { tokens, seen, has_logits: has_logits == 1, images, note })
    }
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

/// Refuses anything but a regular file. Reading a pipe may never end, and a rename would replace it.
fn require_regular(path: &Path) -> io::Result<()> {
    let is_other = fs::metadata(path).is_ok_and(|found| !found.is_file());
    if is_other { Err(io::Error::other("not a regular file")) } else { Ok(()) }
}

impl Model {
    /// Writes `session` to a file that is tied to these weights. `pending` are tokens that follow it
    /// and have not been through the model, such as the last of a reply.
    ///
    /// The file appears whole or not at all, and only its owner can read it. It replaces only a
    /// session file or an empty one. For a container of the C engine,
    /// the first save or load reads the trunk to identify the weights.
    pub fn save_session(
        &self,
        session: &Session,
        pending: &[u32],
        path: impl AsRef<Path>,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.save_noted(session, pending, Value::Null, Destination::Path(path.as_ref()), observer)
    }

    /// Replaces `session` by that in a file, ours or the C engine's, and gives its pending tokens.
    /// The C engine's has no token ids, so each is then [`Session::UNKNOWN_TOKEN`].
    ///
    /// # Errors
    ///
    /// [`Error::State`] if the file cannot be read, and [`Error::Session`] if it is damaged, of
    /// other weights or too long for the context. The whole file is checked before anything
    /// changes. Only if it then changes or fails while it is read again is the session left empty.
    pub fn load_session(
        &self,
        session: &mut Session,
        path: impl AsRef<Path>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<u32>> {
        Ok(self.load_noted(session, path.as_ref(), observer)?.0)
    }

    pub(crate) fn save_noted(
        &self,
        session: &Session,
        pending: &[u32],
        note: Value,
        mut destination: Destination,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        self.check_own(session)?;
        if pending.len() > session.room() {
            let (needed, room, context) = (pending.len(), session.room(), session.context);
            return Err(Error::ContextFull { needed, room, context });
        }
        let vocab = self.manifest().model().vocab;
        if let Some(&id) = pending.iter().find(|&&id| id as usize >= vocab) {
            return Err(Error::UnknownToken { id, vocab });
        }
        if !self.identity.may_store_state() {
            let reason = "not saved, since the session was computed from damaged weights".into();
            return Err(Error::State { path: destination.path().to_owned(), reason });
        }
        let (tokens, seen) = ([session.tokens(), pending].concat(), session.tokens().len());
        let images = session
            .images
            .iter()
            .filter(|(start, image)| start + image.positions() <= tokens.len());
        let images: Vec<_> = images.collect();
        let describe = |(start, Image(image)): &&(usize, Image)| {
            let [width, height] = image.size;
            [*start, image.positions, width, height, image.placeholder as usize].map(|n| n as u32)
        };
        let (has_logits, fingerprint) = (session.has_logits, self.fingerprint(observer)?);
        let header = Header {
            images: images.iter().map(describe).collect(),
            tokens,
            seen,
            has_logits,
            note,
        };
        let widened =
            (session.kv_bits() != KvBits::F32).then(|| self.widen(session)).transpose()?;
        let session = widened.as_ref().unwrap_or(session);
        let content = |file: &mut dyn Write| {
            let mut out = Checked::new(file);
            header.write(&fingerprint, &mut out)?;
            images.iter().try_for_each(|(_, image)| out.write_all(&image.0.rows))?;
            session.write_rows(0..seen, &mut out)?;
            if seen > 0 {
                session.write_state(has_logits, &mut out)?;
            }
            out.seal()
        };
        destination.save(&content).map_err(|cause| failure(destination.path())(cause))
    }

    /// A copy of `session` at 32 bits, which is all that version 1 can hold.
    fn widen(&self, session: &Session) -> Result<Session> {
        let (len, bits, mut bytes) = (session.tokens().len(), session.kv_bits(), Vec::new());
        let (mut wide, states) = (self.session()?, self.network.states(len.max(1), KvBits::F32));
        wide.states = states.ok_or(Error::OutOfMemory { what: "saving a session".into() })?;
        wide.kv_bits = KvBits::F32;
        let mut copy = || {
            session.write_rows(0..len, &mut bytes)?;
            session.write_state(session.has_logits, &mut bytes)?;
            let source = &mut &bytes[..];
            wide.read_rows(0..len, 0..len, bits, source)?;
            wide.read_state(len, session.has_logits, bits, source)
        };
        copy().expect("the bytes are in memory");
        wide.adopt(session.tokens());
        Ok(wide)
    }

    pub(crate) fn load_noted(
        &self,
        session: &mut Session,
        path: &Path,
        observer: &mut dyn Observer,
    ) -> Result<(Vec<u32>, Value)> {
        self.check_own(session)?;
        let fail = failure(path);
        let mut file =
            BufReader::new(require_regular(path).and_then(|()| File::open(path)).map_err(&fail)?);
        let start: [u32; 3] = numbers(&mut file).map_err(&fail)?;
        if start[0] == c_file::MAGIC {
            return c_file::load(self, session, &mut file)
                .map(|()| Default::default())
                .map_err(fail);
        } else if cast_slice::<u32, u8>(&start[..2]) != MAGIC {
            return Err(fail(invalid("not a session file")));
        } else if start[2] != VERSION {
            return Err(fail(invalid(&format!(
                "its version is {}, and this reads {VERSION}",
                start[2]
            ))));
        }
        let fingerprint = self.fingerprint(observer)?;
        let header = read(&mut file, &fingerprint, self, |header, source| {
            let bytes = header.content_bytes(self, session);
            io::copy(&mut source.take(bytes), &mut io::sink()).map(drop)
        });
        header.map_err(&fail)?;
        session.reset();
        let header = read(&mut file, &fingerprint, self, |header, source| {
            header.fill(self, session, source)
        });
        let Header { mut tokens, seen, note, .. } =
            header.inspect_err(|_| session.reset()).map_err(fail)?;
        Ok((tokens.split_off(seen), note))
    }
}

/// Fails if `path` holds something that a mistyped name should not destroy.
pub(super) fn require_replaceable(path: &Path) -> io::Result<()> {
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

/// Reads a whole file and verifies its checksum. `content` reads the floats that follow the header.
fn read(
    file: &mut BufReader<File>,
    fingerprint: &[u8; 32],
    model: &Model,
    content: impl FnOnce(&Header, &mut dyn Read) -> io::Result<()>,
) -> io::Result<Header> {
    file.rewind()?;
    let mut source = Checked::new(file);
    numbers::<3>(&mut source)?;
    let header = Header::read(&mut source, fingerprint, model)?;
    content(&header, &mut source)?;
    source.verify().map(|()| header)
}

impl Header {
    fn content_bytes(&self, model: &Model, session: &Session) -> u64 {
        let positions: usize = self.images.iter().map(|image| image[1] as usize).sum();
        let state = if self.seen > 0 {
            session.state_bytes(self.seen, self.has_logits, KvBits::F32)
        } else {
            0
        };
        (4 * positions * model.manifest().model().hidden
            + session.row_bytes(0..self.seen, KvBits::F32)
            + state) as u64
    }

    fn fill(&self, model: &Model, session: &mut Session, source: &mut dyn Read) -> io::Result<()> {
        for image in &self.images {
            let [start, positions, width, height, _] = image.map(|number| number as usize);
            let bytes = 4 * positions * model.manifest().model().hidden;
            let mut rows = AlignedBuf::zeroed(bytes).map_err(io::Error::other)?;
            source.read_exact(&mut rows)?;
            let (model, placeholder, size) = (model.identity.clone(), image[4], [width, height]);
            session.images.push((
                start,
                Image(Arc::new(ImageEmbeddings { model, placeholder, size, positions, rows })),
            ));
        }
        session.read_rows(0..self.seen, 0..self.seen, KvBits::F32, source)?;
        if self.seen > 0 {
            session.read_state(self.seen, self.has_logits, KvBits::F32, source)?;
        }
        session.adopt(&self.tokens[..self.seen]);
        Ok(())
    }
}
