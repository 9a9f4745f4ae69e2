//! Plugs CUDA into the engine. Each member has one [`Backend`], which loads NCCL, accepts the device
//! buffers of calls, and makes the member's [`GpuExecutor`].

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use proto::{Layout, MemberId, Policy};

use super::device::Stream;
use super::device::nccl_wrapper::Nccl;
use super::executor::GpuExecutor;
use super::nccl_thread::{IdleReclaimer, LaunchLock, NcclThreadHandle};
use super::plan::FusionBuffer;
use super::stream_sync::StreamSync;
use crate::bootstrap::RendezvousConfig;
use crate::buffer::{Location, Reclaimer, Regions};
use crate::config::Settings;
use crate::engine::{DeviceBackend, DeviceExecutor, DeviceOperands};
use crate::error::error;
use crate::transport::Notifier;

#[derive(Default)]
pub(crate) struct Backend {
    nccl_library: Option<PathBuf>,
    is_nccl_blocking: bool,
    /// Whether other members of the job are threads of this process.
    has_thread_ranks: bool,
    /// NCCL is loaded by the first call that needs it, so that a job of host tensors needs no GPU.
    nccl: OnceLock<Result<Nccl, String>>,
    pub(super) launch_lock: Arc<LaunchLock>,
    reclaimer: Arc<IdleReclaimer>,
}

impl Backend {
    pub fn new(settings: &Settings, rendezvous: &RendezvousConfig) -> Self {
        Self {
            nccl_library: settings.gpu.nccl_library.clone(),
            is_nccl_blocking: settings.gpu.is_nccl_blocking,
            has_thread_ranks: rendezvous.has_thread_ranks(),
            ..Self::default()
        }
    }

    pub(super) fn nccl(&self) -> Result<Nccl, String> {
        if self.is_nccl_blocking {
            return Err("with NCCL_COMM_BLOCKING=1, a rank that dies would leave the others \
                        hanging inside NCCL. Unset the variable"
                .to_owned());
        }
        self.nccl.get_or_init(|| super::device::load_nccl(self.nccl_library.as_deref())).clone()
    }
}

impl DeviceBackend for Backend {
    fn accept(
        &self,
        tensors: &[&Regions],
        result_bytes: &[usize],
        served: Option<usize>,
    ) -> Result<Arc<dyn DeviceOperands>, String> {
        if self.has_thread_ranks {
            return Err("ranks that `launch` runs as threads take no GPU tensors, because their \
                        separate NCCL calls could deadlock. Use `cuda::init`, or a process for each rank"
                .to_owned());
        }
        self.nccl()?;
        Ok(Arc::new(StreamSync::new(tensors, result_bytes, served)?))
    }

    fn reclaimer(&self, location: &Location) -> Option<Arc<dyn Reclaimer>> {
        let Location::Device(stream) = location else { return None };
        self.reclaimer.for_memory_on(&Stream(stream.clone().downcast().ok()?))
    }

    fn executor(
        self: Arc<Self>,
        layout: Arc<Layout>,
        me: MemberId,
        policy: Policy,
        notifier: Notifier,
    ) -> Box<dyn DeviceExecutor> {
        let ranks = layout.members()[me].ranks.clone();
        let fusion_bytes = FusionBuffer::bytes_for(policy.fusion_threshold, layout.size());
        let start_thread = move || {
            let nccl = self.nccl().map_err(|why| error!(Device, "{why}"))?;
            let (lock, reclaimer) = (self.launch_lock.clone(), self.reclaimer.clone());
            NcclThreadHandle::start(
                nccl,
                ranks.clone(),
                fusion_bytes,
                lock,
                reclaimer,
                notifier.clone(),
            )
        };
        Box::new(GpuExecutor {
            layout,
            me,
            policy,
            start_thread: Box::new(start_thread),
            thread: None,
            tasks: Default::default(),
        })
    }
}
