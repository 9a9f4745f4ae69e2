//! Lists the shared libraries that a process has loaded.

use std::path::{Path, PathBuf};

/// Returns the files that the process `pid` has mapped and whose names start with `prefix`. The
/// list is empty for a process of another user. `pid` may be `self`.
pub(super) fn loaded(pid: &str, prefix: &str) -> Vec<PathBuf> {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    // The path is the last column, and no other column has a slash.
    let paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_wanted =
        |path: &&Path| path.file_name().is_some_and(|it| it.to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = paths.filter(is_wanted).map(Path::to_owned).collect();
    paths.dedup();
    paths
}

/// Returns the pids of this process's parent, of its grandparent, and so on.
pub(super) fn ancestors() -> impl Iterator<Item = String> {
    let parent = |pid: &String| {
        let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:\t")).map(str::to_owned)
    };
    std::iter::successors(Some("self".to_owned()), parent).skip(1)
}
