//! Turns a batch into lists of slices, and calls the algorithm for its kind of collective.
//!
//! Ranks that have joined take no part. Leaving them out has the same result as if they contributed
//! the identity of the reduction, or no rows.

use std::sync::Arc;

use kernels::Reduction;
use proto::{Batch, DType, Item, Kind, Layout, Rank, ReduceOp};
use smallvec::SmallVec;

use super::operands::{Operands, Reshaped, outputs_of};
use super::participants::Participants;
use super::shared_buffers;
use crate::buffer::Regions;
use crate::collective::{self, AdasumTensor, AllValues, Context, Data, Parts, Tensor, row_share};
use crate::error::Result;
use crate::sys::{Heap, HeapView};
use crate::transport::Mesh;

/// One rank's data links and working memory.
pub(crate) struct HostBackend {
    layout: Arc<Layout>,
    rank: Rank,
    mesh: Mesh,
    participants: Participants,
    scratch: Vec<u8>,
    stages: [Vec<u8>; 3],
    /// `None` if no other member shares memory with this one.
    heap: Option<HeapView>,
}

impl HostBackend {
    pub fn new(layout: Arc<Layout>, rank: Rank, mesh: Mesh, heap: Option<Arc<Heap>>) -> Self {
        Self {
            layout,
            rank,
            mesh,
            participants: Participants::default(),
            scratch: Vec::new(),
            stages: Default::default(),
            heap: heap.map(HeapView::new),
        }
    }

    /// `operands` has an entry for each item of the batch. An error leaves the links in an unknown
    /// state, so it must end the job.
    pub async fn run(&mut self, batch: &Batch, operands: &mut [Operands]) -> Result<()> {
        self.participants.update(&self.layout, self.rank, batch);
        let Self { mesh, participants, scratch, stages, heap, .. } = self;
        let mut context = Context { mesh, topology: &participants.topology, scratch, stages };
        let run = Run { batch, participants, rank: self.rank };
        let kind = *batch.items[0].signature().0;
        for (item, operands) in batch.items.iter().zip(&mut *operands) {
            operands.is_direct = heap.is_some() && shared_buffers::is_direct(batch, item);
        }
        if let Some(heap) = heap.as_mut()
            && !matches!(kind, Kind::Allreduce(_))
            && operands.iter().any(|it| it.is_direct)
        {
            let place = (batch, self.rank);
            Box::pin(shared_buffers::read_from_peers(context.reborrow(), heap, place, operands))
                .await?;
        }
        // The rarer kinds are boxed, which keeps the future of an allreduce small.
        match kind {
            Kind::Allreduce(_) => run.allreduce(context, heap.as_mut(), operands).await,
            Kind::Reducescatter(_) => Box::pin(run.reducescatter(context, operands)).await,
            Kind::Allgather => Box::pin(run.allgather(context, operands)).await,
            Kind::Alltoall => Box::pin(run.alltoall(context, operands)).await,
            Kind::Reduce { root, .. } => Box::pin(run.reduce(context, root, operands)).await,
            Kind::Gather { root } => Box::pin(run.gather(context, root, operands)).await,
            Kind::Scatter { root } => Box::pin(run.scatter(context, root, operands)).await,
            Kind::Send { .. } | Kind::Receive { .. } => {
                Box::pin(run.transfer(context, operands)).await
            }
            Kind::Broadcast { root } => {
                let tensors = run.through_links(operands).flat_map(|(_, it)| &mut it.tensors);
                let tensors = tensors.map(|tensor| tensor.input.bytes_mut()).collect();
                Box::pin(collective::broadcast(context, run.index_of(root), tensors)).await
            }
        }?;
        self.mesh.flush().await
    }
}

/// One batch as one rank runs it.
#[derive(Clone, Copy)]
struct Run<'a> {
    batch: &'a Batch,
    participants: &'a Participants,
    rank: Rank,
}

impl<'a> Run<'a> {
    /// The operations that are left once those in shared buffers have run.
    fn through_links<'o>(
        self,
        operands: &'o mut [Operands],
    ) -> impl Iterator<Item = (&'a Item, &'o mut Operands)> {
        self.batch.items.iter().zip(operands).filter(|(_, operands)| !operands.is_direct)
    }

    /// Reduces the values that have come with the decision. Returns false if there are none.
    fn reduce_inline_values(
        self,
        context: &mut Context<'_>,
        item: &Item,
        tensors: &mut [Regions],
    ) -> bool {
        let Participants { by_rank, topology, .. } = self.participants;
        let allreduce =
            AllValues::new(&item.descriptor.signature, by_rank.len(), self.batch.set.len());
        let is_whole =
            |allreduce: &AllValues<'_>| allreduce.wire_bytes() * by_rank.len() == item.values.len();
        let Some(allreduce) = allreduce.filter(is_whole) else { return false };
        let mut values = SmallVec::<[&[u8]; 8]>::from_elem(&[], by_rank.len());
        for (&participant, own) in by_rank.iter().zip(item.values.chunks(allreduce.wire_bytes())) {
            values[participant] = own;
        }
        allreduce.reduce(tensors, &values, topology, context.scratch);
        true
    }

    /// A batch may mix four sorts of allreduce, and each sort has its own algorithm.
    async fn allreduce(
        self,
        mut context: Context<'_>,
        heap: Option<&mut HeapView>,
        operands: &mut [Operands],
    ) -> Result<()> {
        let mut ordinary = SmallVec::<[Tensor<'_>; 1]>::with_capacity(operands.len());
        let mut shared = Vec::new();
        let mut adasum = Vec::new();
        for (item, Operands { tensors, is_direct, .. }) in self.batch.items.iter().zip(operands) {
            if !item.values.is_empty() && self.reduce_inline_values(&mut context, item, tensors) {
                continue;
            }
            let (kind, metas) = item.signature();
            let reductions = metas.iter().map(|meta| self.reduction(item, meta.dtype));
            if let Some(&options) = kind.options().filter(|it| it.op == ReduceOp::Adasum) {
                for (Regions { input, output }, meta) in tensors.iter_mut().zip(metas) {
                    if let Some(output) = output {
                        output.bytes_mut().copy_from_slice(input.bytes());
                    }
                    let bytes = output.as_deref_mut().unwrap_or(input).bytes_mut();
                    adasum.push(AdasumTensor { dtype: meta.dtype, options, bytes });
                }
            } else if *is_direct {
                shared.push((item, reductions.collect(), &mut tensors[..]));
            } else {
                for (Regions { input, output }, reduction) in tensors.iter_mut().zip(reductions) {
                    let data = match output.as_mut().map(|output| output.bytes_mut()) {
                        None => Data::InPlace(input.bytes_mut()),
                        Some(output) => {
                            Data::OutOfPlace { input: input.bytes(), rows: 1, output, first: 0 }
                        }
                    };
                    ordinary.push(Tensor { reduction, data });
                }
            }
        }
        if !adasum.is_empty() {
            let positions = &self.participants.positions;
            Box::pin(collective::adasum(context.reborrow(), &mut adasum, positions)).await?;
        }
        if let Some(heap) = heap.filter(|_| !shared.is_empty()) {
            Box::pin(shared_buffers::allreduce(context.reborrow(), heap, &mut shared)).await?;
        }
        if ordinary.is_empty() {
            return Ok(());
        }
        collective::allreduce(context, &mut ordinary).await
    }

    async fn reducescatter(self, context: Context<'_>, operands: &mut [Operands]) -> Result<()> {
        let position = self.batch.set.position(self.rank);
        let size = self.batch.set.len();
        let mut tensors = Vec::new();
        for (item, operands) in self.through_links(operands) {
            for Reshaped { meta, input, output, .. } in
                operands.prepare(self.batch, item, self.rank)?
            {
                let rows = meta.shape[0];
                let row_len = meta.shape[1..].iter().product::<usize>();
                let first = row_share(rows, position, size).start * row_len;
                let data = Data::OutOfPlace { input, rows, output, first };
                tensors.push(Tensor { reduction: self.reduction(item, meta.dtype), data });
            }
        }
        collective::reducescatter(context, &mut tensors, &self.participants.positions, size).await
    }

    async fn allgather(self, context: Context<'_>, operands: &mut [Operands]) -> Result<()> {
        let mut own = Vec::new();
        let mut incoming = self.per_participant();
        for (item, operands) in self.through_links(operands) {
            for tensor in operands.prepare(self.batch, item, self.rank)? {
                own.push(tensor.input);
                self.split_output(tensor, &mut incoming);
            }
        }
        collective::allgather(context, &own, &mut incoming).await
    }

    async fn alltoall(self, context: Context<'_>, operands: &mut [Operands]) -> Result<()> {
        let size = self.batch.set.len();
        let mut outgoing = self.per_participant();
        let mut incoming = self.per_participant();
        for (item, operands) in self.batch.items.iter().zip(operands) {
            let splits = &item.rows[self.batch.contributors.position(self.rank) * size..][..size];
            for mut tensor in operands.prepare(self.batch, item, self.rank)? {
                for &peer in &self.participants.by_rank {
                    let bytes = splits[self.participants.positions[peer]] * tensor.meta.bytes();
                    outgoing[peer]
                        .push(tensor.input.split_off(..bytes).expect("the splits add up"));
                }
                self.split_output(tensor, &mut incoming);
            }
        }
        collective::alltoall(context, &outgoing, &mut incoming).await
    }

    async fn reduce(
        self,
        context: Context<'_>,
        root: usize,
        operands: &mut [Operands],
    ) -> Result<()> {
        let root = self.index_of(root);
        let mut tensors = Vec::new();
        for (item, operands) in self.batch.items.iter().zip(operands) {
            for (Regions { input, .. }, meta) in operands.tensors.iter_mut().zip(item.signature().1)
            {
                let data = if root == context.topology.me {
                    Data::InPlace(input.bytes_mut())
                } else {
                    Data::OutOfPlace { input: input.bytes(), rows: 1, output: &mut [], first: 0 }
                };
                tensors.push(Tensor { reduction: self.reduction(item, meta.dtype), data });
            }
        }
        collective::reduce(context, &mut tensors, root).await
    }

    async fn gather(
        self,
        context: Context<'_>,
        root: usize,
        operands: &mut [Operands],
    ) -> Result<()> {
        let root = self.index_of(root);
        let mut outgoing = self.per_participant();
        let mut incoming = self.per_participant();
        for (item, operands) in self.batch.items.iter().zip(operands) {
            if root != context.topology.me {
                outgoing[root].extend(operands.tensors.iter().map(|tensor| tensor.input.bytes()));
                continue;
            }
            for tensor in operands.prepare(self.batch, item, self.rank)? {
                outgoing[root].push(tensor.input);
                self.split_output(tensor, &mut incoming);
            }
        }
        collective::alltoall(context, &outgoing, &mut incoming).await
    }

    async fn scatter(
        self,
        context: Context<'_>,
        root: usize,
        operands: &mut [Operands],
    ) -> Result<()> {
        let root = self.index_of(root);
        let mut outgoing = self.per_participant();
        let mut incoming = self.per_participant();
        for Regions { input, output } in operands.iter_mut().flat_map(|it| &mut it.tensors) {
            let Some(own) = output else {
                incoming[root].push(input.bytes_mut());
                continue;
            };
            if root == context.topology.me {
                for (parts, position) in outgoing.iter_mut().zip(&self.participants.positions) {
                    parts.push(&input.bytes()[position * own.len()..][..own.len()]);
                }
            }
            incoming[root].push(own.bytes_mut());
        }
        collective::alltoall(context, &outgoing, &mut incoming).await
    }

    /// Runs the sends and receives between two ranks, in both directions at once, or from a rank to itself.
    async fn transfer(self, context: Context<'_>, operands: &mut [Operands]) -> Result<()> {
        let peer = self.index_of(self.batch.set.position(self.batch.peer_of(self.rank)));
        let mut outgoing = self.per_participant();
        let mut incoming = self.per_participant();
        for (item, Operands { tensors, outputs, .. }) in self.batch.items.iter().zip(operands) {
            outputs.extend(outputs_of(self.batch, item, self.rank));
            if item.receiver() == Some(self.rank) {
                incoming[peer].push(tensors[0].input.bytes_mut())
            } else {
                outgoing[peer].push(tensors[0].input.bytes())
            }
        }
        collective::alltoall(context, &outgoing, &mut incoming).await
    }

    /// The index among the participants of a root or a peer, which is a rank within the process set.
    fn index_of(self, rank: usize) -> usize {
        let mut positions = self.participants.positions.iter();
        positions.position(|&position| position == rank).expect("a root or a peer contributes")
    }

    fn reduction(self, item: &Item, dtype: DType) -> Reduction {
        let options = item.signature().0.options().expect("a batch has one kind");
        Reduction::new(dtype, options, self.participants.positions.len(), self.batch.set.len())
    }

    fn per_participant<T>(self) -> Vec<Vec<T>> {
        self.participants.positions.iter().map(|_| Vec::new()).collect()
    }

    /// Cuts the tensor's output into the rows from each participant, and adds those to `incoming`.
    fn split_output<'o>(self, mut tensor: Reshaped<'o>, incoming: &mut [Parts<'o>]) {
        for &peer in &self.participants.by_rank {
            let bytes = tensor.counts[self.participants.positions[peer]] * tensor.meta.bytes();
            incoming[peer].push(tensor.output.split_off_mut(..bytes).expect("the output has room"));
        }
    }
}
