//! The engine's handle on the NCCL thread. It starts the thread, passes messages to and from it, and
//! stops it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, unbounded};
use proto::Rank;

use super::messages::{FromNcclThread, ToNcclThread};
use super::reclaimer::IdleReclaimer;
use super::state::{GpuState, LaunchLock, NcclThread, Received};
use crate::cuda::device::nccl_wrapper::Nccl;
use crate::error::{Result, error};
use crate::telemetry::warn;
use crate::transport::Notifier;

/// How long the engine waits for the thread to end. There is a limit because an abort can hang in NCCL.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Dropping the handle aborts the remaining NCCL communicators and ends the thread.
pub(crate) struct NcclThreadHandle {
    /// `None` only while the handle is being dropped.
    sender: Option<Arc<Sender<ToNcclThread>>>,
    receiver: Receiver<FromNcclThread>,
    launch_lock: Arc<LaunchLock>,
}

impl NcclThreadHandle {
    /// The thread wakes the engine through `notifier` after each message that it sends.
    pub fn start(
        nccl: Nccl,
        local_ranks: Range<Rank>,
        fusion_bytes: usize,
        launch_lock: Arc<LaunchLock>,
        reclaimer: Arc<IdleReclaimer>,
        notifier: Notifier,
    ) -> Result<Self> {
        let (to_thread, receiver) = unbounded();
        let to_thread = Arc::new(to_thread);
        reclaimer.0.get_or_init(|| Arc::downgrade(&to_thread));
        let (to_engine, from_thread) = unbounded();
        let lock = launch_lock.clone();
        let send = Box::new(move |message| {
            let _ = to_engine.send(message);
            notifier.notify(true);
        });
        let body = move || {
            NcclThread {
                nccl,
                local_ranks,
                fusion_bytes,
                launch_lock,
                reclaimer,
                receiver,
                received: Received::default(),
                gpus: GpuState::default(),
                send,
            }
            .run();
        };
        let thread = std::thread::Builder::new().name("ringfuse-gpu".into()).stack_size(8 << 20);
        thread.spawn(body).map_err(|why| error!(System, "cannot start the NCCL thread: {why}"))?;
        Ok(Self { sender: Some(to_thread), receiver: from_thread, launch_lock: lock })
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
        self.sender = None;
        let deadline = Instant::now() + STOP_TIMEOUT;
        while self.receiver.recv_deadline(deadline).is_ok() {}
        // A launch that is stuck may still queue kernels that use the callers' buffers. The buffers
        // must not go back to the callers before then, so this wait has no limit.
        let is_stuck = || self.launch_lock.is_launching.load(SeqCst);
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
