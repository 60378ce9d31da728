//! The functions' contracts, called as C calls them.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "each call keeps the contract")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::offset_of;
use std::path::Path;
use std::ptr::{null, null_mut};

use tempfile::TempDir;
use waste::*;
use waste_model::testing;

const VOCAB: usize = 320;
const PAD: i32 = 318;

fn c(path: impl AsRef<Path>) -> CString {
    CString::new(path.as_ref().to_str().unwrap()).unwrap()
}

fn string(text: *const c_char) -> String {
    unsafe { CStr::from_ptr(text) }.to_str().unwrap().into()
}

struct Context(*mut waste_ctx, TempDir);

/// What a callback has got, and after how many tokens it stops.
#[derive(Default)]
struct Heard {
    infos: Vec<waste_token_info>,
    text: Vec<u8>,
    patience: usize,
}

unsafe extern "C" fn hear(
    info: *const waste_token_info,
    piece: *const c_char,
    user: *mut c_void,
) -> c_int {
    let heard = unsafe { &mut *user.cast::<Heard>() };
    heard.infos.push(unsafe { *info });
    heard.text.extend(unsafe { CStr::from_ptr(piece) }.to_bytes());
    (heard.infos.len() == heard.patience).into()
}

impl Context {
    fn open(ctx_tokens: u32, vision: c_int) -> Self {
        let (dir, mut ctx) = (testing::vision_container(), null_mut());
        let cfg = waste_cfg { ctx_tokens, vision, n_threads: 1, ..waste_cfg::default() };
        assert_eq!(unsafe { waste_open(c(&dir).as_ptr(), &cfg, &mut ctx) }, WASTE_OK);
        Self(ctx, dir)
    }

    fn generate(
        &self,
        prompt: &[i32],
        params: &waste_gen_params,
        patience: usize,
    ) -> (waste_status, Heard) {
        let mut heard = Heard { patience, ..Heard::default() };
        let user = (&raw mut heard).cast();
        (
            unsafe {
                waste_generate(self.0, prompt.as_ptr(), prompt.len(), params, Some(hear), user)
            },
            heard,
        )
    }

    fn eval(&self, tokens: &[i32]) -> Result<Vec<f32>, waste_status> {
        let (mut logits, mut vocab) = (null(), 0);
        match unsafe { waste_eval(self.0, tokens.as_ptr(), tokens.len(), &mut logits, &mut vocab) }
        {
            WASTE_OK => Ok(unsafe { std::slice::from_raw_parts(logits, vocab) }.to_vec()),
            status => Err(status),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        unsafe { waste_close(self.0) }
    }
}

fn tokens(heard: &Heard) -> Vec<i32> {
    heard.infos.iter().map(|info| info.token).collect()
}

fn up_to(max_tokens: u32) -> waste_gen_params {
    waste_gen_params { max_tokens, temperature: 2.0, ..waste_gen_params::default() }
}

/// The ids that `call` writes to a buffer of `cap`, or its status and the number that it asks for.
fn ids(
    cap: usize,
    call: impl FnOnce(*mut i32, usize, *mut usize) -> waste_status,
) -> Result<Vec<i32>, (waste_status, usize)> {
    let (mut out, mut count) = (vec![0; cap], 0);
    match call(out.as_mut_ptr(), cap, &mut count) {
        WASTE_OK => Ok(out[..count].to_vec()),
        status => Err((status, count)),
    }
}

#[test]
fn the_structs_have_the_c_engine_s_layouts() {
    let sizes = [size_of::<waste_memplan>(), size_of::<waste_cfg>(), size_of::<waste_gen_params>()];
    let more =
        [size_of::<waste_token_info>(), size_of::<waste_model_info>(), size_of::<waste_stats>()];
    assert_eq!([sizes, more], [[64, 56, 56], [48, 56, 56]]);
    let offsets = [
        offset_of!(waste_cfg, cpu_list),
        offset_of!(waste_cfg, vision),
        offset_of!(waste_cfg, exclusive_open),
        offset_of!(waste_gen_params, seed),
        offset_of!(waste_gen_params, grammar),
        offset_of!(waste_token_info, bytes_read),
        offset_of!(waste_model_info, arch),
        offset_of!(waste_stats, direct_io),
        offset_of!(waste_memplan, vision_bytes),
    ];
    assert_eq!(offsets, [16, 32, 48, 16, 32, 24, 40, 48, 48]);
}

#[test]
fn opening_fails_with_the_right_status_and_the_cause() {
    let (dir, mut plan) = (testing::vision_container(), waste_memplan::default());
    let open = |path: &Path, cfg: waste_cfg| {
        let mut ctx = std::ptr::dangling_mut();
        let status = unsafe { waste_open(c(path).as_ptr(), &cfg, &mut ctx) };
        assert_eq!(ctx.is_null(), status != WASTE_OK);
        unsafe { waste_close(ctx) };
        status
    };
    assert_eq!(unsafe { waste_plan_memory(c(&dir).as_ptr(), 0, &mut plan) }, WASTE_OK);
    let budget = |ram_budget_bytes| waste_cfg { ram_budget_bytes, ..waste_cfg::default() };
    assert_eq!(
        [plan.floor_bytes, plan.floor_bytes - 1].map(|b| open(dir.path(), budget(b))),
        [WASTE_OK, WASTE_E_RAM_BUDGET]
    );
    assert_eq!(open(dir.path(), waste_cfg { cpu_list: c"3-1".as_ptr(), ..budget(0) }), WASTE_E_ARG);
    assert_eq!(open(&dir.path().join("absent"), budget(0)), WASTE_E_IO);
    assert_eq!(open(&dir.path().join("trunk.bin"), budget(0)), WASTE_E_IO);
    std::fs::remove_file(dir.path().join("manifest.json")).unwrap();
    assert_eq!(open(dir.path(), budget(0)), WASTE_E_IO);
    std::fs::write(dir.path().join("manifest.json"), "{").unwrap();
    assert_eq!(open(dir.path(), budget(0)), WASTE_E_FORMAT);
    assert!(string(waste_last_error()).contains("manifest.json"));
    assert_eq!(
        unsafe { [waste_open(null(), null(), &mut null_mut()), waste_save_usage(null_mut())] },
        [WASTE_E_ARG; 2]
    );
    assert_eq!(
        [-8, 1].map(|s| string(waste_strerror(s))),
        ["container is already open in another process", "unknown error"]
    );
}

#[test]
fn text_goes_to_tokens_and_back() {
    let context = Context::open(0, 0);
    let text = c"a<|sep|>\xc3".as_ptr();
    let plain =
        |cap| ids(cap, |out, cap, n| unsafe { waste_tokenize(context.0, text, 0, out, cap, n) });
    assert_eq!((plain(9).unwrap().len(), plain(8)), (9, Err((WASTE_E_ARG, 9))));
    let markup =
        ids(9, |out, cap, n| unsafe { waste_tokenize_markup(context.0, text, 1, out, cap, n) });
    assert_eq!(markup.unwrap(), [310, 97, 315, 0xc3]);

    let (mut out, mut len) = ([1; 3], 0);
    for (cap, expected) in [(2, (WASTE_E_ARG, [0, 1, 1])), (3, (WASTE_OK, [72, 105, 0]))] {
        let status = unsafe {
            waste_detokenize(context.0, [72, -5, 105].as_ptr(), 3, out.as_mut_ptr(), cap, &mut len)
        };
        assert_eq!(((status, out), len), (expected, 2));
    }
}

#[test]
fn every_token_of_a_reply_is_scored_and_becomes_state() {
    let [context, twin] = [0; 2].map(|_| Context::open(0, 0));
    let (status, heard) = context.generate(&[1, 2], &up_to(9), 3);
    assert_eq!((status, heard.infos[2].token_index), (WASTE_E_CANCELLED, 2));
    let logits = twin.eval(&[1, 2]).unwrap();
    let sum: f32 = logits.iter().map(|logit| logit.exp()).sum();
    let first = heard.infos[0];
    assert!(
        (logits[first.token as usize] - sum.ln() - first.logprob).abs() < 1e-4
            && logits.len() == VOCAB
    );
    assert!(first.experts_missed > 0 && first.bytes_read > 0);

    tokens(&heard)[..2].iter().for_each(|&token| _ = twin.eval(&[token]).unwrap());
    assert_eq!(context.eval(&[7]), twin.eval(&[heard.infos[2].token, 7]));
    unsafe { waste_state_reset(context.0) };
    let stop = waste_gen_params { stop_tokens: &heard.infos[1].token, n_stop: 1, ..up_to(9) };
    let (status, again) = context.generate(&[1, 2], &stop, 0);
    assert_eq!((status, &tokens(&again)[..]), (WASTE_OK, &tokens(&heard)[..2]));
    let mut stats = waste_stats::default();
    assert_eq!(
        (unsafe { waste_get_stats(context.0, &mut stats) }, stats.tokens_generated),
        (WASTE_OK, 5)
    );
}

#[test]
fn a_context_of_0_grows_further_at_a_narrower_width_and_the_default_does_not() {
    let dir = testing::vision_container();
    let longest = |ctx_tokens, kv_bits| {
        let cfg = waste_cfg { ctx_tokens, ram_budget_bytes: 80 << 20, ..waste_cfg::default() };
        let (cfg, mut ctx) = (waste_cfg { n_threads: 1, ..cfg }, null_mut());
        let mut info = std::mem::MaybeUninit::<waste_model_info>::uninit();
        unsafe {
            let status = waste_open_with_kv_bits(c(&dir).as_ptr(), &cfg, kv_bits, &mut ctx);
            (status == WASTE_OK).then(|| {
                assert_eq!(waste_model_get_info(ctx, info.as_mut_ptr()), WASTE_OK);
                waste_close(ctx);
                info.assume_init().ctx_max
            })
        }
    };
    let lengths = [(4096, 0), (0, 32), (0, 0), (0, 8)].map(|(ctx, bits)| longest(ctx, bits));
    assert!(lengths[0] == Some(4096) && lengths.is_sorted_by(|a, b| a < b), "{lengths:?}");
    assert!(longest(0, 7).is_none() && string(waste_last_error()).contains("kv_bits is 7"));
}

#[test]
fn a_context_names_the_gpu_that_it_was_asked_to_use() {
    let open = |gpu: &str, budget| {
        let dir = testing::vision_container();
        let (gpu, mut ctx) = (CString::new(gpu).unwrap(), null_mut());
        let status = unsafe {
            waste_open_with_gpu(c(&dir).as_ptr(), null(), 0, gpu.as_ptr(), budget, &mut ctx)
        };
        (status == WASTE_OK).then(|| Context(ctx, dir))
    };
    assert!(unsafe { waste_gpu_name(open("off", 0).unwrap().0) }.is_null());
    assert!(open("no such device", 0).is_none() && string(waste_last_error()).contains("gpu"));
    let Some(name) = testing::gpu_name(std::env::var("WASTE_TEST_GPU").ok()) else { return };
    let context = open(&name, 0).unwrap();
    assert!(string(unsafe { waste_gpu_name(context.0) }).contains(&name));
    assert!(open(&name, 1).is_none() && string(waste_last_error()).contains("gpu_budget"));
}

#[test]
fn a_bad_or_cancelled_prompt_changes_nothing_and_a_full_context_is_noted() {
    unsafe extern "C" fn halfway(done: u64, total: u64, _: *mut c_void) -> c_int {
        (2 * done >= total).into()
    }
    let context = Context::open(6, 0);
    for prompt in [&[][..], &[-1], &[VOCAB as i32], &[1; 6]] {
        assert_eq!(context.generate(prompt, &up_to(9), 0).0, WASTE_E_ARG);
    }
    unsafe { waste_set_progress(context.0, Some(halfway), null_mut()) };
    assert_eq!(context.eval(&[1, 2]), Err(WASTE_E_CANCELLED));
    unsafe { waste_set_progress(context.0, None, null_mut()) };

    let (status, heard) = context.generate(&[1, 2], &up_to(9), 0);
    assert_eq!((status, heard.infos.len()), (WASTE_OK, 4));
    assert!(string(unsafe { waste_error_detail(context.0) }).contains("full"));
    unsafe { waste_state_reset(context.0) };
    assert!(context.eval(&[1; 6]).is_ok() && unsafe { waste_error_detail(context.0) }.is_null());
}

#[test]
fn a_reply_follows_its_grammar_to_the_end() {
    let context = Context::open(0, 0);
    let with = |grammar: &CStr| waste_gen_params { grammar: grammar.as_ptr(), ..up_to(99) };
    assert_eq!(context.generate(&[1], &with(c"root ::= ("), 0).0, WASTE_E_ARG);
    let (status, heard) = context.generate(&[1], &with(c"root ::= [0-9]{3} \"!\""), 0);
    assert!(status == WASTE_OK && heard.text[..3].iter().all(u8::is_ascii_digit));
    assert_eq!(&heard.text[3..], b"!<|end_of_msg|>");
}

#[test]
fn a_deep_grammar_needs_no_large_stack_and_a_vast_one_is_refused() {
    let grammar = |rule: fn(usize) -> String| {
        let rules: String = (0..400).map(|n| format!("r{n} ::= {}\n", rule(n + 1))).collect();
        CString::new(format!("root ::= r0\n{rules}r400 ::= [a-z]")).unwrap()
    };
    let check = move || {
        let context = Context::open(0, 0);
        let status = |grammar: CString| {
            let params = waste_gen_params { grammar: grammar.as_ptr(), ..up_to(2) };
            context.generate(&[1], &params, 0).0
        };
        assert_eq!(status(grammar(|next| format!("[a-z] r{next}"))), WASTE_OK);
        assert_eq!(status(grammar(|next| format!("r{next} r{next}"))), WASTE_E_ARG);
        assert!(string(unsafe { waste_error_detail(context.0) }).contains("limit of 16.0 MiB"));
    };
    std::thread::Builder::new().stack_size(512 << 10).spawn(check).unwrap().join().unwrap();
}

#[test]
fn a_saved_state_goes_on_in_another_context() {
    let [context, other] = [0; 2].map(|_| Context::open(0, 0));
    let [file, absent, wrong] =
        ["state", "absent", "chat.json"].map(|name| c(context.1.path().join(name)));
    context.generate(&[1, 2, 3], &up_to(4), 0);
    assert_eq!(unsafe { waste_state_save(context.0, file.as_ptr()) }, WASTE_OK);
    let loads =
        [file, absent, wrong].map(|path| unsafe { waste_state_load(other.0, path.as_ptr()) });
    assert_eq!(
        (loads, context.eval(&[5])),
        ([WASTE_OK, WASTE_E_IO, WASTE_E_FORMAT], other.eval(&[5]))
    );
}

#[test]
fn queued_images_take_their_placeholders_once() {
    let (context, file) = (Context::open(0, 1), testing::bitmap([50, 20], 1));
    let path = context.1.path().join("picture");
    std::fs::write(&path, &file).unwrap();
    let (mut w, mut h, mut rows) = (0, 0, 0);
    assert_eq!(
        (unsafe { waste_image_dimensions(c(&path).as_ptr(), &mut w, &mut h) }, w, h),
        (WASTE_OK, 50, 20)
    );
    assert_eq!(
        unsafe { waste_image_add(Context::open(0, 0).0, c(&path).as_ptr(), null_mut()) },
        WASTE_E_UNSUPPORTED
    );
    let add = |file: &[u8]| unsafe {
        waste_image_add_memory(context.0, file.as_ptr().cast(), file.len(), null_mut())
    };
    let expand = |tokens: &[i32]| {
        ids(9, |out, cap, n| unsafe {
            waste_image_expand(context.0, tokens.as_ptr(), tokens.len(), out, cap, n)
        })
    };
    assert_eq!((add(&file[..30]), expand(&[PAD]).unwrap_err().0), (WASTE_E_IO, WASTE_E_ARG));
    assert_eq!(
        (unsafe { waste_image_add(context.0, c(&path).as_ptr(), &mut rows) }, rows),
        (WASTE_OK, 2)
    );

    let prompt = expand(&[1, PAD, 2]).unwrap();
    assert_eq!(
        (&prompt[..], context.eval(&[1, PAD, 2])),
        (&[1, PAD, PAD, 2][..], Err(WASTE_E_ARG))
    );
    let [seeing, blind, again] = [false, false, true].map(|adds| {
        assert!(!adds || add(&file) == WASTE_OK);
        unsafe { waste_state_reset(context.0) };
        context.eval(&prompt).unwrap()
    });
    assert!(seeing == again && seeing != blind);

    add(&file);
    let request = cr#"{"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "<|media_pad|>"}]}]}"#;
    let chat = ids(999, |out, cap, n| unsafe {
        waste_chat_render(context.0, request.as_ptr(), out, cap, n)
    });
    assert_eq!(chat.unwrap().iter().filter(|&&id| id == PAD).count(), 2);
}

#[test]
fn null_parameters_are_the_model_s_defaults() {
    let open = || {
        let (dir, mut ctx) = (testing::vision_container(), null_mut());
        let config = r#"{"temperature": 2, "top_k": 50}"#;
        std::fs::write(dir.path().join("generation_config.json"), config).unwrap();
        let cfg = waste_cfg { ctx_tokens: 12, n_threads: 1, ..waste_cfg::default() };
        assert_eq!(unsafe { waste_open(c(&dir).as_ptr(), &cfg, &mut ctx) }, WASTE_OK);
        Context(ctx, dir)
    };
    let (context, mut params) = (open(), waste_gen_params::default());
    assert_eq!(unsafe { waste_gen_params_for_model(null(), &mut params) }, WASTE_E_ARG);
    assert_eq!(unsafe { waste_gen_params_for_model(context.0, &mut params) }, WASTE_OK);
    assert_eq!((params.temperature, params.top_p, params.top_k), (2.0, 1.0, 50));

    let mut heard = Heard::default();
    let user = (&raw mut heard).cast();
    assert_eq!(unsafe { waste_generate(context.0, &1, 1, null(), Some(hear), user) }, WASTE_OK);
    assert_eq!(tokens(&heard), tokens(&open().generate(&[1], &params, 0).1));
    assert_ne!(tokens(&heard), tokens(&open().generate(&[1], &waste_gen_params::default(), 0).1));
}

#[test]
fn further_sampling_holds_until_it_is_turned_off() {
    let (dir, mut ctx) = (testing::vision_container(), null_mut());
    std::fs::write(dir.path().join("generation_config.json"), r#"{"min_p": 1}"#).unwrap();
    let cfg = waste_cfg { ctx_tokens: 12, n_threads: 1, ..waste_cfg::default() };
    assert_eq!(unsafe { waste_open(c(&dir).as_ptr(), &cfg, &mut ctx) }, WASTE_OK);
    let context = Context(ctx, dir);
    let reply = |temperature, sampling: *const waste_sampling| {
        unsafe { waste_state_reset(ctx) };
        assert_eq!(unsafe { waste_set_sampling(ctx, sampling) }, WASTE_OK);
        let params = waste_gen_params { temperature, ..waste_gen_params::default() };
        tokens(&context.generate(&[1], &params, 0).1)
    };
    let mut sampling: waste_sampling = unsafe { std::mem::zeroed() };
    assert_eq!(unsafe { waste_set_sampling(ctx, &sampling) }, WASTE_E_ARG);
    assert_eq!(unsafe { waste_sampling_for_model(ctx, &mut sampling) }, WASTE_OK);
    let greedy = reply(0.0, null());
    assert_eq!(reply(2.0, &sampling), greedy);
    assert_ne!(reply(2.0, null()), greedy);
    // A penalty below 1 rewards the tokens so far, so the reply cannot be the same.
    assert_ne!(reply(0.0, &waste_sampling { repeat_penalty: 1e-3, ..sampling }), greedy);
}
