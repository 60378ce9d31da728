//! The images of a prompt. They come from the request itself or, if allowed, from local files.

use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde_json::Value;
use waste_model::vision::Picture;

use super::overflow::too_long;
use crate::api::{ApiError, ErrorKind, Result, invalid};
use crate::memory::Purpose;
use crate::shared::Shared;

/// Decodes the images of a request. Each source comes with the path of its field, for errors.
pub(super) fn decode<'a>(
    shared: &Shared,
    sources: impl IntoIterator<Item = (String, &'a Value)>,
) -> Result<Vec<Picture>> {
    let mut decoder = Decoder::new(shared);
    sources.into_iter().try_for_each(|(param, source)| decoder.add(param, source))?;
    decoder.finish()
}

/// Decodes the images of one request, and holds them to the context together.
pub(super) struct Decoder<'a> {
    shared: &'a Shared,
    pictures: Vec<Picture>,
    positions: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(shared: &'a Shared) -> Self {
        Self { shared, pictures: Vec::new(), positions: 0 }
    }

    /// Decodes the next image. An error names the field `param`.
    pub fn add(&mut self, param: String, source: &Value) -> Result<()> {
        let shared = self.shared;
        if !shared.model.takes_images() {
            let reason = match shared.model.manifest().model().vision[..] {
                [] => "the model takes no images",
                _ => "the server takes images only with --vision",
            };
            return Err(invalid(param, reason).with_kind(ErrorKind::VisionDisabled));
        }
        let picture = read(shared, source).map_err(|reason| invalid(&param, reason))?;
        self.positions += picture.positions();
        if self.positions >= shared.limits.context {
            return Err(too_long(shared, &param, self.positions, false));
        }
        let pixels = shared.limits.with_context(self.positions).bytes(Purpose::Images);
        shared.request_memory.cover(Purpose::Images, pixels);
        self.pictures.push(picture);
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<Picture>> {
        if !self.pictures.is_empty() {
            // If the scheduler had to read the tower, every reply would wait.
            self.shared.model.load_vision_tower(&mut ()).map_err(ApiError::engine)?;
        }
        Ok(self.pictures)
    }
}

/// Reads one image from a `data:` URL, a `file:` URL or a path.
fn read(shared: &Shared, json: &Value) -> Result<Picture, String> {
    let source =
        [json, &json["url"], &json["path"], &json["data"]].into_iter().find_map(Value::as_str);
    let source = source.ok_or("needs a string, or an object with `url`")?;
    // A scheme of one letter is a Windows drive.
    let is_scheme =
        |name: &str| name.len() > 1 && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
    let scheme = source.split_once(':').filter(|(name, _)| is_scheme(name));
    let path = match scheme.map(|(name, rest)| (name.to_ascii_lowercase(), rest)) {
        Some((name, rest)) if name == "data" => {
            return shared
                .model
                .decode_image(&data_url_bytes(rest)?)
                .map_err(|error| error.to_string());
        }
        Some((name, _)) if name != "file" => {
            return Err("the server fetches nothing; send the image as a base64 data: URL".into());
        }
        _ if !shared.settings.local_images => {
            return Err(
                "must be a base64 data: URL, since local files need --allow-local-images".into()
            );
        }
        Some((_, rest)) => file_path(rest)?,
        None => source.into(),
    };
    // Opening a pipe would hold up every other request.
    if !path.is_file() {
        return Err(format!("{}: not a file", path.display()));
    }
    shared.model.read_image(path).map_err(|error| error.to_string())
}

/// The bytes of a `data:` URL, given without its scheme.
pub(super) fn data_url_bytes(url: &str) -> Result<Vec<u8>, String> {
    let is_base64 = |(kind, _): &(&str, &str)| {
        kind.rsplit(';').next().is_some_and(|last| last.eq_ignore_ascii_case("base64"))
    };
    let (_, text) = url.split_once(',').filter(is_base64).ok_or("a data: URL must be base64")?;
    base64(text)
}

/// The bytes that `text` spells in base64.
pub(super) fn base64(text: &str) -> Result<Vec<u8>, String> {
    // The `base64` command breaks its lines, and some encoders leave the padding out.
    let digits: Vec<_> =
        text.bytes().filter(|byte| !byte.is_ascii_whitespace() && *byte != b'=').collect();
    BASE64_STANDARD_NO_PAD.decode(digits).map_err(|cause| format!("is not valid base64: {cause}"))
}

/// The path of a `file:` URL, given without its scheme.
fn file_path(url: &str) -> Result<PathBuf, String> {
    let path = url.strip_prefix("//localhost").or(url.strip_prefix("//")).unwrap_or(url);
    let decoded = percent_encoding::percent_decode_str(path).decode_utf8().ok();
    let path = decoded
        .filter(|path| path.starts_with('/'))
        .ok_or("must be a file: URL of this machine")?;
    Ok(path[usize::from(cfg!(windows))..].into())
}
