//! The public functions and methods of the `cuda` feature.

use std::any::Any;

use proto::limits;

use super::backend::Backend;
use super::device;
use super::nccl_thread::Shared;
use crate::error::{Result, error};
use crate::{Communicator, Config, Pending};

/// How many GPUs this process sees. If there is no driver, this returns an error, whereas cudarc
/// would panic.
pub fn device_count() -> Result<usize> {
    device::count().map_err(|why| error!(Device, "{why}"))
}

/// Like [`crate::init`], but this process gets one rank for each of `devices`, in that order.
///
/// The first process has the lowest ranks, the second has the next ones, and so on. Processes may have
/// different numbers of ranks. The ranks of a process share one engine, and one thread that launches
/// their NCCL calls. Either use a thread of your own for each rank, or use the asynchronous calls from
/// one thread. The ranks accept host tensors too.
///
/// [`Config::init_devices`] does the same with settings.
pub fn init(devices: impl IntoIterator<Item = usize>) -> Result<Vec<Communicator>> {
    Config::new().init_devices(devices)
}

impl Config {
    /// [`cuda::init`](init) with these settings.
    pub fn init_devices(
        &self,
        devices: impl IntoIterator<Item = usize>,
    ) -> Result<Vec<Communicator>> {
        let devices: Vec<usize> = devices.into_iter().take(limits::LOCAL_RANKS + 1).collect();
        if !(1..=limits::LOCAL_RANKS).contains(&devices.len()) {
            return Err(error!(Config, "a process needs 1 to {} devices", limits::LOCAL_RANKS));
        }
        let (settings, rendezvous) = self.rendezvous()?;
        if settings.gpu.is_launch_blocking && devices.len() > 1 {
            return Err(error!(
                Config,
                "CUDA_LAUNCH_BLOCKING=1 deadlocks a process with several GPUs: the launch on one \
                 GPU would wait for the launch on the next. Unset it, or use a process for each GPU"
            ));
        }
        let nccl = *Shared::new(&settings).nccl().map_err(|why| error!(Device, "{why}"))?;
        if devices.len() > 1 && nccl.accesses_peer_buffers() && !settings.gpu.is_direct_access_off {
            return Err(error!(
                Config,
                "with several GPUs in a process, NCCL before 2.23 directly accesses the buffers of the \
                 other GPUs, which fails for memory from a pool. Upgrade NCCL, or set NCCL_P2P_DIRECT_DISABLE=1"
            ));
        }
        let count = device_count()?;
        if let Some(device) = devices.iter().find(|&&device| device >= count) {
            return Err(error!(
                Config,
                "there is no device {device}: this process sees {count}. Check CUDA_VISIBLE_DEVICES"
            ));
        }
        let engine = crate::api::start_engine(rendezvous, &settings, devices)?;
        Ok(engine.ranks.clone().map(|rank| Communicator::of_job(engine.clone(), rank)).collect())
    }
}

/// # GPUs
impl Communicator {
    /// The device of this rank, if the rank came from [`cuda::init`](init). Any other rank may use
    /// every device, and gives `None`.
    pub fn device(&self) -> Option<usize> {
        self.served_device()
    }

    /// Runs `work` at a time when ringfuse is not in the middle of launching a batch, and keeps
    /// ringfuse from starting a launch meanwhile.
    ///
    /// While operations are in flight, use this for every CUDA call that waits for a whole device:
    /// allocating or freeing without a memory pool, allocating or freeing pinned memory, the first
    /// launch of a kernel, and synchronising a context. Otherwise such a call could come when a batch
    /// has been launched on only one of this process's GPUs. The call would wait for that GPU's kernel
    /// and also block the launch on the next GPU, which the kernel is waiting for.
    ///
    /// `work` must not wait for an operation, and must not call `between_launches` again.
    pub fn between_launches<T>(&self, work: impl FnOnce() -> T) -> T {
        let backend: &dyn Any = self.engine().device_backend().expect("this build has a backend");
        let backend: &Backend = backend.downcast_ref().expect("CUDA's is the only backend");
        // A forked child launches nothing, and its parent's thread may have left the lock held.
        let is_parent = self.engine().driver.check_process().is_ok();
        let _guard = is_parent.then(|| backend.shared.launches.lock.lock());
        work()
    }
}

impl<T, B> Pending<T, B> {
    /// Blocks only until the operation has been launched, and makes the streams of its buffers wait
    /// until it has ended. Kernels that you queue on those streams afterwards see the result. For host
    /// buffers this is the same as [`wait`](Self::wait).
    ///
    /// A call that matches by order and repeats is launched here, without waiting for the other ranks.
    ///
    /// `Ok` does not mean that the operation will succeed. If the job fails before the operation has
    /// ended, the streams continue with undefined values, and every later call fails. So call
    /// [`barrier`](Communicator::barrier) or [`join`](Communicator::join) before results leave the
    /// process, for example in a checkpoint. Both succeed only after all earlier operations have.
    pub fn wait_on_stream(self) -> Result<T> {
        self.wait_for_launch(true)
    }
}
