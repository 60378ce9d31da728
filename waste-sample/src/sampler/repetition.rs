//! The repeat penalty, which scales the logits of the tokens that the prompt or the reply has had lately.

/// Where each token last occurred. That is all a window needs, however long it is.
#[derive(Debug)]
pub(super) struct Repetition {
    penalty: f32,
    window: u32,
    /// The number of tokens so far.
    len: u32,
    /// For each token, what `len` was just after its last occurrence, or 0 if it has had none.
    last_seen: Vec<u32>,
}

impl Repetition {
    /// Returns `None` if the penalty or the window is off.
    pub fn new(penalty: f32, window: usize, vocab: usize) -> Option<Self> {
        let window = window.try_into().unwrap_or(u32::MAX);
        let is_on = penalty != 1.0 && window > 0;
        is_on.then(|| Self { penalty, window, len: 0, last_seen: vec![0; vocab] })
    }

    /// Forgets every token but those of `prompt`.
    pub fn restart(&mut self, prompt: &[u32]) {
        self.len = 0;
        self.last_seen.fill(0);
        prompt.iter().for_each(|&token| self.push(token));
    }

    pub fn push(&mut self, token: u32) {
        self.len = self.len.saturating_add(1);
        if let Some(last_seen) = self.last_seen.get_mut(token as usize) {
            *last_seen = self.len;
        }
    }

    /// Penalises the logits of the tokens from `first` on, as far as they are in the window.
    pub fn apply(&self, first: usize, logits: &mut [f32]) {
        let (start, penalty) = (self.len.saturating_sub(self.window), self.penalty);
        for (logit, &last_seen) in logits.iter_mut().zip(&self.last_seen[first..]) {
            let penalised = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
            *logit = if last_seen > start { penalised } else { *logit };
        }
    }
}
