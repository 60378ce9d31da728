//! A running reply, with its session.

use std::rc::Rc;

use waste_model::vision::Picture;
use waste_model::{ImageEncoding, Logits, Model, Plan, Segment};

use super::choice::Choice;
use super::claims::MemoryClaim;
use super::progress::PrefillProgress;
use super::writers::LendableSession;

/// A prompt of up to this many tokens joins the pass of the decoding replies, which it hardly slows.
const MAX_SHORT_TOKENS: usize = 16;

/// A running reply: its tokens so far, its session, and what the scheduler knows of it.
pub(super) struct Job<'a> {
    pub id: u64,
    pub choice: Choice<'a>,
    pub session: LendableSession,
    /// The encoding of its [next image](Self::next_image), once that has begun.
    pub encoding: Option<ImageEncoding<'a>>,
    /// The position up to which the session has been given the prompt's images.
    pub attached_until: usize,
    /// The prompt tokens that it did not have to compute.
    pub cached: usize,
    pub progress: Rc<PrefillProgress>,
    /// Whether it has yet to finish its prompt.
    pub is_prefilling: bool,
    /// Set when a shared pass fails. Its members then run one by one, to find which one caused that.
    pub must_run_alone: bool,
    /// The number of the last pass that it was in.
    pub last_pass: u64,
    /// The most positions that the session held before it was this job's.
    pub inherited_positions: usize,
    /// The bytes of memory that it has been granted.
    pub granted: u64,
    /// In a batch, its share of the tokens of the next pass.
    pub allotted: Option<usize>,
    /// In a batch, the end of the prefix that it is computing for waiting prompts too.
    pub shared_end: Option<usize>,
    /// In a batch, the tokens of its prompt that the prefix cache had when it started, or that it has
    /// saved there since.
    pub reusable: usize,
}

impl Job<'_> {
    /// The number of its tokens that have not been through the model yet.
    pub fn uncomputed(&self) -> usize {
        self.choice.key.tokens().len() - self.session.tokens().len()
    }

    /// The most tokens that it can use in one pass of a batch.
    pub fn wanted_tokens(&self) -> usize {
        self.shared_end.map_or(self.uncomputed(), |end| end - self.session.tokens().len())
    }

    /// Whether its next pass is long enough to be paused between layers. That of a batch never is.
    pub fn is_pausable(&self) -> bool {
        let is_long = self.is_prefilling && self.uncomputed() > MAX_SHORT_TOKENS;
        self.allotted.is_none() && (is_long || self.session.paused().is_some())
    }

    /// The layer at which its next pass starts.
    pub fn layer(&self) -> usize {
        self.session.paused().map_or(0, |(_, layer)| layer)
    }

    /// The number of tokens in its next pass. A prompt is cut into chunks of even length, since even
    /// a short pass has to read its experts anew.
    pub fn chunk(&self, plan: &Plan) -> usize {
        match (self.allotted, self.session.paused()) {
            (Some(tokens), _) => tokens,
            (None, Some((tokens, _))) => tokens.len(),
            (None, None) => {
                self.uncomputed().div_ceil(self.uncomputed().div_ceil(plan.batch_tokens))
            }
        }
    }

    /// The first image that its next pass needs and that has not been encoded, with its position.
    pub fn next_image(&self, plan: &Plan) -> Option<(usize, &Picture)> {
        let (seen, images) = (self.session.tokens().len(), &self.choice.handle.prompt().images);
        let has_rest = |(start, picture): &&(usize, Picture)| {
            start + picture.positions() > seen.max(self.attached_until)
        };
        let (start, picture) = images.iter().find(has_rest)?;
        (self.session.paused().is_none() && *start < seen + self.chunk(plan))
            .then_some((*start, picture))
    }

    /// Its part of the next pass.
    pub fn segment(&mut self, plan: &Plan) -> Segment<'_> {
        let (count, is_pausable) = (self.chunk(plan), self.is_pausable());
        let seen = self.session.tokens().len();
        let logits = match self.choice.next_to_score() {
            Some(next) if next <= seen + count => Logits::All,
            // A prompt that shares a prefix may end with it.
            _ if count == self.uncomputed() || self.shared_end == Some(seen + count) => {
                Logits::Last
            }
            _ => Logits::None,
        };
        let tokens = &self.choice.key.tokens()[seen..][..count];
        Segment::new(&mut self.session, tokens).logits(logits).pausable(is_pausable)
    }

    /// The positions that its session needs memory for.
    pub fn positions(&self) -> usize {
        self.choice.key.tokens().len().max(self.inherited_positions)
    }

    /// The memory that it needs for its next pass, and to finish.
    pub fn claim(&self) -> MemoryClaim {
        let positions = self.positions();
        let claim =
            MemoryClaim::of(self.choice.shared, &self.choice.handle, positions, self.is_prefilling);
        claim.plus(
            self.session.checkpoints() as u64 * self.choice.shared.model.plan().recurrent_bytes,
        )
    }

    /// The positions at which a later prompt may branch off from this one, the likeliest first.
    pub fn checkpoint_positions(&self, model: &Model) -> Vec<usize> {
        let (tokens, len) = (self.choice.key.tokens(), self.choice.prompt_len());
        let format = &self.choice.shared.turn_format;
        let turns = format.ends(model, &tokens[..len]);
        let turn = |back: usize| turns.iter().rev().nth(back).copied();
        // These are round numbers, so that prompts with a common start agree on them.
        let near_end = |step: usize| Some(len.checked_sub(step / 2)? / step * step);
        let images = self.choice.handle.prompt().images.iter();
        let images = images.map(|(start, picture)| *start..start + picture.positions());
        // Text may merge with whatever follows it, but a control token does not.
        let is_control = |&id: &u32| self.choice.shared.tokenizer().is_control(id);
        let lasting = self.choice.handle.request().lasting;
        let lasting = lasting.and_then(|end| Some(tokens[..end].iter().rposition(is_control)? + 1));
        let all = [
            lasting,
            (len < tokens.len()).then_some(len),
            // The choices of a benchmark's question all leave an earlier prompt at the same place.
            self.choice.next_to_score().map(|next| next - 1),
            images.clone().next_back().map(|image| image.end),
            // Otherwise the checkpoint at the end of the prompt serves, which is just after this turn.
            turn(0).filter(|_| format.rewrites_opening),
            turn(1),
            near_end(128),
            turn(2),
            turns.first().copied(),
            near_end(512),
            turn(3),
            near_end(2048),
        ];
        let least = self.session.tokens().len() + MAX_SHORT_TOKENS / 2;
        // To go on from inside an image, it would have to be encoded again.
        let past_image =
            |at| images.clone().find(|image| image.contains(&at)).map_or(at, |image| image.end);
        all.into_iter().flatten().map(past_image).filter(|&position| position >= least).collect()
    }
}
