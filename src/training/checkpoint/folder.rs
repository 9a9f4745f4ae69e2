//! The folder of a job's checkpoints. Each is a numbered folder, which is written under another name
//! and never changed once it has its own. Only rank 0 calls these.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::{about, manifest};

const COMPLETE: &str = "checkpoint-";
const PARTIAL: &str = ".partial-checkpoint-";

/// The complete checkpoints with their numbers, the newest last.
pub(super) fn list(root: &Path) -> Result<Vec<(u64, PathBuf)>, String> {
    let number = |(suffix, path): (String, PathBuf)| Some((suffix.parse().ok()?, path));
    let mut all: Vec<_> = entries(root, COMPLETE)?.into_iter().filter_map(number).collect();
    all.sort();
    Ok(all)
}

/// Returns the name of a new, empty folder, after removing those of saves that never ended.
pub(super) fn begin(root: &Path) -> Result<String, String> {
    // Opening it would go on finding that one, whatever is saved inside.
    if root.join(super::manifest::FILE).exists() {
        return Err(format!(
            "{} is a single checkpoint. Save to the folder that holds it",
            root.display()
        ));
    }
    fs::create_dir_all(root).map_err(about(root))?;
    for (_, abandoned) in entries(root, PARTIAL)? {
        // What is left takes room, and does no other harm.
        let _ = fs::remove_dir_all(abandoned);
    }
    // A rank of a killed job may still be writing, and must not find this one.
    let name =
        format!("{PARTIAL}{:x}", u64::from_le_bytes(crate::linux::random().map_err(about(root))?));
    fs::create_dir(root.join(&name)).map_err(about(root))?;
    Ok(name)
}

/// Makes `partial` the newest checkpoint and returns its name. Then it removes all but `keep`.
pub(super) fn commit(root: &Path, partial: &Path, keep: usize) -> Result<String, String> {
    let mut older = list(root)?;
    let name =
        format!("{COMPLETE}{:06}", older.last().map_or(1, |(number, _)| number.saturating_add(1)));
    let sync = |folder: &Path| {
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(about(folder))
    };
    sync(partial)?;
    fs::rename(partial, root.join(&name)).map_err(about(partial))?;
    sync(root)?;
    // It may be new itself.
    let _ = sync(&root.join(".."));
    // One that cannot be read, such as one of a newer format, is not ours to remove.
    older.retain(|(_, folder)| manifest::read(folder).is_ok());
    for (number, folder) in older.iter().rev().skip(keep - 1) {
        let doomed = root.join(format!("{PARTIAL}{number}"));
        let _ = fs::rename(folder, &doomed).and_then(|()| fs::remove_dir_all(doomed));
    }
    Ok(name)
}

/// What follows `prefix` in each name that has it.
fn entries(root: &Path, prefix: &str) -> Result<Vec<(String, PathBuf)>, String> {
    let entries = match fs::read_dir(root).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
        Err(why) if why.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries.map_err(about(root))?,
    };
    let matching = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(prefix)?.to_owned(), entry.path()))
    };
    Ok(entries.into_iter().filter_map(matching).collect())
}
