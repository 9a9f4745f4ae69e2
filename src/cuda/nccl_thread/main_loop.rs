//! The body of the NCCL thread. It runs one task after another, and cleans up when the job ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::messages::{FromNcclThread, Task};
use super::state::{NcclThread, engine_ended};
use crate::error::{Result, error};

/// The buffers of ended batches are dropped whenever the devices happen to be idle. Once this many
/// batches or bytes have piled up, the thread stops launching until the devices are idle.
const MAX_BATCHES_TO_DROP: usize = 4096;
const MAX_BYTES_TO_DROP: usize = 1 << 30;

impl NcclThread {
    /// Returns when the engine has closed the channel and the devices are idle.
    pub fn run(mut self) {
        let cause = catch_unwind(AssertUnwindSafe(|| {
            loop {
                if let Err(cause) = self.run_next_task() {
                    break cause;
                }
            }
        }));
        let cause = cause.unwrap_or_else(|_| error!(System, "the NCCL thread has panicked"));
        (self.send)(FromNcclThread::Failed(cause));
        // Abort only after the engine has failed the job and closed the channel. An earlier abort
        // would cause NCCL errors on the other ranks, which they would report instead of `cause`.
        self.receiver.iter().for_each(|message| self.received.add(message));
        self.abort_comms();
        self.launch_lock.is_launching.store(false, SeqCst);
        for end in self.gpus.devices.values().filter_map(|it| it.stream.record_event().ok()) {
            while end.is_done().is_ok_and(|is_done| !is_done) {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
    }

    /// Runs the next task. If there is none and the devices are idle, this sleeps until a message comes.
    fn run_next_task(&mut self) -> Result<()> {
        let must_drop = self.received.to_drop.len() >= MAX_BATCHES_TO_DROP
            || self.received.bytes_to_drop >= MAX_BYTES_TO_DROP;
        self.wait_until(|this| {
            Ok(this.gpus.in_flight.is_empty() || !(must_drop || this.received.tasks.is_empty()))
        })?;
        if self.gpus.in_flight.is_empty() {
            self.free_unused_memory();
        }
        let Some((number, task)) = self.received.tasks.pop_front() else {
            self.received.add(self.receiver.recv().map_err(|_| engine_ended())?);
            return Ok(());
        };
        match task {
            // `wait_until` reports the end of a batch later.
            Task::Launch(batch, operations) => return self.launch(number, &batch, &operations),
            Task::CreateComm(comm, devices) => self.create_comm(&comm, &devices)?,
            Task::DestroyComm(id) => self.destroy_comm(id)?,
            Task::CopySend { rank, send, copy } => self.copy_send(rank, send, copy)?,
        }
        (self.send)(FromNcclThread::Ended(number));
        Ok(())
    }
}
