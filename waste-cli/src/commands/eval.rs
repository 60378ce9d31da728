//! The `waste eval` command.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::json;
use waste_model::format::{self, AtomicFile};
use waste_model::tokenizer::Mode;
use waste_model::{
    Distribution, Image, Logits, Model, Observer, Progress, Route, Segment, Session,
};

use crate::args::{Eval, Shared, TextArgs};
use crate::failure::with_advice;
use crate::input::{self, Text};
use crate::observer::{ProgressObserver, report_profile};
use crate::units::rounded;
use crate::{images, models, output};

const DEFAULT_ROWS: usize = 10;

enum Prompt {
    Ids(Vec<u32>),
    Text(Text),
}

pub fn eval(args: &Eval) -> Result<()> {
    let TextArgs { shared: flags, text } = &args.prompt;
    let mut prompt = match &args.ids {
        Some(ids) => Prompt::Ids(input::ids(ids)?),
        None => Prompt::Text(
            Text::open_prompt(text.as_deref(), flags.file.as_deref())
                .map_err(|error| models::blame_missing(error, "eval", flags, text.as_deref()))?,
        ),
    };
    let options = flags.engine.options()?;
    let file = args.dump_logits.as_deref().map(create).transpose()?;
    let mut observer = ProgressObserver::new(flags.quiet)?;
    let dir = models::container(&flags.model, flags)?;
    if let (Prompt::Text(text), []) = (&mut prompt, &flags.image[..]) {
        text.check_early(&dir, &options, 0)?;
    }
    let model = observer.open(&dir, &images::options(&dir, options, flags)?)?;
    let images =
        images::encode(&model, &flags.image, model.plan().ctx, &mut observer, flags.quiet)?;
    let ids = match prompt {
        Prompt::Ids(ids) => ids,
        Prompt::Text(text) => {
            let blocks: String = images.iter().map(Image::markup).collect();
            let text = text.into_prompt(&model)?;
            let _loan = input::borrow_for(&text, &model);
            model.tokenizer()?.encode(&(blocks + &text), Mode::Markup)?
        }
    };
    let positions: Vec<_> = images.iter().map(Image::positions).collect();
    let (ids, starts) = model.expand_images(&ids, &positions)?;

    let mut session = model.session()?;
    starts.into_iter().zip(images).try_for_each(|(start, image)| session.attach(start, image))?;
    let pass = observer.run(|observer| match file {
        Some(file) => dump(&model, &mut session, &ids, LogitsDump { observer, file: Ok(file) }),
        None => model.eval(&mut session, &ids, observer).map(drop),
    });
    pass.map_err(|error| with_advice(error, &model))?;
    report_profile(&model);
    print(&model, &session, flags)
}

fn print(model: &Model, session: &Session, flags: &Shared) -> Result<()> {
    let logits = session.logits().expect("the pass asks for logits");
    let distribution = Distribution::new(logits);
    let count = flags.reply.sampling.top_k.filter(|&rows| rows > 0).unwrap_or(DEFAULT_ROWS);
    let mut rows = (distribution.likeliest(count).into_iter())
        .map(|id| (id, logits[id], distribution.log_probability(id).exp()));
    if flags.json {
        let row = |(id, logit, prob): (usize, f32, f64)| json!({ "id": id, "logit": rounded(logit, 4), "prob": rounded(prob, 6) });
        let (tokens, top) = (session.tokens().len(), rows.map(row).collect::<Vec<_>>());
        return output::line(json!({ "prompt_tokens": tokens, "vocab": logits.len(), "top": top }));
    }
    rows.try_for_each(|(id, logit, prob)| {
        let text = model.tokenizer().map(|t| format!("  {:?}", t.decode(&[id as u32])));
        output::line(format_args!("{id:7} {logit:9.4} {prob:9.6}{}", text.unwrap_or_default()))
    })
}

fn create(path: &Path) -> Result<AtomicFile> {
    // The file arrives by a rename, which would replace a device or a pipe.
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        bail!("{}: not a regular file", path.display());
    }
    format::remove_abandoned(path, |_| false);
    Ok(AtomicFile::create_unique(path)?)
}

fn dump(
    model: &Model,
    session: &mut Session,
    ids: &[u32],
    mut dump: LogitsDump,
) -> waste_model::Result<()> {
    let pass = model.forward(&mut [Segment::new(session, ids).logits(Logits::All)], &mut dump);
    let file = dump.file?;
    pass?;
    Ok(file.commit()?)
}

/// Writes the logits of every position to a file, and passes all other events on.
struct LogitsDump<'a> {
    observer: &'a mut ProgressObserver,
    file: Result<AtomicFile, format::Error>,
}

impl Observer for LogitsDump<'_> {
    fn progress(&mut self, progress: Progress) -> ControlFlow<()> {
        if self.file.is_ok() { self.observer.progress(progress) } else { ControlFlow::Break(()) }
    }

    fn logits(&mut self, _: usize, _: usize, logits: &[f32]) {
        let bytes: Vec<u8> = logits.iter().flat_map(|logit| logit.to_le_bytes()).collect();
        if let Ok(file) = &mut self.file
            && let Err(error) = file.append(&bytes)
        {
            self.file = Err(error);
        }
    }

    fn route(&mut self, route: &Route) {
        self.observer.route(route);
    }
}
