//! Collectives on NVIDIA GPUs, through NCCL. Needs the `cuda` feature.
//!
//! [`CudaSlice`](cudarc::driver::CudaSlice), its views and [`Foreign`] are buffers like any other,
//! and results are `CudaSlice`s. An operation sees whatever its buffer's stream held when it was
//! submitted. Wait for it on the host, or with [`Pending::wait_on_stream`].
//!
//! A rank from [`crate::init`] may submit from any of its process's GPUs. With [`init`], a process
//! has a rank for each GPU:
//!
//! ```no_run
//! use ringfuse::ReduceOp;
//! use ringfuse::cuda::cudarc::driver::CudaContext;
//!
//! let comms = ringfuse::cuda::init(0..ringfuse::cuda::device_count()?)?;
//! let mut pending = Vec::new();
//! for (device, comm) in comms.iter().enumerate() {
//!     let gradient = CudaContext::new(device)?.default_stream().clone_htod(&[1.0_f32; 1000])?;
//!     pending.push(comm.allreduce_async("gradient", gradient, ReduceOp::Average));
//! }
//! for pending in pending {
//!     let gradient = pending.wait_on_stream()?;
//!     // ... kernels on `gradient.stream()` see the average ...
//! }
//! # Ok::<_, Box<dyn std::error::Error>>(())
//! ```
//!
//! While operations are in flight, a call that waits for a whole device belongs in
//! [`Communicator::between_launches`]. `docs/gpu.md` says why.

mod buffers;

/// The version of cudarc whose types this module takes.
pub use cudarc;

pub use self::buffers::Foreign;
use crate::backend::gpu::Gpus;
use crate::engine::Engine;
use crate::error::{Result, error};
use crate::protocol::limits;
use crate::{Communicator, Config, Pending, device};

/// How many GPUs this process sees. Without a driver this is an error, where cudarc would panic.
pub fn device_count() -> Result<usize> {
    device::count().map_err(|why| error!(Device, "{why}"))
}

/// Like [`crate::init`], but this process gets one rank for each of `devices`, in that order.
///
/// Ranks are numbered by process first, and processes may differ in how many they have. The ranks
/// of a process share one engine and one launch thread. Drive them with a thread each, or with one
/// thread and the asynchronous calls. They take host tensors too.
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
        let (settings, meeting) = self.meet()?;
        if settings.gpu.is_launch_blocking && devices.len() > 1 {
            return Err(error!(
                Config,
                "CUDA_LAUNCH_BLOCKING=1 deadlocks a process with several GPUs: the launch on the \
                 first would wait for the one on the second. Unset it, or use a process for each GPU"
            ));
        }
        let nccl = Gpus::new(&settings, false).nccl().map_err(|why| error!(Device, "{why}"))?;
        if devices.len() > 1 && nccl.reaches_into_peers() && !settings.gpu.is_direct_access_off {
            return Err(error!(
                Config,
                "with several GPUs in a process, NCCL before 2.23 reaches into the buffers of the \
                 other GPUs, which memory pools forbid. Upgrade it, or set NCCL_P2P_DIRECT_DISABLE=1"
            ));
        }
        let count = device_count()?;
        if let Some(device) = devices.iter().find(|&&device| device >= count) {
            return Err(error!(
                Config,
                "there is no device {device}: this process sees {count}. Check CUDA_VISIBLE_DEVICES"
            ));
        }
        let engine = Engine::start(meeting, &settings, devices)?;
        Ok(engine.ranks.clone().map(|rank| Communicator::of_job(engine.clone(), rank)).collect())
    }
}

/// # GPUs
impl Communicator {
    /// The device that this rank serves if it came from [`cuda::init`](init). Otherwise it serves any.
    pub fn device(&self) -> Option<usize> {
        self.served_device()
    }

    /// Runs `work` while no batch is half launched, on one of this process's GPUs but not the rest.
    ///
    /// CUDA calls that wait for a whole device are safe here while operations are in flight:
    /// allocating and freeing without a memory pool, pinned memory, the first launch of a kernel,
    /// and synchronising a context. `work` must not wait for an operation or call this again.
    pub fn between_launches<T>(&self, work: impl FnOnce() -> T) -> T {
        let _gate = self.engine().gpus.gate.lock();
        work()
    }
}

impl<T, B> Pending<T, B> {
    /// Blocks only until the operation has been launched, and makes its buffers' streams wait for
    /// the rest. Work that is queued there afterwards sees the result. For host buffers this is
    /// [`wait`](Self::wait).
    ///
    /// `Ok` does not say that the operation will end well. If the job fails first, the streams go on
    /// with undefined values and every later call fails. So before results leave the process, as in
    /// a checkpoint, pass a [`barrier`](Communicator::barrier) or a [`join`](Communicator::join):
    /// those succeed only once the earlier operations have.
    pub fn wait_on_stream(self) -> Result<T> {
        self.wait_for_launch()
    }
}
