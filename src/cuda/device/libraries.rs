//! Loads the NVIDIA driver and NCCL at run time, and checks their versions.

use std::path::Path;

use cudarc::driver::{CudaContext, sys};

use super::known_faults::known_fault;
use super::nccl_wrapper::Nccl;
use crate::config::Environment;

/// The driver of CUDA 11.8 is the first that can load `kernels.ptx`.
const OLDEST_DRIVER: i32 = 11_080;
const DEFAULT_NCCL: &str = "libnccl.so.2";

/// cudarc looks for `libcuda.so` first. A driver often has only `libcuda.so.1`, so a stub of the first
/// name is loaded even if other programs find the real driver.
pub(crate) const STUB_DRIVER: &str = "the NVIDIA driver that was loaded is the CUDA toolkit's stub, \
    which is only for linking. Remove the toolkit's `stubs` folder from LD_LIBRARY_PATH";

/// How many devices this process sees. Call this before any function of cudarc, because cudarc
/// panics if there is no driver.
#[allow(unsafe_code)]
pub(crate) fn count() -> Result<usize, String> {
    // SAFETY: the system's libcuda is the driver, which cudarc is about to load anyway.
    let driver = unsafe { libloading::Library::new("libcuda.so.1") }.map_err(|why| {
        let why = std::error::Error::source(&why).unwrap_or(&why).to_string();
        format!("the NVIDIA driver cannot be loaded: {why}")
    })?;
    std::mem::forget(driver);
    let mut version = 0;
    // SAFETY: the call writes one integer.
    match unsafe { sys::cuDriverGetVersion(&mut version) } {
        sys::CUresult::CUDA_ERROR_STUB_LIBRARY => return Err(STUB_DRIVER.to_owned()),
        status => status.result().map_err(|why| format!("CUDA cannot start: {why}"))?,
    }
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}, and 11.8 or later is needed"
        ));
    }
    let count = CudaContext::device_count().map_err(|why| format!("CUDA cannot start: {why}"))?;
    Ok(count as usize)
}

/// Checks the driver first, so that code which has an [`Nccl`] may also call cudarc.
pub(crate) fn load_nccl(nccl_library: Option<&Path>) -> Result<Nccl, String> {
    count()?;
    let nccl = open_nccl(nccl_library)?;
    match known_fault(nccl.version(), &Environment::of_process()) {
        Some(fault) if fault.is_silent => Err(fault.text),
        _ => Ok(nccl),
    }
}

/// This needs no driver.
pub(crate) fn open_nccl(nccl_library: Option<&Path>) -> Result<Nccl, String> {
    let path = nccl_library.unwrap_or(Path::new(DEFAULT_NCCL));
    Nccl::open(path).map_err(|why| {
        format!(
            "NCCL cannot be loaded from {}: {why}. Install NCCL 2.18 or later, or set \
             RINGFUSE_NCCL_LIBRARY to the path of its libnccl.so.2",
            path.display()
        )
    })
}

/// The UUID of each device that this process sees. It creates no context.
#[cfg(feature = "cli")]
pub(crate) fn card_ids() -> Result<Vec<[u8; 16]>, String> {
    use cudarc::driver::result::device;

    let ids = (0..count()?).map(|number| device::get(number as i32).and_then(device::get_uuid));
    let ids = ids.map(|id| id.map(|id| bytemuck::cast(id.bytes)));
    ids.collect::<Result<_, _>>().map_err(|why| format!("CUDA has failed: {why}"))
}
