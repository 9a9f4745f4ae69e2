//! Batches of host tensors. A batch becomes a list of slices; nothing is copied to fuse it.
//!
//! Ranks that have joined take no part: leaving them out is the same as their contributing the
//! identity of the reduction, or no rows.

use std::sync::Arc;

use smallvec::SmallVec;

use super::roster::Roster;
use super::{Operands, Output, result_shapes, shared};
use crate::buffer::{Region, Shape, Storage};
use crate::collective::{self, AdasumTensor, Block, Data, Team, Tensor, row_share};
use crate::error::{Result, error};
use crate::linux::{Heap, HeapView};
use crate::op::ReduceOp;
use crate::protocol::{Batch, Item, Kind, Layout, Rank};
use crate::reduce::Reduction;
use crate::transport::Mesh;

pub(crate) struct Host {
    layout: Arc<Layout>,
    rank: Rank,
    mesh: Mesh,
    roster: Roster,
    scratch: Vec<u8>,
    stages: [Vec<u8>; 3],
    /// `None` for a member with no neighbours.
    heap: Option<HeapView>,
}

impl Host {
    pub fn new(layout: Arc<Layout>, rank: Rank, mesh: Mesh, heap: Option<Arc<Heap>>) -> Self {
        let (roster, scratch, stages) = Default::default();
        Self { layout, rank, mesh, roster, scratch, stages, heap: heap.map(HeapView::new) }
    }

    /// `operands` has an entry for each item. An error leaves the links in an unknown state, so it
    /// must end the job.
    pub async fn run(&mut self, batch: &Batch, operands: &mut [Operands]) -> Result<()> {
        self.roster.update(&self.layout, self.rank, batch);
        let Self { mesh, roster, scratch, stages, heap, .. } = self;
        let team = Team { mesh, lineup: &roster.lineup, scratch, stages };
        let call = Call { batch, roster, rank: self.rank };
        // The rarer kinds are boxed, which keeps the future of an allreduce small.
        match *batch.items[0].signature().0 {
            Kind::Allreduce(_) => call.allreduce(team, heap.as_mut(), operands).await,
            Kind::Reducescatter(_) => Box::pin(call.reducescatter(team, operands)).await,
            Kind::Allgather => Box::pin(call.allgather(team, operands)).await,
            Kind::Alltoall => Box::pin(call.alltoall(team, operands)).await,
            Kind::Broadcast { root } => {
                let root = roster
                    .places
                    .iter()
                    .position(|&place| place == root)
                    .expect("the root contributes");
                let tensors = operands
                    .iter_mut()
                    .flat_map(|operands| &mut operands.buffers)
                    .map(Region::bytes_mut);
                Box::pin(collective::broadcast(team, root, tensors.collect())).await
            }
        }?;
        self.mesh.flush().await
    }
}

#[derive(Clone, Copy)]
struct Call<'a> {
    batch: &'a Batch,
    roster: &'a Roster,
    rank: Rank,
}

impl Call<'_> {
    async fn allreduce(
        self,
        mut team: Team<'_>,
        heap: Option<&mut HeapView>,
        operands: &mut [Operands],
    ) -> Result<()> {
        let mut tensors = SmallVec::<[Tensor<'_>; 1]>::with_capacity(operands.len());
        let (mut mapped, mut adaptive) = (Vec::new(), Vec::new());
        for (item, Operands { buffers, .. }) in self.batch.items.iter().zip(operands) {
            if let (&Kind::Allreduce(options), dtype, _) = item.signature()
                && options.op == ReduceOp::Adasum
            {
                let tensors = buffers.iter_mut().map(Region::bytes_mut);
                adaptive.extend(tensors.map(|bytes| AdasumTensor { dtype, options, bytes }));
                continue;
            }
            let reduction = self.reduction(item);
            // Every contributor has given an address for every tensor.
            if !buffers.is_empty()
                && item.extents.len() == buffers.len() * team.lineup.ranks.len()
                && reduction.is_plain()
            {
                mapped.push((item, reduction, &mut buffers[..]));
                continue;
            }
            tensors.extend(
                buffers
                    .iter_mut()
                    .map(|buffer| Tensor { reduction, data: Data::InPlace(buffer.bytes_mut()) }),
            );
        }
        if !adaptive.is_empty() {
            Box::pin(collective::adasum(team.reborrow(), &mut adaptive, &self.roster.places))
                .await?;
        }
        if let Some(heap) = heap.filter(|_| !mapped.is_empty()) {
            Box::pin(shared::allreduce(team.reborrow(), heap, &mut mapped)).await?;
        }
        if tensors.is_empty() {
            return Ok(());
        }
        collective::allreduce(team, &mut tensors).await
    }

    async fn reducescatter(self, team: Team<'_>, operands: &mut [Operands]) -> Result<()> {
        let (place, size) = (self.roster.places[self.roster.lineup.me], self.batch.set.len());
        let mut tensors = Vec::new();
        for (item, Operands { buffers, outputs }) in self.batch.items.iter().zip(operands) {
            let (reduction, (_, _, shapes)) = (self.reduction(item), item.signature());
            *outputs = self.allocate(item)?;
            for ((buffer, output), shape) in buffers.iter().zip(outputs).zip(shapes) {
                let first =
                    row_share(shape[0], place, size).start * shape[1..].iter().product::<usize>();
                let data = Data::Scatter {
                    input: buffer.bytes(),
                    rows: shape[0],
                    output: output.storage.bytes_mut(),
                    first,
                };
                tensors.push(Tensor { reduction, data });
            }
        }
        collective::reducescatter(team, &mut tensors, &self.roster.places, size).await
    }

    async fn allgather(self, team: Team<'_>, operands: &mut [Operands]) -> Result<()> {
        let mut own = Vec::new();
        let mut blocks = self.per_participant();
        for (item, Operands { buffers, outputs }) in self.batch.items.iter().zip(operands) {
            *outputs = self.allocate(item)?;
            own.extend(buffers.iter().map(Region::bytes));
            outputs.iter_mut().for_each(|output| self.deal(item, output, &mut blocks));
        }
        collective::allgather(team, &own, &mut blocks).await
    }

    async fn alltoall(self, team: Team<'_>, operands: &mut [Operands]) -> Result<()> {
        let size = self.batch.set.len();
        let (mut outgoing, mut incoming) = (self.per_participant(), self.per_participant());
        for (item, Operands { buffers, outputs }) in self.batch.items.iter().zip(operands) {
            let row = &item.signature().2[0];
            let splits =
                &item.extents[self.batch.contributors.position(self.rank) * size..][..size];
            let mut rest = buffers[0].bytes();
            for &participant in &self.roster.by_rank {
                let bytes = splits[self.roster.places[participant]] * row_bytes(item, row);
                outgoing[participant]
                    .push(rest.split_off(..bytes).expect("the splits add up to the rows"));
            }
            *outputs = self.allocate(item)?;
            self.deal(item, &mut outputs[0], &mut incoming);
        }
        collective::alltoall(team, &outgoing, &mut incoming).await
    }

    fn reduction(self, item: &Item) -> Reduction {
        let (kind, dtype, _) = item.signature();
        let options = kind.options().expect("a batch has one kind");
        Reduction::new(dtype, options, self.roster.lineup.ranks.len(), self.batch.set.len())
    }

    fn per_participant<T>(self) -> Vec<Vec<T>> {
        self.roster.lineup.ranks.iter().map(|_| Vec::new()).collect()
    }

    /// Adds each participant's rows of `output` to its block.
    fn deal<'a>(self, item: &Item, output: &'a mut Output, blocks: &mut [Block<'a>]) {
        let row_bytes = row_bytes(item, &output.shape[1..]);
        let mut rest = output.storage.bytes_mut();
        for &participant in &self.roster.by_rank {
            let bytes = output.counts[self.roster.places[participant]] * row_bytes;
            blocks[participant]
                .push(rest.split_off_mut(..bytes).expect("the counts add up to the rows"));
        }
    }

    fn allocate(self, item: &Item) -> Result<Vec<Output>> {
        let output = |(shape, counts): (Shape, _)| {
            let storage =
                Storage::zeroed(item.signature().1, shape.iter().product()).ok_or_else(|| {
                    error!(
                        System,
                        "{}: rank {} has no memory for a result of shape {shape:?}",
                        item.descriptor,
                        self.rank
                    )
                })?;
            Ok(Output { storage, shape, counts })
        };
        result_shapes(self.batch, item, self.rank).map(output).collect()
    }
}

fn row_bytes(item: &Item, row: &[usize]) -> usize {
    item.signature().1.size() * row.iter().product::<usize>()
}
