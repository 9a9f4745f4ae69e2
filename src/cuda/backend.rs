//! Plugs CUDA into the engine. Each member has one [`Backend`], which loads NCCL, accepts the device
//! buffers of calls, and makes the member's [`GpuExecutor`].

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use proto::{Key, LaunchMode, Layout, MemberId, Policy, Rank};

use super::ahead::Ahead;
use super::device::Stream;
use super::device::nccl_wrapper::Nccl;
use super::executor::GpuExecutor;
use super::launch::Launches;
use super::nccl_thread::IdleReclaimer;
use super::stream_sync::StreamSync;
use crate::bootstrap::RendezvousConfig;
use crate::buffer::{Location, Reclaimer, Regions};
use crate::config::Settings;
use crate::engine::{DeviceBackend, DeviceCall, DeviceExecutor, DeviceLaunch, DeviceOperands};
use crate::transport::Notifier;

#[derive(Default)]
pub(crate) struct Backend {
    nccl_library: Option<PathBuf>,
    is_nccl_blocking: Option<bool>,
    has_plans: bool,
    /// Whether other members of the job are threads of this process.
    has_thread_ranks: bool,
    /// NCCL is loaded by the first call that needs it, so that a job of host tensors needs no GPU.
    nccl: OnceLock<Result<Nccl, String>>,
    pub(super) launches: Arc<Launches>,
    pub(super) ahead: Ahead,
    pub(super) reclaimer: Arc<IdleReclaimer>,
}

impl Backend {
    pub fn new(settings: &Settings, rendezvous: &RendezvousConfig) -> Self {
        Self {
            nccl_library: settings.gpu.nccl_library.clone(),
            is_nccl_blocking: settings.gpu.is_nccl_blocking,
            has_plans: settings.plans,
            has_thread_ranks: rendezvous.has_thread_ranks(),
            ..Self::default()
        }
    }

    pub(super) fn nccl(&self) -> Result<Nccl, String> {
        self.nccl.get_or_init(|| self.load_nccl()).clone()
    }

    fn load_nccl(&self) -> Result<Nccl, String> {
        let mut nccl = super::device::load_nccl(self.nccl_library.as_deref())?;
        if self.is_nccl_blocking == Some(true) && !nccl.is_blocking {
            return Err(format!(
                "with NCCL_COMM_BLOCKING=1, a rank that dies would leave the others hanging inside NCCL {}. \
                 Unset the variable",
                nccl.version()
            ));
        }
        nccl.is_blocking &= self.is_nccl_blocking != Some(false);
        Ok(nccl)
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

    fn admit(&self, call: DeviceCall<'_>) -> LaunchMode {
        self.ahead.admit(&call, self.has_plans && self.nccl().is_ok_and(|it| it.is_blocking))
    }

    fn launch_ahead(&self, rank: Rank, launch: &DeviceLaunch, announce: &dyn Fn(&Key)) {
        self.ahead.launch(&self.launches, rank, launch, announce);
    }

    fn keep_from_launching_ahead(&self) -> Box<dyn Send> {
        Box::new(self.ahead.ticket())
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
        Box::new(GpuExecutor {
            layout,
            me,
            policy,
            backend: self,
            notifier,
            thread: None,
            tasks: Default::default(),
        })
    }
}
