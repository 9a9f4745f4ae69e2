//! Where the bytes of a stored tensor lie, and how they are read.
//!
//! A tensor consists of *slices*. Most have one. The optimizer state of a sharded model has one for
//! each rank that saved it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;

use super::{Key, with_path};
use crate::Result;
use crate::error::error;
use crate::training::source::{PIECE_BYTES, Sink};

pub(super) struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// The size of the whole tensor.
    pub bytes: usize,
    /// Sorted by their ranges.
    pub slices: Vec<Slice>,
    /// In a commit, the key by which the tensor has come to this rank alone.
    pub key: Option<Key>,
}

pub(super) struct Slice {
    /// Which of the tensor's bytes the slice holds.
    pub range: Range<usize>,
    pub location: Location,
}

pub(super) enum Location {
    File { path: Arc<Path>, offset: u64, digest: String },
    Memory { bundle: Arc<Vec<u8>>, offset: usize },
}

impl Tensor {
    pub fn add(&mut self, slice: Slice) {
        let key = |slice: &Slice| (slice.range.start, slice.range.end);
        self.slices.insert(self.slices.partition_point(|it| key(it) < key(&slice)), slice);
    }

    /// Whether the slices hold each byte of `range` exactly once.
    pub fn has(&self, range: &Range<usize>) -> bool {
        let mut overlaps = self.slices.iter().map(|slice| overlap(&slice.range, range));
        let extend = |end: usize, next: Range<usize>| match next {
            _ if next.is_empty() => Some(end),
            _ => (next.start == end).then_some(next.end),
        };
        overlaps.try_fold(range.start, extend) == Some(range.end)
    }

    /// Passes the bytes in `range` to `sink`.
    pub fn stream(&self, name: &str, range: &Range<usize>, sink: Sink<'_>) -> Result<()> {
        let mut needed = self.slices.iter().filter(|it| !overlap(&it.range, range).is_empty());
        needed.try_for_each(|slice| slice.stream(name, range, sink))
    }
}

impl Slice {
    /// Passes those bytes that are within the tensor's `wanted` bytes to `sink`, in pieces that are
    /// aligned for their elements. The whole slice is read, and a file's checksum is verified at
    /// the end.
    pub fn stream(&self, name: &str, wanted: &Range<usize>, sink: Sink<'_>) -> Result<()> {
        let mut words = vec![0_u64; self.range.len().min(PIECE_BYTES).div_ceil(8)];
        let buffer: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        let mut pass_on = |read: &mut dyn FnMut(&mut [u8]) -> Result<()>| {
            self.range.clone().step_by(PIECE_BYTES).try_for_each(|start| {
                let piece = start..self.range.end.min(start + PIECE_BYTES);
                read(&mut buffer[..piece.len()])?;
                match overlap(&piece, wanted) {
                    part if part.is_empty() => Ok(()),
                    part => sink(&buffer[part.start - start..part.end - start]),
                }
            })
        };
        match &self.location {
            Location::Memory { bundle, offset } => {
                let mut rest = &bundle[*offset..];
                pass_on(&mut |piece| {
                    piece.copy_from_slice(
                        rest.split_off(..piece.len()).expect("the bundle has the slice"),
                    );
                    Ok(())
                })
            }
            Location::File { path, offset, digest } => {
                let failed = |why: std::io::Error| error!(Checkpoint, "{}", with_path(path)(why));
                let (mut file, mut hasher) =
                    (File::open(path).map_err(failed)?, blake3::Hasher::new());
                file.seek(SeekFrom::Start(*offset)).map_err(failed)?;
                pass_on(&mut |piece| {
                    file.read_exact(piece).map_err(failed)?;
                    hasher.update(piece);
                    Ok(())
                })?;
                if hasher.finalize().to_string() == *digest {
                    return Ok(());
                }
                let why = format!("it is damaged: {name:?} does not match its checksum");
                Err(failed(std::io::Error::other(why)))
            }
        }
    }
}

/// The numbers that are in both ranges. If there are none, the result is empty and may be reversed.
pub(super) fn overlap(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
