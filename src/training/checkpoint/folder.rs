//! The folder that holds a job's checkpoints. Only rank 0 changes it.
//!
//! Each checkpoint is a numbered folder in it. A checkpoint is written into a hidden *partial*
//! folder, which is renamed when it is complete and is never changed after that.
//!
//! A partial folder has the number of its [claim](super::claim) in its name. A save checks that its claim
//! is the newest before it renames the folder, and a new claim removes the partial folders of older ones.
//! So a rank that has been frozen at any point of a save adds no checkpoint after those of its successor.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use super::{manifest, with_path};

pub(super) const COMPLETE: &str = "checkpoint-";
const PARTIAL: &str = ".partial-checkpoint-";
const CLAIM: &str = ".claim-";

pub(super) fn name_of(checkpoint: u64) -> String {
    format!("{COMPLETE}{checkpoint:06}")
}

pub(super) fn claim_path(root: &Path, claim: u64) -> PathBuf {
    root.join(format!("{CLAIM}{claim:06}"))
}

/// Returns the complete checkpoints in `root` with their numbers, the newest last.
pub(super) fn checkpoints(root: &Path) -> Result<Vec<(u64, PathBuf)>, String> {
    numbered(root, COMPLETE)
}

/// Returns the claims on `root` with their numbers, the newest last.
pub(super) fn claims(root: &Path) -> Result<Vec<(u64, PathBuf)>, String> {
    numbered(root, CLAIM)
}

/// Whether a folder with these entries is a checkpoint, even one that has lost some of its files.
pub(super) fn is_checkpoint(names: &[String]) -> bool {
    let is_shard = |name: &str| name.starts_with("rank-") && name.ends_with(".safetensors");
    names.iter().any(|name| name == manifest::FILE || is_shard(name))
}

/// Makes `root` if it does not exist.
pub(super) fn create(root: &Path) -> Result<(), String> {
    if is_checkpoint(&names(root)?) {
        let root = root.display();
        return Err(format!("{root} is a single checkpoint. Save to the folder that holds it"));
    }
    fs::create_dir_all(root).map_err(with_path(root))
}

/// Removes the claims before `claim`, and the saves that they never finished.
pub(super) fn remove_leftovers(root: &Path, claim: u64) -> Result<(), String> {
    for name in names(root)? {
        let Some(rest) = name.strip_prefix(PARTIAL) else { continue };
        let owner = rest.split_once('-').and_then(|(owner, _)| owner.parse().ok());
        if owner.unwrap_or(0_u64) < claim {
            remove(root, &root.join(name), None);
        }
    }
    for (_, older) in claims(root)?.iter().filter(|(number, _)| *number < claim) {
        let _ = fs::remove_file(older);
    }
    Ok(())
}

/// Makes an empty partial folder in `root`, and returns its name.
pub(super) fn begin(root: &Path, claim: u64) -> Result<String, String> {
    let name = partial_name(claim);
    fs::create_dir(root.join(&name)).map_err(with_path(root))?;
    Ok(name)
}

/// Makes `partial` the newest checkpoint, removes all checkpoints but the newest `keep`, and
/// returns the new checkpoint's number.
pub(super) fn commit(root: &Path, partial: &Path, claim: u64, keep: usize) -> Result<u64, String> {
    let mut older = checkpoints(root)?;
    let number = older.last().map_or(Some(1), |(number, _)| number.checked_add(1));
    let number = number.ok_or_else(|| with_path(root)("no number is left for a checkpoint"))?;
    let sync = |path: &Path| File::open(path).and_then(|it| it.sync_all()).map_err(with_path(path));
    sync(partial)?;
    if claims(root)?.pop().is_none_or(|(newest, _)| newest != claim) {
        return Err(with_path(root)("another job has taken the folder over during this save"));
    }
    fs::rename(partial, root.join(name_of(number))).map_err(with_path(partial))?;
    sync(root)?;
    // `root` itself may be new, and then its entry in its parent must reach the disk too.
    let _ = sync(&root.join(".."));
    // A checkpoint whose manifest cannot be read, such as one of a newer format, is never removed.
    older.retain(|(_, folder)| manifest::read(folder).is_ok());
    for (_, folder) in older.iter().rev().skip(keep - 1) {
        // On NFS, only a file that is open for writing can be locked exclusively.
        let lock = File::options().write(true).open(folder.join(manifest::FILE)).ok();
        if !matches!(lock.as_ref().map(File::try_lock), Some(Err(TryLockError::WouldBlock))) {
            remove(root, folder, lock);
        }
    }
    Ok(number)
}

/// Keeps saves from removing `checkpoint` while the result is open. Where that cannot be done, as on a
/// file system without locks, reading a removed checkpoint is an error.
pub(super) fn pin(checkpoint: &Path) -> Option<File> {
    File::open(checkpoint.join(manifest::FILE)).ok().filter(|it| it.try_lock_shared().is_ok())
}

/// Returns the names of the entries of `root`. A folder that does not exist has none.
pub(super) fn names(root: &Path) -> Result<Vec<String>, String> {
    if root.as_os_str().is_empty() {
        return Err(
            "the path of the checkpoints' folder is empty. For the current folder, give \".\""
                .to_owned(),
        );
    }
    let entries = match fs::read_dir(root).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Err(why) if why.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries.map_err(with_path(root))?,
    };
    Ok(entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Returns the entries of `root` whose names are `prefix` and a number, sorted by that number.
fn numbered(root: &Path, prefix: &str) -> Result<Vec<(u64, PathBuf)>, String> {
    let number = |name: String| Some((name.strip_prefix(prefix)?.parse().ok()?, root.join(name)));
    let mut all: Vec<_> = names(root)?.into_iter().filter_map(number).collect();
    all.sort();
    Ok(all)
}

fn partial_name(claim: u64) -> String {
    format!("{PARTIAL}{claim}-{:x}", RandomState::new().hash_one(claim))
}

/// Removes a folder from `root`. It is renamed first, so that a half-removed one never looks or becomes
/// complete. A folder that cannot be removed wastes space until the next claim, but does no other harm.
fn remove(root: &Path, folder: &Path, lock: Option<File>) {
    let renamed = root.join(partial_name(0));
    let is_renamed = fs::rename(folder, &renamed).is_ok();
    // NFS cannot remove a folder in which a file is open.
    drop(lock);
    if is_renamed {
        let _ = fs::remove_dir_all(renamed);
    }
}
