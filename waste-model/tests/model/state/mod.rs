//! Whatever is done with a session, it goes on with the very bits of one pass over its tokens.
//!
//! This holds the families with several parts of state, or with buffers that pass between layers.

mod calibration;
mod paused;
mod samples;
#[path = "../../support/sparse_families.rs"]
pub mod sparse_families;
mod stored;

use std::ops::ControlFlow;

use tempfile::TempDir;
use waste_model::format::{ExpertFormat, Settings, Storage, Trellis, synth};
use waste_model::{
    Drafter, Error, KvBits, Model, Observer, Options, Precision, Progress, Segment, Session,
};

use crate::support::{Record, distance, record};

/// The length of the text.
const TOKENS: usize = 52;
/// So many further tokens finish a block of every kind, and so use all that a session holds.
const NEXT: usize = 9;
/// A position in the middle of a block of every kind, by which every indexer has had to choose.
const MIDDLE: usize = 21;

/// A model of one family, and what it gives for the text in one pass.
struct Case {
    dir: TempDir,
    model: Model,
    ids: Vec<u32>,
    whole: Record,
    /// A session that has seen the first [`MIDDLE`] tokens.
    middle: Session,
}

fn fast() -> Options {
    Options::default().context(70).threads(1)
}

fn exact() -> Options {
    fast().precision(Precision::Exact)
}

/// Tokens that are not the text's.
fn others(count: u32) -> Vec<u32> {
    (0..count).map(|i| i * 29 % 251 + 3).collect()
}

/// Cancels a pass after this many layers.
struct CancelAfter(usize);

impl Observer for CancelAfter {
    fn progress(&mut self, _: Progress) -> ControlFlow<()> {
        self.0 = self.0.checked_sub(1).map_or(ControlFlow::Break(()), ControlFlow::Continue)?;
        ControlFlow::Continue(())
    }
}

impl Case {
    fn new(config: &serde_json::Value, bits: KvBits) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let settings = Settings::default().with_trunk(Storage::Q4G).with_small_tensor(512);
        let settings = settings.with_experts(ExpertFormat::Trellis(Trellis::T3));
        synth::write(&dir, config, &settings, 1).unwrap();
        let model = Model::open(&dir, &exact().kv_bits(bits)).unwrap();
        let mut ids: Vec<u32> = (0..TOKENS as u32).map(|i| (i * i * 7 + i * 13) % 256).collect();
        // An end of text cuts some n-grams short.
        ids[MIDDLE - 1] = 1;
        let whole = record(&model, &mut model.session().unwrap(), &ids);
        let mut middle = model.session().unwrap();
        model.eval(&mut middle, &ids[..MIDDLE], &mut ()).unwrap();
        Self { dir, model, ids, whole, middle }
    }

    fn layers(&self) -> usize {
        self.model.manifest().model().layers.len()
    }

    fn middle(&self) -> Session {
        self.middle.try_clone().unwrap()
    }

    /// The logits after the first `len` tokens.
    fn logits(&self, len: usize) -> &[f32] {
        self.whole.logits.chunks(self.whole.logits.len() / TOKENS).nth(len - 1).unwrap()
    }

    /// Checks that `session` has seen the first `len` tokens, and that nothing else has left a trace.
    #[track_caller]
    fn assert_holds(&self, session: &mut Session, len: usize) {
        assert_eq!(session.tokens(), &self.ids[..len]);
        let found = record(&self.model, session, &self.ids[len..len + NEXT]).logits;
        let expected = (len + 1..=len + NEXT).flat_map(|len| self.logits(len));
        assert!(found.iter().eq(expected), "after {len} tokens");
    }

    fn calls_of_any_length_share_passes(&self) {
        let [mut a, mut b] = [self.model.session().unwrap(), self.middle()];
        let other = others(TOKENS as u32);
        let mut done = 0;
        for (step, count) in [1, 1, 1, 2, 7, 18, 1, 1, 3].into_iter().enumerate() {
            let ours = Segment::new(&mut a, &self.ids[done..done + count]);
            let mut segments = [ours, Segment::new(&mut b, &other[done..done + 1 + step % 4])];
            segments.rotate_left(step % 2);
            self.model.forward(&mut segments, &mut ()).unwrap();
            done += count;
            assert!(a.logits() == Some(self.logits(done)), "after {done} tokens");
        }
    }

    fn a_clone_is_on_its_own(&self) {
        let mut original = self.middle();
        let mut copy = original.try_clone().unwrap();
        self.model.eval(&mut original, &others(3), &mut ()).unwrap();
        self.assert_holds(&mut copy, MIDDLE);
        original.reset();
        self.assert_holds(&mut original, 0);
    }

    fn a_session_rewinds_if_the_plan_says_so(&self) {
        let mut session = self.middle();
        let has_rewound = session.rewind(13);
        assert_eq!(has_rewound, self.model.plan().recurrent_bytes == 0);
        self.assert_holds(&mut session, if has_rewound { 13 } else { MIDDLE });
    }

    fn a_cancelled_call_leaves_no_trace(&self) {
        // The long call overwrites every window.
        let short = (1..self.layers()).map(|layers| (4, layers));
        for (count, layers) in short.chain([(30, self.layers() - 1)]) {
            let mut session = self.middle();
            let outcome = self.model.eval(&mut session, &others(count), &mut CancelAfter(layers));
            assert!(matches!(outcome, Err(Error::Cancelled)));
            if count == 30 {
                self.assert_holds(&mut session.try_clone().unwrap(), MIDDLE);
                self.assert_holds(&mut self.through_file(&session), MIDDLE);
            }
            self.assert_holds(&mut session, MIDDLE);
        }
    }

    fn a_paused_pass_outlasts_other_passes(&self) {
        let [mut a, mut b] = [self.model.session().unwrap(), self.middle()];
        let (first, second) = (&self.ids[..3], &self.ids[MIDDLE..MIDDLE + 6]);
        for layer in 1..=self.layers() {
            let segments = [Segment::new(&mut a, first), Segment::new(&mut b, second)];
            let mut segments = segments.map(|segment| segment.pausable(true));
            segments.rotate_left(layer % 2);
            let outcome = self.model.forward(&mut segments, &mut CancelAfter(1));
            assert_eq!(outcome.is_ok(), layer == self.layers());
            assert_eq!(b.paused(), outcome.is_err().then_some((second, layer)));
            // This overwrites whatever the pass has not set aside.
            self.model.eval(&mut self.middle(), &others(9), &mut ()).unwrap();
        }
        for (session, len) in [(&mut a, 3), (&mut b, MIDDLE + 6)] {
            assert!(session.logits() == Some(self.logits(len)));
            self.assert_holds(session, len);
        }
    }

    /// Drafts of four tokens start at each place in a block of four, and go wrong after each count.
    fn a_draft_can_go_wrong_anywhere(&self) {
        for (start, right) in (MIDDLE..MIDDLE + 4).flat_map(|at| (1..4).map(move |n| (at, n))) {
            // A drafter guesses only once it has timed a plain step.
            let (mut drafter, mut session) = (Drafter::new(&self.model).unwrap(), self.middle());
            drafter.propose(&self.ids[..1], 1);
            let mut scrap = self.model.session().unwrap();
            drafter.step(&self.model, &mut scrap, &mut (), |_| None).unwrap();
            if start > MIDDLE {
                self.model.eval(&mut session, &self.ids[MIDDLE..start], &mut ()).unwrap();
            }

            // The guesses are what followed an earlier occurrence of a long lead.
            let lead = [&others(30), &self.ids[start..=start]].concat();
            let guesses = [&self.ids[start + 1..start + right], &[260, 261, 262]].concat();
            drafter.propose(&[&lead[..], &guesses, &lead].concat(), 4);
            let (mut len, mut routes) = (start, Record::default());
            let choose = |logits: &[f32]| {
                len += 1;
                assert!(logits == self.logits(len), "{right} right from {start}");
                Some(self.ids[len])
            };
            drafter.step(&self.model, &mut session, &mut routes, choose).unwrap();
            assert_eq!(routes.routes.last().unwrap()[0], start + 3, "the draft has four tokens");
            self.assert_holds(&mut session, start + right);
        }
    }

    fn placement_changes_no_bit(&self) {
        let roomy = Model::open(&self.dir, &fast()).unwrap();
        let tight = fast().threads(3).lookahead(0).stream_trunk(true);
        let floor = waste_model::Plan::for_container(&self.dir, &tight).unwrap();
        let tight = Model::open(&self.dir, &tight.budget(floor.streaming_floor_bytes)).unwrap();
        assert!(tight.plan().streamed_bytes > 0);
        let [a, b] = [&roomy, &tight].map(|model| {
            let mut session = model.session().unwrap();
            // A checkpoint cuts the work of some layers.
            if model.plan().streamed_bytes > 0 {
                [5, 23].into_iter().for_each(|position| session.checkpoint_at(position).unwrap());
            }
            [0..21, 21..22, 22..27].map(|call| record(model, &mut session, &self.ids[call]))
        });
        assert!(a == b);

        // The fast kernels round the trunk's inputs, which changes the choices of some tokens.
        let found = a.iter().flat_map(|call| call.logits.chunks(self.logits(1).len()));
        let is_close = |&(found, len): &(&[f32], usize)| {
            let exact = self.logits(len);
            distance(found, exact) < 0.05 * distance(exact, &vec![0.0; exact.len()])
        };
        let close = found.zip(1..).filter(is_close).count();
        assert!(close > 27 / 3, "only {close} tokens are close to the exact results");
    }
}

fn check(family: &str) {
    let case = Case::new(&sparse_families::config(family), KvBits::F32);
    case.calls_of_any_length_share_passes();
    case.a_clone_is_on_its_own();
    case.a_session_rewinds_if_the_plan_says_so();
    case.a_cancelled_call_leaves_no_trace();
    case.a_paused_pass_outlasts_other_passes();
    case.a_stored_pause_goes_on_with_its_checkpoints();
    case.a_stored_pause_is_refused_only_for_impossible_choices();
    case.a_draft_can_go_wrong_anywhere();
    case.placement_changes_no_bit();
    case.a_file_fits_any_context_and_the_plan();
    case.a_damaged_file_is_an_error();
    case.a_prompt_goes_on_from_each_checkpoint();
    case.calibration_sees_what_a_pass_does();
}

/// Between them, these families have every part whose rows are rounded.
#[test]
fn narrow_caches_keep_their_bits_through_all_that_is_done_with_a_session() {
    for (family, bits) in [("qwen4_exp", KvBits::F16), ("deepseek_v41", KvBits::I8)] {
        let case = Case::new(&sparse_families::config(family), bits);
        case.calls_of_any_length_share_passes();
        case.a_clone_is_on_its_own();
        case.a_cancelled_call_leaves_no_trace();
        case.a_draft_can_go_wrong_anywhere();
        case.a_prompt_goes_on_from_each_checkpoint();
        case.a_stored_pause_goes_on_with_its_checkpoints();
    }
}

/// The server and the prefix cache take the plan's word for whether a session can rewind.
#[test]
fn blocks_and_convolutions_of_one_position_leave_a_session_free_to_rewind() {
    let mut config = sparse_families::config("qwen4_exp");
    let text = &mut config["text_config"];
    text["layer_types"] = ["full_attention"; 3].into();
    (text["indexer_compress_ratio"], text["ple_conv_kernel_size"]) = (1.into(), 1.into());
    let case = Case::new(&config, KvBits::F32);
    assert_eq!(case.model.plan().recurrent_bytes, 0);
    case.a_session_rewinds_if_the_plan_says_so();
    case.a_prompt_goes_on_from_each_checkpoint();
}

macro_rules! families {
    ($($name:ident),*) => {
        const _: () = assert!([$(stringify!($name)),*].len() == sparse_families::NAMES.len());
        $(
            #[test]
            fn $name() {
                check(stringify!($name));
            }
        )*
    };
}

families!(deepseek_v32, glm_moe_dsa, kimi_k31, glm5_next, qwen4_exp, deepseek_v4, deepseek_v41);
