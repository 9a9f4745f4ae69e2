//! Plugs CUDA into the engine. Each member has one [`Backend`], which loads NCCL, accepts the device
//! buffers of calls, and makes the member's [`GpuExecutor`].

use std::sync::Arc;

use proto::{Key, LaunchMode, Layout, MemberId, Policy, Rank};

use super::device::Stream;
use super::executor::GpuExecutor;
use super::nccl_thread::Shared;
use super::stream_sync::StreamSync;
use crate::bootstrap::RendezvousConfig;
use crate::buffer::{Location, Reclaimer, Regions};
use crate::config::Settings;
use crate::engine::{DeviceBackend, DeviceCall, DeviceExecutor, DeviceLaunch, DeviceOperands};
use crate::transport::Notifier;

pub(crate) struct Backend {
    has_plans: bool,
    /// Whether other members of the job are threads of this process.
    has_thread_ranks: bool,
    pub(super) shared: Arc<Shared>,
}

impl Backend {
    pub fn new(settings: &Settings, rendezvous: &RendezvousConfig) -> Self {
        Self {
            has_plans: settings.plans,
            has_thread_ranks: rendezvous.has_thread_ranks(),
            shared: Shared::new(settings).into(),
        }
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
        self.shared.nccl()?;
        Ok(Arc::new(StreamSync::new(tensors, result_bytes, served)?))
    }

    fn admit(&self, call: DeviceCall<'_>) -> LaunchMode {
        self.shared
            .ahead
            .admit(&call, self.has_plans && self.shared.nccl().is_ok_and(|it| it.is_blocking))
    }

    fn launch_ahead(&self, rank: Rank, launch: &DeviceLaunch, announce: &dyn Fn(&Key)) {
        self.shared.ahead.launch(&self.shared.launches, rank, launch, announce);
    }

    fn keep_from_launching_ahead(&self) -> Box<dyn Send> {
        Box::new(self.shared.ahead.ticket())
    }

    fn reclaimer(&self, location: &Location) -> Option<Arc<dyn Reclaimer>> {
        let Location::Device(stream) = location else { return None };
        self.shared.reclaimer.for_memory_on(&Stream(stream.clone().downcast().ok()?))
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
            shared: self.shared.clone(),
            notifier,
            thread: None,
            tasks: Default::default(),
        })
    }
}
