//! Reading session files of version 1, which hold everything as `f32` under one checksum.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use bytemuck::{cast_slice, cast_slice_mut};

use super::layout::damaged;
use super::{
    Loaded, check_images, check_room, check_tokens, image_bytes, numbers, read_image, refill,
};
use crate::persist::{Checked, invalid};
use crate::state::{Digest, ImagePlace, Session};
use crate::{KvBits, Model};

pub(super) const VERSION: u32 = 1;
const NOTE_BYTES: usize = 64 << 20;

/// All that comes before the floats.
struct Header {
    loaded: Loaded,
    has_logits: bool,
    images: Vec<ImagePlace>,
}

/// Replaces `session` by that in the file, once all of the file has been checked.
pub(super) fn load(
    model: &Model,
    session: &mut Session,
    file: &mut BufReader<File>,
    fingerprint: &[u8; 32],
    may_overflow: bool,
) -> io::Result<Loaded> {
    let mut fits = true;
    let checked = read(file, fingerprint, model, |header, source| {
        fits = check_room(header.loaded.tokens.len(), model, may_overflow)?;
        let images: usize = header.images.iter().map(|place| image_bytes(place, model)).sum();
        skip(images + header.state_bytes(session), source)
    })?;
    let seen = if fits { checked.seen } else { 0 };
    refill(session, seen, |session| {
        read(file, fingerprint, model, |header, source| {
            if header.loaded != checked {
                return Err(invalid("it changed while it was read"));
            }
            for place in &header.images {
                session.images.push((place.start, read_image(place, model, source)?));
            }
            if seen == 0 {
                return skip(header.state_bytes(session), source);
            }
            session.read_rows(0..seen, 0..seen, KvBits::F32, source)?;
            session.read_state(seen, header.has_logits, KvBits::F32, source)?;
            session.adopt(&checked.tokens[..seen]);
            Ok(())
        })
    })?;
    Ok(Loaded { seen, ..checked })
}

fn skip(bytes: usize, source: &mut dyn Read) -> io::Result<()> {
    io::copy(&mut source.take(bytes as u64), &mut io::sink()).map(drop)
}

/// Reads a whole file and verifies its checksum. `content` reads the floats that follow the header.
fn read(
    file: &mut BufReader<File>,
    fingerprint: &[u8; 32],
    model: &Model,
    content: impl FnOnce(&Header, &mut dyn Read) -> io::Result<()>,
) -> io::Result<Loaded> {
    let file_len = file.get_ref().metadata()?.len();
    file.rewind()?;
    let mut source = Checked::new(file);
    numbers::<3>(&mut source)?;
    let header = Header::read(&mut source, file_len, fingerprint, model)?;
    content(&header, &mut source)?;
    source.verify().map(|()| header.loaded)
}

impl Header {
    /// The size of the rows and the state.
    fn state_bytes(&self, session: &Session) -> usize {
        let (seen, bits) = (self.loaded.seen, KvBits::F32);
        let state = if seen > 0 { session.state_bytes(seen, self.has_logits, bits) } else { 0 };
        session.row_bytes(0..seen, bits) + state
    }

    /// Reads what follows the version.
    fn read(
        source: &mut dyn Read,
        file_len: u64,
        fingerprint: &[u8; 32],
        model: &Model,
    ) -> io::Result<Self> {
        if cast_slice::<u32, u8>(&numbers::<8>(source)?) != fingerprint {
            return Err(invalid("it was saved with other weights, or is damaged"));
        }
        let [total, seen, has_logits, images, note] = numbers(source)?.map(|count| count as usize);
        if seen > total || has_logits > seen.min(1) || images > total || note > NOTE_BYTES {
            return Err(damaged());
        } else if 4 * total as u64 + 20 * images as u64 > file_len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let (mut tokens, mut text) = (vec![0; total], Vec::new());
        source.read_exact(cast_slice_mut(&mut tokens))?;
        let read_place = |_| {
            let [start, positions, width, height, id] = numbers(source)?.map(|n| n as usize);
            let (size, placeholder, digest) = ([width, height], id as u32, Digest::default());
            Ok(ImagePlace { start, positions, size, placeholder, digest })
        };
        let images: Vec<_> = (0..images).map(read_place).collect::<io::Result<_>>()?;
        source.take(note as u64).read_to_end(&mut text)?;
        check_tokens(&tokens, model)?;
        check_images(&images, total)?;
        let note = serde_json::from_slice(&text).map_err(|_| damaged())?;
        Ok(Self { loaded: Loaded { tokens, seen, note }, has_logits: has_logits == 1, images })
    }
}
