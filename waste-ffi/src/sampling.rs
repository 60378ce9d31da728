//! The settings of sampling that `waste_gen_params`, which cannot grow, has no fields for.

use std::ffi::c_int;

use waste_model::{Error, Model, Sampling};

use crate::boundary::{Out, guard, required};
use crate::{waste_ctx, waste_status};

/// Further settings for choosing tokens. Start from `waste_sampling_for_model`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct waste_sampling {
    /// Drops the tokens that are less than this many times as likely as the likeliest. 0 is off.
    pub min_p: f32,
    /// Keeps the most typical tokens whose probability reaches this. 1 is off.
    pub typical_p: f32,
    /// Penalises the recent tokens of the state and the reply. 1 is off.
    pub repeat_penalty: f32,
    /// How many tokens count as recent. A negative number means all.
    pub repeat_last_n: c_int,
    /// If it is not 0, the model's end-of-text tokens are not chosen, unless a grammar allows no other.
    pub ignore_eos: c_int,
}

impl waste_sampling {
    pub(crate) fn to_sampling(self, model: &Model) -> Sampling {
        let sampling = Sampling::new()
            .min_p(self.min_p)
            .typical_p(self.typical_p)
            .repeat_penalty(self.repeat_penalty)
            .repeat_last_n(self.repeat_last_n.try_into().unwrap_or(usize::MAX));
        if self.ignore_eos == 0 { sampling } else { model.ban_eos(sampling) }
    }
}

/// Sets the values of the model's `generation_config.json`. Those that it lacks are off.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_sampling_for_model(
    ctx: *const waste_ctx,
    sampling: *mut waste_sampling,
) -> waste_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (context, out) = unsafe { (ctx.as_ref(), Out::new(sampling)) };
        let Sampling { min_p, typical_p, repeat_penalty, repeat_last_n, .. } =
            required(context, "ctx")?.model.sampling();
        let repeat_last_n = repeat_last_n.try_into().unwrap_or(-1);
        let sampling =
            waste_sampling { min_p, typical_p, repeat_penalty, repeat_last_n, ignore_eos: 0 };
        required(out, "sampling")?.set(sampling);
        Ok(())
    })
}

/// Makes every later `waste_generate` follow `sampling` as well as its parameters. Null turns all of
/// these settings off, as they are at first. A value out of range gives `WASTE_E_ARG`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_set_sampling(
    ctx: *mut waste_ctx,
    sampling: *const waste_sampling,
) -> waste_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (context, given) = unsafe { (required(ctx.as_mut(), "ctx")?, sampling.as_ref()) };
        let sampling = given.map(|given| given.to_sampling(&context.model)).unwrap_or_default();
        sampling.validate().map_err(Error::from)?;
        context.sampling = sampling;
        Ok(())
    })
}
