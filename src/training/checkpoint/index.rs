//! Finds the tensors of a checkpoint in the headers of its shards.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::{Metadata, TensorInfo};

use super::manifest::{self, Shard};
use super::tensor::{Location, Slice, Tensor};
use super::{tensor_bytes, with_path};

/// Returns the tensors of the checkpoint in `folder`, by their names. It reads only the headers.
pub(super) fn read(folder: &Path, shards: &[Shard]) -> Result<BTreeMap<String, Tensor>, String> {
    let mut tensors = BTreeMap::new();
    for shard in shards {
        let file = folder.join(&shard.file).into();
        read_header(&file, shard, &mut tensors).map_err(with_path(&file))?;
    }
    match tensors.iter().find(|(_, tensor)| !tensor.has(&(0..tensor.bytes))) {
        Some((name, _)) => {
            let why = format!("it is damaged: the slices of {name:?} do not fit together");
            Err(with_path(&folder.join(manifest::FILE))(why))
        }
        None => Ok(tensors),
    }
}

/// Checks the size and the header of one shard's file, and adds the shard's tensors to `tensors`.
fn read_header(
    path: &Arc<Path>,
    shard: &Shard,
    tensors: &mut BTreeMap<String, Tensor>,
) -> Result<(), Box<dyn Error>> {
    let damaged = |why: &str| format!("it is damaged: {why}");
    let mut file = File::open(path)?;
    let bytes = file.metadata()?.len();
    if bytes != shard.bytes {
        return Err(format!("it has {bytes} bytes, but was saved with {}", shard.bytes).into());
    }
    let (mut length, mut header) = ([0; 8], Vec::new());
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length).min(manifest::MAX_BYTES);
    file.take(length).read_to_end(&mut header)?;
    if blake3::hash(&header).to_string() != shard.header {
        return Err(damaged("its header does not match its checksum").into());
    }
    let metadata = serde_json::from_slice::<Metadata>(&header);
    let (metadata, data_start) = (metadata.map_err(|why| damaged(&why.to_string()))?, 8 + length);
    if (metadata.data_len() as u64).checked_add(data_start) != Some(bytes) {
        return Err(damaged("its header does not describe its size").into());
    }
    for (name, info) in metadata.tensors() {
        let digest = shard.tensors.get(&name).cloned();
        let digest = digest.ok_or_else(|| damaged(&format!("the manifest lacks {name:?}")))?;
        let &TensorInfo { dtype, ref shape, data_offsets: (first, end) } = info;
        let misfit = || damaged(&format!("the manifest does not describe the slice of {name:?}"));
        let (shape, bytes, start) = match shard.slices.get(&name) {
            None => (shape, end - first, 0),
            Some(slice) => {
                let bytes = tensor_bytes(dtype, &slice.shape).ok_or_else(misfit)?;
                (&slice.shape, bytes, tensor_bytes(dtype, &[slice.start]).ok_or_else(misfit)?)
            }
        };
        let range = start..start.saturating_add(end - first);
        let new = || Tensor { dtype, shape: shape.clone(), bytes, slices: Vec::new(), key: None };
        let tensor = tensors.entry(name.clone()).or_insert_with(new);
        if (tensor.dtype, &tensor.shape) != (dtype, shape) || range.end > bytes {
            return Err(misfit().into());
        }
        let offset = data_start + first as u64;
        tensor
            .add(Slice { range, location: Location::File { path: path.clone(), offset, digest } });
    }
    Ok(())
}
