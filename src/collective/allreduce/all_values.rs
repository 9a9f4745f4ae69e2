//! The arithmetic of a small reduction in which every rank gets the wire values of all ranks, and
//! reduces them by itself. The values come through shared slots or inline in the decision, and not
//! over the data links.
//!
//! The order of summation is that of the other algorithms, so the result has the same bits.

use std::ops::Range;

use kernels::{Operand, Reduction};
use proto::{ReduceOp, ReduceOptions, Signature, TensorMeta};
use smallvec::SmallVec;

use super::few_hops::reduce_in_ring_order;
use super::partition::even_share;
use crate::buffer::Regions;
use crate::collective::Topology;
use crate::collective::context::aligned;

/// A reduction whose values can travel in this way.
#[derive(Clone, Copy)]
pub(crate) struct AllValues<'a> {
    options: &'a ReduceOptions,
    metas: &'a [TensorMeta],
    contributors: usize,
    size: usize,
}

impl<'a> AllValues<'a> {
    /// `None` unless the signature is that of an element-wise reduction in host memory. Of the `size`
    /// ranks of its process set, so many are `contributors`.
    pub fn new(signature: &'a Signature, contributors: usize, size: usize) -> Option<Self> {
        match signature {
            Signature::Tensors { kind, tensors, on_device: false } => {
                let options = kind.options().filter(|options| options.op != ReduceOp::Adasum)?;
                Some(Self { options, metas: tensors, contributors, size })
            }
            _ => None,
        }
    }

    /// The size of one rank's wire values.
    pub fn wire_bytes(self) -> usize {
        self.reductions().map(|(_, bytes)| bytes).fold(0, usize::saturating_add)
    }

    /// Each tensor's reduction, and the size of its wire values.
    fn reductions(self) -> impl Iterator<Item = (Reduction, usize)> {
        self.metas.iter().map(move |meta| {
            let reduction = Reduction::new(meta.dtype, self.options, self.contributors, self.size);
            let len = meta.bytes() >> reduction.element_size().ilog2();
            (reduction, len * reduction.wire_size())
        })
    }

    /// Writes this rank's wire values to the start of `wire`, one tensor after the other.
    pub fn encode(self, tensors: &[Regions], mut wire: &mut [u8]) {
        for (tensor, (reduction, bytes)) in tensors.iter().zip(self.reductions()) {
            let wire = wire.split_off_mut(..bytes).expect("there is room for all tensors");
            reduction.encode(tensor.input.bytes(), wire);
        }
    }

    /// Stores the `share` of each tensor's elements in its result, if all contributors are on one host.
    /// `values` are in rank order.
    #[inline]
    pub fn reduce_within_host<'r>(
        self,
        results: impl Iterator<Item = &'r mut [u8]>,
        share: impl Fn(&TensorMeta) -> Range<usize>,
        values: &[&[u8]],
        scratch: &mut Vec<u8>,
    ) {
        let mut start = 0;
        for ((result, meta), (reduction, bytes)) in results.zip(self.metas).zip(self.reductions()) {
            let Range { start: first, end } = share(meta);
            let own = start + first * reduction.wire_size()..start + end * reduction.wire_size();
            let reduce_into = |result: &mut [u8]| {
                let mut operands = SmallVec::<[_; 8]>::new();
                operands.extend(values.iter().map(|it| Operand::Read(&it[own.clone()])));
                operands.push(Operand::Write(result));
                reduction.reduce_all(&mut operands);
            };
            if reduction.is_plain() {
                reduce_into(result);
            } else {
                let wire = aligned(scratch, own.len());
                reduce_into(wire);
                reduction.decode(wire, result);
            }
            start += bytes;
        }
    }

    /// [`reduce_within_host`](Self::reduce_within_host) for all elements.
    #[inline]
    pub fn reduce_whole<'r>(
        self,
        results: impl Iterator<Item = &'r mut [u8]>,
        values: &[&[u8]],
        scratch: &mut Vec<u8>,
    ) {
        let all = |meta: &TensorMeta| 0..meta.bytes() >> meta.dtype.size().ilog2();
        self.reduce_within_host(results, all, values, scratch);
    }

    /// Stores the results of an allreduce, for any topology. `values` are in the order of its participants.
    pub fn reduce(
        self,
        tensors: &mut [Regions],
        values: &[&[u8]],
        topology: &Topology,
        scratch: &mut Vec<u8>,
    ) {
        let Topology { hosts, rails, .. } = topology;
        if topology.is_on_one_host() {
            return self.reduce_whole(tensors.iter_mut().map(Regions::result_mut), values, scratch);
        }
        let rank_counts: SmallVec<[_; 8]> = hosts.iter().map(|host| host.len()).collect();
        let mut start = 0;
        for (tensor, (reduction, bytes)) in tensors.iter_mut().zip(self.reductions()) {
            let own = |participant: usize| &values[participant][start..][..bytes];
            let (result, partials) =
                aligned(scratch, (1 + hosts.len()) * bytes).split_at_mut(bytes);
            let mut partials: SmallVec<[_; 8]> = partials.chunks_mut(bytes.max(1)).collect();
            for (partial, host) in partials.iter_mut().zip(hosts) {
                partial.copy_from_slice(own(host.start));
                if host.len() > 1 {
                    let mut operands = SmallVec::<[_; 8]>::new();
                    operands.push(Operand::Update(partial));
                    operands.extend(host.clone().skip(1).map(|other| Operand::Read(own(other))));
                    reduction.reduce_host(&mut operands);
                }
            }
            let owners = rails * hosts.len();
            let size = reduction.wire_size();
            for owner in 0..owners {
                let share = even_share(bytes / size, owner, owners);
                let range = share.start * size..share.end * size;
                if !range.is_empty() {
                    let host = owner % hosts.len();
                    let sum =
                        reduce_in_ring_order(reduction, &mut partials, &rank_counts, host, &range);
                    result[range].copy_from_slice(sum);
                }
            }
            reduction.decode(result, tensor.result_mut());
            start += bytes;
        }
    }
}
