//! The `waste download` command.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;
use waste_convert::{Download, RemoteFile};

use crate::output::{self, notice};
use crate::units::disk_size;
use crate::{args, interrupt, models};

pub fn download(args: &args::Download) -> Result<()> {
    let ((id, dir), options) = (args.places()?, args.options()?);
    let download = Download::plan(&id, &dir, &options)?;
    let mut summary = Summary::of(&download);
    let reclaimed = download.files().iter().filter(|file| file.is_reclaimed).count();
    if reclaimed > 0 && !args.report.quiet {
        notice(format_args!("passing over the {reclaimed} shards that .reclaimed lists"));
    }
    if download.unused_shards() > 0 && !args.report.quiet {
        notice(format_args!(
            "passing over {} of the shards, which a conversion never reads; --all-shards fetches them",
            download.unused_shards()
        ));
    }
    if args.dry_run {
        summary.print(&dir, args)?;
        return Ok(download.check_space()?);
    } else if args.check {
        summary.print(&dir, args)?;
        let (dir, count) = (dir.display(), summary.incomplete.len());
        ensure!(count == 0, "{dir}: {count} of {} files are not whole", summary.files);
        return Ok(());
    }
    download.check_space()?;
    let sizes =
        format!("{id}: {} to download into {}", disk_size(summary.remaining), dir.display());
    models::announce(&sizes, summary.remaining, args.yes, args.report.quiet)?;
    interrupt::allow(|| download.run(models::progress_callback(args.report.quiet)))?;
    (summary.remaining, summary.free, summary.incomplete) = (0, None, Vec::new());
    summary.print(&dir, args)
}

struct Summary {
    files: usize,
    bytes: u64,
    remaining: u64,
    free: Option<u64>,
    incomplete: Vec<RemoteFile>,
}

impl Summary {
    fn of(download: &Download) -> Self {
        let files = download.files();
        Self {
            files: files.len(),
            bytes: files.iter().map(|file| file.bytes).fold(0, u64::saturating_add),
            remaining: download.remaining_bytes(),
            free: download.free_bytes(),
            incomplete: files.iter().filter(|file| !file.is_whole).cloned().collect(),
        }
    }

    fn print(&self, dir: &Path, args: &args::Download) -> Result<()> {
        if args.report.json {
            let incomplete = self.incomplete.iter().map(|file| {
                json!({ "file": file.name, "bytes": file.bytes, "local_bytes": file.local_bytes })
            });
            return output::line(json!({
                "path": dir.to_string_lossy(),
                "files": self.files,
                "bytes": self.bytes,
                "remaining_bytes": self.remaining,
                "free_bytes": self.free,
                "incomplete": incomplete.collect::<Vec<_>>(),
            }));
        }
        for RemoteFile { name, bytes, local_bytes, .. } in &self.incomplete {
            if args.check {
                output::line(format_args!("{name}: has {local_bytes} of {bytes} bytes"))?;
            }
        }
        let mut rows = vec![
            ("folder", dir.display().to_string()),
            ("files", format!("{}, {}", self.files, disk_size(self.bytes))),
            ("to download", disk_size(self.remaining)),
        ];
        rows.extend(self.free.map(|bytes| ("free", disk_size(bytes))));
        output::table(&rows)
    }
}
