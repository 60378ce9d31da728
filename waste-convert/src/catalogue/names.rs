//! Finding the model that a user means.

use strsim::{damerau_levenshtein, normalized_damerau_levenshtein};

use super::CatalogueEntry;
use crate::{Error, HubId, Result};

/// A name is suggested if at least this share of it is right.
const LEAST_LIKENESS: f64 = 0.6;
/// An id is suggested if it is at most this many edits away. Many real models are only a few more.
const MOST_ID_EDITS: usize = 2;
/// No longer text is compared with the names.
const LONGEST_TEXT: usize = 200;

/// The hub id that `text` stands for: an id, a short name with an optional `@revision`, or the
/// [address](HubId::from_url) of a page on the hub or on its `mirror`.
///
/// ```
/// use waste_convert::resolve_name;
///
/// for text in ["gpt-oss:120b", "openai/gpt-oss-120b", "https://hf.co/openai/gpt-oss-120b/tree/main"] {
///     assert_eq!(resolve_name(text, None)?.to_string(), "openai/gpt-oss-120b");
/// }
/// # Ok::<(), waste_convert::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::Usage`], which suggests the nearest short name if one is near.
pub fn resolve_name(text: &str, mirror: Option<&str>) -> Result<HubId> {
    if let Some(found) = text.parse().ok().map(Ok).or_else(|| HubId::from_url(text, mirror)) {
        return found;
    }
    let (name, revision) = text.split_once('@').unwrap_or((text, "main"));
    if let Some(entry) = CatalogueEntry::named(name) {
        return format!("{}@{revision}", entry.id).parse();
    }
    let hint = CatalogueEntry::nearest(name).map(|entry| format!("; did you mean {}?", entry.name));
    Err(Error::Usage(format!(
        "{text:?} is not a hub id, owner/name[@revision], or a short name{}",
        hint.unwrap_or_default()
    )))
}

impl CatalogueEntry {
    /// The entry with this short name, in any letter case. Without a size, or with `:latest`, it is the
    /// first of its [sizes](Self::sizes). The name of the release without its owner works too.
    pub fn named(text: &str) -> Option<&'static Self> {
        let text = text.trim().to_ascii_lowercase();
        let is_exact = |entry: &&Self| entry.name == text;
        let is_release = |entry: &&Self| entry.release().eq_ignore_ascii_case(&text);
        let all = Self::all();
        all.iter()
            .find(is_exact)
            .or_else(|| Self::sizes(&text).next())
            .or(all.iter().find(is_release))
    }

    /// The entries whose names are `text` when their sizes are left out, the smallest first.
    pub fn sizes(text: &str) -> impl Iterator<Item = &'static Self> + use<> {
        let text = text.trim().to_ascii_lowercase();
        let series = text.strip_suffix(":latest").unwrap_or(&text).to_owned();
        Self::all().iter().filter(move |entry| entry.series() == series)
    }

    /// The entry that a mistyped short name or hub id most likely means, if any is near.
    pub fn nearest(text: &str) -> Option<&'static Self> {
        let text = text.trim().to_ascii_lowercase();
        if !(3..=LONGEST_TEXT).contains(&text.len()) {
            return None;
        }
        if text.contains('/') {
            let edits = |entry: &Self| damerau_levenshtein(&text, &entry.id.to_ascii_lowercase());
            let nearest = Self::all().iter().min_by_key(|entry| edits(entry));
            return nearest.filter(|entry| edits(entry) <= MOST_ID_EDITS);
        }
        // With the right series and a wrong size, the suggestion stays in that series.
        let series = text.split(':').next().unwrap_or_default();
        let score = |entry: &Self| (entry.series() == series, entry.likeness(&text));
        let scored = Self::all().iter().map(|entry| (score(entry), entry));
        let near = scored.filter(|((_, likeness), _)| *likeness >= LEAST_LIKENESS);
        near.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, entry)| entry)
    }

    /// How much `text`, in lower case, is like one of its names, from 0 to 1.
    fn likeness(&self, text: &str) -> f64 {
        let is_part = self.name.starts_with(text) || text.starts_with(self.series());
        let release = self.release().to_ascii_lowercase();
        let names = [self.name, self.series(), release.as_str()];
        let likenesses = names.into_iter().map(|name| normalized_damerau_levenshtein(text, name));
        likenesses.fold(if is_part { LEAST_LIKENESS } else { 0.0 }, f64::max)
    }

    /// Its name without the size.
    fn series(&self) -> &'static str {
        self.name.split_once(':').map_or(self.name, |(series, _)| series)
    }

    /// Its hub id without the owner.
    fn release(&self) -> &'static str {
        self.id.split_once('/').map_or(self.id, |(_, release)| release)
    }
}
