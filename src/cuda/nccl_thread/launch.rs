//! Launches a batch that has been decided, or adopts it if a caller has launched it ahead.

use std::sync::atomic::Ordering::SeqCst;

use proto::{Batch, LaunchMode, NcclCommId};

use super::messages::{FromNcclThread, LocalOperations};
use super::state::{InFlightBatch, NcclThread};
use crate::cuda::ahead::Lane;
use crate::cuda::device::Allocation;
use crate::cuda::launch::{Launched, Part};
use crate::error::Result;

impl NcclThread {
    /// Returns once the whole batch is queued on the streams of all local ranks.
    pub fn launch(&mut self, task: u64, batch: &Batch, operations: &LocalOperations) -> Result<()> {
        let comm = batch.nccl_comm.as_ref().expect("a GPU batch has an NCCL communicator").id;
        let mut scratch = Vec::new();
        let launched = self.launch_unless_ahead(comm, batch, operations, &mut scratch);
        if !scratch.is_empty() {
            self.received.to_drop.push(Box::new(scratch));
        }
        let launched = launched?.map_or_else(|| self.shared.ahead.adopt(batch), Ok)?;
        self.gpus.in_flight.push_back(InFlightBatch { task, comm, launched });
        (self.send)(FromNcclThread::Launched(task));
        Ok(())
    }

    /// `None` if a caller has launched the batch, which it may do until this thread has the lock.
    fn launch_unless_ahead(
        &mut self,
        comm: NcclCommId,
        batch: &Batch,
        operations: &LocalOperations,
        scratch: &mut Vec<Allocation>,
    ) -> Result<Option<Launched>> {
        let (nccl, shared, comms) =
            (self.nccl, self.shared.clone(), self.gpus.comms[&comm].clone());
        let first = operations.values().next().map(|own| &own[0]);
        let is_ahead = || first.is_some_and(|it| shared.ahead.has_launched(it));
        let can_mix = nccl.can_abort_several_busy_comms();
        self.wait_until(|this| {
            let may_follow = can_mix || this.gpus.in_flight.iter().all(|it| it.comm == comm);
            Ok(is_ahead() || (may_follow && shared.launches.has_room()))
        })?;
        if is_ahead() {
            return Ok(None);
        }

        let mut parts = Vec::new();
        for local in comms.iter() {
            let (rank, stream) = (local.rank, &local.device.stream);
            let operations = operations.get(&rank).map_or(&[][..], Vec::as_slice);
            let mut part =
                Part { comm: local, operations, addresses: Vec::new(), outputs: Vec::new() };
            for (item, operation) in batch.items.iter().zip(operations) {
                let (outputs, addresses) =
                    self.prepare_results((batch, item), (rank, &local.device), operation)?;
                part.outputs.push(outputs);
                part.addresses.extend(addresses);
            }
            if operations.is_empty() && batch.launch == LaunchMode::Ahead {
                part.addresses = self.prepare_scratch(&batch.items[0], stream, scratch)?;
            }
            parts.push(part);
        }

        // The flag is set before the wait below, which is the last check that the engine is still
        // there. So an engine that fails the job either stops this launch, or sees the flag and waits.
        let launches = &shared.launches;
        let mut lock = None;
        launches.is_launching.store(true, SeqCst);
        self.gpus.current = Some(comm);
        self.wait_until(|_| {
            lock = launches.lock.try_lock();
            Ok(lock.is_some())
        })?;
        let mut launched = None;
        if let Some(lock) = lock.filter(|_| !is_ahead()) {
            self.gpus.captured.extend((batch.launch == LaunchMode::Captured).then_some(comm));
            // A local rank that is not in the communicator must not have its requests postponed.
            let has_all_ranks =
                batch.contributors == batch.set && comms.len() == self.local_ranks.len();
            let is_lane = nccl.is_blocking && has_all_ranks;
            shared.ahead.set_lane(is_lane.then(|| Lane { nccl, id: comm, comms: comms.clone() }));
            let wait_for_nccl = || self.wait_until(|this| this.is_ready(comm));
            launched = Some(launches.launch(&lock, nccl, batch, parts, wait_for_nccl)?);
        }
        launches.is_launching.store(false, SeqCst);
        Ok(launched)
    }
}
