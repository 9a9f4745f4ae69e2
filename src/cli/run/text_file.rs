//! Reads the small texts that users write: host files, configuration files and lists of hosts.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::cli::error::Result;

const MAX_BYTES: u64 = 4 << 20;

pub fn read(path: &Path) -> Result<String> {
    let text = File::open(path).and_then(read_from);
    Ok(text.map_err(|why| format!("cannot read {}: {why}", path.display()))?)
}

/// Drops the byte order mark that some editors put first.
pub fn read_from(source: impl Read) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("it is longer than 4 MiB"));
    }
    let text = String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
