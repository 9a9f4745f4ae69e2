//! Decides which checkpoint a path means.
//!
//! A job that is given no checkpoint starts from the beginning, and its saves soon replace the stored
//! work. So there is none only if nothing suggests that the path was meant to lead to one.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::holder::Holder;
use super::{allgather_results, folder, on_rank_zero, with_path};
use crate::error::error;
use crate::{Communicator, Result};

/// A checkpoint in a folder. The newer of two is the greater.
#[derive(Clone, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
struct Choice {
    /// The number is 0 and the name is empty if the folder is itself the checkpoint.
    number: u64,
    name: String,
}

/// Returns the checkpoint that `root` means, with this rank's [pin](folder::pin) on it. All ranks must
/// call this.
pub(super) fn choose(comm: &Communicator, root: &Path) -> Result<Option<(PathBuf, Option<File>)>> {
    // Rank 0 looks last, so it misses no checkpoint that another rank has seen, even while a job saves.
    let seen = allgather_results(comm, find(root))?;
    let mut first_pin = None;
    let choice = on_rank_zero(comm, || {
        let mut choice = find(root)?;
        loop {
            first_pin = choice.as_ref().and_then(|it| folder::pin(&root.join(&it.name)));
            // No save removes the newest checkpoint. So if this still is that, the pin has come in time.
            match find(root)? {
                newest if newest == choice => return Ok(choice),
                newest => choice = newest,
            }
        }
    })?;
    if let Some((rank, Some(newer))) = seen.iter().enumerate().find(|(_, seen)| **seen > choice) {
        let name = if newer.name.is_empty() { "a checkpoint" } else { &newer.name };
        return Err(error!(
            Checkpoint,
            "{}: rank {rank} sees {name} here, but rank 0 does not. All ranks must see the same folder",
            root.display()
        ));
    }
    Holder::of(&comm.engine().job()).record_newest(root, choice.as_ref().map_or(0, |it| it.number));
    Ok(choice.map(|Choice { name, .. }| {
        let path = if name.is_empty() { root.to_owned() } else { root.join(name) };
        let pin = first_pin.or_else(|| folder::pin(&path));
        (path, pin)
    }))
}

fn find(root: &Path) -> Result<Option<Choice>, String> {
    let names = folder::names(root)?;
    let mut all: Vec<_> = names.iter().filter_map(|name| Some((number_in(name)?, name))).collect();
    // Of entries with one number, those that no save has named so come last.
    all.sort_by_key(|&(number, name)| (number, *name != folder::name_of(number)));
    let Some(&(number, name)) = all.last() else {
        let is_named_so = name_of(root).and_then(exact_number_in).is_some();
        let is_emptied = is_named_so && root.exists() && folder::claims(root)?.is_empty();
        if folder::is_checkpoint(&names) || is_emptied {
            return Ok(Some(Choice::default()));
        }
        return check_is_new(root, is_named_so).map(|()| None);
    };
    let is_doubled = all.iter().filter(|(other, _)| *other == number).count() > 1;
    let why = if folder::is_checkpoint(&names) {
        format!("it is a checkpoint, but also holds {name}. Move one of them elsewhere")
    } else if is_doubled || exact_number_in(name).is_none() {
        format!(
            "{name} may be newer than the other checkpoints, but no save has given it that name. Open \
             one of them by its path, or move {name} elsewhere"
        )
    } else {
        return Ok(Some(Choice { number, name: name.clone() }));
    };
    Err(with_path(root)(why))
}

/// Fails unless `root`, in which there is no checkpoint, can be a folder to which no job has saved yet.
fn check_is_new(root: &Path, is_named_as_checkpoint: bool) -> Result<(), String> {
    if root.exists() {
        return Ok(());
    }
    if let Some(link) = root.ancestors().find(|it| it.is_symlink() && !it.exists()) {
        return Err(format!(
            "{} is a link to nothing. Is its file system mounted?",
            link.display()
        ));
    }
    let has_number = name_of(root).is_some_and(|it| it.ends_with(|it: char| it.is_ascii_digit()));
    let siblings = root.parent().and_then(|parent| folder::checkpoints(parent).ok());
    if is_named_as_checkpoint || has_number && siblings.is_some_and(|it| !it.is_empty()) {
        return Err(with_path(root)(
            "there is no such checkpoint. To open the newest, give the folder that holds them",
        ));
    }
    Ok(())
}

fn name_of(path: &Path) -> Option<&str> {
    path.file_name()?.to_str()
}

/// The 7 of `checkpoint-000007`, and also of `checkpoint-000007.tar`.
fn number_in(name: &str) -> Option<u64> {
    name.strip_prefix(folder::COMPLETE)?.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

fn exact_number_in(name: &str) -> Option<u64> {
    name.strip_prefix(folder::COMPLETE)?.parse().ok()
}
