//! The folder that holds a job's checkpoints. Only rank 0 calls these functions.
//!
//! Each checkpoint is a numbered folder in it. A checkpoint is written into a hidden *partial*
//! folder, which is renamed when it is complete and is never changed after that.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use super::{manifest, with_path};

const COMPLETE: &str = "checkpoint-";
const PARTIAL: &str = ".partial-checkpoint-";

/// Returns the complete checkpoints in `root` with their numbers, the newest last.
pub(super) fn list(root: &Path) -> Result<Vec<(u64, PathBuf)>, String> {
    let number = |(suffix, path): (String, PathBuf)| Some((suffix.parse().ok()?, path));
    let mut all: Vec<_> = entries(root, COMPLETE)?.into_iter().filter_map(number).collect();
    all.sort();
    Ok(all)
}

/// Makes an empty partial folder in `root`, and returns its name. It first removes the partial
/// folders of earlier saves that never finished.
pub(super) fn begin(root: &Path) -> Result<String, String> {
    // If `root` is itself a checkpoint, `open` would always find that one and never the new one.
    if root.join(manifest::FILE).exists() {
        let root = root.display();
        return Err(format!("{root} is a single checkpoint. Save to the folder that holds it"));
    }
    fs::create_dir_all(root).map_err(with_path(root))?;
    for (_, abandoned) in entries(root, PARTIAL)? {
        // A folder that cannot be removed wastes space, but does no other harm.
        let _ = fs::remove_dir_all(abandoned);
    }
    // The name is random, because a rank of a killed job may still be writing to an older folder.
    let name = format!("{PARTIAL}{:x}", RandomState::new().hash_one(root));
    fs::create_dir(root.join(&name)).map_err(with_path(root))?;
    Ok(name)
}

/// Makes `partial` the newest checkpoint, removes all checkpoints but the newest `keep`, and
/// returns the new checkpoint's name.
pub(super) fn commit(root: &Path, partial: &Path, keep: usize) -> Result<String, String> {
    let mut older = list(root)?;
    let number = older.last().map_or(1, |(number, _)| number.saturating_add(1));
    let name = format!("{COMPLETE}{number:06}");
    let sync = |path: &Path| File::open(path).and_then(|it| it.sync_all()).map_err(with_path(path));
    sync(partial)?;
    fs::rename(partial, root.join(&name)).map_err(with_path(partial))?;
    sync(root)?;
    // `root` itself may be new, and then its entry in its parent must reach the disk too.
    let _ = sync(&root.join(".."));
    // A checkpoint whose manifest cannot be read, such as one of a newer format, is never removed.
    older.retain(|(_, folder)| manifest::read(folder).is_ok());
    for (number, folder) in older.iter().rev().skip(keep - 1) {
        // It is renamed first, so that a half-removed checkpoint never looks complete.
        let renamed = root.join(format!("{PARTIAL}{number}"));
        let _ = fs::rename(folder, &renamed).and_then(|()| fs::remove_dir_all(renamed));
    }
    Ok(name)
}

/// Returns the entries of `root` whose names start with `prefix`: the rest of the name, and the
/// path.
fn entries(root: &Path, prefix: &str) -> Result<Vec<(String, PathBuf)>, String> {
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
    let matching = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(prefix)?.to_owned(), entry.path()))
    };
    Ok(entries.into_iter().filter_map(matching).collect())
}
