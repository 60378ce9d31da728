//! The names that transformers gives to tensors when it saves a model in its own format.
//!
//! They are tried for every family, and only where a checkpoint lacks the release's own name.

use crate::Model;

/// Starts of names, each with what may stand in its place. A text model gains or loses the prefix
/// of a multimodal wrapper, and one that is saved without its head has no prefix at all.
const PREFIXES: &[(&str, &str)] = &[
    ("language_model.model.", "model.language_model."),
    ("language_model.", ""),
    ("model.language_model.", "model."),
    ("model.", "model.language_model."),
    ("model.", ""),
];

/// Modules and parameters that transformers renames. The first that a name contains applies.
const RENAMED: &[(&str, &str)] = &[
    (".router.layer.", ".router."),
    (".block_sparse_moe.", ".mlp."),
    // When it undoes the rule above, it also renames the dense layers of such a model.
    (".mlp.", ".block_sparse_moe."),
    (".self_attn.f_a_proj.", ".self_attn.forget_gate.f_a_proj."),
    (".self_attn.f_b_proj.", ".self_attn.forget_gate.f_b_proj."),
    (".self_attn.dt_bias", ".self_attn.forget_gate.dt_bias"),
    (".self_attn.A_log", ".self_attn.forget_gate.A_log"),
];

/// Tensors that transformers joins in this order, and the name of the result.
const JOINED: (&[&str], &str) = (&[".q_conv1d.", ".k_conv1d.", ".v_conv1d."], ".conv1d.");

/// Parts of names, each with what replaces it. All apply in turn, and `^` stands for the start of a name.
pub(crate) type Renaming = &'static [(&'static str, &'static str)];

/// Where a checkpoint may keep one of a model's tensors.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSource {
    /// The name in the checkpoint.
    pub name: String,
    /// How many tensors of equal size are joined under that name, one after another. Mostly 1.
    pub parts: usize,
    /// Which of those it is, from 0.
    pub part: usize,
}

impl Model {
    /// Every place where a checkpoint may keep the tensor `name`, starting with that name itself.
    pub fn tensor_sources(&self, name: &str) -> impl Iterator<Item = TensorSource> {
        let others = std::iter::once_with(move || self.other_sources(name)).flatten();
        std::iter::once(TensorSource::whole(name.to_owned())).chain(others)
    }

    fn other_sources(&self, name: &str) -> Vec<TensorSource> {
        let replace = |ours: &str, theirs| name.contains(ours).then(|| name.replace(ours, theirs));
        let renamed = RENAMED.iter().find_map(|&(ours, theirs)| replace(ours, theirs));
        let (pieces, whole) = JOINED;
        let joined = pieces.iter().enumerate().find_map(|(part, piece)| {
            Some(TensorSource { name: replace(piece, whole)?, parts: pieces.len(), part })
        });
        let saved = self.saved_namings.iter().map(|rules| {
            let saved = rules.iter().fold(format!("^{name}"), |name, (a, b)| name.replace(a, b));
            saved.trim_start_matches('^').to_owned()
        });
        let names = [name.to_owned(), self.alternative_name(name)].into_iter();
        let names = names.chain(renamed).chain(saved);
        let mut sources: Vec<_> = names.map(TensorSource::whole).chain(joined).collect();
        sources.dedup();
        let prefixed = PREFIXES.iter().flat_map(|(ours, theirs)| {
            sources.iter().filter_map(move |source| {
                let name = format!("{theirs}{}", source.name.strip_prefix(ours)?);
                Some(TensorSource { name, ..*source })
            })
        });
        sources[1..].iter().cloned().chain(prefixed).collect()
    }
}

impl TensorSource {
    fn whole(name: String) -> Self {
        Self { name, parts: 1, part: 0 }
    }
}

/// `name`, and each name of a release that transformers may have saved as `name`.
pub(crate) fn released_names(name: &str) -> impl Iterator<Item = String> {
    let undo =
        move |(ours, theirs): &(&str, &str)| Some(format!("{ours}{}", name.strip_prefix(theirs)?));
    // A vision tower moves under `model.` too.
    let tower = name.strip_prefix("model.").map(str::to_owned);
    std::iter::once(name.to_owned()).chain(PREFIXES.iter().filter_map(undo)).chain(tower)
}
