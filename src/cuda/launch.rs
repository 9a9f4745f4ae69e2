//! Queues one batch on the streams of its local ranks: its packing kernels, its NCCL calls and its unpacking
//! kernels. The NCCL thread does this after the batch's decision, or a caller does it [ahead](super::ahead).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::{Mutex, MutexGuard};
use proto::{Batch, LaunchMode};
use smallvec::SmallVec;

use super::device::nccl_wrapper::{LocalComm, Nccl};
use super::device::{Allocation, Event, Stream};
use super::plan::{Addresses, FusionBuffer, Step, plan};
use super::stream_sync::StreamSync;
use crate::buffer::Output;
use crate::error::Result;

/// No batch is launched while so many kernels and NCCL groups are queued. With about a thousand, the next
/// launch would block in the driver, where no abort can reach it.
const MOST_QUEUED: usize = 256;

/// What the threads that launch a member's batches have in common.
#[derive(Default)]
pub(crate) struct Launches {
    /// A thread holds this from a batch's first kernel to its last.
    pub lock: Mutex<()>,
    /// Whether the NCCL thread may still queue more kernels for a batch that it has begun.
    pub is_launching: AtomicBool,
    /// Whether a caller spins while it waits for the NCCL thread.
    pub is_urgent: AtomicBool,
    queued: AtomicUsize,
}

/// One local rank's part of a batch.
pub(super) struct Part<'a> {
    pub comm: &'a LocalComm,
    /// One for each item of the batch, or none if the rank has joined.
    pub operations: &'a [Arc<StreamSync>],
    /// One for each tensor, with the output filled in.
    pub addresses: Vec<Addresses>,
    /// The shapes of each operation's results.
    pub outputs: Vec<Vec<Output>>,
}

/// A batch that is on its streams. It counts as queued until this is dropped.
pub(super) struct Launched {
    /// For each local rank, the event that follows the batch's last kernel. A captured batch has none.
    done: SmallVec<[Arc<Event>; 1]>,
    kernels: usize,
    launches: Arc<Launches>,
}

impl Launched {
    pub fn is_done(&self) -> Result<bool> {
        self.done.iter().try_fold(true, |all, done| Ok(all && done.is_done()?))
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        self.launches.queued.fetch_sub(self.kernels, Relaxed);
    }
}

impl Launches {
    pub fn has_room(&self) -> bool {
        self.queued.load(Relaxed) < MOST_QUEUED
    }

    /// Returns once the whole batch is queued. `wait_for_nccl` must return when the communicators are
    /// [ready](LocalComm::is_ready).
    pub(super) fn launch(
        self: &Arc<Self>,
        _lock: &MutexGuard<'_, ()>,
        nccl: Nccl,
        batch: &Batch,
        parts: Vec<Part<'_>>,
        mut wait_for_nccl: impl FnMut() -> Result<()>,
    ) -> Result<Launched> {
        let is_captured = batch.launch == LaunchMode::Captured;
        let queues = parts.iter().map(|part| Queue::new(nccl, batch, part));
        let queues = queues.collect::<Result<SmallVec<[_; 1]>>>()?;
        let mut kernels = 0;
        for step in 0..queues[0].steps.len() {
            kernels += launch_step(nccl, &queues, step, &mut wait_for_nccl)?;
        }
        let done = queues.into_iter().map(Queue::end).collect::<Result<SmallVec<[_; 1]>>>()?;
        for (part, done) in parts.into_iter().zip(&done) {
            for (operation, outputs) in part.operations.iter().zip(part.outputs) {
                operation.set_launched(done.clone(), outputs);
            }
        }
        let (done, kernels) = if is_captured { (SmallVec::new(), 0) } else { (done, kernels) };
        self.queued.fetch_add(kernels, Relaxed);
        Ok(Launched { done, kernels, launches: self.clone() })
    }
}

/// What one local rank queues, and where.
struct Queue<'a> {
    comm: &'a LocalComm,
    stream: &'a Stream,
    steps: Vec<Step>,
    /// A graph may be replayed beside other batches, so it allocates a fusion buffer of its own.
    buffer_of_graph: Option<Allocation>,
}

impl<'a> Queue<'a> {
    /// Makes the rank's stream wait for its inputs.
    fn new(nccl: Nccl, batch: &Batch, part: &Part<'a>) -> Result<Self> {
        let (comm, device) = (part.comm, &part.comm.device);
        let is_captured = batch.launch == LaunchMode::Captured;
        let stream = device.stream_for(is_captured);
        StreamSync::wait_for_inputs(part.operations, stream)?;
        let plan_in = |memory: &Allocation| {
            let buffer =
                FusionBuffer { address: memory.address(), bytes: device.fusion_buffer.bytes };
            plan(batch, comm.rank, &part.addresses, buffer, nccl)
        };
        let mut steps = plan_in(&device.fusion_buffer);
        let staged_bytes = steps.iter().map(|step| step.staged_bytes).max().unwrap_or(0);
        let mut buffer_of_graph = None;
        if is_captured && staged_bytes > 0 {
            steps = plan_in(buffer_of_graph.insert(Allocation::new(stream, staged_bytes)?));
        }
        Ok(Self { comm, stream, steps, buffer_of_graph })
    }

    fn end(self) -> Result<Arc<Event>> {
        drop(self.buffer_of_graph);
        self.stream.record_event().map(Arc::new)
    }
}

/// The NCCL calls of all local ranks form one group. Returns the number of kernels.
#[allow(unsafe_code)]
fn launch_step(
    nccl: Nccl,
    queues: &[Queue<'_>],
    step: usize,
    wait_for_nccl: &mut impl FnMut() -> Result<()>,
) -> Result<usize> {
    // The three unsafe blocks hold for the same reason. A step uses only memory of its rank's
    // device: the fusion buffer, results that were allocated there, and buffers whose device
    // `StreamSync::new` has checked. The engine keeps buffers and results alive until their
    // kernels have ended, or until the caller's streams wait for those kernels.
    let mut kernels = queues.len();
    for Queue { comm, stream, steps, .. } in queues {
        for pass in &steps[step].before {
            // SAFETY: see above.
            kernels += unsafe { comm.device.launch(pass, stream) }?;
        }
    }
    nccl.group(|group| {
        queues.iter().try_for_each(|Queue { comm, stream, steps, .. }| {
            // SAFETY: see above.
            steps[step]
                .calls
                .iter()
                .try_for_each(|call| unsafe { comm.enqueue(group, call, stream) })
        })
    })?;
    // NCCL may queue its kernels in the background, and the unpacking must be queued after them.
    wait_for_nccl()?;
    for Queue { comm, stream, steps, .. } in queues {
        for pass in &steps[step].after {
            // SAFETY: see above.
            kernels += unsafe { comm.device.launch(pass, stream) }?;
        }
    }
    Ok(kernels)
}
