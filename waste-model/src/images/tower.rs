//! The vision tower's settings, size and weights.

use std::path::Path;

use waste_format::{Manifest, Tensor, read_json};
use waste_io::DirectFile;
use waste_kernels::{Backend, Matrix};
use waste_vision::{Block, Config, Tower};

use crate::weights::trunk::{Trunk, TrunkLoader, Weight};
use crate::{Error, Observer, Options, Result};

const FILE: &str = "vision.json";

pub(crate) fn is_present(manifest: &Manifest) -> bool {
    manifest.model().vision.iter().any(|tensor| manifest.find(&tensor.name).is_some())
}

/// The settings of the tower in `dir`, if it has one. A fault in them matters only with vision.
pub(crate) fn config(dir: &Path, manifest: &Manifest, options: &Options) -> Result<Option<Config>> {
    if !is_present(manifest) {
        return Ok(None);
    }
    let names = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|item| item.file_name());
    let path =
        dir.join(names.filter(|name| name.eq_ignore_ascii_case(FILE)).max().unwrap_or(FILE.into()));
    let read = || {
        let fail = |reason| Error::Image { path: Some(path.clone()), reason };
        let config = Config::from_json(&read_json(&path)?, options.max_patches);
        let config = config.map_err(|cause| fail(cause.to_string()))?;
        check(&config, manifest).map_err(fail).map(|()| Some(config))
    };
    if options.vision { read() } else { Ok(read().unwrap_or(None)) }
}

/// The settings that a conversion would write, for a container that does not exist yet.
pub(crate) fn predicted_config(manifest: &Manifest, options: &Options) -> Option<Config> {
    let config = manifest.model().config();
    Config::from_json(&config.get("_outer").unwrap_or(config)["vision_config"], options.max_patches)
        .ok()
}

/// The tensors of a tower, which [`waste_format::Model::vision`] lists in order of use.
struct Parts<'a> {
    patch: &'a Tensor,
    table: &'a Tensor,
    /// A norm, two matrices, a norm and two more.
    blocks: &'a [[Tensor; 6]],
    /// The final norm, the projector's matrices and its norm.
    last: &'a [Tensor; 4],
}

impl<'a> Parts<'a> {
    fn of(manifest: &'a Manifest) -> Self {
        let ([patch, table], rest) = manifest.model().vision.split_first_chunk().expect("a tower");
        let (blocks, last) = rest.split_last_chunk().expect("a projector");
        Self { patch, table, blocks: blocks.as_chunks().0, last }
    }
}

/// Fails, with the reason, unless the settings fit the tensors of the tower.
fn check(config: &Config, manifest: &Manifest) -> Result<(), String> {
    let Parts { patch, table, blocks, .. } = Parts::of(manifest);
    for tensor in &manifest.model().vision {
        let name = &tensor.name;
        let entry = manifest.find(name).ok_or_else(|| format!("the manifest lacks {name}"))?;
        if tensor.role.is_matrix() && entry.cols != tensor.cols() && tensor != patch {
            return Err(format!("{name} has the shape {:?} in the manifest", entry.shape));
        }
    }
    let [_, _, from_heads, _, up, _] = &blocks[0];
    let sizes = [
        ("vt_num_hidden_layers", config.layers, blocks.len()),
        ("vt_hidden_size", config.width, patch.rows()),
        ("vt_intermediate_size", config.inner, up.rows()),
        ("qkv_hidden_size", config.heads * config.head_dim, from_heads.cols()),
        ("patch_size", 3 * config.preparation.patch.pow(2), patch.cols()),
        ("init_pos_emb_width", config.table[0] * config.table[1], table.rows()),
    ];
    let misfit = sizes.into_iter().find(|(_, given, stored)| given != stored);
    misfit.map_or(Ok(()), |(key, ..)| Err(format!("{key} does not fit the tower's weights")))
}

/// The embeddings of images that take this many positions.
pub(crate) fn embedding_bytes(manifest: &Manifest, positions: usize) -> u64 {
    4 * positions as u64 * manifest.model().hidden as u64
}

/// The memory for images: the tower's weights, the working memory for the largest image, and
/// the samples and embeddings of `context` positions.
pub(crate) fn tower_bytes(
    config: &Config,
    manifest: &Manifest,
    context: usize,
    threads: usize,
) -> u64 {
    let model = manifest.model();
    let stored = model.vision.iter().filter_map(|tensor| manifest.find(&tensor.name));
    let patches = config.preparation.most_patches().min(4 * context);
    let kernel = Parts::of(manifest).patch.elements();
    let floats = config.scratch_floats(patches) + kernel;
    let samples = 4 * context * 3 * config.preparation.patch.pow(2);
    stored.map(|entry| entry.bytes()).sum::<u64>()
        + embedding_bytes(manifest, context)
        + (4 * floats + samples + config.engine_sizes().memory(threads)) as u64
}

/// The weights of the vision tower and its projector, in RAM.
pub(crate) struct TowerWeights {
    trunk: Trunk,
    /// Widened, because the C engine's converter quantizes it in rows of one line of pixels.
    patch: Vec<f32>,
    table: Weight,
    blocks: Vec<([Vec<f32>; 2], [Weight; 4])>,
    norms: [Vec<f32>; 2],
    projector: [Weight; 2],
}

impl TowerWeights {
    pub fn load(
        manifest: &Manifest,
        file: &DirectFile,
        backend: Backend,
        observer: &mut dyn Observer,
    ) -> Result<Self> {
        let Parts { patch, table, blocks, last: [norm, first, second, last_norm] } =
            Parts::of(manifest);
        let mut loader = TrunkLoader::new(manifest, file)?;
        let (kernel, table) = (loader.matrix(patch), loader.matrix(table));
        let block = |[before, qkv, out, between, up, down]: &[Tensor; 6]| {
            let norms = [loader.vector(before)?, loader.vector(between)?];
            Ok((norms, [qkv, out, up, down].map(|tensor| loader.matrix(tensor))))
        };
        let blocks = blocks.iter().map(block).collect::<Result<_>>()?;
        let norms = [loader.vector(norm)?, loader.vector(last_norm)?];
        let projector = [first, second].map(|tensor| loader.matrix(tensor));
        let (trunk, mut patch) = (loader.read(observer)?, vec![0.0; patch.elements()]);
        for (row, out) in patch.chunks_mut(kernel.cols()).enumerate() {
            backend.decode_row(&trunk.matrix(&kernel), row, out);
        }
        Ok(Self { trunk, patch, table, blocks, norms, projector })
    }

    pub fn tower<'a>(&'a self, config: &'a Config) -> Tower<'a> {
        let matrix = |weight| self.trunk.matrix(weight);
        let block = |([first, second], matrices): &'a ([Vec<f32>; 2], [Weight; 4])| {
            let [qkv, out, up, down] = matrices.each_ref().map(matrix);
            Block { norms: [first, second], attention: [qkv, out], mlp: [up, down] }
        };
        Tower {
            config,
            patch: Matrix::f32(config.width, self.patch.len() / config.width, &self.patch),
            table: matrix(&self.table),
            blocks: self.blocks.iter().map(block).collect(),
            final_norm: &self.norms[0],
            projector: self.projector.each_ref().map(matrix),
            projector_norm: &self.norms[1],
        }
    }
}
