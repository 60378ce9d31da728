//! Saving and loading a sequence, and keeping the work on its prompts.

use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};

use super::Generator;
use super::predictor::ModelPredictor;
use super::resume::Resumer;
use super::sequence::Predictor;
use crate::persist::session_file::contents::Turn;
use crate::persist::session_file::save::Destination;
use crate::state::digest_of;
use crate::{Observer, Result, SessionFile};

impl Generator<'_> {
    /// Writes the sequence to a file as [`Model::save_session`](crate::Model::save_session) does,
    /// without a pass.
    pub fn save(&self, path: impl AsRef<Path>, observer: &mut dyn Observer) -> Result<()> {
        self.save_with_note(Value::Null, Destination::Path(path.as_ref()), observer)
    }

    /// Replaces the sequence as [`Model::load_session`](crate::Model::load_session) does. At the same
    /// width, it then gives the same logits, to the bit, as the saved sequence would have given.
    pub fn load(&mut self, path: impl AsRef<Path>, observer: &mut dyn Observer) -> Result<()> {
        self.load_with_note(path.as_ref(), false, observer).map(drop)
    }

    /// Keeps the work on a prompt that is stopped or fails, so that the same prompt goes on from there.
    /// One that only starts the same way uses what it can. The sequence is still as it was after such a
    /// call, and no reply changes by a bit. [`Observer::prefill`] is told what is resumed.
    ///
    /// With a `file`, the work also outlasts the process. It is saved after each batch and at a stop,
    /// beside the file's last turn, and a failure to do so is only a warning. To go on, [load](Self::load)
    /// that file and give the prompt again. Save each turn with [`save_turn`](Self::save_turn).
    ///
    /// ```
    /// use std::ops::ControlFlow;
    /// use waste_model::{Generation, Generator, Model, Options, SessionFile, format::synth};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// # let (dir, shape) = (dir.path(), synth::Shape::Tiny);
    /// # synth::write(dir, &shape.config(), &shape.settings(), 1)?;
    /// # let (path, prompt) = (dir.join("saved"), Vec::from_iter(0..40));
    /// let model = Model::open(dir, &Options::default())?;
    /// let mut generator = Generator::new(&model)?.resumable(Some(SessionFile::new(&path)));
    /// if path.exists() {
    ///     generator.load(&path, &mut ())?;
    /// }
    /// let generation = Generation::new().max_tokens(3);
    /// generator.generate(&prompt, &generation, &mut (), |_| ControlFlow::Continue(()))?;
    /// generator.save_turn(&mut ())?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use]
    pub fn resumable(mut self, file: Option<SessionFile>) -> Self {
        let resumer = self.0.predictor.resumer.get_or_insert_with(Resumer::default);
        (resumer.file, resumer.follows_file) = (file, false);
        self
    }

    /// The file that [`resumable`](Self::resumable) was given.
    pub fn session_file(&self) -> Option<&SessionFile> {
        self.0.predictor.resumer.as_ref()?.file.as_ref()
    }

    /// Saves the sequence to its [`session_file`](Self::session_file), if it has one.
    pub fn save_turn(&mut self, observer: &mut dyn Observer) -> Result<()> {
        self.save_turn_with_note(Value::Null, observer)
    }

    pub(in crate::generate) fn save_turn_with_note(
        &mut self,
        note: Value,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let resumer = self.0.predictor.resumer.as_mut();
        let Some(mut file) = resumer.and_then(|resumer| resumer.file.take()) else { return Ok(()) };
        let saved = self.save_with_note(note, Destination::Shared(&mut file), observer);
        let resumer = self.0.predictor.resumer.as_mut().expect("it had the file");
        resumer.file = Some(file);
        resumer.follows_file |= saved.is_ok();
        saved
    }

    /// Saves the sequence together with a `note` of the caller.
    pub(in crate::generate) fn save_with_note(
        &self,
        note: Value,
        destination: Destination,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let ModelPredictor { model, session, resumer, .. } = &self.0.predictor;
        let (seen, backup) =
            (self.0.predictor.seen().len(), resumer.as_ref().and_then(Resumer::backup));
        let turn = Turn { session, seen, backup, pending: &self.tokens()[seen..], note: &note };
        model.save_turn(&turn, destination, observer)
    }

    /// Loads a sequence, and returns the note that was saved with it. With `may_overflow`, one that is
    /// too long for the context is loaded without its state, and the caller has to shorten it.
    pub(in crate::generate) fn load_with_note(
        &mut self,
        path: &Path,
        may_overflow: bool,
        observer: &mut dyn Observer,
    ) -> Result<Value> {
        self.0.predictor.settle()?;
        let ModelPredictor { model, session, resumer, checkpoints, .. } = &mut self.0.predictor;
        // The file may need their memory.
        checkpoints.forget_after(0);
        let (pending, note) = model.load_noted(session, path, may_overflow, observer)?;
        if let Some(resumer) = resumer {
            resumer.follows_file = resumer.file.as_ref().is_some_and(|file| file.path() == path);
        }
        self.0.restart_from_predictor(&pending)?;
        Ok(note)
    }

    /// Gives the next call the note of the sequence as it is now, in case it has to start a new file.
    pub(in crate::generate) fn note_turn(&mut self, note: Value) {
        if let Some(resumer) = &mut self.0.predictor.resumer {
            resumer.call.turn_note = Some(note);
        }
    }

    pub(in crate::generate) fn is_resumable(&self) -> bool {
        self.0.predictor.resumer.is_some()
    }

    /// The tokens for the next call. They are `prompt`, unless there is work on a prompt that differed
    /// from it only by the date. `undated` is `prompt` as it would be on some fixed day.
    pub(in crate::generate) fn prompt_as_begun(
        &mut self,
        prompt: Vec<u32>,
        undated: &[u32],
    ) -> Vec<u32> {
        let sequence = [self.tokens(), undated];
        let write = |out: &mut dyn Write| {
            sequence.iter().try_for_each(|tokens| out.write_all(bytemuck::cast_slice(tokens)))
        };
        let request = json!(digest_of(("request", sequence.map(<[u32]>::len)), write));
        let ModelPredictor { model, resumer: Some(resumer), .. } = &mut self.0.predictor else {
            return prompt;
        };
        if prompt == undated {
            resumer.call.work_note = Value::Null;
            return prompt;
        }
        let same = resumer.notes(model).find(|note| note["request"] == request);
        let begun = same.and_then(|note| serde_json::from_str(note["prompt"].as_str()?).ok());
        let prompt = begun.unwrap_or(prompt);
        // As text, the ids take a tenth of the memory that they would as values.
        resumer.call.work_note = json!({"request": request, "prompt": format!("{prompt:?}")});
        prompt
    }
}
