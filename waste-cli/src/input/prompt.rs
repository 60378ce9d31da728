//! Holding a prompt against the context, without keeping more of it than could fit.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use waste_model::io::format_size_down;
use waste_model::tokenizer::{Mode, Tokenizer};
use waste_model::{ContextAdvice, Loan, Model, Options, Plan};

use super::{LOOKAHEAD_BYTES, MAX_BYTES, PLANNED_BYTES, Text};
use crate::failure::{MARGIN_TOKENS, with_context};

/// A context that grows has room for this much text for each position, twice what is usual.
const POSITION_BYTES: usize = 8;
/// Reading, rendering and encoding a text hold it this many times.
const COPIES: usize = 5;

impl Text {
    /// Refuses a prompt that the tokenizer alone shows to be too long, so that no weights are loaded
    /// for it. `spare` positions must be left. Any other fault is left for opening the model to report.
    pub fn check_early(&mut self, dir: &Path, options: &Options, spare: usize) -> Result<()> {
        let plan = |options: &Options| Plan::for_container(dir, options);
        let Ok(present @ Plan { expert_cache_bytes: Some(_), .. }) = plan(options) else {
            return Ok(());
        };
        // A token has at least one byte.
        if self.rest.is_none() && self.held() + spare <= present.ctx {
            return Ok(());
        }
        let Ok(tokenizer) = Tokenizer::open(dir) else { return Ok(()) };
        let advise = |tokens| Ok(ContextAdvice::find(tokens + spare, options, plan)?);
        self.check(&tokenizer, &present, present.ctx + 1 - spare, advise)
    }

    /// Returns the whole text, unless it is far too long for the context. One that is a little too long
    /// is left for the model to refuse, with exact numbers.
    pub fn into_prompt(mut self, model: &Model) -> Result<String> {
        let (plan, advise) = (model.plan(), |tokens| Ok(model.context_advice(tokens)));
        self.check(model.tokenizer()?, plan, plan.ctx + MARGIN_TOKENS, advise)?;
        self.into_whole()
    }

    /// Reads the whole text, or fails if it has `too_many` tokens or more bytes than the plan allows.
    /// `advise` gets a number of tokens.
    pub(super) fn check(
        &mut self,
        tokenizer: &Tokenizer,
        plan: &Plan,
        too_many: usize,
        advise: impl Fn(usize) -> Result<ContextAdvice>,
    ) -> Result<()> {
        let (context, max_bytes) = (plan.ctx, max_bytes(tokenizer, plan));
        if !self.read_tokens(tokenizer, Mode::Markup, too_many, max_bytes)? {
            ensure!(
                self.rest.is_none(),
                "{}: far too long for a context of {context}, which takes {} of text; --ctx sets the \
                 context",
                self.name,
                format_size_down(max_bytes as u64),
            );
            return Ok(());
        }
        // The rest is counted a piece at a time, for as long as some budget could hold it.
        let mut tokens = 0;
        loop {
            tokenizer.encode_each(self.as_str(), Mode::Markup, |_| {
                tokens += 1;
                ControlFlow::Continue(())
            })?;
            let advice = advise(tokens)?;
            if self.rest.is_none() || !matches!(advice, ContextAdvice::Budget { .. }) {
                let far = if tokens >= context + MARGIN_TOKENS { "far " } else { "" };
                let advice = match self.rest {
                    None => with_context(advice, tokens, |tokens| advise(tokens).ok()),
                    Some(_) => advice.to_string(),
                };
                bail!(
                    "{}: {far}too long for a context of {context}, with at least {tokens} tokens; \
                     {advice}",
                    self.name,
                );
            }
            self.text.clear();
            self.read(LOOKAHEAD_BYTES)?;
        }
    }
}

/// Makes room in the budget for a prompt that is longer than every plan allows for.
pub fn borrow_for(text: &str, model: &Model) -> Loan {
    model.borrow((COPIES * text.len().saturating_sub(PLANNED_BYTES)) as u64)
}

/// Returns the length of the longest text that the plan has room for. With a context that is given, no
/// longer text could fit it.
pub fn max_bytes(tokenizer: &Tokenizer, plan: &Plan) -> usize {
    let tokens = (0..tokenizer.vocab_size() as u32).filter_map(|id| tokenizer.token_bytes(id));
    let longest = tokens.map(<[u8]>::len).max().unwrap_or(1);
    let grown = longest.min(POSITION_BYTES) * (plan.ctx - plan.floor_ctx);
    longest.saturating_mul(plan.floor_ctx).saturating_add(grown).clamp(PLANNED_BYTES, MAX_BYTES)
}
