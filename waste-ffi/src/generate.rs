//! Runs the model on a prompt, and generates a reply.

use std::ffi::{c_int, c_void};
use std::time::Instant;

use waste_model::{
    Constraint, ContextAdvice, Distribution, Error, Finish, Generation, Grammars, ReplyInProgress,
    Sampling,
};

use crate::boundary::{self, Out, guard, required};
use crate::context::CONSTRAINT_BYTES;
use crate::status::{Result, c_string};
use crate::{waste_ctx, waste_gen_params, waste_status, waste_token_cb, waste_token_info};

/// What `waste_gen_params` asks for, with its pointers followed.
struct Request<'a> {
    params: waste_gen_params,
    grammar: Option<&'a [u8]>,
    stops: &'a [u32],
}

impl waste_ctx {
    /// Runs `work`, and keeps the cause of its failure for `waste_error_detail`.
    fn with_detail(&mut self, work: impl FnOnce(&mut Self) -> Result) -> Result {
        self.detail = None;
        work(self).inspect_err(|failure| self.detail = Some(failure.detail.clone()))
    }

    /// The default parameters, with the model's own sampling.
    fn gen_params(&self) -> waste_gen_params {
        let Sampling { temperature, top_p, top_k, .. } = self.model.sampling();
        waste_gen_params {
            temperature,
            top_p,
            top_k: top_k as c_int,
            ..waste_gen_params::default()
        }
    }

    fn room(&self) -> usize {
        self.session.room() - self.pending.len()
    }

    /// Appends a prompt that leaves at least `spare` positions, or fails and changes nothing.
    fn append(&mut self, prompt: &[u32], spare: usize) -> Result {
        if prompt.is_empty() {
            return Err(Error::EmptyPrompt.into());
        } else if prompt.len() + spare > self.room() {
            let (needed, room) = (prompt.len() + spare, self.room());
            let advice = match self.model.context_advice(self.model.plan().ctx - room + needed) {
                ContextAdvice::Budget { bytes, .. } => {
                    format!("a ram_budget_bytes of {bytes} would hold it")
                }
                advice @ ContextAdvice::TrainedLimit { .. } => advice.to_string(),
                _ => "ctx_tokens sets the context".to_owned(),
            };
            let reason =
                format!("the prompt needs {needed} positions, and {room} are left; {advice}");
            return Err(crate::status::failure(crate::WASTE_E_ARG, reason));
        }
        let seen = self.session.tokens().len();
        let uses_images = self.attach_images(seen + self.pending.len(), prompt)?;
        let pass = self.eval_pending(prompt);
        match pass {
            // This drops the images from the session again.
            Err(_) => _ = self.session.rewind(seen),
            Ok(()) if uses_images => self.images.clear(),
            Ok(()) => {}
        }
        pass
    }

    /// Runs the pending token and `more`.
    fn eval_pending(&mut self, more: &[u32]) -> Result {
        self.model.eval(&mut self.session, &[&self.pending, more].concat(), &mut self.observer)?;
        self.pending.clear();
        Ok(())
    }

    fn constraint(&mut self, grammar: Option<&[u8]>) -> Result<Option<Constraint>> {
        if grammar.is_none_or(<[u8]>::is_empty) {
            return Ok(None);
        }
        let grammars = match &mut self.grammars {
            Some(grammars) => grammars,
            none => none.insert(Grammars::new(&self.model)?.limit(CONSTRAINT_BYTES)),
        };
        Ok(Some(grammars.gbnf(boundary::text(grammar, "grammar")?)?))
    }

    fn generate(
        &mut self,
        prompt: &[u32],
        Request { params, grammar, stops }: Request,
        mut on_token: impl FnMut(&waste_token_info, &[u8]) -> c_int,
    ) -> Result {
        let sampling = (self.sampling.clone())
            .temperature(params.temperature.clamp(0.0, f32::MAX))
            .top_p(if params.top_p > 0.0 { params.top_p.min(1.0) } else { 1.0 })
            .top_k(params.top_k.max(0) as usize)
            .seed(params.seed);
        sampling.validate().map_err(Error::from)?;
        let constraint = self.constraint(grammar)?;
        let (mut started, mut before) = (Instant::now(), self.model.stats());
        self.append(prompt, 1)?;
        if params.max_tokens == 0 {
            return Ok(());
        }

        let generation = Generation::new()
            .sampling(sampling)
            .max_tokens(params.max_tokens as usize)
            .stop_ids(stops);
        let mut reply = ReplyInProgress::new(&self.model, &generation)?.room(self.room());
        reply.set_prompt(self.session.tokens());
        if let Some(constraint) = constraint {
            reply = reply.constraint(constraint);
        }
        for token_index in 0.. {
            let logits = self.session.logits().expect("a pass keeps its last logits");
            let token = reply.sample(logits)?.token.expect("sampling gives a token");
            self.pending.push(token);
            self.generated += 1;
            let cost = self.model.stats().since(&before);
            let info = waste_token_info {
                token_index,
                token: token as i32,
                logprob: Distribution::new(logits).log_probability(token as usize) as f32,
                experts_hit: cost.hits as u32,
                experts_missed: cost.misses as u32,
                bytes_read: cost.bytes_read,
                ms_total: started.elapsed().as_secs_f64() * 1e3,
                ms_io: cost.waited.as_secs_f64() * 1e3,
            };
            let piece =
                self.model.tokenizer().ok().and_then(|tokenizer| tokenizer.token_bytes(token));
            if on_token(&info, &[piece.unwrap_or_default(), &[0]].concat()) != 0 {
                return Err(Error::Cancelled.into());
            } else if reply.finish_reason().is_some() {
                break;
            }
            (started, before) = (Instant::now(), self.model.stats());
            self.model.eval(&mut self.session, &self.pending, &mut self.observer)?;
            self.pending.clear();
        }
        if reply.finish_reason() == Some(Finish::ContextFull) {
            let context = self.model.plan().ctx;
            self.detail = Some(c_string(format_args!("the context of {context} is full")));
        }
        Ok(())
    }
}

/// Sets the defaults of `waste_gen_params_init`, but with the temperature, `top_p` and `top_k` of the
/// model's `generation_config.json`, if it has one. `waste_generate` uses these for null `params`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_gen_params_for_model(
    ctx: *const waste_ctx,
    params: *mut waste_gen_params,
) -> waste_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (context, params) = unsafe { (ctx.as_ref(), Out::new(params)) };
        required(params, "params")?.set(required(context, "ctx")?.gen_params());
        Ok(())
    })
}

/// Appends a prompt to the state, and then a reply. `params` and `cb` may be null.
///
/// The callback runs on this thread, and gets the token that ends the reply too. Every token that it
/// has got is part of the state afterwards, so the next call passes only new ones. A prompt that is
/// empty, has an unknown id or leaves no room for a token gives `WASTE_E_ARG`, and changes nothing. A
/// reply that fills the context gives `WASTE_OK` and a `waste_error_detail`. A `max_tokens` of 0 only
/// appends the prompt, and a `top_p` of 0 is off. A grammar that fails in mid-reply gives
/// `WASTE_E_ARG` too, and the state keeps what came before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_generate(
    ctx: *mut waste_ctx,
    prompt: *const i32,
    n: usize,
    params: *const waste_gen_params,
    cb: waste_token_cb,
    user: *mut c_void,
) -> waste_status {
    guard(|| {
        // SAFETY: the crate's contract, which covers the pointers of `params` too.
        let (context, prompt, request) = unsafe {
            let context = required(ctx.as_mut(), "ctx")?;
            let params = params.as_ref().copied().unwrap_or_else(|| context.gen_params());
            let stops = match params.n_stop {
                0 => &[],
                count => boundary::ids(params.stop_tokens, count, "stop_tokens")?,
            };
            let request = Request { params, grammar: boundary::bytes(params.grammar), stops };
            (context, boundary::ids(prompt, n, "prompt"), request)
        };
        let on_token = |info: &waste_token_info, piece: &[u8]| {
            // SAFETY: the caller gave this function and `user` for it, and `piece` ends in NUL.
            cb.map_or(0, |callback| unsafe { callback(info, piece.as_ptr().cast(), user) })
        };
        let started = Instant::now();
        let result = context.with_detail(|context| context.generate(prompt?, request, on_token));
        context.generating += started.elapsed();
        result
    })
}

/// Appends tokens to the state, and outputs the logits that follow the last of them. The logits are
/// valid until the state next changes. Both outputs may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_eval(
    ctx: *mut waste_ctx,
    tokens: *const i32,
    n: usize,
    logits_out: *mut *const f32,
    vocab_out: *mut usize,
) -> waste_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (context, tokens, logits_out, vocab_out) = unsafe {
            (
                ctx.as_mut(),
                boundary::ids(tokens, n, "tokens"),
                Out::new(logits_out),
                Out::new(vocab_out),
            )
        };
        let context = required(context, "ctx")?;
        context.with_detail(|context| context.append(tokens?, 0))?;
        let logits = context.session.logits().expect("a pass keeps its last logits");
        logits_out.inspect(|out| out.set(logits.as_ptr()));
        vocab_out.inspect(|out| out.set(logits.len()));
        Ok(())
    })
}
