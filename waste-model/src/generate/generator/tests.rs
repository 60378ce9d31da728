//! Generation against a model that follows a script.

use std::ops::ControlFlow;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use waste_tokenizer::Tokenizer;

use super::sequence::{Prediction, Predictor, Sequence};
use crate::generate::reply::{ReplyInProgress, Vocabulary};
use crate::{Error, Finish, Generation, Observer, Reply, ReplyDelta, Result, Sampling};

const PROMPT: [u32; 2] = [0, 0];

/// A vocabulary in which token `n` spells word `n`, and the last word is the end-of-text token.
struct Words(Vec<Vec<u8>>);

impl Vocabulary for Words {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn is_eos(&self, id: u32) -> bool {
        id as usize == self.0.len() - 1
    }

    fn tokenizer(&self) -> Option<&Tokenizer> {
        None
    }

    fn token_bytes(&self, id: u32) -> &[u8] {
        &self.0[id as usize]
    }
}

/// A model whose `n`th successful pass chooses token `n` of its [`Words`].
struct Scripted {
    words: Vec<Vec<u8>>,
    context: usize,
    seen: Vec<u32>,
    passes: Vec<Vec<u32>>,
    /// The pass that fails, once, and how.
    fault: Option<(usize, Error)>,
    logits: Vec<f32>,
}

fn scripted(words: &[impl AsRef<[u8]>]) -> Scripted {
    let words: Vec<_> = words.iter().map(AsRef::as_ref).chain([&b"\x80<eos>"[..]]).collect();
    Scripted {
        logits: vec![0.0; words.len()],
        words: words.into_iter().map(Vec::from).collect(),
        context: 64,
        seen: Vec::new(),
        passes: Vec::new(),
        fault: None,
    }
}

impl Predictor for Scripted {
    fn context(&self) -> usize {
        self.context
    }

    fn seen(&self) -> &[u32] {
        &self.seen
    }

    fn prefill(&mut self, tokens: &[u32], _: &mut dyn Observer) -> Result<&[f32]> {
        if let Some((_, error)) = self.fault.take_if(|(pass, _)| *pass == self.passes.len()) {
            return Err(error);
        }
        self.logits.fill(0.0);
        self.logits[self.passes.len() % self.words.len()] = 1.0;
        self.seen.extend_from_slice(tokens);
        self.passes.push(tokens.to_vec());
        Ok(&self.logits)
    }

    fn decode(
        &mut self,
        all: &[u32],
        _: usize,
        observer: &mut dyn Observer,
    ) -> Result<Prediction<'_>> {
        let logits = self.prefill(&all[all.len() - 1..], observer)?;
        Ok(Prediction { logits, was_drafted: false })
    }

    fn commit(&mut self) {}

    fn logits(&self) -> Option<&[f32]> {
        (!self.seen.is_empty()).then_some(&self.logits)
    }

    fn clear(&mut self) {
        self.seen.clear();
    }
}

fn start(model: Scripted) -> Sequence<Scripted> {
    Sequence::new(model).unwrap()
}

fn generate(
    sequence: &mut Sequence<Scripted>,
    prompt: &[u32],
    generation: &Generation,
    on_delta: &mut dyn FnMut(ReplyDelta) -> ControlFlow<()>,
) -> Result<Reply> {
    let words = Words(sequence.predictor.words.clone());
    let mut reply = ReplyInProgress::for_vocabulary(&words, generation)?;
    sequence.generate(prompt, &mut reply, &mut (), on_delta)
}

/// The reply and the text of its deltas, having checked that they agree.
fn run(sequence: &mut Sequence<Scripted>, generation: &Generation) -> Result<(Reply, Vec<String>)> {
    let (mut tokens, mut deltas) = (Vec::new(), Vec::new());
    let reply = generate(sequence, &PROMPT, generation, &mut |delta| {
        tokens.extend(delta.token);
        deltas.push(delta.text.to_owned());
        ControlFlow::Continue(())
    })?;
    assert_eq!((&reply.text, &reply.tokens), (&deltas.concat(), &tokens));
    assert!(sequence.tokens().ends_with(&tokens));
    Ok((reply, deltas))
}

fn reply(model: Scripted, generation: &Generation) -> (Reply, Vec<String>) {
    run(&mut start(model), generation).unwrap()
}

#[test]
fn the_end_of_text_token_is_kept_and_not_spelled() {
    let (reply, _) = reply(scripted(&["a", "b"]), &Generation::new());
    assert_eq!((&*reply.text, &*reply.tokens), ("ab", &[0, 1, 2][..]));
    assert_eq!((reply.finish, reply.prefill.tokens, reply.decode.tokens), (Finish::StopId, 2, 2));
}

#[test]
fn stop_ids_end_a_reply_and_eos_can_be_ignored() {
    let (early, _) = reply(scripted(&["a", "b", "c"]), &Generation::new().stop_ids(&[1]));
    assert_eq!((&*early.text, early.finish), ("a", Finish::StopId));
    let (long, _) = reply(scripted(&["a"]), &Generation::new().ignore_eos(true).max_tokens(5));
    assert_eq!((long.tokens, long.finish), (vec![0, 1, 0, 1, 0], Finish::MaxTokens));
}

#[test]
fn the_last_token_joins_the_next_prompt() {
    let mut sequence = start(scripted(&["a", "b", "c", "d"]));
    for _ in 0..2 {
        run(&mut sequence, &Generation::new().max_tokens(2)).unwrap();
    }
    let passes = &sequence.catch_up(&mut ()).unwrap().passes;
    assert_eq!(passes, &[&[0, 0][..], &[0], &[1, 0, 0], &[2], &[3]]);
    assert_eq!(sequence.catch_up(&mut ()).unwrap().passes.len(), 5);
}

#[test]
fn a_stop_text_spans_tokens_and_a_false_start_is_released() {
    let model = scripted(&["one E", "N", "two E", "ND three", "four"]);
    let (reply, deltas) = reply(model, &Generation::new().stop_text("END").stop_text(""));
    assert_eq!(deltas, ["one ", "", "ENtwo ", ""]);
    assert_eq!((reply.finish, reply.tokens.len()), (Finish::StopText, 4));
}

#[test]
fn characters_that_span_tokens_arrive_whole() {
    let model = scripted(&[&b"\xf0\x9f"[..], b"\xa6\x80\xed", b"\x95\x9c", b"\xe2\x82"]);
    assert_eq!(reply(model, &Generation::new()).1, ["", "🦀", "한", "", "", "\u{fffd}"]);
}

#[test]
fn a_full_context_ends_the_reply_and_refuses_the_next_prompt() {
    let mut sequence = start(Scripted { context: 4, ..scripted(&["a", "b", "c"]) });
    let (reply, _) = run(&mut sequence, &Generation::new()).unwrap();
    assert_eq!((&*reply.text, reply.finish), ("ab", Finish::ContextFull));
    let refusal = run(&mut sequence, &Generation::new());
    assert!(matches!(refusal, Err(Error::ContextFull { needed: 3, room: 0, context: 4 })));

    let mut exact = start(Scripted { context: PROMPT.len(), ..scripted(&["a"]) });
    assert!(matches!(run(&mut exact, &Generation::new()), Err(Error::ContextFull { .. })));
}

#[test]
fn a_stopped_reply_is_kept_and_can_be_continued() {
    let mut sequence = start(scripted(&["a", "b"]));
    let generation = Generation::new();
    let mut stop = |_: ReplyDelta| ControlFlow::Break(());
    let first = generate(&mut sequence, &PROMPT, &generation, &mut stop).unwrap();
    let second = generate(&mut sequence, &[], &generation, &mut stop).unwrap();
    assert_eq!((&*first.text, first.finish, &*second.text), ("a", Finish::Stopped, "b"));
    assert_eq!(sequence.tokens(), [0, 0, 0, 1]);
}

#[test]
fn a_reply_cut_inside_a_character_continues_whole() {
    let mut sequence = start(scripted(&[&b"a\xf0"[..], b"\x9f", b"\xa6", b"\x80b", b"\xff", b"c"]));
    let texts = [&PROMPT[..], &[], &[], &[], &[], &[]].map(|prompt| {
        let mut shown = String::new();
        let reply =
            generate(&mut sequence, prompt, &Generation::new().max_tokens(1), &mut |delta| {
                shown.push_str(delta.text);
                ControlFlow::Continue(())
            });
        assert_eq!(reply.unwrap().text, shown);
        shown
    });
    assert_eq!(texts, ["a", "", "", "🦀b", "\u{fffd}", "c"]);
}

#[test]
fn cancelling_keeps_a_reply_and_drops_a_prompt() {
    let cancelled_at =
        |pass| Scripted { fault: Some((pass, Error::Cancelled)), ..scripted(&["a", "b", "c"]) };
    let (reply, _) = reply(cancelled_at(2), &Generation::new().stop_text("bx"));
    assert_eq!((&*reply.text, reply.finish), ("ab", Finish::Stopped));

    let mut sequence = start(cancelled_at(1));
    run(&mut sequence, &Generation::new().max_tokens(1)).unwrap();
    assert!(matches!(run(&mut sequence, &Generation::new()), Err(Error::Cancelled)));
    assert_eq!(sequence.tokens(), [0, 0, 0]);
    assert_eq!(sequence.catch_up(&mut ()).unwrap().passes, [&[0, 0][..], &[0]]);
}

#[test]
fn a_failure_in_mid_reply_leaves_the_sequence_as_it_was() {
    let fault = Some((3, Error::ForeignSession));
    let mut sequence = start(Scripted { fault, ..scripted(&["a", "b", "c", "d"]) });
    run(&mut sequence, &Generation::new().max_tokens(2)).unwrap();
    assert!(matches!(run(&mut sequence, &Generation::new()), Err(Error::ForeignSession)));
    assert_eq!(sequence.tokens(), [0, 0, 0, 1]);
    assert_eq!(sequence.catch_up(&mut ()).unwrap().seen, [0, 0, 0, 1]);
}

#[test]
fn impossible_settings_are_refused() {
    let mut sequence = start(scripted(&["a"]));
    let cold = Generation::new().sampling(Sampling::new().temperature(-1.0));
    assert!(matches!(run(&mut sequence, &cold), Err(Error::Sampling(_))));
    let none = Generation::new().max_tokens(0);
    assert!(matches!(run(&mut sequence, &none), Err(Error::Option { name: "max_tokens", .. })));
    assert!(sequence.tokens().is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_text_ends_at_the_first_stop_however_it_is_cut(
        text in "[abé🦀]{0,12}",
        stop in "[abé🦀]{1,3}",
        cuts in vec(1..5usize, 48),
    ) {
        let mut rest = text.as_bytes();
        let cut = |&len: &usize| rest.split_off(..len.min(rest.len())).filter(|w| !w.is_empty());
        let words: Vec<_> = cuts.iter().map_while(cut).collect();
        let (reply, _) = reply(scripted(&words), &Generation::new().stop_text(&stop));
        prop_assert_eq!(Some(&*reply.text), text.split(&stop).next());
        prop_assert_eq!(reply.finish == Finish::StopText, text.contains(&stop));
    }
}

#[test]
fn a_state_whose_tokens_are_unknown_outlives_a_failure_in_mid_reply() {
    let unknown = vec![crate::Session::UNKNOWN_TOKEN; 3];
    let fault = Some((1, Error::EmptyPrompt));
    let mut sequence = start(Scripted { seen: unknown.clone(), fault, ..scripted(&["a", "b"]) });
    assert!(run(&mut sequence, &Generation::new()).is_err());
    assert_eq!(sequence.predictor.seen, [&unknown[..], &PROMPT].concat());
    run(&mut sequence, &Generation::new()).unwrap();
    assert_eq!(sequence.predictor.passes[1], PROMPT);
}
