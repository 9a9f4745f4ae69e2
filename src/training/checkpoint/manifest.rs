//! The manifest: the file that lists a checkpoint's shards, with their sizes and checksums.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::with_path;
use crate::training::agreement;

pub(super) const FILE: &str = "manifest.json";
const FORMAT: &str = "ringfuse checkpoint";
/// The version that is written. Version 1 is the same format without slices.
const VERSION: u64 = 2;
/// The largest size of a manifest, and of a shard's header. safetensors has this limit for headers.
pub(super) const MAX_BYTES: u64 = 100_000_000;

/// The fields that every version of the format has. Nothing else is read from a newer version.
#[derive(Serialize, Deserialize)]
struct FormatVersion {
    format: String,
    version: u64,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(flatten)]
    format: FormatVersion,
    /// The number of shards. It is stored so that a missing entry in `shards` is noticed.
    ranks: usize,
    shards: Vec<Shard>,
}

/// The description of one rank's file. Digests are BLAKE3 hashes in hexadecimal.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Shard {
    pub file: String,
    pub bytes: u64,
    /// The digest of the header's JSON.
    pub header: String,
    /// The digest of each tensor's bytes, by the tensor's name.
    pub tensors: BTreeMap<String, String>,
    /// Those of the `tensors` that are only a slice of the tensor with their name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub slices: BTreeMap<String, SliceInfo>,
}

/// Where a slice belongs.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SliceInfo {
    /// The shape of the whole tensor.
    pub shape: Vec<usize>,
    /// The index of the slice's first element in the flattened tensor.
    pub start: usize,
}

pub(super) fn write(folder: &Path, shards: &[Shard]) -> Result<(), String> {
    let format = FormatVersion { format: FORMAT.to_owned(), version: VERSION };
    let manifest = Manifest { format, ranks: shards.len(), shards: shards.to_vec() };
    let path = folder.join(FILE);
    let text = serde_json::to_vec_pretty(&manifest).map_err(with_path(&path))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(with_path(&path)("there are too many tensors; the limit is about 500,000"));
    }
    let write = |mut file: File| file.write_all(&text).and_then(|()| file.sync_all());
    File::create_new(&path).and_then(write).map_err(with_path(&path))
}

pub(super) fn read(folder: &Path) -> Result<Vec<Shard>, String> {
    let path = folder.join(FILE);
    read_file(&path).map_err(with_path(&path))
}

/// Tells a checkpoint from those with other contents.
pub(super) fn digest(shards: &[Shard]) -> u64 {
    agreement::digest(
        &serde_json::to_vec(shards).expect("names and numbers can be written as JSON"),
    )
}

fn read_file(path: &Path) -> Result<Vec<Shard>, Box<dyn Error>> {
    let open = || File::open(path).map(|file| BufReader::new(file.take(MAX_BYTES)));
    let damaged = |why| format!("it is damaged: {why}");
    let FormatVersion { format, version } = serde_json::from_reader(open()?).map_err(damaged)?;
    if format != FORMAT {
        return Err("it is not a ringfuse checkpoint".into());
    } else if version > VERSION {
        let advice = format!("this ringfuse reads up to version {VERSION}. Use a newer ringfuse");
        return Err(format!("it has format version {version}, but {advice}").into());
    }
    let Manifest { ranks, shards, .. } = serde_json::from_reader(open()?).map_err(damaged)?;
    let is_in_folder = |it: &Shard| Path::new(&it.file).file_name() == Some(it.file.as_ref());
    if ranks != shards.len() || !shards.iter().all(is_in_folder) {
        return Err("it is damaged: it does not list one file of its folder for each rank".into());
    }
    Ok(shards)
}
