//! CUDA and NCCL behind small interfaces. Knows no batches.

mod lane;
pub(crate) mod nccl;
mod stream;
pub(crate) mod work;

use std::path::Path;

use cudarc::driver::{CudaContext, DriverError, sys};

pub(crate) use self::lane::Lane;
use self::nccl::Nccl;
pub use self::stream::{Allocation, Span};
pub(crate) use self::stream::{Event, KeepContext, Stream};
use crate::error::{Error, error};

/// The first driver that loads our PTX.
const OLDEST_DRIVER: i32 = 11_080;

impl From<Fault> for Error {
    fn from(Fault(why): Fault) -> Self {
        error!(Device, "CUDA has failed: {why}")
    }
}

/// A failed call to the driver. A conversion from `DriverError` itself would be public.
pub(crate) struct Fault(DriverError);

/// How many devices this process sees. It must come before any other call: cudarc panics if there
/// is no driver.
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
    unsafe { sys::cuDriverGetVersion(&mut version) };
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!(
            "the NVIDIA driver is that of CUDA {major}.{minor}, and 11.8 or later is needed"
        ));
    }
    let count = CudaContext::device_count().map_err(|why| format!("CUDA cannot start: {why}"))?;
    Ok(count as usize)
}

/// Checks the driver too, so that whoever has an [`Nccl`] may call cudarc.
pub(crate) fn load(nccl_library: Option<&Path>) -> Result<Nccl, String> {
    count()?;
    let path = nccl_library.unwrap_or(Path::new("libnccl.so.2"));
    Nccl::open(path).map_err(|why| {
        format!(
            "NCCL cannot be used from {}: {why}. Install NCCL 2.18 or later, or set \
             RINGFUSE_NCCL_LIBRARY to the path of its libnccl.so.2",
            path.display()
        )
    })
}

/// What a job would find, for people.
#[cfg(feature = "cli")]
pub(crate) fn survey(nccl_library: Option<&Path>) -> [(&'static str, String); 2] {
    let nccl = Nccl::open(nccl_library.unwrap_or(Path::new("libnccl.so.2")));
    [
        (
            "CUDA",
            count().map_or_else(|why| format!("none: {why}"), |count| format!("{count} GPUs")),
        ),
        ("NCCL", nccl.map_or_else(|why| format!("none: {why}"), |nccl| nccl.version().to_string())),
    ]
}
