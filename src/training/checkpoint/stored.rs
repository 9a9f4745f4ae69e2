//! Reading a checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::manifest::{self, Shard};
use super::{PIECE_BYTES, about, dtype, folder, pool};
use crate::error::error;
use crate::{Communicator, Element, Result, Shaped};

struct Tensor {
    file: Arc<Path>,
    offset: u64,
    bytes: usize,
    dtype: Dtype,
    shape: Vec<usize>,
    digest: String,
}

/// A checkpoint on the disk that has been found whole. Any rank can read any of its tensors.
pub struct StoredCheckpoint {
    path: PathBuf,
    tensors: BTreeMap<String, Tensor>,
}

impl StoredCheckpoint {
    /// Opens the newest checkpoint in `folder`, or `folder` itself if it is one. `None` if there is
    /// no such folder, or no save in it has ended.
    ///
    /// All ranks call this, in a job of any size, and all get the same result. Between them they
    /// check every byte. A checkpoint that is damaged, incomplete or of a newer format is an error:
    /// to go on from an older one, give that one's path.
    pub fn open(comm: &Communicator, folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let root = folder.as_ref();
        let choice = if comm.rank() == 0 { choose(root) } else { Ok(None) };
        let Some(name) = pool(comm, choice)?.swap_remove(0) else { return Ok(None) };
        let path = if name.is_empty() { root.to_owned() } else { root.join(name) };
        let mut tensors = BTreeMap::new();
        let checked = manifest::read(&path).and_then(|shards| {
            shards.iter().try_for_each(|shard| index(&path, shard, &mut tensors))?;
            let mut own = tensors.iter().skip(comm.rank()).step_by(comm.size());
            own.try_for_each(|(name, tensor)| tensor.stream(name, &mut |_| Ok(())))
        });
        pool(comm, checked)?;
        Ok(Some(Self { path, tensors }))
    }

    /// The checkpoint's own folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The names of all ranks' tensors, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// `None` if there is no such tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|tensor| &tensor.shape[..])
    }

    /// A tensor that was saved with this type.
    pub fn read<T: Element>(&self, name: &str) -> Result<Shaped<Vec<T>>> {
        let tensor = self.find::<T>(name)?;
        let mut values = vec![T::zeroed(); tensor.bytes / size_of::<T>()];
        self.read_into(name, &mut values)?;
        Ok(Shaped::new(values, &tensor.shape))
    }

    /// Like [`read`](Self::read), into as many values as the tensor has.
    pub fn read_into<T: Element>(&self, name: &str, mut values: &mut [T]) -> Result<()> {
        if self.find::<T>(name)?.bytes != size_of_val(values) {
            return self.expect::<T>(name, &[values.len()]);
        }
        self.read_pieces(name, |piece| {
            values.split_off_mut(..piece.len()).expect("the sizes agree").copy_from_slice(piece);
            Ok(())
        })
    }

    pub(in crate::training) fn read_pieces<T: Element>(
        &self,
        name: &str,
        mut sink: impl FnMut(&[T]) -> io::Result<()>,
    ) -> Result<()> {
        let streamed =
            self.find::<T>(name)?.stream(name, &mut |piece| sink(bytemuck::cast_slice(piece)));
        streamed.map_err(|why| error!(Checkpoint, "{why}"))
    }

    pub(in crate::training) fn expect<T: Element>(
        &self,
        name: &str,
        shape: &[usize],
    ) -> Result<()> {
        match &self.find::<T>(name)?.shape {
            stored if stored == shape => Ok(()),
            stored => Err(error!(
                Checkpoint,
                "{}: {name:?} has the shape {stored:?}, but {shape:?} is needed",
                self.path.display()
            )),
        }
    }

    fn find<T: Element>(&self, name: &str) -> Result<&Tensor> {
        let (path, wanted) = (self.path.display(), dtype::<T>());
        match self.tensors.get(name) {
            Some(tensor) if tensor.dtype == wanted => Ok(tensor),
            Some(Tensor { dtype, .. }) => {
                Err(error!(Checkpoint, "{path}: {name:?} is {dtype}, but {wanted} is needed"))
            }
            None => Err(error!(Checkpoint, "{path}: there is no tensor {name:?}")),
        }
    }
}

impl std::fmt::Debug for StoredCheckpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("StoredCheckpoint").field(&self.path).finish()
    }
}

impl Tensor {
    /// The pieces are aligned for any element.
    fn stream(
        &self,
        name: &str,
        sink: &mut dyn FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<(), String> {
        let mut words = vec![0_u64; self.bytes.min(PIECE_BYTES).div_ceil(8)];
        let mut hasher = blake3::Hasher::new();
        let read = |mut file: File| {
            file.seek(SeekFrom::Start(self.offset))?;
            (0..self.bytes).step_by(PIECE_BYTES).try_for_each(|start| {
                let piece = &mut bytemuck::cast_slice_mut(&mut words)
                    [..PIECE_BYTES.min(self.bytes - start)];
                file.read_exact(piece)?;
                hasher.update(piece);
                sink(piece)
            })
        };
        File::open(&self.file).and_then(read).map_err(about(&self.file))?;
        if hasher.finalize().to_string() != self.digest {
            return Err(about(&self.file)(format!(
                "it is damaged: {name:?} does not match its checksum"
            )));
        }
        Ok(())
    }
}

/// The name of the checkpoint within `root`, which is empty for `root` itself.
fn choose(root: &Path) -> Result<Option<String>, String> {
    if root.join(manifest::FILE).exists() || root.join("rank-00000.safetensors").exists() {
        return Ok(Some(String::new()));
    }
    Ok(folder::list(root)?.pop().and_then(|(_, path)| Some(path.file_name()?.to_str()?.to_owned())))
}

fn index(
    folder: &Path,
    shard: &Shard,
    tensors: &mut BTreeMap<String, Tensor>,
) -> Result<(), String> {
    let path: Arc<Path> = folder.join(&shard.file).into();
    let damaged = |why: &str| about(&path)(format!("it is damaged: {why}"));
    let mut file = File::open(&path).map_err(about(&path))?;
    let bytes = file.metadata().map_err(about(&path))?.len();
    if bytes != shard.bytes {
        return Err(about(&path)(format!(
            "it has {bytes} bytes, but was saved with {}",
            shard.bytes
        )));
    }
    let (mut length, mut header) = ([0; 8], Vec::new());
    file.read_exact(&mut length).map_err(about(&path))?;
    let length = u64::from_le_bytes(length).min(manifest::MOST_BYTES);
    file.take(length).read_to_end(&mut header).map_err(about(&path))?;
    if blake3::hash(&header).to_string() != shard.header {
        return Err(damaged("its header does not match its checksum"));
    }
    let metadata: Metadata =
        serde_json::from_slice(&header).map_err(|why| damaged(&why.to_string()))?;
    if (metadata.data_len() as u64).checked_add(8 + length) != Some(bytes) {
        return Err(damaged("its header does not describe its size"));
    }
    for (name, info) in metadata.tensors() {
        let digest = shard
            .tensors
            .get(&name)
            .ok_or_else(|| damaged(&format!("the manifest lacks {name:?}")))?
            .clone();
        let ((start, end), dtype, shape) = (info.data_offsets, info.dtype, info.shape.clone());
        tensors.insert(
            name,
            Tensor {
                file: path.clone(),
                offset: 8 + length + start as u64,
                bytes: end - start,
                dtype,
                shape,
                digest,
            },
        );
    }
    Ok(())
}
