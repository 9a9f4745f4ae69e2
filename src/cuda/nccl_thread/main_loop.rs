//! The body of the NCCL thread. It runs one task after another, and cleans up when the job ends.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam::channel::bounded;

use super::messages::{FromNcclThread, Task};
use super::state::{NcclThread, SPIN, engine_ended};
use super::watchdog::{self, End};
use crate::error::{Error, Result, error};

/// The buffers of ended batches are dropped whenever the devices happen to be idle. Once this many
/// batches or bytes have piled up, the thread stops launching until the devices are idle.
const MAX_BATCHES_TO_DROP: usize = 4096;
const MAX_BYTES_TO_DROP: usize = 1 << 30;

impl NcclThread {
    /// Returns when the engine has closed the channel and the devices are idle.
    pub fn run(mut self, end_of_job: &End) {
        let (nccl, shared, handles) = (self.nccl, self.shared.clone(), self.handles.clone());
        let (tasks, end_of_tasks) = bounded(0);
        let watch = || watchdog::run(nccl, &handles, &shared.ahead, end_of_job, &end_of_tasks);
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("ringfuse-abort".into());
            let cause = match nccl.is_blocking.then(|| thread.spawn_scoped(scope, watch)) {
                Some(Err(why)) => error!(System, "cannot start the watchdog of NCCL: {why}"),
                _ => self.run_tasks(),
            };
            (self.send)(FromNcclThread::Failed(cause));
            // Abort only after the engine has failed the job and closed the channel. An earlier abort
            // would cause NCCL errors on the other ranks, which they would report instead of `cause`.
            self.receiver.iter().for_each(|message| self.received.add(message));
            if !nccl.is_blocking {
                self.abort_comms();
            }
            shared.launches.is_launching.store(false, SeqCst);
            drop(tasks);
        });
        for end in self.gpus.devices.values().filter_map(|it| it.stream.record_event().ok()) {
            while end.is_done().is_ok_and(|is_done| !is_done) {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        shared.ahead.clear();
    }

    /// Returns why it has stopped.
    fn run_tasks(&mut self) -> Error {
        let run = || -> Result<Infallible> {
            loop {
                self.run_next_task()?;
            }
        };
        match catch_unwind(AssertUnwindSafe(run)) {
            Ok(Err(cause)) => cause,
            Err(_) => error!(System, "the NCCL thread has panicked"),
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
            // Waking this thread takes longer than a small call, which may follow at once.
            let start = Instant::now();
            self.wait_until(|this| Ok(!this.received.tasks.is_empty() || start.elapsed() >= SPIN))?;
        }
        let Some((number, task)) = self.received.tasks.pop_front() else {
            self.free_unused_memory();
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
