//! Gets the memory for those results of a batch whose size was not known at submission.

use proto::{Batch, Item, Rank};

use super::state::NcclThread;
use crate::buffer::Output;
use crate::collective::outputs_of;
use crate::cuda::device::{Allocation, RankDevice, ResultMemory, Stream};
use crate::cuda::plan::Addresses;
use crate::cuda::stream_sync::StreamSync;
use crate::error::{Error, Result, error};

impl NcclThread {
    /// Returns the shapes of an operation's results, and its addresses with every output filled in.
    /// New memory is left with `operation`. It is ready for the kernels of the batch.
    pub fn prepare_results(
        &mut self,
        (batch, item): (&Batch, &Item),
        (rank, device): (Rank, &RankDevice),
        operation: &StreamSync,
    ) -> Result<(Vec<Output>, Vec<Addresses>)> {
        let (outputs, mut addresses): (Vec<_>, _) =
            (outputs_of(batch, item, rank).collect(), operation.addresses());
        let is_missing =
            |&at: &usize| addresses[at].output.is_none() && !item.signature().0.keeps_shape();
        let missing: Vec<_> = (0..outputs.len()).filter(is_missing).collect();
        if !missing.is_empty() {
            let bytes = |&at: &usize| {
                outputs[at].shape.iter().product::<usize>() * item.signature().1[at].dtype.size()
            };
            let results = self.allocate(operation, missing.iter().map(bytes).collect(), device)?;
            for (index, (address, owner)) in missing.into_iter().zip(results) {
                addresses[index].output = Some(address);
                operation.keep_result(index, owner);
            }
        }
        Ok((outputs, addresses))
    }

    /// Memory that stands in for the tensors of a rank that has joined, in a batch that others may have
    /// launched ahead. It is added to `memory`.
    pub fn prepare_scratch(
        &mut self,
        item: &Item,
        stream: &Stream,
        memory: &mut Vec<Allocation>,
    ) -> Result<Vec<Addresses>> {
        self.wait_until_idle()?;
        self.free_unused_memory();
        let mut allocate =
            |bytes| Ok::<_, Error>(memory.push_mut(Allocation::new(stream, bytes)?).address());
        let (kind, tensors) = item.signature();
        let addresses = tensors.iter().map(|tensor| {
            let output = (!kind.keeps_shape()).then(|| allocate(tensor.bytes())).transpose()?;
            Ok(Addresses { input: allocate(tensor.bytes())?, output })
        });
        addresses.collect()
    }

    fn allocate(
        &mut self,
        operation: &StreamSync,
        sizes: Vec<usize>,
        device: &RankDevice,
    ) -> Result<Vec<ResultMemory>> {
        if let Some(caller) = &operation.allocator {
            // The allocator may wait for the batches in flight. They have been launched on all local
            // devices, so they end by themselves.
            let thread = caller.clone().start(sizes.clone())?;
            self.wait_until(|_| Ok(thread.is_finished()))?;
            let answer = thread.join().map_err(|_| error!(System, "the allocator has panicked"))?;
            if let Some(allocated) = answer? {
                device.stream_for(operation.is_captured).wait(&allocated.is_unused)?;
                return Ok(allocated.results);
            }
        }
        self.wait_until_idle()?;
        let stream = &device.stream;
        let reclaimer = self.shared.reclaimer.for_memory_on(stream);
        let allocate = |bytes| Allocation::for_result(stream, bytes, reclaimer.clone());
        let results = sizes.into_iter().map(allocate).collect();
        if operation.is_captured {
            // A graph cannot wait for an event from outside it.
            let allocated = stream.record_event()?;
            self.wait_until(|_| allocated.is_done())?;
        }
        results
    }
}
