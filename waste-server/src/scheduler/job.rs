//! A reply under way, with its session.

use waste_model::vision::Picture;
use waste_model::{ImageEncoding, Logits, Model, Plan, Segment};

use super::choice::Choice;
use super::claims::Claim;
use super::writers::LendableSession;

/// Up to this many tokens go along with other replies' single ones, and hardly slow them.
const SHORT: usize = 16;

pub(super) struct Job<'a> {
    pub id: u64,
    pub choice: Choice<'a>,
    pub session: LendableSession,
    /// Its [next image](Self::next_image), once the encoding of that has begun.
    pub encoding: Option<ImageEncoding<'a>>,
    /// The position up to which the session has been given the prompt's images.
    pub attached: usize,
    /// The prompt tokens that it did not have to compute.
    pub cached: usize,
    /// Whether it has yet to finish its prompt.
    pub is_new: bool,
    /// Whether a pass that it shared has failed, so that its next is to show whose fault it was.
    pub is_suspect: bool,
    /// The number of the last pass that it was in.
    pub served: u64,
    /// The most positions that the session held before it was this job's.
    pub inherited: usize,
    /// The memory that it has been granted.
    pub held: u64,
}

impl Job<'_> {
    pub fn unseen(&self) -> usize {
        self.choice.key.tokens().len() - self.session.tokens().len()
    }

    /// Whether its next pass is long enough to be cut between layers.
    pub fn is_long(&self) -> bool {
        self.session.paused().is_some() || (self.is_new && self.unseen() > SHORT)
    }

    /// The layer at which that pass starts.
    pub fn layer(&self) -> usize {
        self.session.paused().map_or(0, |(_, layer)| layer)
    }

    /// The tokens in that pass. Each pass reads its experts anew, so none should be much shorter
    /// than the others.
    pub fn chunk(&self, plan: &Plan) -> usize {
        match self.session.paused() {
            Some((tokens, _)) => tokens.len(),
            None => self.unseen().div_ceil(self.unseen().div_ceil(plan.batch_tokens)),
        }
    }

    /// The first image that that pass needs and that has not been encoded, with its position.
    pub fn next_image(&self, plan: &Plan) -> Option<(usize, &Picture)> {
        let (seen, images) = (self.session.tokens().len(), &self.choice.handle.request().images);
        let has_rest = |(start, picture): &&(usize, Picture)| {
            start + picture.positions() > seen.max(self.attached)
        };
        let (start, picture) = images.iter().find(has_rest)?;
        (self.session.paused().is_none() && *start < seen + self.chunk(plan))
            .then_some((*start, picture))
    }

    pub fn segment(&mut self, plan: &Plan) -> Segment<'_> {
        let (count, is_long) = (self.chunk(plan), self.is_long());
        let logits = if count == self.unseen() { Logits::Last } else { Logits::None };
        let tokens = &self.choice.key.tokens()[self.session.tokens().len()..][..count];
        Segment::new(&mut self.session, tokens).logits(logits).pausable(is_long)
    }

    /// What it needs for its next pass, and to finish.
    pub fn claim(&self) -> Claim {
        let positions = self.choice.key.tokens().len().max(self.inherited);
        let claim =
            Claim::of(self.choice.shared, self.choice.handle.request(), positions, self.is_new);
        claim.plus(
            self.session.checkpoints() as u64 * self.choice.shared.model.plan().recurrent_bytes,
        )
    }

    /// The positions of the prompt from which later prompts may go on, the likeliest first.
    pub fn landmarks(&self, model: &Model) -> Vec<usize> {
        let (tokens, len) = (self.choice.key.tokens(), self.choice.prompt_len());
        let turns: Vec<_> = (1..=len).filter(|&end| model.is_eos(tokens[end - 1])).collect();
        // What follows the last turn opens the model's, so the end of the prompt stands for it.
        let turn = |back: usize| turns.iter().rev().nth(back).copied();
        // These are round numbers, so that prompts with a common start agree on them.
        let near_end = |step: usize| Some(len.checked_sub(step / 2)? / step * step);
        let images = self.choice.handle.request().images.iter();
        let images = images.map(|(start, picture)| *start..start + picture.positions());
        let all = [
            (len < tokens.len()).then_some(len),
            images.clone().next_back().map(|image| image.end),
            turn(1),
            near_end(128),
            turn(2),
            turns.first().copied(),
            near_end(512),
            turn(3),
            near_end(2048),
        ];
        let least = self.session.tokens().len() + SHORT / 2;
        // To go on from inside an image, it would have to be encoded again.
        let past_image =
            |at| images.clone().find(|image| image.contains(&at)).map_or(at, |image| image.end);
        all.into_iter().flatten().map(past_image).filter(|&position| position >= least).collect()
    }
}
