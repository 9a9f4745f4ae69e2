//! The engine's end of the launch thread: orders go one way, and reports the other.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, unbounded};

use super::launcher::Launcher;
use super::staging::FusionBuffer;
use super::{Gpus, Handover};
use crate::error::{Error, Result, error};
use crate::protocol::{Batch, Clique, CliqueId, Rank};
use crate::transport::Bell;
use crate::warning::warn;

/// An abort can hang inside NCCL. After this long the thread is left to itself.
const TIME_TO_STOP: Duration = Duration::from_secs(5);

/// One place in the global order.
pub(crate) enum Task {
    /// With a device for each rank of the clique.
    Form(Clique, Vec<u16>),
    /// With the operations of each local contributor, one for each item.
    Run(Batch, Vec<(Rank, Vec<Arc<Handover>>)>),
    Dissolve(CliqueId),
}

pub(crate) enum Order {
    /// Tasks are carried out in turn. Reports refer to them by this number.
    Do(u64, Task),
    Invitation(CliqueId, Vec<u8>),
    /// To be dropped where the devices are drained, since that may free device memory. With the
    /// size of its batch.
    Discard(Box<dyn Send>, usize),
}

pub(crate) enum Report {
    /// What the other ranks need to form this clique.
    Invitation(Clique, Vec<u8>),
    /// The batch is on the streams.
    Launched(u64),
    /// The task has ended here without an error.
    Landed(u64),
    Failed(Error),
}

/// Dropping it aborts the communicators that are left, and ends the thread.
pub(crate) struct Post {
    orders: Option<Sender<Order>>,
    reports: Receiver<Report>,
    gpus: Arc<Gpus>,
}

impl Post {
    /// For a member that serves `ranks` of `size`. `bell` rings after each report.
    pub fn open(
        gpus: Arc<Gpus>,
        ranks: Range<Rank>,
        size: usize,
        fusion_threshold: usize,
        bell: Bell,
    ) -> Result<Self> {
        let nccl = gpus.nccl().map_err(|why| error!(Device, "{why}"))?;
        let ((orders, inbox), (outbox, reports)) = (unbounded(), unbounded());
        let fusion_bytes = FusionBuffer::bytes_for(fusion_threshold, size);
        let report = Box::new(move |report| {
            let _ = outbox.send(report);
            bell.ring(true);
        });
        let shared = gpus.clone();
        let thread =
            std::thread::Builder::new().name("ringfuse-gpu".to_owned()).stack_size(8 << 20);
        thread
            .spawn(move || Launcher::new(nccl, ranks, fusion_bytes, inbox, report).serve(&shared))
            .map_err(|why| error!(System, "cannot start a thread for the GPUs: {why}"))?;
        Ok(Self { orders: Some(orders), reports, gpus })
    }

    pub fn send(&self, order: Order) {
        // The thread takes orders until this end hangs up, even after a failure.
        if let Some(orders) = &self.orders {
            let _ = orders.send(order);
        }
    }

    pub fn receive(&self) -> Option<Report> {
        self.reports.try_recv().ok()
    }
}

impl Drop for Post {
    fn drop(&mut self) {
        self.orders = None;
        let deadline = std::time::Instant::now() + TIME_TO_STOP;
        while self.reports.recv_deadline(deadline).is_ok() {}
        // A launch that is stuck may yet queue kernels on the callers' memory.
        let is_stuck = || self.gpus.is_launching.load(SeqCst);
        if is_stuck() {
            warn(
                "the job has failed, but a launch is stuck in CUDA or NCCL, and its operations \
                 cannot end before it does. See between_launches in docs/gpu.md",
            );
        }
        while is_stuck() {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
