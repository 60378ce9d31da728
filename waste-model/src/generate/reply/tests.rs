//! Replies from scripted logits, with the tokenizer of a tiny Kimi K3, whose ordinary tokens are bytes.

use std::sync::LazyLock;

use serde_json::json;
use waste_format::synth::{self, Shape};
use waste_tokenizer::{Mode, Request, Tokenizer};

use super::{ReplyInProgress, Vocabulary};
use crate::{Finish, Generation, ReplyDelta, Sampling, ToolCall};

const VOCAB: usize = 320;

/// A vocabulary whose end-of-text token need not be the tokenizer's.
struct Tokens {
    eos: u32,
}

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| {
    let (dir, shape) = (tempfile::tempdir().unwrap(), Shape::Tiny);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    Tokenizer::open(&dir).unwrap()
});
static TOKENS: LazyLock<Tokens> = LazyLock::new(|| Tokens { eos: ids("<|end_of_msg|>")[0] });

impl Vocabulary for Tokens {
    fn size(&self) -> usize {
        VOCAB
    }

    fn is_eos(&self, id: u32) -> bool {
        id == self.eos
    }

    fn tokenizer(&self) -> Option<&Tokenizer> {
        Some(&TOKENIZER)
    }
}

fn ids(markup: &str) -> Vec<u32> {
    TOKENIZER.encode(markup, Mode::Markup).unwrap()
}

fn plain(generation: &Generation) -> ReplyInProgress<'static> {
    ReplyInProgress::for_vocabulary(&*TOKENS, generation).unwrap()
}

fn parsed(reply: ReplyInProgress<'_>) -> ReplyInProgress<'_> {
    reply.parser(TOKENIZER.reply_parser(&Request::new(&json!({"thinking": true}))))
}

fn logits_for(token: u32) -> Vec<f32> {
    (0..VOCAB as u32).map(|id| if id == token { 9.0 } else { 0.0 }).collect()
}

/// All the deltas of a reply.
#[derive(Debug, Default, PartialEq)]
struct Received {
    tokens: Vec<u32>,
    reasoning: String,
    /// The text of each delta that has any, and the tokens that are scored with it.
    texts: Vec<(String, Vec<u32>)>,
    calls: Vec<ToolCall>,
}

impl Received {
    fn add(&mut self, delta: ReplyDelta) {
        self.tokens.extend(delta.token);
        self.reasoning += delta.reasoning;
        self.calls.extend_from_slice(delta.calls);
        let scored: Vec<_> = delta.logprobs.iter().map(|score| score.chosen.id).collect();
        match delta.text {
            "" => assert!(scored.is_empty()),
            text => self.texts.push((text.into(), scored)),
        }
    }

    fn text(&self) -> String {
        self.texts.iter().map(|(text, _)| &**text).collect()
    }
}

/// Gives the reply logits that favour each token of `script` in turn, and then ends it.
fn follow(reply: &mut ReplyInProgress, script: &[u32]) -> Received {
    let mut received = Received::default();
    for &token in script {
        if reply.finish_reason().is_none() {
            received.add(reply.sample(&logits_for(token)).unwrap());
        }
    }
    received.add(reply.end());
    received
}

const THOUGHTS: &str = "Hm.<|close|>think<|sep|><|open|>response<|sep|>";
const CALL: &str = "<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool=\"tide\"<|sep|>\
    <|open|>argument key=\"port\" type=\"string\"<|sep|>Brest<|close|>argument<|sep|>\
    <|close|>call<|sep|><|close|>tools<|sep|>";

#[test]
fn a_parser_splits_a_reply_into_thoughts_text_and_calls() {
    let script = ids(&format!("{THOUGHTS}Wait 🦀{CALL}<|end_of_msg|>"));
    // The stop text occurs only in the thoughts and in the call.
    let mut reply = parsed(plain(&Generation::new().stop_text("Hm").stop_text("Brest")));
    let received = follow(&mut reply, &[&script[..], &ids("more")].concat());
    assert_eq!((&*received.reasoning, &*received.text()), ("Hm.", "Wait 🦀"));
    let call = ToolCall { name: "tide".into(), arguments: r#"{"port": "Brest"}"#.into(), id: None };
    assert_eq!((received.calls, received.tokens), (vec![call], script));
    assert_eq!(reply.finish_reason(), Some(Finish::StopId));
    assert!(reply.into_closing_tokens().unwrap().is_empty());
}

#[test]
fn a_stop_text_ends_a_parsed_reply_before_its_call() {
    let mut reply = parsed(plain(&Generation::new().stop_text("it")));
    let received = follow(&mut reply, &ids(&format!("{THOUGHTS}Wait{CALL}")));
    assert_eq!((&*received.text(), received.calls.len()), ("Wa", 0));
    assert_eq!(reply.finish_reason(), Some(Finish::StopText));
}

#[test]
fn an_end_of_text_token_that_the_parser_does_not_know_is_not_text() {
    let tokens = Tokens { eos: ids("<|open|>")[0] };
    let mut reply = parsed(ReplyInProgress::for_vocabulary(&tokens, &Generation::new()).unwrap());
    let received = follow(&mut reply, &ids("Hm<|open|>more"));
    assert_eq!((&*received.reasoning, reply.finish_reason()), ("Hm", Some(Finish::StopId)));
    assert_eq!(reply.into_closing_tokens().unwrap().last(), Some(&TOKENS.eos));
}

#[test]
fn each_limit_gives_its_own_reason() {
    let limited = |tokens| Generation::new().max_tokens(tokens);
    for (mut reply, text, finish) in [
        (plain(&limited(2)), "ab", Finish::MaxTokens),
        (plain(&limited(2)).room(2), "ab", Finish::MaxTokens),
        (plain(&limited(3)).room(2), "ab", Finish::ContextFull),
        (plain(&limited(3)).room(0), "", Finish::ContextFull),
        (plain(&limited(2).stop_ids(&ids("b"))), "a", Finish::StopId),
        (plain(&limited(2).stop_text("b")), "a", Finish::StopText),
        (plain(&limited(9).stop_text("cd")), "abc", Finish::Stopped),
    ] {
        let received = follow(&mut reply, &ids("abc"));
        assert_eq!((&*received.text(), reply.finish_reason()), (text, Some(finish)));
        assert!(reply.end().is_empty());
    }
}

#[test]
fn a_character_that_is_cut_short_becomes_a_replacement_character() {
    let mut reply = plain(&Generation::new().max_tokens(3));
    assert_eq!(follow(&mut reply, &ids("a🦀")).text(), "a\u{fffd}");
}

#[test]
fn scores_come_with_the_text_of_their_tokens() {
    let mut reply = parsed(plain(&Generation::new().stop_text("END"))).logprobs(2);
    let received = follow(&mut reply, &ids(&format!("{THOUGHTS}éEx END")));
    assert_eq!(received.texts, ["é", "Ex", " "].map(|text| (text.to_owned(), ids(text))));

    let mut reply = plain(&Generation::new()).logprobs(2);
    let score = reply.sample(&logits_for(97)).unwrap().logprobs[0].clone();
    let expected = 9.0 - (9f32.exp() + (VOCAB - 1) as f32).ln();
    assert!((score.chosen.logprob - expected).abs() < 1e-5);
    assert_eq!((score.top.len(), score.top[0], score.top[1].id), (2, score.chosen, 0));
}

#[test]
fn a_reply_goes_on_from_accepted_tokens_as_from_sampled_ones() {
    let sampling = Sampling::new().temperature(3.0).penalties(0.5, 0.5).seed(7);
    let generation = Generation::new().sampling(sampling).ignore_eos(true);
    let whole = follow(&mut plain(&generation), &[97; 20]);
    let mut resumed = plain(&generation);
    for &token in &whole.tokens[..10] {
        resumed.accept(token).unwrap();
    }
    assert_eq!(follow(&mut resumed, &[97; 10]).tokens, whole.tokens[10..]);
}

#[cfg(feature = "grammar")]
#[test]
fn a_grammar_overrules_the_logits_and_forces_tokens_up_to_the_limit() {
    let (dir, shape) = (tempfile::tempdir().unwrap(), Shape::Tiny);
    synth::write(dir.path(), &shape.config(), &shape.settings(), 1).unwrap();
    let model = crate::Model::open(&dir, &crate::Options::default().threads(1)).unwrap();
    let grammar = crate::Grammars::new(&model).unwrap().lark(r#"start: "maybe" | "no""#).unwrap();
    let start = |generation: &Generation| {
        ReplyInProgress::new(&model, generation).unwrap().constraint(grammar.clone())
    };
    for (mut reply, text, finish) in [
        (start(&Generation::new()), "maybe", Some(Finish::StopId)),
        (start(&Generation::new().max_tokens(3)), "may", Some(Finish::MaxTokens)),
        (start(&Generation::new().stop_text("y")), "ma", Some(Finish::StopText)),
        (start(&Generation::new()).logprobs(0), "m", None),
    ] {
        let mut received = Received::default();
        received.add(reply.sample(&logits_for(b'x'.into())).unwrap());
        reply.accept_forced(|delta| received.add(delta)).unwrap();
        assert_eq!((&*received.text(), reply.finish_reason()), (text, finish));
    }
    let refusal = start(&Generation::new()).accept(b'x'.into()).map(drop);
    assert!(matches!(refusal, Err(crate::Error::Grammar { .. })));
}
