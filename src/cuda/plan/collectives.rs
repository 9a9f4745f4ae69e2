//! Plans one rank's kernels and NCCL calls for one batch, with one method for each collective.
//!
//! A tensor takes one of two paths. On the *direct* path, NCCL works in the caller's own memory. On
//! the *staged* path, a kernel packs the tensor into the fusion buffer together with others, NCCL
//! works there, and another kernel unpacks the result.
//!
//! The NCCL calls and their sizes depend only on the batch, which is the same on all ranks. They must
//! never depend on what only one rank knows, such as whether its caller has supplied an output.
//! Otherwise the ranks would make calls that do not match.

use proto::{Batch, DType, Item, Kind, LaunchMode, Rank, RankSet, TensorMeta};

use super::fusion_buffer::{FusionBuffer, Segment, Window};
use super::wire_format::WireFormat;
use crate::collective::row_share;
use crate::cuda::device::kernel_args::Pass;
use crate::cuda::device::nccl_wrapper::{Nccl, NcclCall, NcclFunction};

/// A tensor of at least this size gets an NCCL call of its own, which saves copying it twice.
const DIRECT_BYTES: usize = 4 << 20;

/// Some kernels, then one NCCL group, and then more kernels. A plan is a list of steps.
#[derive(Default)]
pub(crate) struct Step {
    pub before: Vec<Pass>,
    pub calls: Vec<NcclCall>,
    pub after: Vec<Pass>,
    /// How much of the fusion buffer the step uses.
    pub staged_bytes: usize,
}

/// The device addresses of one tensor.
#[derive(Clone, Copy, Default)]
pub(crate) struct Addresses {
    pub input: u64,
    /// `None` if the operation works in place, or if its result has not been allocated yet.
    pub output: Option<u64>,
}

/// One tensor of a batch. On a rank that has joined, both addresses are 0 or those of scratch memory.
struct BatchTensor<'a> {
    item: &'a Item,
    /// The tensor's index among those of `item`.
    index: usize,
    /// For a ragged collective, this describes one row, since ranks have different numbers of rows.
    meta: &'a TensorMeta,
    input: u64,
    /// Equal to `input` if the operation works in place.
    output: u64,
}

/// `addresses` has an entry for each tensor of the batch. If `rank` has joined it is empty, unless the batch may
/// have been launched ahead. It then has scratch memory, in whole 16-byte vectors.
pub(crate) fn plan(
    batch: &Batch,
    rank: Rank,
    addresses: &[Addresses],
    buffer: FusionBuffer,
    nccl: Nccl,
) -> Vec<Step> {
    let mut addresses = addresses.iter().copied();
    let kind = batch.items[0].signature().0;
    // One NCCL call reduces one element type, so a reduction gets separate steps for each type. The
    // other collectives only move bytes, so all their tensors are listed under `None`.
    let mut by_type: Vec<(Option<DType>, Vec<BatchTensor<'_>>)> = Vec::new();
    for item in &batch.items {
        for (index, meta) in item.signature().1.iter().enumerate() {
            let Addresses { input, output } = addresses.next().unwrap_or_default();
            let tensor = BatchTensor { item, index, meta, input, output: output.unwrap_or(input) };
            let dtype = kind.options().map(|_| meta.dtype);
            match by_type.iter_mut().find(|(known, _)| *known == dtype) {
                Some((_, tensors)) => tensors.push(tensor),
                None => by_type.push((dtype, vec![tensor])),
            }
        }
    }
    let ranks = batch.participants();
    // A rank that launches ahead does not know who has joined.
    let terms = if batch.launch == LaunchMode::Ahead { &batch.set } else { &batch.contributors };
    let mut steps = Vec::new();
    for (dtype, tensors) in &by_type {
        let wire = dtype.zip(kind.options()).map_or(WireFormat::BYTES, |(dtype, options)| {
            WireFormat::new(dtype, options, terms.len(), batch.set.len())
        });
        let me = ranks.position(rank);
        let direct = Step::default();
        let planner = Planner { batch, tensors, ranks, rank, me, buffer, wire, direct };
        steps.extend(match *kind {
            _ if wire.bitwise.is_some() => planner.bitwise(kind),
            Kind::Allreduce(_) if nccl.has_faulty_allreduce() => planner
                .allreduce()
                .into_iter()
                .flat_map(|it| reduce_and_broadcast(it, wire))
                .collect(),
            Kind::Allreduce(_) => planner.allreduce(),
            Kind::Reducescatter(_) => planner.reducescatter(),
            Kind::Allgather => planner.allgather(),
            Kind::Broadcast { root } => planner.broadcast(root),
            Kind::Alltoall => planner.alltoall(),
            Kind::Reduce { root, .. } => planner.reduce(root),
            Kind::Gather { root } => planner.gather(root),
            Kind::Scatter { root } => planner.scatter(root),
            Kind::Send { .. } | Kind::Receive { .. } => planner.transfer(),
        });
    }
    steps
}

/// Plans those tensors of a batch that have the same wire format.
struct Planner<'a> {
    batch: &'a Batch,
    tensors: &'a [BatchTensor<'a>],
    /// The ranks of the NCCL communicator, which may include ranks that have joined.
    ranks: &'a RankSet,
    rank: Rank,
    /// The position of `rank` in `ranks`, which is its number for NCCL.
    me: usize,
    buffer: FusionBuffer,
    wire: WireFormat,
    /// The work for the tensors on the direct path. It becomes part of the first step.
    direct: Step,
}

impl Planner<'_> {
    fn allreduce(mut self) -> Vec<Step> {
        let wire = self.wire;
        let function = NcclFunction::AllReduce(wire.reducer);
        let mut before = Pass::new(wire.encode);
        let mut after = Pass::new(wire.decode);
        let mut inputs = [Segment::default()];
        let mut outputs = Segment::default();
        for &BatchTensor { meta, input, output, .. } in self.tensors {
            let count = meta.shape.iter().product();
            if !self.is_direct(meta.bytes()) {
                inputs[0].push(input, count);
                outputs.push(output, count);
                continue;
            }
            // If the input needs scaling, a kernel writes the scaled values to the output, and NCCL
            // then works in place there. A separate input is never written to.
            let from = if wire.encode.is_copy() { input } else { output };
            before.add(input, from, count);
            self.call(function, from, output, count);
            after.add(output, output, count);
        }
        self.direct.before.push(before);
        self.direct.after.push(after);
        self.stage(&inputs, |window, pack, unpack| {
            window.pack(pack, &inputs[0], 0);
            window.unpack(unpack, &outputs, 0);
            (function, 0, 0)
        })
    }

    fn reducescatter(mut self) -> Vec<Step> {
        let wire = self.wire;
        let me = self.me;
        let set = &self.batch.set;
        let function = NcclFunction::ReduceScatter(wire.reducer);
        let mut after = Pass::new(wire.decode);
        let mut inputs = vec![Segment::default(); self.ranks.len()];
        let mut outputs = Segment::default();
        for &BatchTensor { meta, input, output, .. } in self.tensors {
            let rows = meta.shape[0];
            let row_len = meta.shape[1..].iter().product::<usize>();
            let address_of = |row: usize| input + (row * row_len * wire.element_size()) as u64;
            // For each rank, the address and the number of the input's elements that it receives.
            let shares: Vec<(u64, usize)> = (self.ranks.iter())
                .map(|owner| row_share(rows, set.position(owner), set.len()))
                .map(|rows| (address_of(rows.start), rows.len() * row_len))
                .collect();
            let count = shares[me].1;
            // An input that needs scaling is staged, because the input is borrowed only for reading.
            if !(self.is_direct(meta.bytes()) && wire.encode.is_copy()) {
                for (segment, &(address, count)) in inputs.iter_mut().zip(&shares) {
                    segment.push(address, count);
                }
                outputs.push(output, count);
                continue;
            }
            if self.ranks == set && rows.is_multiple_of(set.len()) {
                self.call(function, input, output, count);
            } else {
                // `ncclReduceScatter` needs equal shares that cover the whole input.
                for (root, &(from, count)) in shares.iter().enumerate() {
                    let to = if root == me { output } else { from };
                    self.call(NcclFunction::Reduce(wire.reducer, root), from, to, count);
                }
            }
            after.add(output, output, count);
        }
        self.direct.after.push(after);
        self.stage(&inputs, |window, pack, unpack| {
            inputs.iter().enumerate().for_each(|(slot, segment)| window.pack(pack, segment, slot));
            window.unpack(unpack, &outputs, me);
            (function, 0, me)
        })
    }

    /// `root` is a position in the process set, here and in the other methods.
    fn reduce(mut self, root: usize) -> Vec<Step> {
        let wire = self.wire;
        let root = self.ranks.position(self.rank_of(root));
        let function = NcclFunction::Reduce(wire.reducer, root);
        let is_root = self.me == root;
        let mut after = Pass::new(wire.decode);
        let mut staged = [Segment::default()];
        for &BatchTensor { meta, input, .. } in self.tensors {
            let count = meta.shape.iter().product();
            // An input that needs scaling is staged, because only the root's may be written to.
            if self.is_direct(meta.bytes()) && wire.encode.is_copy() {
                self.call(function, input, input, count);
                after.add(input, input, if is_root { count } else { 0 });
            } else {
                staged[0].push(input, count);
            }
        }
        self.direct.after.push(after);
        self.stage(&staged, |window, pack, unpack| {
            window.pack(pack, &staged[0], 0);
            if is_root {
                window.unpack(unpack, &staged[0], 0);
            }
            (function, 0, 0)
        })
    }

    /// Any reduction with a bitwise operator. Each rank gathers the bytes of all ranks,
    /// [`stage`](Self::stage) combines them in the rank's own slot, and the rank unpacks its result.
    fn bitwise(self, kind: &Kind) -> Vec<Step> {
        let me = self.me;
        let set = &self.batch.set;
        let position = set.position(self.rank);
        let mut inputs = vec![Segment::default(); self.ranks.len()];
        let mut outputs = Segment::default();
        for &BatchTensor { meta, input, output, .. } in self.tensors {
            if !matches!(kind, Kind::Reducescatter(_)) {
                inputs[me].push(input, meta.bytes());
                outputs.push(output, if kind.has_result_on(position) { meta.bytes() } else { 0 });
                continue;
            }
            let row_bytes = meta.bytes().checked_div(meta.shape[0]).unwrap_or(0);
            for owner in 0..set.len() {
                let rows = row_share(meta.shape[0], owner, set.len());
                inputs[me].push(input + (rows.start * row_bytes) as u64, rows.len() * row_bytes);
                if owner == position {
                    outputs.push(output, rows.len() * row_bytes)
                } else {
                    outputs.skip(rows.len() * row_bytes)
                }
            }
        }
        self.stage(&inputs, |window, pack, unpack| {
            window.pack(pack, &inputs[me], me);
            window.unpack(unpack, &outputs, me);
            (NcclFunction::AllGather, me, 0)
        })
    }

    fn allgather(mut self) -> Vec<Step> {
        let me = self.me;
        let Batch { set, contributors, .. } = self.batch;
        let mut inputs = Segment::default();
        let mut outputs = vec![Segment::default(); self.ranks.len()];
        for &BatchTensor { item, index, meta, input, output } in self.tensors {
            let mut sizes = vec![0; self.ranks.len()];
            for (rank, rows) in contributors.iter().zip(item.rows_to(0, set.len(), index)) {
                sizes[self.ranks.position(rank)] = rows * meta.bytes();
            }
            let parts = consecutive_parts(output, &sizes).enumerate();
            if !self.is_direct(sizes.iter().sum()) {
                parts.for_each(|(slot, (to, bytes))| outputs[slot].push(to, bytes));
                inputs.push(input, sizes[me]);
            } else if sizes.iter().all(|&bytes| bytes == sizes[0]) {
                self.call(NcclFunction::AllGather, input, output, sizes[0]);
            } else {
                // `ncclAllGather` needs parts of equal size.
                for (root, (to, bytes)) in parts {
                    let from = if root == me { input } else { to };
                    self.call(NcclFunction::Broadcast(root), from, to, bytes);
                }
            }
        }
        self.stage(&outputs, |window, pack, unpack| {
            window.pack(pack, &inputs, me);
            for (slot, segment) in outputs.iter().enumerate() {
                window.unpack(unpack, segment, slot);
            }
            (NcclFunction::AllGather, me, 0)
        })
    }

    fn broadcast(mut self, root: usize) -> Vec<Step> {
        let root = self.ranks.position(self.rank_of(root));
        let function = NcclFunction::Broadcast(root);
        let is_root = self.me == root;
        let mut staged = [Segment::default()];
        for &BatchTensor { meta, input, .. } in self.tensors {
            if self.is_direct(meta.bytes()) {
                self.call(function, input, input, meta.bytes());
            } else {
                staged[0].push(input, meta.bytes());
            }
        }
        self.stage(&staged, |window, pack, unpack| {
            if is_root {
                window.pack(pack, &staged[0], 0);
            } else {
                window.unpack(unpack, &staged[0], 0);
            }
            (function, 0, 0)
        })
    }

    fn alltoall(self) -> Vec<Step> {
        let Batch { set, contributors, .. } = self.batch;
        self.pairwise_sends(|tensor, from, to| {
            let split = contributors.position(from) * set.len() + set.position(to);
            tensor.item.rows[split] * tensor.meta.bytes()
        })
    }

    fn gather(self, root: usize) -> Vec<Step> {
        let root = self.rank_of(root);
        let contributors = &self.batch.contributors;
        self.pairwise_sends(|BatchTensor { item, index, meta, .. }, from, to| {
            let rows = item.rows[contributors.position(from) * item.signature().1.len() + index];
            if to == root { rows * meta.bytes() } else { 0 }
        })
    }

    fn scatter(self, root: usize) -> Vec<Step> {
        let root = self.rank_of(root);
        self.pairwise_sends(|tensor, from, _| if from == root { tensor.meta.bytes() } else { 0 })
    }

    fn transfer(mut self) -> Vec<Step> {
        if let [send, receive] = self.tensors
            && self.ranks.len() == 1
        {
            let mut copy_to_self = Pass::new(self.wire.encode);
            copy_to_self.add(send.input, receive.output, send.meta.bytes());
            self.direct.before.push(copy_to_self);
            return vec![self.direct];
        }
        self.pairwise_sends(|tensor, from, to| {
            if from != to && tensor.item.receiver() == Some(to) { tensor.meta.bytes() } else { 0 }
        })
    }

    /// Sends and receives between pairs of contributors, which are always direct. A rank that has joined
    /// has nothing to do. `bytes` gives the part of a tensor that a contributor has for a rank of the set.
    fn pairwise_sends(
        mut self,
        bytes: impl Fn(&BatchTensor<'_>, Rank, Rank) -> usize,
    ) -> Vec<Step> {
        let rank = self.rank;
        let Batch { set, contributors, .. } = self.batch;
        let mut copy_to_self = Pass::new(self.wire.encode);
        for tensor in self.tensors.iter().filter(|_| contributors.contains(rank)) {
            let (mut from, mut to) = (tensor.input, tensor.output);
            for peer in set.iter() {
                let sent = bytes(tensor, rank, peer);
                if contributors.contains(peer) {
                    let received = bytes(tensor, peer, rank);
                    let peer = self.ranks.position(peer);
                    if peer == self.me {
                        copy_to_self.add(from, to, sent);
                    } else {
                        self.call(NcclFunction::Send(peer), from, to, sent);
                        self.call(NcclFunction::Receive(peer), from, to, received);
                    }
                    to += received as u64;
                }
                from += sent as u64;
            }
        }
        self.direct.before.push(copy_to_self);
        vec![self.direct]
    }

    fn rank_of(&self, position: usize) -> Rank {
        self.batch.set.nth(position).expect("a root is in its set")
    }

    /// Whether a tensor of this size takes the direct path. If a rank of the NCCL communicator has
    /// joined, every rank stages every tensor, because the joined rank has only its fusion buffer. The
    /// exception is a batch that some rank may have launched ahead.
    fn is_direct(&self, bytes: usize) -> bool {
        (self.tensors.len() == 1 || bytes >= DIRECT_BYTES)
            && self.wire.is_element_format()
            && (*self.ranks == self.batch.contributors || self.batch.launch == LaunchMode::Ahead)
    }

    /// Adds a call on the direct path, unless it would move nothing.
    fn call(&mut self, function: NcclFunction, from: u64, to: u64, count: usize) {
        self.direct.calls.extend((count > 0).then_some(NcclCall { function, from, to, count }));
    }

    /// Completes the plan with one step for each window of `segments`.
    ///
    /// For each window, `plan_window` adds to the pass that packs and to the pass that unpacks. It
    /// returns the NCCL function, the first slot that NCCL reads, and the first slot that NCCL writes.
    fn stage(
        self,
        segments: &[Segment],
        plan_window: impl Fn(Window, &mut Pass, &mut Pass) -> (NcclFunction, usize, usize),
    ) -> Vec<Step> {
        let wire = self.wire;
        let mut steps = vec![self.direct];
        let has_joined = !self.batch.contributors.contains(self.rank);
        if has_joined && !steps[0].calls.is_empty() {
            let mut identity = Pass::new(wire.fill);
            for tensor in self.tensors {
                identity.add(
                    0,
                    tensor.input,
                    tensor.meta.bytes().next_multiple_of(16) / wire.size(),
                );
            }
            (steps[0].before, steps[0].after) = (vec![identity], Vec::new());
        }
        let windows = self.buffer.windows(segments, wire.element_size(), wire.size());
        for (index, window) in windows.enumerate() {
            let mut pack = Pass::new(wire.encode);
            let mut unpack = Pass::new(wire.decode);
            let (function, from, to) = plan_window(window, &mut pack, &mut unpack);
            if has_joined {
                // A rank that has joined has no tensors. To a reduction it contributes the identity.
                pack = Pass::new(wire.fill);
                unpack = Pass::new(wire.decode);
                if matches!(
                    function,
                    NcclFunction::AllReduce(_)
                        | NcclFunction::ReduceScatter(_)
                        | NcclFunction::Reduce(..)
                ) {
                    pack.add(0, window.slot(0), segments.len() * window.len);
                }
            }
            let from = window.slot(from);
            let to = window.slot(to);
            let count = wire.count(window.len);
            steps.resize_with(index + 1, Step::default);
            steps[index].staged_bytes = segments.len() * window.len * wire.size();
            steps[index].before.push(pack);
            steps[index].calls.push(NcclCall { function, from, to, count });
            if let Some(bitwise) = wire.bitwise {
                for other in self.batch.contributors.iter().filter(|&other| other != self.rank) {
                    let (from, to) =
                        (window.slot(self.ranks.position(other)), window.slot(self.me));
                    steps[index].after.push_mut(Pass::new(bitwise)).add(from, to, window.len / 4);
                }
            }
            steps[index].after.push(unpack);
        }
        steps
    }
}

/// Replaces a step's calls of `ncclAllReduce`. That takes two steps, because the calls of one group may
/// run at the same time.
fn reduce_and_broadcast(
    Step { before, calls, after, staged_bytes }: Step,
    wire: WireFormat,
) -> [Step; 2] {
    let reduce =
        |call: &NcclCall| NcclCall { function: NcclFunction::Reduce(wire.reducer, 0), ..*call };
    let broadcast = |&NcclCall { to, count, .. }: &NcclCall| NcclCall {
        function: NcclFunction::Broadcast(0),
        from: to,
        to,
        count: count * wire.value_size(),
    };
    [
        Step { before, calls: calls.iter().map(reduce).collect(), after: Vec::new(), staged_bytes },
        Step {
            before: Vec::new(),
            calls: calls.iter().map(broadcast).collect(),
            after,
            staged_bytes,
        },
    ]
}

/// The address and size of each part, if parts of these sizes lie end to end from `start`.
fn consecutive_parts(start: u64, sizes: &[usize]) -> impl Iterator<Item = (u64, usize)> {
    sizes
        .iter()
        .scan(start, |next, &bytes| Some((std::mem::replace(next, *next + bytes as u64), bytes)))
}
