//! Sorts tool results into the order of their calls, since models match the two by position.

use std::collections::HashMap;

use super::conversation::{Speaker, Turn, id};

/// Sorts each run of results whose ids all name calls of the model's last turn, and gives them
/// those calls' names. Any other run stays as it is.
pub(super) fn order(turns: &mut [Turn]) {
    let mut calls = HashMap::new();
    for run in turns.chunk_by_mut(|a, b| (a.speaker, b.speaker) == (Speaker::Tool, Speaker::Tool)) {
        if run[0].speaker == Speaker::Assistant {
            // The order is reversed so that, of two calls with the same id, the first one wins.
            let places = run[0].calls.iter().enumerate().rev();
            calls = places
                .filter_map(|(place, call)| Some((call.id.clone()?, (place, call.name))))
                .collect();
        } else if run[0].speaker == Speaker::Tool {
            let find = |turn: &Turn| {
                calls.get(&id(turn.json.get("tool_call_id").unwrap_or(&turn.json["id"]))?).copied()
            };
            let Some(found) = run.iter().map(find).collect::<Option<Vec<_>>>() else { continue };
            for (turn, (place, name)) in run.iter_mut().zip(found) {
                (turn.answers, turn.name) = (Some(place), Some(name));
            }
            run.sort_by_key(|turn| turn.answers);
        }
    }
}
