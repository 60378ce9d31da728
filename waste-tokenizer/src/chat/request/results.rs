//! Puts tool results right after their calls and in the same order, since models match the two by
//! position.

use std::collections::HashMap;

use super::conversation::{Speaker, Turn};
use super::fields::id;

/// Sorts the results that follow each turn of the model, if their ids all name calls of that turn,
/// and gives them those calls' names. Messages that came between the calls and those results are
/// moved behind the results. Any other results stay as they are.
pub(super) fn order(mut turns: Vec<Turn>) -> Vec<Turn> {
    for step in turns.chunk_by_mut(|_, next| next.speaker != Speaker::Assistant) {
        let Some((caller, later)) = step.split_first_mut() else { continue };
        // The order is reversed so that, of two calls with the same id, the first one wins.
        let places = caller.calls.iter().enumerate().rev();
        let calls: HashMap<_, _> = places
            .filter_map(|(place, call)| Some((call.id.clone()?, (place, call.name))))
            .collect();
        let find = |turn: &Turn| {
            calls.get(&id(turn.json.get("tool_call_id").unwrap_or(&turn.json["id"]))?).copied()
        };
        let is_result = |turn: &&mut Turn| turn.speaker == Speaker::Tool;
        let results: Vec<_> = later.iter_mut().filter(is_result).collect();
        let Some(found) = results.iter().map(|turn| find(turn)).collect::<Option<Vec<_>>>() else {
            continue;
        };
        for (turn, (place, name)) in results.into_iter().zip(found) {
            (turn.answers, turn.name) = (Some(place), Some(name));
        }
        later.sort_by_key(|turn| turn.answers.unwrap_or(usize::MAX));
    }
    turns
}
