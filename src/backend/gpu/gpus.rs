//! What a member's callers share with its launch thread.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::Handover;
use crate::config::Settings;
use crate::device::nccl::Nccl;
use crate::device::{self, Span};

pub(crate) struct Gpus {
    nccl_library: Option<PathBuf>,
    is_nccl_blocking: bool,
    /// Loaded by the first call that needs it, so that a job of host tensors needs no GPU.
    nccl: OnceLock<Result<Nccl, String>>,
    /// Held from a batch's first launch to its last.
    pub gate: Mutex<()>,
    /// Whether more kernels may yet be queued for a batch that has been begun.
    pub(super) is_launching: AtomicBool,
    /// Whether other members of the job are threads of this process.
    is_thread: bool,
}

impl Gpus {
    pub fn new(settings: &Settings, is_thread: bool) -> Self {
        Self {
            nccl_library: settings.gpu.nccl_library.clone(),
            is_nccl_blocking: settings.gpu.is_nccl_blocking,
            nccl: OnceLock::new(),
            gate: Mutex::new(()),
            is_launching: AtomicBool::new(false),
            is_thread,
        }
    }

    pub fn nccl(&self) -> Result<Nccl, String> {
        if self.is_nccl_blocking {
            return Err("NCCL_COMM_BLOCKING=1 would let a lost rank hang the others inside NCCL. \
                        Unset it"
                .to_owned());
        }
        self.nccl.get_or_init(|| device::load(self.nccl_library.as_deref())).clone()
    }

    /// Takes a call's buffers, on the caller's thread, or says why the call is refused. `served` is
    /// the rank's device, if it has only one.
    pub fn admit(&self, spans: &[Span], served: Option<usize>) -> Result<Handover, String> {
        if self.is_thread {
            return Err(
                "the threads of `launch` take no GPU tensors, because each would launch on its \
                        own, which can deadlock. Use `cuda::init`, or a process for each rank"
                    .to_owned(),
            );
        }
        self.nccl()?;
        let device = spans[0].stream.device();
        if let Some(other) = spans.iter().find(|span| span.stream.device() != device) {
            let other = other.stream.device();
            return Err(format!(
                "the group has tensors on device {device} and on device {other}. Make a group for each"
            ));
        }
        if let Some(served) = served.filter(|&served| served != device) {
            return Err(format!(
                "the buffer is on device {device}, but this rank serves device {served}"
            ));
        }
        if !spans.iter().all(|span| span.stream.0.context().is_primary()) {
            return Err(format!("the buffer is not in the primary context of device {device}"));
        }
        Handover::new(spans).map_err(|why| why.to_string())
    }
}
