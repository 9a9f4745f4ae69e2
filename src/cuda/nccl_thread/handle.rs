//! The engine's handle on the NCCL thread. It starts the thread, passes messages to and from it, and
//! stops it.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use proto::Rank;

use super::messages::{FromNcclThread, ToNcclThread};
use super::shared::Shared;
use super::state::{GpuState, NcclThread, Received};
use crate::cuda::device::IgnoreCaptures;
use crate::error::{Result, error};
use crate::telemetry::warn;
use crate::transport::Notifier;

/// How long the engine waits for the thread to end. There is a limit because an abort can hang in NCCL.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping the handle aborts the remaining NCCL communicators and ends the thread.
pub(in crate::cuda) struct NcclThreadHandle {
    /// `None` only while the handle is being dropped.
    sender: Option<Arc<Sender<ToNcclThread>>>,
    /// Dropping this wakes the watchdog.
    job: Option<Sender<Infallible>>,
    receiver: Receiver<FromNcclThread>,
    shared: Arc<Shared>,
}

impl NcclThreadHandle {
    /// The thread wakes the engine through `notifier` after each message that it sends.
    pub fn start(
        shared: Arc<Shared>,
        local_ranks: Range<Rank>,
        fusion_bytes: usize,
        notifier: Notifier,
    ) -> Result<Self> {
        let nccl = *shared.nccl().map_err(|why| error!(Device, "{why}"))?;
        let (to_thread, receiver) = unbounded();
        let to_thread = Arc::new(to_thread);
        shared.reclaimer.0.get_or_init(|| Arc::downgrade(&to_thread));
        let (to_engine, from_thread) = unbounded();
        let (job, end_of_job) = bounded(0);
        let handle = Self {
            sender: Some(to_thread),
            job: Some(job),
            receiver: from_thread,
            shared: shared.clone(),
        };
        let send = Box::new(move |message| {
            let _ = to_engine.send(message);
            notifier.notify(true);
        });
        let body = move || {
            let _mode = IgnoreCaptures::new();
            NcclThread {
                nccl,
                local_ranks,
                fusion_bytes,
                shared,
                handles: Arc::default(),
                receiver,
                received: Received::default(),
                gpus: GpuState::default(),
                send,
            }
            .run(&end_of_job);
        };
        let thread = std::thread::Builder::new().name("ringfuse-gpu".into()).stack_size(8 << 20);
        thread.spawn(body).map_err(|why| error!(System, "cannot start the NCCL thread: {why}"))?;
        Ok(handle)
    }

    pub fn send(&self, message: ToNcclThread) {
        // Even after a failure, the thread receives messages until this handle closes the channel.
        if let Some(sender) = &self.sender {
            let _ = sender.send(message);
        }
    }

    pub fn try_receive(&self) -> Option<FromNcclThread> {
        self.receiver.try_recv().ok()
    }
}

impl Drop for NcclThreadHandle {
    fn drop(&mut self) {
        self.shared.ahead.stop();
        self.sender = None;
        self.job = None;
        let deadline = Instant::now() + STOP_TIMEOUT;
        while self.receiver.recv_deadline(deadline).is_ok() {}
        // A launch that is stuck may still queue kernels that use the callers' buffers. The buffers
        // must not go back to the callers before then, so this wait has no limit.
        let is_stuck =
            || self.shared.launches.is_launching.load(SeqCst) || self.shared.ahead.is_launching();
        if is_stuck() {
            warn(
                "the job has failed, but a launch is stuck in CUDA or NCCL. Its operations cannot \
                 end until the launch returns. See between_launches in docs/gpu.md",
            );
        }
        while is_stuck() {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
