//! Reading the last whole turn of a file of version 2.

use std::io::{self, Read};

use bytemuck::cast_slice_mut;

use super::layout::{Blob, Record, Run, Stored, damaged};
use super::{Loaded, check_images, check_room, check_tokens, image_bytes, read_image, refill};
use crate::Model;
use crate::state::Session;

/// Replaces `session` by the turn, once all of that has been checked.
pub(super) fn load(
    model: &Model,
    session: &mut Session,
    stored: &Stored,
    may_overflow: bool,
) -> io::Result<Loaded> {
    let record = &stored.index.turn;
    let fits = check_room(record.seen() + record.pending.len(), model, may_overflow)?;
    let mut loaded = check(stored, model, session)?;
    loaded.seen = if fits { loaded.seen } else { 0 };
    refill(session, loaded.seen, |session| {
        for (place, blob) in &record.images {
            let image = stored.read_blob(blob, |source| read_image(place, model, source))?;
            image.0.digest.get_or_init(|| place.digest);
            session.images.push((place.start, image));
        }
        extend(stored, record, &loaded.tokens[..loaded.seen], session)
    })?;
    Ok(loaded)
}

fn check(stored: &Stored, model: &Model, session: &Session) -> io::Result<Loaded> {
    let record = &stored.index.turn;
    let (mut tokens, seen) = (Vec::new(), record.seen());
    check_sizes(record, 0, session)?;
    for run in &record.runs {
        tokens.extend(stored.read_blob(&run.blob, |source| read_tokens(run, source))?);
    }
    tokens.extend_from_slice(&record.pending);
    check_tokens(&tokens, model)?;
    check_images(record.images.iter().map(|(place, _)| place), tokens.len())?;
    for (place, blob) in &record.images {
        check_len(blob, image_bytes(place, model))?;
        stored.read_blob(blob, |_| Ok(()))?;
    }
    stored.read_blob(&record.state, |_| Ok(()))?;
    Ok(Loaded { tokens, seen, note: stored.read_note(&record.note)? })
}

/// Adds `tokens` to `session`, with the rows that `record` has for them. If they are its last, the
/// session gets its state too. Otherwise the session must be one that can rewind.
pub(super) fn extend(
    stored: &Stored,
    record: &Record,
    tokens: &[u32],
    session: &mut Session,
) -> io::Result<()> {
    let (start, bits) = (session.tokens().len(), record.bits);
    let end = start + tokens.len();
    if tokens.is_empty() {
        return Ok(());
    }
    let runs = record.runs.iter().filter(|run| (start..end).contains(&run.positions.start));
    for run in runs.clone() {
        stored.read_blob(&run.blob, |source| {
            read_tokens(run, source)?;
            session.read_rows(run.positions.clone(), start..end, bits, source)
        })?;
    }
    session.has_logits = false;
    if end == record.seen() {
        let read = |source: &mut dyn Read| session.read_state(end, record.has_logits, bits, source);
        stored.read_blob(&record.state, read)?;
    }
    session.adopt(tokens);
    // Rows of another width have changed on their way in.
    for run in runs.filter(|run| run.positions.end <= end && bits == session.kv_bits()) {
        session.digests.insert(run.positions.clone(), run.blob.digest);
    }
    Ok(())
}

pub(super) fn read_tokens(run: &Run, source: &mut dyn Read) -> io::Result<Vec<u32>> {
    let mut tokens = vec![0; run.positions.len()];
    source.read_exact(cast_slice_mut(&mut tokens)).map(|()| tokens)
}

/// Checks that the runs and the state have the sizes that this model gives them. A record that has not
/// gone past `start` has no state.
pub(super) fn check_sizes(record: &Record, start: usize, session: &Session) -> io::Result<()> {
    let Record { bits, has_logits, .. } = *record;
    for Run { positions, blob } in &record.runs {
        check_len(blob, 4 * positions.len() + session.row_bytes(positions.clone(), bits))?;
    }
    let seen = record.seen();
    check_len(
        &record.state,
        if seen > start { session.state_bytes(seen, has_logits, bits) } else { 0 },
    )
}

fn check_len(blob: &Blob, bytes: usize) -> io::Result<()> {
    (blob.len() == bytes as u64).then_some(()).ok_or_else(damaged)
}
