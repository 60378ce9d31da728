//! Reads and encodes the images of `--image` and `/image`.

use std::path::Path;

use anyhow::{Context, Result, bail};
use waste_model::io::format_size_up;
use waste_model::vision::Picture;
use waste_model::{Image, Model, Options, Plan};

use crate::args::Shared;
use crate::failure::usage;
use crate::observer::ProgressObserver;
use crate::output::notice;

const MAX_IMAGES: usize = 32;

/// Turns vision on for `--image`, and checks the files and the model before any weights are loaded.
pub fn options(dir: &Path, options: Options, flags: &Shared) -> Result<Options> {
    if flags.image.is_empty() {
        return Ok(options);
    } else if flags.image.len() > MAX_IMAGES {
        return Err(usage(format_args!("--image may be given {MAX_IMAGES} times at most")));
    }
    for path in &flags.image {
        path.metadata().with_context(|| path.display().to_string())?;
    }
    let options = options.vision(true);
    if Plan::for_container(dir, &options)?.vision_bytes == 0 {
        bail!("{}: the model takes no images, so leave out --image", dir.display());
    }
    Ok(options)
}

/// Turns vision on if the budget has room for it. Otherwise it also returns the reason why not.
pub fn enable_if_room(dir: &Path, options: Options) -> (Options, Option<String>) {
    let with = options.clone().vision(true);
    match Plan::for_container(dir, &with) {
        Ok(plan) if plan.spare_bytes > 0 || plan.vision_bytes == 0 => (with, None),
        Ok(plan) => {
            let floor = format_size_up(plan.floor_bytes);
            (
                options,
                Some(format!("images need a --budget above {floor}, or --image at the start")),
            )
        }
        Err(error) => (options, Some(error.to_string())),
    }
}

/// Encodes images that may take up to `room` positions together. All are read before any is
/// encoded, so that a bad file costs no time.
pub fn encode(
    model: &Model,
    paths: &[impl AsRef<Path>],
    room: usize,
    observer: &mut ProgressObserver,
    quiet: bool,
) -> Result<Vec<Image>> {
    let (mut loan, mut pictures) = (model.borrow(0), Vec::new());
    for path in paths.iter().map(AsRef::as_ref) {
        let picture = model.read_image(path)?;
        let ([width, height], positions) = (picture.size(), picture.positions());
        let name = path.display();
        pictures.push(picture);
        loan.resize(pictures.iter().map(|picture| picture.samples().len() as u64).sum());
        let taken: usize = pictures.iter().map(Picture::positions).sum();
        if taken >= room {
            let advice = model.context_advice(model.plan().ctx - room + taken + 1);
            bail!(
                "{name}: no room for its {positions} positions; {advice}, and a lower --max-patches \
                 takes fewer"
            );
        } else if model.image_room().is_some_and(|room| taken > room) {
            bail!(
                "{name}: the budget has no room for {positions} more positions of images; --ctx sets \
                 a context that images may fill, and a lower --max-patches takes fewer"
            );
        } else if !quiet {
            notice(format_args!("{name}: {width} × {height} pixels take {positions} positions"));
        }
    }
    pictures
        .iter()
        .map(|picture| observer.run(|observer| model.encode_image(picture, observer)))
        .collect()
}
