//! One rank's memory for one operation, and the shapes of its results.

use proto::{Batch, Item, Kind, Rank, TensorMeta};
use smallvec::SmallVec;

use crate::buffer::{Location, Output, Regions, Storage};
use crate::collective::row_share;
use crate::error::{Result, error};

/// The tensors of one call. A single tensor needs no allocation.
pub(crate) type HostTensors = SmallVec<[Regions; 1]>;

/// One rank's side of one operation in host memory.
pub(crate) struct Operands {
    pub tensors: HostTensors,
    /// What [`outputs_of`] gives, once the operation's batch has started.
    pub outputs: Vec<Output>,
    /// Whether the ranks have used each other's shared buffers directly.
    pub is_direct: bool,
}

/// One tensor whose result has another shape than its input.
pub(super) struct Reshaped<'a> {
    pub meta: &'a TensorMeta,
    /// It is empty if the input has been moved to its place within `output`.
    pub input: &'a [u8],
    /// A caller's output may be longer than the result.
    pub output: &'a mut [u8],
    pub counts: &'a [usize],
}

impl Operands {
    #[inline]
    pub fn new(tensors: HostTensors) -> Self {
        Self { tensors, outputs: Vec::new(), is_direct: false }
    }

    pub fn has_fallen_back(&self) -> bool {
        let is_shared = |tensor: &Regions| matches!(tensor.input.location(), Location::Shared(_));
        !self.is_direct && self.tensors.iter().any(is_shared)
    }

    /// Allocates the results for which the caller has supplied no output.
    pub(super) fn prepare<'a>(
        &'a mut self,
        batch: &Batch,
        item: &'a Item,
        rank: Rank,
    ) -> Result<Vec<Reshaped<'a>>> {
        self.outputs = outputs_of(batch, item, rank).collect();
        let tensors = self.tensors.iter_mut().zip(&mut self.outputs).zip(item.signature().1);
        let mut prepared = Vec::new();
        for ((regions, Output { storage, shape, counts, .. }), meta) in tensors {
            let offset = regions.input_within_output();
            let len = regions.input.len();
            let output = match &mut regions.output {
                Some(supplied) => supplied.bytes_mut(),
                None => {
                    let memory = Storage::unfilled(meta.dtype, shape.iter().product());
                    let operation = &item.descriptor;
                    let what = "has no memory for a result of shape";
                    let failure = || error!(System, "{operation}: rank {rank} {what} {shape:?}");
                    storage.insert(memory.ok_or_else(failure)?).bytes_mut()
                }
            };
            let input = match offset.filter(|_| len > 0) {
                None => regions.input.bytes(),
                Some(offset) => {
                    let rows_before: usize = counts[..batch.set.position(rank)].iter().sum();
                    if offset != rows_before * meta.bytes() {
                        output.copy_within(offset..offset + len, rows_before * meta.bytes());
                    }
                    &[]
                }
            };
            prepared.push(Reshaped { meta, input, output, counts });
        }
        Ok(prepared)
    }
}

/// The results that `rank` gets from an operation, still without their memory. A result that only
/// overwrites a tensor of the caller's is not listed, except that of a receive, which has a source.
pub(crate) fn outputs_of(batch: &Batch, item: &Item, rank: Rank) -> impl Iterator<Item = Output> {
    let (kind, tensors) = item.signature();
    let position = batch.set.position(rank);
    let size = batch.set.len();
    let source = (item.receiver() == Some(rank)).then(|| batch.set.position(batch.peer_of(rank)));
    let is_listed = source.is_some() || (!kind.keeps_shape() && kind.has_result_on(position));
    let tensors = if is_listed { tensors } else { &[] };
    tensors.iter().enumerate().map(move |(index, meta)| {
        let mut shape = meta.shape.clone();
        let mut counts = Vec::new();
        if let Kind::Reducescatter(_) = kind {
            shape[0] = row_share(shape[0], position, size).len();
        } else if kind.is_ragged() {
            counts.resize(size, 0);
            for (from, rows) in batch.contributors.iter().zip(item.rows_to(position, size, index)) {
                counts[batch.set.position(from)] = rows;
            }
            shape.insert(0, counts.iter().sum());
        }
        Output { storage: None, shape, counts, source }
    })
}
