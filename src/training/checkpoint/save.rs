//! Writing a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::manifest::{self, Shard};
use super::{about, dtype, folder, pool};
use crate::error::error;
use crate::training::named;
use crate::{Communicator, Element, ReduceOp, Result};

/// Hands a tensor's bytes to its argument, in as many pieces as it likes.
type Source<'a> = Box<dyn Fn(&mut dyn FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> + 'a>;

struct Entry<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: usize,
    is_replicated: bool,
    source: Source<'a>,
}

/// One rank's tensors, borrowed until they are saved.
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
pub struct Checkpoint<'a> {
    entries: Vec<Entry<'a>>,
    keep: usize,
}

impl Default for Checkpoint<'_> {
    fn default() -> Self {
        Self { entries: Vec::new(), keep: 2 }
    }
}

impl<'a> Checkpoint<'a> {
    /// With no tensors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor that all ranks add, with the same values. That is checked, and one writes it.
    pub fn replicated<T: Element>(
        &mut self,
        name: impl Into<String>,
        values: &'a [T],
        shape: &[usize],
    ) -> &mut Self {
        self.add::<T>(
            name.into(),
            shape,
            values.len(),
            true,
            Box::new(|sink| sink(bytemuck::cast_slice(values))),
        )
    }

    /// Adds a tensor that only this rank has, under a name that no other rank uses.
    pub fn part<T: Element>(
        &mut self,
        name: impl Into<String>,
        values: &'a [T],
        shape: &[usize],
    ) -> &mut Self {
        self.add::<T>(
            name.into(),
            shape,
            values.len(),
            false,
            Box::new(|sink| sink(bytemuck::cast_slice(values))),
        )
    }

    /// How many checkpoints stay in the folder, this one included. The default is 2, and 0 is all.
    pub fn keep(&mut self, count: usize) -> &mut Self {
        self.keep = if count == 0 { usize::MAX } else { count };
        self
    }

    pub(in crate::training) fn add<T: Element>(
        &mut self,
        name: String,
        shape: &[usize],
        len: usize,
        is_replicated: bool,
        source: Source<'a>,
    ) -> &mut Self {
        let (dtype, shape, bytes) = (dtype::<T>(), shape.into(), len * size_of::<T>());
        self.entries.push(Entry { name, dtype, shape, bytes, is_replicated, source });
        self
    }

    /// Writes a new checkpoint in `folder`, which all ranks must see, and returns its path.
    ///
    /// All ranks call this, and all get the same result. The checkpoint appears whole, once every
    /// rank's file is on the disk. Only then are older ones removed.
    pub fn save(&self, comm: &Communicator, folder: impl AsRef<Path>) -> Result<PathBuf> {
        let (root, rank) = (folder.as_ref(), comm.rank());
        let on_first_rank = |work: &mut dyn FnMut() -> Result<String, String>| {
            Ok::<_, crate::Error>(root.join(
                pool(comm, if rank == 0 { work() } else { Ok(String::new()) })?.swap_remove(0),
            ))
        };
        pool(comm, self.check())?;
        self.check_replicas(comm)?;
        let partial = on_first_rank(&mut || folder::begin(root))?;
        let saved = pool(comm, self.write(&partial, rank)).and_then(|mut shards| {
            on_first_rank(&mut || {
                check_shards(&partial, &shards)?;
                manifest::write(&partial, std::mem::take(&mut shards))?;
                folder::commit(root, &partial, self.keep)
            })
        });
        if saved.is_err() && rank == 0 {
            // The next save would remove it, but the disk may be full now.
            let _ = std::fs::remove_dir_all(&partial);
        }
        saved
    }

    fn check(&self) -> Result<(), String> {
        let mut names = BTreeSet::from(["__metadata__"]);
        for Entry { name, dtype, shape, bytes, .. } in &self.entries {
            let needed = shape
                .iter()
                .try_fold(dtype.bitsize() / 8, |bytes, &length| bytes.checked_mul(length));
            if needed != Some(*bytes) {
                return Err(format!("the values of {name:?} do not fill the shape {shape:?}"));
            } else if !names.insert(name) {
                return Err(format!("the name {name:?} is taken"));
            }
        }
        Ok(())
    }

    /// Otherwise the stale weights of a rank that has joined could be saved for everyone's.
    fn check_replicas(&self, comm: &Communicator) -> Result<()> {
        let replicas = self.entries.iter().filter(|entry| entry.is_replicated);
        let replicas: BTreeMap<_, _> = replicas.map(|entry| (&entry.name, entry)).collect();
        let outline = replicas.values().map(|entry| (entry.name.clone(), entry.shape.clone()));
        named::check_same(comm, "the checkpoint's replicated tensors", outline.collect())?;
        // A tensor that cannot be read here differs from those that can, or fails when it is written.
        let digest = |entry: &&Entry<'_>| {
            named::digest(entry.copy(&mut io::sink()).unwrap_or_default().as_bytes())
        };
        let mut bounds: Vec<u64> =
            replicas.values().map(digest).flat_map(|digest| [digest, !digest]).collect();
        comm.allreduce("ringfuse.replicas", &mut bounds, ReduceOp::Max)?;
        match replicas.keys().zip(bounds.chunks(2)).find(|(_, bounds)| bounds[0] != !bounds[1]) {
            Some((name, _)) => Err(error!(
                Mismatch,
                "{name:?} is saved as replicated, but differs between ranks. After a join, broadcast \
                 from last_rank first. Broadcast what each rank updates alone too, such as running statistics"
            )),
            None => Ok(()),
        }
    }

    fn write(&self, folder: &Path, rank: usize) -> Result<Shard, String> {
        let file = format!("rank-{rank:05}.safetensors");
        let path = folder.join(&file);
        let mut entries: Vec<_> =
            self.entries.iter().filter(|entry| rank == 0 || !entry.is_replicated).collect();
        // The widest types first, so that every tensor is aligned for whoever maps the file.
        entries.sort_by_key(|entry| (std::cmp::Reverse(entry.dtype.bitsize()), &entry.name));
        let mut end = 0;
        let info = |Entry { name, dtype, shape, bytes, .. }: &&Entry<'_>| {
            end += bytes;
            (
                name.clone(),
                TensorInfo {
                    dtype: *dtype,
                    shape: shape.clone(),
                    data_offsets: (end - bytes, end),
                },
            )
        };
        let metadata =
            Metadata::new(None, entries.iter().map(info).collect()).map_err(about(&path))?;
        let mut header = serde_json::to_vec(&metadata).map_err(about(&path))?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let write = |file: File| -> io::Result<_> {
            let mut out = BufWriter::new(file);
            out.write_all(&(header.len() as u64).to_le_bytes())?;
            out.write_all(&header)?;
            let digests =
                entries.iter().map(|entry| Ok((entry.name.clone(), entry.copy(&mut out)?)));
            let digests = digests.collect::<io::Result<_>>()?;
            out.into_inner()?.sync_all().map(|()| digests)
        };
        let tensors = File::create_new(&path).and_then(write).map_err(|why| {
            let advice = if why.kind() == io::ErrorKind::NotFound {
                ". All ranks must see the same folder"
            } else {
                ""
            };
            about(&path)(format!("{why}{advice}"))
        })?;
        Ok(Shard {
            file,
            bytes: (8 + header.len() + end) as u64,
            header: blake3::hash(&header).to_string(),
            tensors,
        })
    }
}

impl Entry<'_> {
    /// Returns the digest.
    fn copy(&self, out: &mut impl Write) -> io::Result<String> {
        let mut hasher = blake3::Hasher::new();
        (self.source)(&mut |piece| {
            hasher.update(piece);
            out.write_all(piece)
        })?;
        Ok(hasher.finalize().to_string())
    }
}

fn check_shards(folder: &Path, shards: &[Shard]) -> Result<(), String> {
    let mut writers = BTreeMap::new();
    for (rank, shard) in shards.iter().enumerate() {
        let path = folder.join(&shard.file);
        if File::open(&path).and_then(|file| file.metadata()).map_err(about(&path))?.len()
            != shard.bytes
        {
            return Err(about(&path)("rank 0 sees another size than was written"));
        }
        for name in shard.tensors.keys() {
            if let Some(other) = writers.insert(name, rank) {
                return Err(format!("ranks {other} and {rank} both have a tensor called {name:?}"));
            }
        }
    }
    Ok(())
}
