//! The model that a pasted address names.

use percent_encoding::percent_decode_str;

use super::HubId;
use crate::{Error, Result};

const HOSTS: [&str; 4] = ["huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co"];
/// The parts of the hub that hold no models.
const OTHER_SECTIONS: [&str; 6] = ["datasets", "spaces", "collections", "papers", "blog", "docs"];
/// The pages of a repository whose next part is a revision.
const REVISION_PAGES: [&str; 7] = ["tree", "blob", "blame", "resolve", "raw", "commit", "commits"];

impl HubId {
    /// The model and the revision of a page such as `https://huggingface.co/owner/name/tree/v2`, or `None`
    /// if `text` is no address. The host may also be `hf.co` or that of `mirror`, which is an
    /// [endpoint](super::HubOptions::endpoint). The hub's own addresses need no scheme.
    ///
    /// An address of another host, or of a page that is no model's, is an error.
    pub fn from_url(text: &str, mirror: Option<&str>) -> Option<Result<Self>> {
        let address = text.trim().split(['?', '#']).next().unwrap_or_default();
        let (scheme, place) = split_scheme(address);
        let mirror = mirror.filter(|_| scheme.is_some()).map(|url| split_scheme(url.trim()).1);
        let path = match scheme.map(str::to_ascii_lowercase).as_deref() {
            Some("hf") => Some(place),
            Some("http" | "https") | None => {
                mirror.into_iter().chain(HOSTS).find_map(|root| path_under(root, place))
            }
            Some(_) => None,
        };
        let id = match path {
            Some(path) => Self::from_page(path),
            None if scheme.is_some() => Err("is not on the Hugging Face hub or at HF_ENDPOINT"),
            None => return None,
        };
        // The query is left out of the message, since it may hold a token.
        Some(id.map_err(|reason| Error::Usage(format!("{address:?} {reason}"))))
    }

    fn from_page(path: &str) -> std::result::Result<Self, &'static str> {
        const NO_MODEL: &str = "is not the page of a model, which ends in owner/name";
        let parts = Vec::from_iter(path.split('/').filter(|part| !part.is_empty()));
        let [owner, name, page @ ..] = parts.strip_prefix(&["models"]).unwrap_or(&parts) else {
            return Err(NO_MODEL);
        };
        if OTHER_SECTIONS.contains(owner) {
            return Err(NO_MODEL);
        }
        let mut id = format!("{owner}/{}", name.strip_suffix(".git").unwrap_or(name));
        if let [kind, rest @ ..] = page
            && REVISION_PAGES.contains(kind)
            && !rest.is_empty()
        {
            // The slashes of a revision are escaped, except in one such as `refs/pr/7`.
            let (revision, inside) =
                rest.split_at(if rest[0] == "refs" { rest.len().min(3) } else { 1 });
            if *kind == "tree" && !inside.is_empty() {
                return Err("is a folder inside a model; only its top folder can be converted");
            }
            id = format!("{id}@{}", percent_decode_str(&revision.join("/")).decode_utf8_lossy());
        }
        id.parse().map_err(|_| NO_MODEL)
    }
}

fn split_scheme(address: &str) -> (Option<&str>, &str) {
    let is_scheme = |text: &str| text.len() > 1 && text.bytes().all(|b| b.is_ascii_alphanumeric());
    match address.split_once("://") {
        Some((scheme, place)) if is_scheme(scheme) => (Some(scheme), place),
        _ => (None, address),
    }
}

/// What follows `root` in `place`, if that is `root` or lies below it.
fn path_under<'a>(root: &str, place: &'a str) -> Option<&'a str> {
    let root = root.trim_end_matches('/');
    let (start, path) = place.split_at_checked(root.len())?;
    (start.eq_ignore_ascii_case(root) && (path.is_empty() || path.starts_with('/'))).then_some(path)
}
