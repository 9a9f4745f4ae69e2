//! The NCCL thread's state, and the one loop in which the thread waits for a device or a peer.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError};
use proto::{NcclCommId, Rank};

use super::messages::{FromNcclThread, Task, ToNcclThread};
use super::shared::Shared;
use crate::cuda::device::RankDevice;
use crate::cuda::device::nccl_wrapper::{Handles, LocalComm, Nccl};
use crate::cuda::launch::Launched;
use crate::cuda::stream_sync::StreamSync;
use crate::error::{Error, Result, error};

/// A wait polls without sleeping for this long, and for as long as a caller spins too. After that it sleeps
/// for up to 1 ms between polls.
pub(super) const SPIN: Duration = Duration::from_micros(50);

pub(super) struct NcclThread {
    pub nccl: Nccl,
    pub local_ranks: Range<Rank>,
    pub fusion_bytes: usize,
    pub shared: Arc<Shared>,
    pub handles: Arc<Handles>,
    pub receiver: Receiver<ToNcclThread>,
    pub received: Received,
    pub gpus: GpuState,
    /// Sends a message to the engine. This field must be dropped last, because the engine takes the
    /// closed channel to mean that this thread no longer uses CUDA.
    pub send: Box<dyn Fn(FromNcclThread) + Send>,
}

/// What the engine has sent and the thread has not acted on yet.
#[derive(Default)]
pub(super) struct Received {
    pub tasks: VecDeque<(u64, Task)>,
    pub unique_ids: BTreeMap<NcclCommId, Vec<u8>>,
    pub to_drop: Vec<Box<dyn Send>>,
    pub bytes_to_drop: usize,
}

/// What the thread has on the local devices.
#[derive(Default)]
pub(super) struct GpuState {
    /// The batches that have been launched and have not ended, oldest first.
    pub in_flight: VecDeque<InFlightBatch>,
    /// Each NCCL communicator has a handle for every local rank that belongs to it.
    pub comms: BTreeMap<NcclCommId, Arc<[LocalComm]>>,
    /// The communicators that a CUDA graph may refer to.
    pub captured: BTreeSet<NcclCommId>,
    /// The communicator of the latest NCCL group, which NCCL may still be running in the background.
    pub current: Option<NcclCommId>,
    /// The copies of sends. Only this thread frees them, once nothing else refers to them.
    pub copies: Vec<Arc<StreamSync>>,
    /// The key is a rank and the number of a device.
    pub devices: BTreeMap<(Rank, u16), Arc<RankDevice>>,
}

pub(super) struct InFlightBatch {
    pub task: u64,
    pub comm: NcclCommId,
    pub launched: Launched,
}

impl Received {
    pub fn add(&mut self, message: ToNcclThread) {
        match message {
            ToNcclThread::Task(number, task) => self.tasks.push_back((number, task)),
            ToNcclThread::UniqueId(comm, id) => drop(self.unique_ids.insert(comm, id)),
            ToNcclThread::DropWhenIdle(buffers, bytes) => {
                self.to_drop.push(buffers);
                self.bytes_to_drop += bytes;
            }
        }
    }
}

impl NcclThread {
    /// What `rank` keeps on the device `number`. The devices must be idle, in case it has to be made.
    pub fn device(&mut self, rank: Rank, number: u16) -> Result<Arc<RankDevice>> {
        Ok(Arc::clone(match self.gpus.devices.entry((rank, number)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Arc::new(RankDevice::new(number.into(), self.fusion_bytes)?))
            }
        }))
    }

    /// Drops the buffers of ended operations, and the copies of ended sends. No batch may be in flight. If a
    /// caller has launched one ahead, this does nothing.
    pub fn free_unused_memory(&mut self) {
        if self.received.to_drop.is_empty() && self.gpus.copies.is_empty() {
            return;
        }
        let Some(_idle) = self.shared.ahead.ticket_if_all_adopted() else { return };
        self.received.to_drop.clear();
        self.received.bytes_to_drop = 0;
        self.gpus.copies.retain(|copy| Arc::strong_count(copy) > 1);
    }

    /// Whether NCCL has finished the last group of `comm` for all local ranks. Every rank is asked, so
    /// that no error is missed.
    pub fn is_ready(&self, comm: NcclCommId) -> Result<bool> {
        self.gpus.comms[&comm].iter().try_fold(true, |all, local| Ok(local.is_ready()? && all))
    }

    /// Waits until none of this thread's kernels is queued or running on any local device.
    pub fn wait_until_idle(&mut self) -> Result<()> {
        self.wait_until(|this| Ok(this.gpus.in_flight.is_empty()))
    }

    /// Polls `condition` until it holds. Meanwhile this receives the engine's messages and reports the
    /// batches that end. It fails once the engine has closed the channel.
    pub fn wait_until(&mut self, mut condition: impl FnMut(&Self) -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        let mut sleep = Duration::ZERO;
        loop {
            loop {
                match self.receiver.recv_timeout(std::mem::take(&mut sleep)) {
                    Ok(message) => self.received.add(message),
                    Err(RecvTimeoutError::Timeout) => break,
                    Err(RecvTimeoutError::Disconnected) => return Err(engine_ended()),
                }
            }
            self.report_ended_batches()?;
            if condition(self)? {
                return Ok(());
            }
            match start.elapsed() {
                waited if waited < SPIN || self.shared.launches.is_urgent.load(Relaxed) => {
                    std::thread::yield_now()
                }
                waited => sleep = (waited / 16).min(Duration::from_millis(1)),
            }
        }
    }

    fn report_ended_batches(&mut self) -> Result<()> {
        while let Some(InFlightBatch { task, comm, launched }) = self.gpus.in_flight.front() {
            let is_done = launched.is_done()?;
            // NCCL is asked for errors after the events are read. A kernel that fails also completes
            // its event, so in the other order a failure between the two checks would go unnoticed.
            if !(self.is_ready(*comm)? && is_done) {
                break;
            }
            (self.send)(FromNcclThread::Ended(*task));
            self.gpus.in_flight.pop_front();
        }
        Ok(())
    }
}

pub(super) fn engine_ended() -> Error {
    error!(Closed, "the engine has ended")
}
