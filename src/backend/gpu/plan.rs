//! One rank's kernels and NCCL calls for one batch. Nothing here touches a device.
//!
//! Which calls there are, and their sizes, depend on the batch alone. So all ranks of the clique
//! make matching ones.

use super::staging::{FusionBuffer, Segment, Window};
use super::wire::Wire;
use crate::collective::row_share;
use crate::device::nccl::Call;
use crate::device::work::{Conversion, Pass};
use crate::protocol::{Batch, Item, Kind, Rank, RankSet};

/// From this size on, a tensor is worth a call of its own, which saves two copies.
const DIRECT_BYTES: usize = 4 << 20;

/// Kernels, one NCCL group, and kernels again.
#[derive(Default)]
pub(super) struct Round {
    pub before: Vec<Pass>,
    pub calls: Vec<Call>,
    pub after: Vec<Pass>,
}

/// Where one tensor of a batch lies. Both are 0 on a rank that has joined.
#[derive(Clone, Copy, Default)]
pub(super) struct Addresses {
    pub input: u64,
    /// 0 for an operation that works in place.
    pub output: u64,
}

struct Tensor<'a> {
    item: &'a Item,
    /// Its place among the item's tensors.
    index: usize,
    shape: &'a [usize],
    at: Addresses,
}

impl Tensor<'_> {
    /// Of one row, if the shape lacks dimension 0.
    fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    fn bytes(&self) -> usize {
        self.elements() * self.item.signature().1.size()
    }
}

/// `addresses` has an entry for each tensor, or none if `rank` has joined.
pub(super) fn plan(
    batch: &Batch,
    rank: Rank,
    addresses: &[Addresses],
    buffer: FusionBuffer,
) -> Vec<Round> {
    let mut addresses = addresses.iter().copied();
    let mut tensors = Vec::new();
    for item in &batch.items {
        for (index, shape) in item.signature().2.iter().enumerate() {
            tensors.push(Tensor { item, index, shape, at: addresses.next().unwrap_or_default() });
        }
    }
    let (kind, dtype, _) = batch.items[0].signature();
    let (contributors, size) = (batch.contributors.len(), batch.set.len());
    let wire =
        kind.options().map_or(Wire::BYTES, |options| Wire::new(dtype, options, contributors, size));
    let clique = batch.participants();
    let mut planner = Planner {
        batch,
        clique,
        me: clique.position(rank),
        contributes: batch.contributors.contains(rank),
        is_alone: tensors.len() == 1,
        buffer,
        wire,
        rounds: vec![Round::default()],
    };
    match *kind {
        Kind::Allreduce(_) => planner.allreduce(&tensors),
        Kind::Reducescatter(_) => planner.reducescatter(&tensors),
        Kind::Allgather => planner.allgather(&tensors),
        Kind::Broadcast { root } => {
            planner.broadcast(&tensors, batch.set.nth(root).expect("the root is in the set"));
        }
        Kind::Alltoall => planner.alltoall(&tensors, rank),
    }
    planner.rounds
}

struct Planner<'a> {
    batch: &'a Batch,
    clique: &'a RankSet,
    /// This rank's number in the clique, and so for NCCL.
    me: usize,
    contributes: bool,
    is_alone: bool,
    buffer: FusionBuffer,
    wire: Wire,
    rounds: Vec<Round>,
}

impl Planner<'_> {
    fn allreduce(&mut self, tensors: &[Tensor<'_>]) {
        let Wire { encode, decode, reducer, .. } = self.wire;
        let (mut before, mut after) = (Pass::new(encode), Pass::new(decode));
        let mut staged = [Segment::default()];
        for tensor in tensors.iter().filter(|tensor| tensor.elements() > 0) {
            let (at, count) = (tensor.at.input, tensor.elements());
            if self.is_direct(tensor.bytes()) {
                scale_in_place(&mut before, &encode, at, count);
                self.call(Call::AllReduce { at, count, reducer });
                scale_in_place(&mut after, &decode, at, count);
            } else {
                staged[0].push(at, count);
            }
        }
        self.rounds[0].before.push(before);
        self.rounds[0].after.push(after);
        let wire = self.wire;
        self.stage(&staged, |window, pack, unpack| {
            window.pack(pack, &staged[0], 0);
            window.unpack(unpack, &staged[0], 0);
            Call::AllReduce { at: window.slot(0), count: wire.count(window.len), reducer }
        });
    }

    fn reducescatter(&mut self, tensors: &[Tensor<'_>]) {
        let (wire, me, set) = (self.wire, self.me, &self.batch.set);
        let Wire { encode, decode, reducer, .. } = wire;
        let mut after = Pass::new(decode);
        let (mut staged, mut own) =
            (vec![Segment::default(); self.clique.len()], Segment::default());
        for tensor in tensors.iter().filter(|tensor| tensor.elements() > 0) {
            let Addresses { input, output } = tensor.at;
            let (rows, row) = (tensor.shape[0], tensor.elements() / tensor.shape[0]);
            let shares: Vec<(u64, usize)> = (self.clique.iter())
                .map(|owner| row_share(rows, set.position(owner), set.len()))
                .map(|rows| {
                    (input + (rows.start * row * wire.element_size()) as u64, rows.len() * row)
                })
                .collect();
            // The input is only borrowed for reading, so it cannot be scaled where it is.
            if !(self.is_direct(tensor.bytes()) && encode.is_copy()) {
                staged
                    .iter_mut()
                    .zip(&shares)
                    .for_each(|(segment, &(at, count))| segment.push(at, count));
                own.push(output, shares[me].1);
                continue;
            }
            if self.clique == set && rows.is_multiple_of(set.len()) {
                self.call(Call::ReduceScatter {
                    from: input,
                    to: output,
                    count: shares[me].1,
                    reducer,
                });
            } else {
                for (root, &(from, count)) in
                    shares.iter().enumerate().filter(|(_, share)| share.1 > 0)
                {
                    let to = if root == me { output } else { from };
                    self.call(Call::Reduce { from, to, count, reducer, root });
                }
            }
            scale_in_place(&mut after, &decode, output, shares[me].1);
        }
        self.rounds[0].after.push(after);
        self.stage(&staged, |window, pack, unpack| {
            staged
                .iter()
                .enumerate()
                .for_each(|(owner, segment)| window.pack(pack, segment, owner));
            window.unpack(unpack, &own, me);
            let count = wire.count(window.len);
            Call::ReduceScatter { from: window.slot(0), to: window.slot(me), count, reducer }
        });
    }

    fn allgather(&mut self, tensors: &[Tensor<'_>]) {
        let me = self.me;
        let (mut staged, mut own) =
            (vec![Segment::default(); self.clique.len()], Segment::default());
        for tensor in tensors {
            let Addresses { input, output } = tensor.at;
            let mut sizes = vec![0; self.clique.len()];
            for (rank, rows) in
                self.batch.contributors.iter().zip(tensor.item.gathered_rows(tensor.index))
            {
                sizes[self.clique.position(rank)] = rows * tensor.bytes();
            }
            let parts = places(output, &sizes).enumerate();
            if !self.is_direct(sizes.iter().sum()) {
                parts.for_each(|(rank, (to, bytes))| staged[rank].push(to, bytes));
                own.push(input, sizes[me]);
            } else if sizes.iter().all(|&bytes| bytes == sizes[0] && bytes > 0) {
                self.call(Call::AllGather { from: input, to: output, bytes: sizes[0] });
            } else {
                for (root, (to, bytes)) in parts.filter(|(_, (_, bytes))| *bytes > 0) {
                    let from = if root == me { input } else { to };
                    self.call(Call::Broadcast { from, to, bytes, root });
                }
            }
        }
        self.stage(&staged, |window, pack, unpack| {
            window.pack(pack, &own, me);
            staged
                .iter()
                .enumerate()
                .for_each(|(rank, segment)| window.unpack(unpack, segment, rank));
            Call::AllGather { from: window.slot(me), to: window.slot(0), bytes: window.len }
        });
    }

    fn broadcast(&mut self, tensors: &[Tensor<'_>], root: Rank) {
        let (root, me) = (self.clique.position(root), self.me);
        let mut staged = [Segment::default()];
        for tensor in tensors.iter().filter(|tensor| tensor.elements() > 0) {
            let (at, bytes) = (tensor.at.input, tensor.bytes());
            if self.is_direct(bytes) {
                self.call(Call::Broadcast { from: at, to: at, bytes, root });
            } else {
                staged[0].push(at, bytes);
            }
        }
        self.stage(&staged, |window, pack, unpack| {
            if me == root {
                window.pack(pack, &staged[0], 0);
            } else {
                window.unpack(unpack, &staged[0], 0);
            }
            Call::Broadcast { from: window.slot(0), to: window.slot(0), bytes: window.len, root }
        });
    }

    /// Pairs talk directly, so ranks that have joined have nothing to do.
    fn alltoall(&mut self, tensors: &[Tensor<'_>], rank: Rank) {
        let Batch { set, contributors, .. } = self.batch;
        let mut own = Pass::new(Wire::BYTES.encode);
        for tensor in tensors.iter().filter(|_| contributors.contains(rank)) {
            let bytes = |from: Rank, to: Rank| {
                let split = contributors.position(from) * set.len() + set.position(to);
                tensor.item.extents[split] * tensor.bytes()
            };
            let (sent, received): (Vec<_>, Vec<_>) =
                contributors.iter().map(|peer| (bytes(rank, peer), bytes(peer, rank))).unzip();
            let parts = places(tensor.at.input, &sent).zip(places(tensor.at.output, &received));
            for (peer, ((from, sent), (to, received))) in contributors.iter().zip(parts) {
                let peer = self.clique.position(peer);
                if peer == self.me {
                    own.add(from, to, sent);
                    continue;
                }
                if sent > 0 {
                    self.call(Call::Send { from, bytes: sent, peer });
                }
                if received > 0 {
                    self.call(Call::Receive { to, bytes: received, peer });
                }
            }
        }
        self.rounds[0].before.push(own);
    }

    /// A rank that has joined has no memory but its fusion buffer, so then all use theirs.
    fn is_direct(&self, bytes: usize) -> bool {
        (self.is_alone || bytes >= DIRECT_BYTES)
            && self.wire.keeps_format()
            && *self.clique == self.batch.contributors
    }

    fn call(&mut self, call: Call) {
        self.rounds[0].calls.push(call);
    }

    /// Takes segments through the fusion buffer. `round` says what is packed, unpacked and called.
    fn stage(
        &mut self,
        segments: &[Segment],
        round: impl Fn(Window, &mut Pass, &mut Pass) -> Call,
    ) {
        let wire = self.wire;
        let windows = self.buffer.windows(segments, wire.element_size(), wire.size());
        for (index, window) in windows.enumerate() {
            let (mut pack, mut unpack) = (Pass::new(wire.encode), Pass::new(wire.decode));
            let call = round(window, &mut pack, &mut unpack);
            if !self.contributes {
                (pack, unpack) = (Pass::new(wire.fill), Pass::new(wire.decode));
                if matches!(call, Call::AllReduce { .. } | Call::ReduceScatter { .. }) {
                    pack.add(0, window.slot(0), segments.len() * window.len);
                }
            }
            self.rounds.resize_with(index + 1, Round::default);
            self.rounds[index].before.push(pack);
            self.rounds[index].calls.push(call);
            self.rounds[index].after.push(unpack);
        }
    }
}

fn scale_in_place(pass: &mut Pass, conversion: &Conversion, at: u64, count: usize) {
    if !conversion.is_copy() {
        pass.add(at, at, count);
    }
}

/// The address and size of parts that follow each other from `start` on.
fn places(start: u64, sizes: &[usize]) -> impl Iterator<Item = (u64, usize)> {
    sizes
        .iter()
        .scan(start, |next, &bytes| Some((std::mem::replace(next, *next + bytes as u64), bytes)))
}
