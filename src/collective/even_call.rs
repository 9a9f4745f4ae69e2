//! Any small collective, for a rank that can read the values of all ranks of its host.
//!
//! A ragged collective qualifies if it is *even*: all ranks send each other equally many rows of one tensor.
//! Each rank can then make all of the coordinator's checks by itself.

use proto::{Descriptor, Kind, RankArgs, Shape, Signature, TensorMeta};

use super::{AllValues, row_share};
use crate::buffer::{Output, Regions, Storage};

pub(crate) struct EvenCall<'a> {
    /// `None` for a barrier.
    kind: Option<Kind>,
    metas: &'a [TensorMeta],
    reduction: Option<AllValues<'a>>,
    /// The rows from each rank to each rank, or 1 if the call is not ragged.
    rows: usize,
    /// The shape of every part, if the caller has said what it sends and expects.
    part: Option<&'a Shape>,
    rank: usize,
    size: usize,
}

impl<'a> EvenCall<'a> {
    /// The least that a rank's values take in such a call. `None` if no such call can be even.
    #[inline]
    pub fn least_bytes(descriptor: &Descriptor, size: usize) -> Option<usize> {
        Some(EvenCall::with_rows(descriptor, 0, 0, size)?.wire_bytes())
    }

    /// `None` if the call is not even, or may have to fail.
    #[inline]
    pub fn new(call: &'a Descriptor, args: &'a RankArgs, rank: usize, size: usize) -> Option<Self> {
        let Some(&rows) = args.rows.first() else { return Self::with_rows(call, 1, rank, size) };
        let parts = args.parts.iter().flat_map(|parts| parts.sent.iter().chain(&parts.expected));
        let part = parts.clone().next();
        let is_even = args.rows.iter().all(|&other| other == rows)
            && args.capacities.iter().all(|&room| rows <= room / size)
            && parts.clone().all(|other| Some(other) == part);
        is_even.then_some(Self { part, ..Self::with_rows(call, rows, rank, size)? })
    }

    #[inline]
    fn with_rows(call: &'a Descriptor, rows: usize, rank: usize, size: usize) -> Option<Self> {
        let barrier =
            Self { kind: None, metas: &[], reduction: None, rows: 1, part: None, rank, size };
        let (kind, metas) = match &call.signature {
            Signature::Control => return Some(barrier),
            Signature::Tensors { kind, tensors, on_device: false } => (*kind, tensors),
            _ => return None,
        };
        let reduction = AllValues::new(&call.signature, size, size);
        let is_possible = !kind.is_transfer()
            && reduction.is_some() == kind.options().is_some()
            && (!kind.is_ragged() || (metas.len() == 1 && metas[0].bytes() > 0));
        let rows = if kind.is_ragged() { rows } else { 1 };
        is_possible.then_some(Self { kind: Some(kind), metas, reduction, rows, ..barrier })
    }

    /// What the ranks must have in common beside their descriptors. No such list is the start of another.
    pub fn extents(&self) -> impl Iterator<Item = usize> {
        let dimensions = self.part.map_or(usize::MAX, |shape| shape.len());
        let lengths =
            self.kind.is_some_and(|kind| kind.is_ragged()).then_some([self.rows, dimensions]);
        lengths.into_iter().flatten().chain(self.part.into_iter().flatten().copied())
    }

    /// The bytes that go from one rank to one other.
    fn part_bytes(&self) -> usize {
        self.metas
            .iter()
            .map(TensorMeta::bytes)
            .fold(0, usize::saturating_add)
            .saturating_mul(self.rows)
    }

    /// The most that a rank writes.
    #[inline]
    pub fn wire_bytes(&self) -> usize {
        match (self.reduction, self.kind) {
            (Some(reduction), _) => reduction.wire_bytes(),
            (_, Some(Kind::Alltoall | Kind::Scatter { .. })) => {
                self.part_bytes().saturating_mul(self.size)
            }
            _ => self.part_bytes(),
        }
    }

    /// The size of the call, as a batch counts it.
    pub fn bytes(&self) -> usize {
        match self.kind {
            Some(Kind::Alltoall) => self.part_bytes() * self.size * self.size,
            Some(kind) if kind.is_ragged() => self.part_bytes() * self.size,
            _ => self.part_bytes(),
        }
    }

    /// Writes this rank's values to the start of `wire`, one tensor after the other.
    #[inline]
    pub fn encode(&self, tensors: &[Regions], mut wire: &mut [u8]) {
        match (self.reduction, self.kind) {
            (Some(reduction), _) => reduction.encode(tensors, wire),
            (_, Some(Kind::Broadcast { root } | Kind::Scatter { root })) if root != self.rank => {}
            _ => tensors.iter().map(|tensor| tensor.input.bytes()).for_each(|input| {
                wire.split_off_mut(..input.len()).expect("there is room").copy_from_slice(input);
            }),
        }
    }

    /// Makes this rank's results from what each rank has encoded. Returns those whose shapes are new.
    #[inline]
    pub fn finish(
        &self,
        tensors: &mut [Regions],
        values: &[&[u8]],
        scratch: &mut Vec<u8>,
    ) -> Vec<Output> {
        let mut outputs = Vec::new();
        let Some(kind) = self.kind.filter(|kind| kind.has_result_on(self.rank)) else {
            return outputs;
        };
        if !kind.keeps_shape() {
            outputs.extend(self.metas.iter().zip(&*tensors).map(|it| self.output(kind, it)));
        }
        let mut storages = outputs.iter_mut().map(|output| output.storage.as_mut());
        let mut results = tensors.iter_mut().map(|tensor| match storages.next().flatten() {
            Some(storage) => storage.bytes_mut(),
            None => tensor.result_mut(),
        });
        match (self.reduction, kind) {
            (Some(reduction), Kind::Reducescatter(_)) => {
                let share = |meta: &TensorMeta| {
                    let row_len: usize = meta.shape[1..].iter().product();
                    let rows = row_share(meta.shape[0], self.rank, self.size);
                    rows.start * row_len..rows.end * row_len
                };
                reduction.reduce_within_host(results, share, values, scratch);
            }
            (Some(reduction), _) => reduction.reduce_whole(results, values, scratch),
            (_, Kind::Broadcast { root }) if root == self.rank => {}
            (_, Kind::Broadcast { root } | Kind::Scatter { root }) => {
                let is_scatter = matches!(kind, Kind::Scatter { .. });
                let (parts, own) = if is_scatter { (self.size, self.rank) } else { (1, 0) };
                let mut rest = values[root];
                for result in results {
                    let tensor = rest.split_off(..parts * result.len()).expect("it was encoded");
                    result.copy_from_slice(&tensor[own * result.len()..][..result.len()]);
                }
            }
            _ => {
                let mut result = results.next().expect("an even call has one tensor");
                let len = self.part_bytes();
                let start = if kind == Kind::Alltoall { self.rank * len } else { 0 };
                for from in values {
                    let part = result.split_off_mut(..len).expect("the output has room");
                    part.copy_from_slice(&from[start..][..len]);
                }
            }
        }
        outputs
    }

    /// The result of a tensor whose shape changes, with new memory unless the caller has supplied some.
    fn output(&self, kind: Kind, (meta, tensor): (&TensorMeta, &Regions)) -> Output {
        let mut shape = meta.shape.clone();
        let mut counts = Vec::new();
        if kind.is_ragged() {
            counts.resize(self.size, self.rows);
            shape.insert(0, self.size * self.rows);
        } else {
            shape[0] = row_share(shape[0], self.rank, self.size).len();
        }
        let allocate =
            || Storage::unfilled(meta.dtype, shape.iter().product()).expect("the result is small");
        let storage = tensor.output.is_none().then(allocate);
        Output { storage, shape, counts, source: None }
    }
}
