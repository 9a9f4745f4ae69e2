//! Reads the texts that users write: host files, configuration files and workloads.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::cli::error::Result;

/// The most that a list of hosts or a configuration file may have.
pub const SMALL_FILE_MIB: u64 = 4;

pub fn read(path: &Path) -> Result<String> {
    let text = File::open(path).and_then(|file| read_from(file, SMALL_FILE_MIB));
    Ok(text.map_err(|why| format!("cannot read {}: {why}", path.display()))?)
}

/// Drops the byte order mark that some editors put first.
pub fn read_from(source: impl Read, limit_mib: u64) -> io::Result<String> {
    let limit = limit_mib << 20;
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is longer than {limit_mib} MiB")));
    }
    let text = String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Returns each line with its number, from 1. A line may end in LF, CRLF or CR.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().flat_map(|line| line.split('\r')))
}
