//! Finding out which files a model has, and which of them a folder lacks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use waste_format::{Model, decode_text, parse_json};

use super::{Download, DownloadOptions, LOG_FILE, RemoteFile};
use crate::disk::{LOCK_FILE, file_size, is_bare_name, read_file};
use crate::error::MISSING;
use crate::hex::is_hex;
use crate::hub::{ListedFile, ORIGIN_FILE, Origin, Repository};
use crate::source::{
    CONFIG_FILE, DOWNLOADED, INDEX_FILE, Index, RECLAIMED, RECLAIMED_HEADERS, SINGLE_FILE,
    ShardList, ShardSummary, SourceFiles, side_files, unused_shards,
};
use crate::{Error, HubId, Result};

/// The names of the folder's own records, which no file of a repository may replace.
const RESERVED_NAMES: [&str; 6] =
    [DOWNLOADED, RECLAIMED, RECLAIMED_HEADERS, ORIGIN_FILE, LOCK_FILE, LOG_FILE];

pub(super) fn plan(id: &HubId, dir: &Path, options: &DownloadOptions) -> Result<Download> {
    let mut hub = options.hub.clone();
    hub.cache = None;
    let repository = Repository::new(id, &hub, earlier_commit(id, dir)?.as_deref())?;
    let mut listed: BTreeMap<_, _> =
        list(&repository)?.into_iter().map(|file| (file.name.clone(), file)).collect();

    let (index, local_index) = (repository.read(INDEX_FILE)?, dir.join(INDEX_FILE));
    let mut shards = match &index {
        Some(bytes) => shard_names(bytes, &repository.url(INDEX_FILE))?,
        None => [SINGLE_FILE.to_owned()].into(),
    };
    let local_shards = read_file(&local_index)?.map(|bytes| shard_names(&bytes, INDEX_FILE));
    let is_index_cut = matches!(local_shards, Some(Err(_)));
    if local_shards.and_then(Result::ok).is_some_and(|names| names != shards) {
        let what = format!("the {INDEX_FILE} of another model");
        return Err(Error::Occupied { dir: dir.to_owned(), what });
    }
    let mut unused = match &index {
        Some(index) if !options.all_shards => find_unused(&repository, index)?,
        _ => BTreeSet::new(),
    };
    // A shard that has been begun is finished, so that the folder holds no part of a file.
    unused.retain(|name| !dir.join(name).exists());
    shards.retain(|name| !unused.contains(name));
    listed.retain(|name, _| !unused.contains(name));
    let unlisted = |name: &String| ListedFile { name: name.clone(), ..ListedFile::default() };
    let shards: Vec<_> =
        shards.iter().map(|name| listed.remove(name).unwrap_or_else(|| unlisted(name))).collect();
    if let Some(index) = index {
        let (name, size) = (INDEX_FILE.to_owned(), Some(index.len() as u64));
        listed.entry(name.clone()).or_insert(ListedFile { name, size, lfs: None });
    }

    let (downloaded, reclaimed) =
        (ShardList::open(dir, DOWNLOADED)?, ShardList::open(dir, RECLAIMED)?);
    let (folder, mut files) = (SourceFiles::Folder(dir.to_owned()), Vec::new());
    let all = listed.into_values().map(|file| (file, false));
    for (ListedFile { name, size, lfs }, is_shard) in
        all.chain(shards.into_iter().map(|s| (s, true)))
    {
        let local = file_size(&dir.join(&name))?;
        let is_reclaimed = is_shard && local.is_none() && reclaimed.contains(&name);
        // Where the listing has no sizes, a finished shard's own header saves a request.
        let is_finished =
            || downloaded.contains(&name) && ShardSummary::read(&folder, &name).is_ok();
        let size = size.or_else(|| local.filter(|_| !options.recheck && is_finished()));
        let size = size.map_or_else(|| repository.size(&name), |size| Ok(Some(size)));
        let bytes = size?.ok_or_else(|| Error::checkpoint(repository.url(&name), MISSING))?;
        let is_whole = match local {
            None => is_reclaimed,
            Some(_) if is_index_cut && name == INDEX_FILE => false,
            // People edit the small files, so one of any size is kept.
            Some(size) => size == bytes || size > 0 && !is_shard,
        };
        let sha256 = lfs.and_then(|lfs| lfs.sha256).filter(|hash| is_hex(hash, 64));
        let sha256 = sha256.or_else(|| repository.sha256(&name));
        let mut file =
            RemoteFile { name, bytes, local_bytes: 0, is_whole, is_reclaimed, is_shard, sha256 };
        file.local_bytes = local.or(file_size(&file.partial_path(dir))?).unwrap_or(0);
        files.push(file);
    }
    let (id, dir, options) = (id.clone(), dir.to_owned(), options.clone());
    Ok(Download {
        id,
        dir,
        options,
        repository: repository.into(),
        files,
        unused_shards: unused.len(),
    })
}

/// The commit of the download that `dir` holds, which must be of the same model.
pub(super) fn earlier_commit(id: &HubId, dir: &Path) -> Result<Option<String>> {
    match Origin::of(dir)? {
        Origin { hub_id: Some(other), .. } if !id.is(Some(&other)) => {
            Err(Error::Occupied { dir: dir.to_owned(), what: format!("a download of {other}") })
        }
        origin => Ok(origin.commit),
    }
}

/// Lists the top-level files. If the server has no listing, it looks for those that a conversion
/// reads.
fn list(repository: &Repository) -> Result<Vec<ListedFile>> {
    if let Some(mut files) = repository.list()? {
        files.retain(|file| is_safe(&file.name));
        return Ok(files);
    }
    let mut files = Vec::new();
    for name in [CONFIG_FILE].into_iter().chain(side_files::SOURCES) {
        match repository.size(name)? {
            None if name == CONFIG_FILE => {
                let reason = "not found; check the model's name and revision";
                return Err(Error::checkpoint(repository.url(name), reason));
            }
            None => {}
            size => files.push(ListedFile { name: name.to_owned(), size, lfs: None }),
        }
    }
    tracing::warn!("the server lists no files, so only those that a conversion reads are fetched");
    Ok(files)
}

/// The shards that a conversion never reads. There are none unless the model is supported.
fn find_unused(repository: &Repository, index: &[u8]) -> Result<BTreeSet<String>> {
    let config = repository.read(CONFIG_FILE)?;
    let config = config.and_then(|bytes| parse_json(&bytes, Path::new(CONFIG_FILE)).ok());
    let Some(model) = config.and_then(|config| Model::from_config(&config).ok()) else {
        return Ok(BTreeSet::new());
    };
    let text = decode_text(index, Path::new(INDEX_FILE))?;
    let index = Index::parse(&text, INDEX_FILE)?;
    Ok(unused_shards(&index, &model).into_iter().map(str::to_owned).collect())
}

fn shard_names(index: &[u8], location: &str) -> Result<BTreeSet<String>> {
    let text = decode_text(index, Path::new(location))?;
    let index = Index::parse(&text, location)?;
    let check = |name: &str| match is_safe(name) {
        true => Ok(name.to_owned()),
        false => Err(Error::checkpoint(location, format!("{name:?} cannot be a shard's name"))),
    };
    index.shards().into_iter().map(check).collect()
}

fn is_safe(name: &str) -> bool {
    is_bare_name(name) && !RESERVED_NAMES.iter().any(|reserved| reserved.eq_ignore_ascii_case(name))
}
