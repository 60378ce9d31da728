//! Reads the environment variables. An empty variable counts as unset.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use waste_convert::{HubOptions, Store};
use waste_model::Backend;
use waste_model::format::decode_text;

use crate::failure::usage;

pub const MAX_THREADS: usize = 1024;

pub fn threads(flag: usize) -> Result<usize> {
    Ok(if flag > 0 { flag } else { number("WASTE_THREADS", MAX_THREADS)?.unwrap_or(0) })
}

pub fn backend() -> Result<Backend> {
    let Some(name) = text("WASTE_BACKEND") else { return Ok(Backend::best()) };
    Backend::named(&name).ok_or_else(|| {
        let names: Vec<_> = Backend::available().into_iter().map(Backend::name).collect();
        usage(format_args!("WASTE_BACKEND is {name:?}; this CPU has {}", names.join(", ")))
    })
}

pub fn profile() -> bool {
    switch("WASTE_PROFILE") == Some(true)
}

pub fn no_history() -> bool {
    switch("WASTE_NO_HISTORY") == Some(true)
}

/// Whether a terminal may be sent styles, by the conventions of `NO_COLOR` and `TERM`.
pub fn allows_styles() -> bool {
    value("NO_COLOR").is_none() && text("TERM").as_deref() != Some("dumb")
}

pub fn route_file() -> Option<PathBuf> {
    value("WASTE_DUMP_ROUTE").map(PathBuf::from)
}

pub fn store() -> Result<Store> {
    let root = value("WASTE_HOME").map(PathBuf::from);
    let root = root.or_else(|| Store::default_root(env::consts::OS, value));
    root.map(Store::new).ok_or_else(|| anyhow!("no folder to keep models in; set WASTE_HOME"))
}

/// Reads the hub's address, token and cache from the same variables as Hugging Face's own tools.
pub fn hub() -> Result<HubOptions> {
    let cache = || path("XDG_CACHE_HOME").or_else(|| Some(home()?.join(".cache")));
    let folder = path("HF_HOME").or_else(|| Some(cache()?.join("huggingface")));
    let within = |name| folder.as_ref().map(|folder| folder.join(name));
    let given_token = |name: &str| Some((text(name)?, name.to_owned()));
    let saved_token = || {
        let file = path("HF_TOKEN_PATH").or_else(|| within("token"))?;
        let is_allowed = hub_switch("HF_HUB_DISABLE_IMPLICIT_TOKEN") != Some(true);
        Some((is_allowed.then(|| read_token(&file))??, file.display().to_string()))
    };

    let mut hub = HubOptions::default();
    hub.endpoint = text("HF_ENDPOINT").unwrap_or(hub.endpoint);
    (hub.token, hub.token_source) = given_token("HF_TOKEN")
        .or_else(|| given_token("HUGGING_FACE_HUB_TOKEN"))
        .or_else(saved_token)
        .unzip();
    hub.offline =
        hub_switch("HF_HUB_OFFLINE").or_else(|| hub_switch("TRANSFORMERS_OFFLINE")) == Some(true);
    hub.cache =
        path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| within("hub"));
    if let Some(seconds @ 1..) = number("HF_HUB_DOWNLOAD_TIMEOUT", 1 << 20)? {
        hub.stall_timeout = Duration::from_secs(seconds as u64);
    }
    Ok(hub)
}

/// Reads a switch of Hugging Face's tools, for which every value but these four means off.
fn hub_switch(name: &str) -> Option<bool> {
    text(name).map(|text| ["1", "on", "yes", "true"].contains(&&*text.to_ascii_lowercase()))
}

/// Most models need no token, so a file that cannot be read is only worth a warning.
fn read_token(file: &Path) -> Option<String> {
    let read = || -> Result<String> {
        Ok(String::from_utf8(decode_text(&fs::read(file)?, file)?.into_owned())?)
    };
    let warn = |cause: &anyhow::Error| tracing::warn!("{}: {cause}", file.display());
    file.is_file().then(read)?.inspect_err(warn).ok()
}

pub fn home() -> Option<PathBuf> {
    value(if cfg!(windows) { "USERPROFILE" } else { "HOME" }).map(PathBuf::from)
}

/// Reads a path, in which a leading `~` is the home folder.
fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(value(name)?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(home()?.join(rest))).unwrap_or(path))
}

pub fn value(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

pub fn text(name: &str) -> Option<String> {
    Some(value(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

fn switch(name: &str) -> Option<bool> {
    text(name).map(|text| !text.starts_with('0'))
}

pub fn number(name: &str, max: usize) -> Result<Option<usize>> {
    let parse = |text: String| {
        let wrong = || usage(format_args!("{name} is {text:?}; use a number from 0 to {max}"));
        text.parse().ok().filter(|&number| number <= max).ok_or_else(wrong)
    };
    text(name).map(parse).transpose()
}
