//! Reads a checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::tensor::Tensor;
use super::{Placement, TYPES, allgather_results, choice, index, manifest, stored_type};
use crate::erased::DType;
use crate::error::error;
use crate::training::source::{Source, fill};
use crate::{Communicator, Element, Result, Shaped};

/// A checkpoint on the disk whose checksums have been verified. Any rank can read any of its
/// tensors. Saves do not remove the checkpoint while this value exists.
///
/// In an elastic job, [`Restored`](super::Restored) also presents a commit as this type.
pub struct StoredCheckpoint {
    path: PathBuf,
    tensors: BTreeMap<String, Tensor>,
    _pin: Option<File>,
}

impl StoredCheckpoint {
    /// Opens the newest checkpoint in `folder`, or `folder` itself if that is a checkpoint. Returns
    /// `None` if the folder does not exist, or if no save into it has finished. The path of a
    /// checkpoint that does not exist is an error.
    ///
    /// All ranks must call this, and all get the same result. The job may have another size than
    /// the job that saved. The ranks share the work of checking every byte. A checkpoint that is
    /// damaged, incomplete or of a newer format is an error. To go on from an older checkpoint,
    /// pass its path.
    #[doc(alias("load", "restore"))]
    pub fn open(comm: &Communicator, folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let Some((path, _pin)) = choice::choose(comm, folder.as_ref())? else { return Ok(None) };
        let checked = manifest::read(&path).and_then(|shards| {
            let tensors = index::read(&path, &shards)?;
            let slices =
                tensors.iter().flat_map(|(name, it)| it.slices.iter().map(move |it| (name, it)));
            for (name, slice) in slices.skip(comm.rank()).step_by(comm.size()) {
                slice.stream(name, &(0..0), &mut |_| Ok(())).map_err(|why| why.to_string())?;
            }
            Ok((manifest::digest(&shards), tensors))
        });
        let own = checked.as_ref().map(|(digest, _)| *digest).map_err(String::clone);
        let digests = allgather_results(comm, own)?;
        let stored = Self { path, tensors: checked.expect("no rank has an error").1, _pin };
        match digests.iter().position(|digest| *digest != digests[0]) {
            None => Ok(Some(stored)),
            Some(rank) => Err(stored.error(format!(
                "it has other contents on rank {rank} than on rank 0. All ranks must see the same folder"
            ))),
        }
    }

    /// Makes a checkpoint of the tensors that this rank has of a commit.
    pub(super) fn in_memory(tensors: BTreeMap<String, Tensor>) -> Self {
        Self { path: PathBuf::new(), tensors, _pin: None }
    }

    pub(in crate::training) fn is_commit(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    /// Returns the checkpoint's own folder, such as `checkpoints/checkpoint-000007`. The path
    /// of a commit is empty.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Iterates over the names of the tensors of all ranks, in sorted order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Returns the shape of a tensor, or `None` if there is no such tensor.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|tensor| &tensor.shape[..])
    }

    /// Returns the type of a tensor, or `None` if there is no such tensor.
    pub(in crate::training) fn dtype(&self, name: &str) -> Option<DType> {
        let stored = self.tensors.get(name)?.dtype;
        TYPES.iter().find(|(_, theirs)| *theirs == stored).map(|&(ours, _)| ours)
    }

    /// The key of a tensor that a commit has given only to the key's owner, which is this rank.
    pub(in crate::training) fn key(&self, name: &str) -> Option<super::Key> {
        self.tensors.get(name)?.key
    }

    /// Reads a tensor. `T` must be the type with which the tensor was saved.
    pub fn read<T: Element>(&self, name: &str) -> Result<Shaped<Vec<T>>> {
        let tensor = self.find(name, T::DTYPE)?;
        let mut values = vec![T::zeroed(); tensor.bytes / size_of::<T>()];
        self.read_into(name, &mut values)?;
        Ok(Shaped::new(values, &tensor.shape))
    }

    /// Like [`read`](Self::read), but fills `values`, which must have as many elements as the
    /// tensor.
    pub fn read_into<T: Element>(&self, name: &str, values: &mut [T]) -> Result<()> {
        let tensor = self.find(name, T::DTYPE)?;
        let shape =
            if tensor.bytes == size_of_val(values) { &tensor.shape[..] } else { &[values.len()] };
        let source = self.source(name.into(), T::DTYPE, shape, None)?;
        fill(values, &source)
    }

    /// Checks that the checkpoint has a tensor with this name, type and shape, and returns a source of
    /// its bytes. With a `share`, which is a parameter's number of weights and some of those weights,
    /// the source gives only the values for those weights.
    pub(in crate::training) fn source(
        &self,
        name: String,
        dtype: DType,
        shape: &[usize],
        share: Option<(usize, Range<usize>)>,
    ) -> Result<Source<'_>> {
        let tensor = self.find(&name, dtype)?;
        if tensor.shape != shape {
            let stored = &tensor.shape;
            return Err(
                self.error(format!("{name:?} has the shape {stored:?}, but {shape:?} is needed"))
            );
        }
        let placement = share.map(|(weights, own)| Placement::Share { weights, own });
        let range = placement.unwrap_or(Placement::Replicated).bytes(tensor.bytes);
        if !tensor.has(&range) {
            return Err(self.error(format!(
                "{name:?} was committed sharded, and this rank has only its share"
            )));
        }
        Ok(Box::new(move |sink| tensor.stream(&name, &range, sink)))
    }

    /// Fails unless the checkpoint has a tensor with this name, type and shape.
    pub(in crate::training) fn check<T: Element>(&self, name: &str, shape: &[usize]) -> Result<()> {
        self.source(name.into(), T::DTYPE, shape, None).map(drop)
    }

    fn find(&self, name: &str, dtype: DType) -> Result<&Tensor> {
        let tensor = self.tensors.get(name);
        let tensor = tensor.ok_or_else(|| self.error(format!("there is no tensor {name:?}")))?;
        let (stored, wanted) = (tensor.dtype, stored_type(dtype));
        let why = || format!("{name:?} is {stored}, but {wanted} is needed");
        if stored == wanted { Ok(tensor) } else { Err(self.error(why())) }
    }

    pub(in crate::training) fn error(&self, why: String) -> crate::Error {
        match self.is_commit() {
            true => error!(Checkpoint, "the last commit: {why}"),
            false => error!(Checkpoint, "{}: {why}", self.path.display()),
        }
    }
}

impl std::fmt::Debug for StoredCheckpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("StoredCheckpoint").field(&self.path).finish()
    }
}
