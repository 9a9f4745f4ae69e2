//! Passes the coordinator's decisions to the executors.

use proto::{Checked, Decision, Outcome};

use super::EventLoop;
use crate::error::Error;

impl EventLoop {
    /// Gives a decision to the executors that must carry it out.
    pub(super) fn assign(&mut self, decision: Decision) -> Checked {
        // Every rank that has withdrawn from the slot gather for this call has done so by now.
        if let Some(path) = &mut self.unnegotiated {
            path.slot_gather.resume();
        }
        let now = self.clock.moment();
        let device_tasks = self.device_status().started;
        let executors = &mut self.executors;
        let inbox = &self.shared.inbox;
        match (decision, &mut self.devices) {
            (Decision::Run(batch), _) if batch.nccl_comm.is_none() => {
                let contributors = batch.contributors.clone();
                let mut own = executors.iter_mut().filter(|it| contributors.contains(it.rank));
                let first = own.next().expect("a decision goes only to members that it concerns");
                own.try_for_each(|executor| executor.queue_batch(batch.clone(), now))?;
                first.queue_batch(batch, now)
            }
            (Decision::Control { ranks, descriptor, outcome, last }, devices) => {
                let mut on_devices = Vec::new();
                for executor in executors.iter_mut().filter(|it| ranks.contains(it.rank)) {
                    let launch = executor.queue_control(
                        &descriptor,
                        outcome.clone(),
                        last,
                        device_tasks,
                        now,
                    )?;
                    on_devices.extend(launch);
                }
                if let (Outcome::Failed(cause), Some(devices)) = (outcome, devices)
                    && let Err(cause) = devices.withdraw(&on_devices, &Error(cause))
                {
                    self.node.abort(cause.0);
                }
                Ok(())
            }
            (Decision::Run(batch), Some(devices)) => devices.run(batch, executors, now),
            (Decision::NcclComm(comm, command), Some(devices)) => {
                devices.handle_command(comm, command, executors, inbox)
            }
            (_, None) => Err("it puts a rank without GPUs into an NCCL communicator"),
        }
    }
}
