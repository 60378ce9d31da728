//! Turns text and chat requests into tokens, and tokens into text.

use std::ffi::{c_char, c_int};
use std::path::Path;

use waste_model::Image;
use waste_model::format::parse_json;
use waste_model::tokenizer::{Mode, Request};

use crate::boundary::{self, Out, fill, guard, required};
use crate::status::{Result, failure};
use crate::{WASTE_E_ARG, waste_ctx, waste_status};

fn encode(
    context: Option<&waste_ctx>,
    text: Option<&[u8]>,
    add_bos: c_int,
    mode: Mode,
) -> Result<Vec<u32>> {
    let (tokenizer, bytes) =
        (required(context, "ctx")?.model.tokenizer()?, required(text, "text")?);
    let mut ids = Vec::from_iter(tokenizer.bos_id().filter(|_| add_bos != 0));
    // Bytes that are not UTF-8, as in a text cut inside a character, each get their own token.
    let byte_token = |byte: &u8| {
        (0..tokenizer.vocab_size() as u32).find(|&id| tokenizer.token_bytes(id) == Some(&[*byte]))
    };
    for chunk in bytes.utf8_chunks() {
        ids.extend(tokenizer.encode(chunk.valid(), mode)?);
        let spelled: Option<Vec<_>> = chunk.invalid().iter().map(byte_token).collect();
        ids.extend(spelled.ok_or_else(|| failure(WASTE_E_ARG, "text is not UTF-8"))?);
    }
    Ok(ids)
}

/// Encodes a text in which the names of control tokens stay text. If `cap` is too small it gives
/// `WASTE_E_ARG`, with the number needed in `*n_out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_tokenize(
    ctx: *mut waste_ctx,
    text: *const c_char,
    add_bos: c_int,
    out_tokens: *mut i32,
    cap: usize,
    n_out: *mut usize,
) -> waste_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        fill(
            &encode(ctx.as_ref(), boundary::bytes(text), add_bos, Mode::Text)?,
            out_tokens.cast(),
            cap,
            n_out,
        )
    })
}

/// Like `waste_tokenize`, but the names of control tokens become those tokens. Never pass it a
/// user's text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_tokenize_markup(
    ctx: *mut waste_ctx,
    text: *const c_char,
    add_bos: c_int,
    out_tokens: *mut i32,
    cap: usize,
    n_out: *mut usize,
) -> waste_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        fill(
            &encode(ctx.as_ref(), boundary::bytes(text), add_bos, Mode::Markup)?,
            out_tokens.cast(),
            cap,
            n_out,
        )
    })
}

/// Writes the tokens' bytes and a NUL, which `*n_out` leaves out. Unknown ids add nothing. If `cap`
/// is too small it gives `WASTE_E_ARG`, an empty string, and the length needed in `*n_out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_detokenize(
    ctx: *mut waste_ctx,
    tokens: *const i32,
    n: usize,
    out: *mut c_char,
    cap: usize,
    n_out: *mut usize,
) -> waste_status {
    guard(|| {
        // SAFETY: the crate's contract. The buffer has a first byte if `cap` is above 0.
        let (context, ids, first, length) = unsafe {
            (
                ctx.as_ref(),
                boundary::ids(tokens, n, "tokens")?,
                Out::new(out).filter(|_| cap > 0),
                Out::new(n_out),
            )
        };
        let mut bytes = required(context, "ctx")?.model.tokenizer()?.decode_bytes(ids);
        bytes.push(0);
        first.inspect(|first| first.set(0));
        // SAFETY: the crate's contract.
        let filled = unsafe { fill(&bytes, out.cast(), cap, n_out) };
        length.inspect(|length| length.set(bytes.len() - 1));
        filled
    })
}

/// Renders a chat request in OpenAI's JSON into a prompt in the model's own format. No text of the
/// request can become a control token. Its image parts stand for the queued images, and their
/// placeholders come out already expanded.
///
/// If `cap` is too small it gives `WASTE_E_ARG`, with the number needed in `*n_out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn waste_chat_render(
    ctx: *mut waste_ctx,
    request_json: *const c_char,
    out_tokens: *mut i32,
    cap: usize,
    n_out: *mut usize,
) -> waste_status {
    // SAFETY: the crate's contract.
    let (context, request) = unsafe { (ctx.as_ref(), boundary::bytes(request_json)) };
    guard(|| {
        let waste_ctx { model, images, .. } = required(context, "ctx")?;
        let json = parse_json(required(request, "request_json")?, Path::new("request_json"));
        let json = json.map_err(|error| failure(WASTE_E_ARG, error))?;
        let prompt = model
            .tokenizer()?
            .render(&Request::new(&json).images(images.iter().map(Image::markup)))?;
        let positions: Vec<_> = images.iter().map(Image::positions).collect();
        let (ids, _) = model.expand_images(prompt.ids(), &positions)?;
        // SAFETY: the crate's contract.
        unsafe { fill(&ids, out_tokens.cast(), cap, n_out) }
    })
}
