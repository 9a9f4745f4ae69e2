//! Writes a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};

use super::holder::Holder;
use super::manifest::{self, Shard, SliceInfo};
use super::{
    Placement, allgather_results, claim, folder, index, on_rank_zero, stored_type, tensor_bytes,
    with_path,
};
use crate::erased::DType;
use crate::error::error;
use crate::training::agreement::{check_same_shapes, digest, first_difference};
use crate::training::source::{Sink, Source, source};
use crate::{Communicator, Element, Result};

pub(super) struct Entry<'a> {
    pub name: String,
    pub dtype: DType,
    /// The shape of the whole tensor, even if this rank has only a share of it.
    pub shape: Vec<usize>,
    /// The size of the whole tensor.
    pub bytes: usize,
    pub placement: Placement,
    /// Gives the bytes that this rank has.
    pub source: Source<'a>,
}

/// The tensors that this rank saves in a checkpoint. They are borrowed, not copied.
///
/// ```
/// use ringfuse::training::{Checkpoint, StoredCheckpoint};
///
/// let folder = tempfile::tempdir()?;
/// ringfuse::launch(2, |comm| {
///     let (epoch, own) = ([7_u64], [comm.rank() as f32; 3]);
///     let mut checkpoint = Checkpoint::new();
///     checkpoint.replicated("epoch", &epoch, &[]).part(format!("part {}", comm.rank()), &own, &[3]);
///     checkpoint.save(&comm, &folder)
/// })?;
///
/// let stored = StoredCheckpoint::open(&ringfuse::init()?, &folder)?.expect("there is one");
/// assert_eq!(stored.read::<f32>("part 1")?.as_slice(), [1.0; 3]);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Default)]
pub struct Checkpoint<'a> {
    pub(super) entries: Vec<Entry<'a>>,
    keep: Option<usize>,
}

impl<'a> Checkpoint<'a> {
    /// Makes a checkpoint with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor that is the same on all ranks. Every rank must add it. [`save`](Self::save)
    /// checks that the values are the same, and only rank 0 writes them.
    pub fn replicated<T: Element>(
        &mut self,
        name: impl Into<String>,
        values: &'a [T],
        shape: &[usize],
    ) -> &mut Self {
        self.add_values(name.into(), values, shape, Placement::Replicated)
    }

    /// Adds a tensor that only this rank has, under a name that no other rank uses.
    pub fn part<T: Element>(
        &mut self,
        name: impl Into<String>,
        values: &'a [T],
        shape: &[usize],
    ) -> &mut Self {
        self.add_values(name.into(), values, shape, Placement::Unique)
    }

    /// Sets how many checkpoints stay in the folder after a save, counting the new one. The default
    /// is 2, and 0 keeps all of them. One that a [`StoredCheckpoint`](super::StoredCheckpoint) has open
    /// stays too.
    #[doc(alias = "max_to_keep")]
    pub fn keep(&mut self, count: usize) -> &mut Self {
        self.keep = Some(if count == 0 { usize::MAX } else { count });
        self
    }

    /// Adds a whole tensor that lies in host memory.
    pub(in crate::training) fn add_values<T: Element>(
        &mut self,
        name: String,
        values: &'a [T],
        shape: &[usize],
        placement: Placement,
    ) -> &mut Self {
        let (bytes, source) = (size_of_val(values), source(values));
        self.entries.push(Entry {
            name,
            dtype: T::DTYPE,
            shape: shape.into(),
            bytes,
            placement,
            source,
        });
        self
    }

    /// Adds a tensor, or this rank's share of one, whose bytes come from `source`.
    pub(in crate::training) fn add(
        &mut self,
        name: String,
        dtype: DType,
        shape: &[usize],
        placement: Placement,
        source: Source<'a>,
    ) {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        self.entries.push(Entry { name, dtype, shape: shape.into(), bytes, placement, source });
    }

    /// Writes a new checkpoint into `folder`, which all ranks must see, and returns its path.
    ///
    /// All ranks must call this, and all get the same result. The checkpoint becomes visible only
    /// when the files of all ranks are on the disk. Older checkpoints are removed only after that.
    ///
    /// From its first save until it closes, a job has the folder to itself. The save of any other job
    /// fails and changes nothing. So does that of a job which has opened the folder, if another has
    /// saved to it since.
    pub fn save(&self, comm: &Communicator, folder: impl AsRef<Path>) -> Result<PathBuf> {
        let (root, rank) = (folder.as_ref(), comm.rank());
        self.check(comm)?;
        let claim = claim::acquire(comm, root)?;
        let partial = root.join(on_rank_zero(comm, || folder::begin(root, claim))?);
        let saved = allgather_results(comm, self.write_shard(&partial, rank)).and_then(|shards| {
            on_rank_zero(comm, || {
                check_shards(&partial, &shards)?;
                manifest::write(&partial, &shards)?;
                folder::commit(root, &partial, claim, self.keep.unwrap_or(2))
            })
        });
        if saved.is_err() && rank == 0 {
            let _ = std::fs::remove_dir_all(&partial);
        }
        let number = saved?;
        Holder::of(&comm.engine().job()).record_newest(root, number);
        Ok(root.join(folder::name_of(number)))
    }

    /// Fails on all ranks unless the tensors of all ranks are fit to be stored.
    pub(super) fn check(&self, comm: &Communicator) -> Result<()> {
        // The barrier succeeds only if all earlier operations have. Those on GPUs may have been waited
        // for only on their streams, and one that has failed would have left undefined values.
        comm.barrier()?;
        allgather_results(comm, self.check_entries(comm))?;
        self.check_replicated(comm)
    }

    fn check_entries(&self, comm: &Communicator) -> Result<(), String> {
        // safetensors reserves this name.
        let mut names = BTreeSet::from(["__metadata__"]);
        for Entry { name, dtype, shape, bytes, placement, .. } in &self.entries {
            if tensor_bytes(stored_type(*dtype), shape) != Some(*bytes) {
                return Err(format!("the values of {name:?} do not fill the shape {shape:?}"));
            } else if !names.insert(name) {
                return Err(format!("the name {name:?} is taken"));
            } else if matches!(placement, Placement::Local { .. }) && !placement.belongs_on(comm) {
                return Err(format!(
                    "{name:?} is of a model under local SGD, of which each rank has a part. Save it on \
                     the communicator with which it was made"
                ));
            }
        }
        Ok(())
    }

    /// Checks that the replicated tensors are the same on all ranks. Without this check, rank 0
    /// could save weights that went stale while it had joined, and they would be loaded on all
    /// ranks.
    fn check_replicated(&self, comm: &Communicator) -> Result<()> {
        let mut entries: Vec<_> =
            self.entries.iter().filter(|entry| entry.is_replicated()).collect();
        entries.sort_by_key(|entry| &entry.name);
        let shapes = entries.iter().map(|entry| (entry.name.clone(), entry.shape.clone()));
        check_same_shapes(comm, "the checkpoint's replicated tensors", shapes.collect())?;
        // An error in reading a tensor is not lost here. Either the digest differs from that of the
        // other ranks, or rank 0 fails too when it writes the tensor.
        let hashes = entries.iter().map(|entry| entry.write(&mut io::sink()).unwrap_or_default());
        let digests: Vec<_> = hashes.map(|hash| digest(hash.as_bytes())).collect();
        match first_difference(comm, &digests)?.map(|index| &entries[index].name) {
            Some(name) => Err(error!(
                Mismatch,
                "{name:?} is saved as replicated, but differs between ranks. After a join, broadcast \
                 from last_rank first. Also broadcast what each rank updates alone, such as running statistics"
            )),
            None => Ok(()),
        }
    }

    /// Writes this rank's safetensors file into `folder`.
    fn write_shard(&self, folder: &Path, rank: usize) -> Result<Shard, String> {
        let file = format!("rank-{rank:05}.safetensors");
        let path = folder.join(&file);
        let is_written = |entry: &&Entry<'_>| rank == 0 || !entry.is_replicated();
        let mut entries: Vec<_> = self.entries.iter().filter(is_written).collect();
        // The widest types come first, so that every tensor is aligned for a reader that maps the
        // file.
        entries.sort_by_key(|entry| (std::cmp::Reverse(entry.dtype.size()), &entry.name));
        let (mut end, mut slices) = (0, BTreeMap::new());
        let infos = entries.iter().map(|Entry { name, dtype, shape, bytes, placement, .. }| {
            let (own, mut shape) = (placement.bytes(*bytes), shape.clone());
            if let Placement::Share { .. } = placement {
                let whole = std::mem::replace(&mut shape, vec![own.len() / dtype.size()]);
                slices.insert(
                    name.clone(),
                    SliceInfo { shape: whole, start: own.start / dtype.size() },
                );
            }
            let data_offsets = (end, end + own.len());
            end = data_offsets.1;
            (name.clone(), TensorInfo { dtype: stored_type(*dtype), shape, data_offsets })
        });
        let metadata = Metadata::new(None, infos.collect()).map_err(with_path(&path))?;
        let mut header = serde_json::to_vec(&metadata).map_err(with_path(&path))?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let mut tensors = BTreeMap::new();
        let write = |file: File| {
            let mut out = BufWriter::new(file);
            out.write_all(&(header.len() as u64).to_le_bytes())?;
            out.write_all(&header)?;
            for entry in entries {
                tensors.insert(entry.name.clone(), entry.write(&mut out)?);
            }
            out.into_inner()?.sync_all()
        };
        let explain = |why: io::Error| match why.kind() {
            io::ErrorKind::NotFound => format!("{why}. All ranks must see the same folder"),
            _ => why.to_string(),
        };
        File::create_new(&path).and_then(write).map_err(explain).map_err(with_path(&path))?;
        let bytes = (8 + header.len() + end) as u64;
        Ok(Shard { file, bytes, header: blake3::hash(&header).to_string(), tensors, slices })
    }
}

impl Entry<'_> {
    fn is_replicated(&self) -> bool {
        self.placement == Placement::Replicated
    }

    /// Passes the bytes that this rank has to `sink`, and checks that they are as many as they should be.
    pub fn stream(&self, sink: Sink<'_>) -> Result<()> {
        let (mut given, needed) = (0, self.placement.bytes(self.bytes).len());
        (self.source)(&mut |piece| {
            given += piece.len();
            sink(piece)
        })?;
        if given != needed {
            return Err(error!(Checkpoint, "{:?} has {given} bytes, not {needed}", self.name));
        }
        Ok(())
    }

    /// Writes the bytes that this rank has to `out`, and returns their digest.
    fn write(&self, out: &mut impl Write) -> io::Result<String> {
        let mut hasher = blake3::Hasher::new();
        let written = self.stream(&mut |piece| {
            hasher.update(piece);
            out.write_all(piece).map_err(|why| error!(Checkpoint, "{why}"))
        });
        written.map(|()| hasher.finalize().to_string()).map_err(io::Error::other)
    }
}

/// Checks, on rank 0, that the files of all ranks are there in full, and that they fit together.
fn check_shards(folder: &Path, shards: &[Shard]) -> Result<(), String> {
    let mut writers = BTreeMap::new();
    for (rank, shard) in shards.iter().enumerate() {
        let path = folder.join(&shard.file);
        // Opening the file makes a network file system fetch its current size.
        let metadata =
            File::open(&path).and_then(|file| file.metadata()).map_err(with_path(&path))?;
        if metadata.len() != shard.bytes {
            return Err(with_path(&path)("rank 0 sees a different size than was written"));
        }
        let is_slice = |name| shard.slices.contains_key(name);
        check_names(&mut writers, rank, shard.tensors.keys().filter(|&name| !is_slice(name)))?;
    }
    // A model that was sharded on another communicator would leave gaps between the slices.
    if shards.iter().any(|shard| !shard.slices.is_empty()) {
        index::read(folder, shards)?;
    }
    Ok(())
}

/// Records that `rank` has the tensors with these names, and fails if another rank has one of them.
pub(super) fn check_names<'a>(
    writers: &mut BTreeMap<&'a String, usize>,
    rank: usize,
    names: impl IntoIterator<Item = &'a String>,
) -> Result<(), String> {
    names.into_iter().try_for_each(|name| match writers.insert(name, rank) {
        Some(other) => Err(format!("ranks {other} and {rank} both have a tensor called {name:?}")),
        None => Ok(()),
    })
}
