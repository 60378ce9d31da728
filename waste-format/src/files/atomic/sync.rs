//! Flushing to the disk, on file systems that refuse some ways of doing so.

use std::fs::File;
use std::io;

/// Puts a file or a folder on the disk, as firmly as its file system can.
///
/// Use it in place of [`File::sync_all`]. On macOS that is `F_FULLFSYNC`, which SMB shares and
/// some other file systems refuse, and then this falls back to `fsync`. A file system that has no
/// way to sync is no error, but a failure to write is.
pub fn sync_file(file: &File) -> io::Result<()> {
    with_fallback(file.sync_all(), || fsync(file))
}

fn with_fallback(first: io::Result<()>, second: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    match first {
        // A second try after a real failure could succeed although the data is lost.
        Err(error) if is_refusal(&error) => {
            second().or_else(|error| if is_refusal(&error) { Ok(()) } else { Err(error) })
        }
        other => other,
    }
}

#[cfg(unix)]
fn fsync(file: &File) -> io::Result<()> {
    Ok(rustix::io::retry_on_intr(|| rustix::fs::fsync(file))?)
}

/// Windows has only `FlushFileBuffers`, which has just been refused.
#[cfg(not(unix))]
fn fsync(_: &File) -> io::Result<()> {
    Ok(())
}

/// On macOS, SMB refuses with `ENOTSUP`, WebDAV with `EINVAL` and some others with `ENOTTY`.
#[cfg(unix)]
fn is_refusal(error: &io::Error) -> bool {
    use rustix::io::Errno;

    let refusals = [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::INVAL, Errno::NOTTY, Errno::NOSYS];
    Errno::from_io_error(error).is_some_and(|code| refusals.contains(&code))
}

#[cfg(not(unix))]
fn is_refusal(error: &io::Error) -> bool {
    const ERROR_INVALID_FUNCTION: i32 = 1;
    const ERROR_NOT_SUPPORTED: i32 = 50;
    matches!(error.raw_os_error(), Some(ERROR_INVALID_FUNCTION | ERROR_NOT_SUPPORTED))
}

#[cfg(all(test, unix))]
mod tests {
    use rustix::io::Errno;

    use super::*;

    fn fail(code: Errno) -> io::Result<()> {
        Err(code.into())
    }

    #[test]
    fn a_refused_full_sync_falls_back_to_fsync() {
        for refusal in [Errno::NOTSUP, Errno::INVAL, Errno::NOTTY] {
            assert!(with_fallback(fail(refusal), || Ok(())).is_ok());
            assert!(with_fallback(fail(refusal), || fail(refusal)).is_ok());
            let error = with_fallback(fail(refusal), || fail(Errno::NOSPC)).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::StorageFull);
        }
    }

    #[test]
    fn a_failure_to_write_is_never_tried_again() {
        for failure in [Errno::IO, Errno::NOSPC, Errno::DQUOT] {
            assert!(with_fallback(fail(failure), || unreachable!()).is_err());
        }
    }
}
