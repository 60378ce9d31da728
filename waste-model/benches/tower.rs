//! The time and memory of encoding one image, and what `fast` precision costs it.
//!
//! `cargo bench -p waste-model --bench tower -- CONTAINER IMAGE MAX_PATCHES`

use std::time::Instant;

use waste_model::io::Resident;
use waste_model::{Model, Options, Precision, Result};

fn encode(dir: &str, image: &str, patches: usize, precision: Precision) -> Result<Vec<f32>> {
    let options = Options::default().vision(true).max_patches(patches).precision(precision);
    let model = Model::open(dir, &options)?;
    let (before, picture) = (Resident::detect(), model.read_image(image)?);
    let mut embeddings = Vec::new();
    for run in ["with loading", "again"] {
        let started = Instant::now();
        embeddings = model.encode_image(&picture, &mut ())?.embeddings().to_vec();
        let (patches, kernels) = (4 * picture.positions(), model.backend().name());
        println!("{patches} patches, {kernels}, {precision:?}, {run}: {:.2?}", started.elapsed());
    }
    if let Some((before, after)) = before.zip(Resident::detect()) {
        let [taken, planned] =
            [after.peak - before.current, model.plan().vision_bytes].map(|b| b >> 20);
        println!("{taken} MiB more at the peak, of {planned} MiB planned");
    }
    Ok(embeddings)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let [dir, image, patches] = &arguments[..] else {
        println!("give a container, an image and the most patches");
        return Ok(());
    };
    let patches = patches.parse().expect("a number of patches");
    let fast = encode(dir, image, patches, Precision::Fast)?;
    let exact = encode(dir, image, patches, Precision::Exact)?;
    let error: f32 = fast.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
    let size: f32 = exact.iter().map(|value| value * value).sum();
    println!("fast is {:.2}% from exact", 100.0 * (error / size).sqrt());
    Ok(())
}
