//! Reading the C engine's session files. They have no checksum and no token ids, and only their
//! shape says which model they are for.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use bytemuck::cast_slice_mut;
use serde_json::Value;
use waste_format::model::{self as spec, Attention};

use super::{Loaded, check_room, numbers, refill};
use crate::Model;
use crate::persist::invalid;
use crate::state::{LayerState, Part, PartState, Session};

pub(super) const MAGIC: u32 = 0x5341_4457;

pub(super) fn load(
    model: &Model,
    session: &mut Session,
    file: &mut BufReader<File>,
) -> io::Result<Loaded> {
    // The file has nothing for any further part, such as an indexer's keys.
    if session.parts().count() > session.states.len() {
        return Err(other_engine());
    }
    let positions = read(model, None, file)?;
    let seen = refill(session, positions, |session| read(model, Some(&mut session.states), file))?;
    let tokens = vec![Session::UNKNOWN_TOKEN; seen];
    session.adopt(&tokens);
    Ok(Loaded { tokens, seen, note: Value::Null })
}

fn other_engine() -> io::Error {
    invalid("it is the C engine's, whose state for this model cannot be read")
}

/// The header's ten dimensions, where the model has layers that settle them.
fn shape(model: &spec::Model) -> io::Result<[Option<usize>; 10]> {
    let mut shape = [None; 10];
    (shape[0], shape[1]) = (Some(model.layers.len()), Some(model.hidden));
    shape[9] = Some(model.attn_res_block.unwrap_or(0));
    for layer in &model.layers {
        match &layer.attention {
            Attention::Kda(kda) => {
                shape[2..5].copy_from_slice(&[kda.heads, kda.head_dim, kda.conv_kernel].map(Some))
            }
            Attention::Mla(mla) => shape[5..9]
                .copy_from_slice(&[mla.heads, mla.nope_dim, mla.rope_dim, mla.v_dim].map(Some)),
            _ => return Err(other_engine()),
        }
    }
    Ok(shape)
}

fn floats(source: &mut dyn Read, count: usize) -> io::Result<Vec<f32>> {
    let mut floats = vec![0.0f32; count];
    source.read_exact(cast_slice_mut(&mut floats))?;
    let is_sound = floats.iter().all(|value| value.is_finite());
    is_sound.then_some(floats).ok_or_else(|| invalid("it holds a value that is not finite"))
}

/// Checks the whole file, fills `states` if they are given, and gives the number of positions.
fn read(
    model: &Model,
    mut states: Option<&mut [LayerState]>,
    file: &mut BufReader<File>,
) -> io::Result<usize> {
    file.rewind()?;
    let (spec, header) = (model.manifest().model(), numbers::<16>(file)?.map(|n| n as usize));
    let [_, version, .., positions, blocks, _, _] = header;
    let other = || invalid("it is damaged, or was saved with a model of another shape");
    let fits = shape(spec)?
        .iter()
        .zip(&header[2..])
        .all(|(own, given)| own.is_none_or(|own| own == *given));
    if version != 1
        || !fits
        || blocks > spec.attn_res_block.map_or(0, |size| spec.layers.len() / size + 2)
    {
        return Err(other());
    }
    check_room(positions, model, false)?;
    for (number, layer) in spec.layers.iter().enumerate() {
        let mut state = states.as_mut().and_then(|states| states[number].get_mut(Part::Attention));
        if let Attention::Kda(kda) = &layer.attention {
            let stored = floats(
                file,
                kda.heads * kda.head_dim * (kda.head_dim + 3 * (kda.conv_kernel - 1)),
            )?;
            if let Some(PartState::Recurrent(state)) = state {
                rearrange(kda, &stored, state.committed_mut());
            }
        } else if let Attention::Mla(mla) = &layer.attention {
            (numbers(file)? == [positions as u32]).then_some(()).ok_or_else(other)?;
            for _ in 0..positions {
                let row = floats(file, mla.kv_rank + mla.rope_dim)?;
                if let Some(PartState::KvCache(history)) = &mut state {
                    history.push(&row);
                }
            }
        }
    }
    // No later token depends on these.
    floats(file, (blocks + 1) * spec.hidden)?;
    (file.read(&mut [0])? == 0).then_some(positions).ok_or_else(other)
}

/// The file has all matrices, and then the convolutions' inputs by projection, channel and age. A
/// state has each head's matrix, and then its inputs by projection, age and channel.
fn rearrange(kda: &spec::Kda, stored: &[f32], state: &mut [f32]) {
    let (heads, d, ages) = (kda.heads, kda.head_dim, kda.conv_kernel - 1);
    let (matrices, inputs) = stored.split_at(heads * d * d);
    for (head, state) in state.chunks_mut(stored.len() / heads).enumerate() {
        let (matrix, windows) = state.split_at_mut(d * d);
        matrix.copy_from_slice(&matrices[head * d * d..][..d * d]);
        for (index, input) in windows.iter_mut().enumerate() {
            let (projection, age, channel) = (index / d / ages, index / d % ages, index % d);
            *input = inputs[((projection * heads + head) * d + channel) * ages + age];
        }
    }
}
