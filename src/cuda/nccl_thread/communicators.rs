//! Creates, destroys and aborts NCCL communicators.

use proto::{NcclComm, NcclCommId};

use super::messages::FromNcclThread;
use super::state::NcclThread;
use crate::cuda::ahead::unlike_earlier_uses;
use crate::cuda::device::nccl_wrapper::LocalComm;
use crate::error::Result;

impl NcclThread {
    /// `devices` has the device of each rank of `comm`.
    pub fn create_comm(&mut self, comm: &NcclComm, devices: &[u16]) -> Result<()> {
        // Whatever comes after a batch that was launched ahead is decided after it. So this is for that batch.
        if self.shared.ahead.begun() > self.shared.ahead.adopted() {
            return Err(unlike_earlier_uses());
        }
        self.wait_until_idle()?;
        let NcclComm { id, ranks } = comm;
        let mut locals = Vec::new();
        let all_ranks = ranks.iter().zip(devices);
        let local_ranks = self.local_ranks.clone();
        for (rank, &number) in all_ranks.filter(|(rank, _)| local_ranks.contains(rank)) {
            locals.push(LocalComm::new(self.nccl, rank, self.device(rank, number)?));
        }
        // The communicator's first rank makes the unique id. The coordinator then sends it to all the
        // communicator's members, including this one.
        if ranks.position(locals[0].rank) == 0 {
            locals[0].device.make_current()?;
            (self.send)(FromNcclThread::UniqueId(comm.clone(), self.nccl.unique_id()?));
        }
        self.gpus.comms.insert(*id, locals.into());
        self.wait_until(|this| Ok(this.received.unique_ids.contains_key(id)))?;
        let unique_id = self.received.unique_ids.remove(id).expect("the wait has ended");
        let locals = &self.gpus.comms[id];
        self.gpus.current = Some(*id);
        self.nccl.group(|group| {
            locals.iter().try_for_each(|it| it.init(group, &unique_id, ranks, &self.handles))
        })?;
        self.wait_until(|this| this.is_ready(*id))?;
        // CUDA and NCCL have now registered their exit handlers. A job that is still open at exit must
        // be closed before those run.
        #[cfg(feature = "mpi")]
        crate::mpi::finalize_first_at_exit();
        Ok(())
    }

    /// NCCL would wait for the end of every graph that refers to the communicator, which may never come. So a
    /// communicator that has been captured stays until the process ends, with the kernels of its devices.
    pub fn destroy_comm(&mut self, id: NcclCommId) -> Result<()> {
        self.shared.ahead.set_lane(None);
        self.wait_until_idle()?;
        if self.gpus.captured.remove(&id) {
            self.gpus.comms.remove(&id).iter().flat_map(|it| it.iter()).for_each(LocalComm::leak);
            return Ok(());
        }
        let locals = &self.gpus.comms[&id];
        self.gpus.current = Some(id);
        self.nccl.group(|group| locals.iter().try_for_each(|local| local.finalize(group)))?;
        self.wait_until(|this| this.is_ready(id))?;
        self.gpus.comms.remove(&id).iter().flat_map(|it| it.iter()).try_for_each(LocalComm::destroy)
    }

    /// For non-blocking communicators. The busy ones are aborted first. Aborting an idle one frees memory,
    /// which would wait for their kernels, and in some releases also disturbs a group that is running.
    pub fn abort_comms(&self) {
        let comms = &self.gpus.comms;
        let busy = self.gpus.in_flight.iter().map(|batch| batch.comm).chain(self.gpus.current);
        let all = busy.filter_map(|id| comms.get(&id)).chain(comms.values());
        self.nccl.abort(all.flat_map(|it| it.iter()));
    }
}
