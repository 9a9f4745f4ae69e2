//! Launches one batch: its packing kernels, its NCCL calls and its unpacking kernels.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use proto::{Batch, NcclCommId};

use super::messages::{FromNcclThread, LocalOperations};
use super::state::{GpuState, InFlightBatch, NcclThread};
use crate::cuda::plan::{FusionBuffer, Step, plan};
use crate::error::Result;

/// One batch runs while the next waits on the stream. Launching more would gain nothing, and would
/// leave later batches less time to fill up.
const MAX_IN_FLIGHT: usize = 2;

impl NcclThread {
    /// Returns once the whole batch is queued on the streams of all local ranks.
    pub fn launch(&mut self, task: u64, batch: &Batch, operations: &LocalOperations) -> Result<()> {
        let comm = batch.nccl_comm.as_ref().expect("a GPU batch has an NCCL communicator").id;
        // A rank that has joined has no operations.
        let operations_of = |rank| operations.get(&rank).map_or(&[][..], Vec::as_slice);

        let can_mix = self.nccl.can_abort_several_busy_comms();
        self.wait_until(|Self { gpus: GpuState { in_flight, .. }, .. }| {
            Ok(in_flight.len() < MAX_IN_FLIGHT
                && (can_mix || in_flight.iter().all(|it| it.comm == comm)))
        })?;
        let devices = self.gpus.comms[&comm].iter().map(|it| (it.rank, it.device.clone()));
        let mut plans = Vec::new();
        let mut all_outputs = Vec::new();
        for (rank, device) in devices.collect::<Vec<_>>() {
            let mut addresses = Vec::new();
            for (item, operation) in batch.items.iter().zip(operations_of(rank)) {
                let (outputs, own) =
                    self.prepare_results((batch, item), (rank, &device.stream), operation)?;
                all_outputs.push(outputs);
                addresses.extend(own);
            }
            let address = device.fusion_buffer.address();
            let bytes = device.fusion_buffer.bytes;
            plans.push(plan(batch, rank, &addresses, FusionBuffer { address, bytes }, self.nccl));
        }

        // The flag is set before the wait below, which is the last check that the engine is still
        // there. So an engine that fails the job either stops this launch, or sees the flag and waits.
        let lock = self.launch_lock.clone();
        let mut guard = None;
        lock.is_launching.store(true, SeqCst);
        self.gpus.current = Some(comm);
        self.wait_until(|_| {
            guard = lock.mutex.try_lock();
            Ok(guard.is_some())
        })?;
        for local in &self.gpus.comms[&comm] {
            operations_of(local.rank)
                .iter()
                .try_for_each(|it| it.wait_for_inputs(&local.device.stream))?;
        }
        for index in 0..plans[0].len() {
            self.launch_step(comm, &plans.iter().map(|plan| &plan[index]).collect::<Vec<_>>())?;
        }

        let locals = &self.gpus.comms[&comm];
        let done = locals.iter().map(|local| local.device.stream.record_event().map(Arc::new));
        let done = done.collect::<Result<Vec<_>>>()?;
        let mut all_outputs = all_outputs.into_iter();
        for (local, done) in locals.iter().zip(&done) {
            for (operation, outputs) in operations_of(local.rank).iter().zip(&mut all_outputs) {
                operation.set_launched(done.clone(), outputs);
            }
        }
        self.gpus.in_flight.push_back(InFlightBatch { task, comm, done });
        lock.is_launching.store(false, SeqCst);
        (self.send)(FromNcclThread::Launched(task));
        Ok(())
    }

    /// `steps` has one step for each local rank of `comm`. All their NCCL calls form one group.
    #[allow(unsafe_code)]
    fn launch_step(&mut self, comm: NcclCommId, steps: &[&Step]) -> Result<()> {
        // The three unsafe blocks hold for the same reason. A step uses only memory of its rank's
        // device: the fusion buffer, results that were allocated there, and buffers whose device
        // `StreamSync::new` has checked. The engine keeps buffers and results alive until their
        // kernels have ended, or until the caller's streams wait for those kernels.
        for (local, step) in self.gpus.comms[&comm].iter().zip(steps) {
            // SAFETY: see above.
            step.before.iter().try_for_each(|pass| unsafe { local.device.launch(pass) })?;
        }
        self.nccl.group(|group| {
            self.gpus.comms[&comm].iter().zip(steps).try_for_each(|(local, step)| {
                // SAFETY: see above.
                step.calls.iter().try_for_each(|call| unsafe { local.enqueue(group, call) })
            })
        })?;
        // NCCL queues its kernels in the background, and the unpacking must be queued after them.
        self.wait_until(|this| this.is_ready(comm))?;
        for (local, step) in self.gpus.comms[&comm].iter().zip(steps) {
            // SAFETY: see above.
            step.after.iter().try_for_each(|pass| unsafe { local.device.launch(pass) })?;
        }
        Ok(())
    }
}
