//! The file that says what a checkpoint consists of.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::about;

pub(super) const FILE: &str = "manifest.json";
const FORMAT: &str = "ringfuse checkpoint";
const VERSION: u64 = 1;
/// For a manifest, and for the header of a shard, where it is safetensors' own limit.
pub(super) const MOST_BYTES: u64 = 100_000_000;

/// What every version has, and all that is read of a newer one.
#[derive(Serialize, Deserialize)]
struct Label {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(flatten)]
    label: Label,
    /// So that a lost entry shows.
    ranks: usize,
    shards: Vec<Shard>,
}

/// One rank's file. Digests are BLAKE3 in hexadecimal.
#[derive(Serialize, Deserialize)]
pub(super) struct Shard {
    pub file: String,
    pub bytes: u64,
    /// The digest of the header's JSON.
    pub header: String,
    pub tensors: BTreeMap<String, String>,
}

pub(super) fn write(folder: &Path, shards: Vec<Shard>) -> Result<(), String> {
    let label = Label { format: FORMAT.to_owned(), version: VERSION };
    let (manifest, path) = (Manifest { label, ranks: shards.len(), shards }, folder.join(FILE));
    let text = serde_json::to_vec_pretty(&manifest).map_err(about(&path))?;
    if text.len() as u64 > MOST_BYTES {
        return Err(about(&path)("there are too many tensors; the limit is about 500,000"));
    }
    let write = |mut file: File| file.write_all(&text).and_then(|()| file.sync_all());
    File::create_new(&path).and_then(write).map_err(about(&path))
}

pub(super) fn read(folder: &Path) -> Result<Vec<Shard>, String> {
    let path = folder.join(FILE);
    let open = || {
        File::open(&path).map(|file| BufReader::new(file.take(MOST_BYTES))).map_err(about(&path))
    };
    let damaged = |why: serde_json::Error| about(&path)(format!("it is damaged: {why}"));
    let Label { format, version } = serde_json::from_reader(open()?).map_err(damaged)?;
    if format != FORMAT {
        return Err(about(&path)("it is no ringfuse checkpoint"));
    } else if version > VERSION {
        let why = format!(
            "it has format version {version}, and this ringfuse reads up to {VERSION}. Use a newer one"
        );
        return Err(about(&path)(why));
    }
    let Manifest { ranks, shards, .. } = serde_json::from_reader(open()?).map_err(damaged)?;
    let is_here =
        |shard: &Shard| Path::new(&shard.file).file_name().is_some_and(|name| *name == *shard.file);
    if ranks != shards.len() || !shards.iter().all(is_here) {
        return Err(about(&path)(
            "it is damaged: it does not list one file of its folder for each rank",
        ));
    }
    Ok(shards)
}
