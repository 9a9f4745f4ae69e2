//! A test's own use of a device.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use ringfuse::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, sys};

use crate::model::{Memory, Value};

/// The most that a test uses in one process.
pub const DEVICES: usize = 4;

/// The `index`-th device of a process, which on a small machine is also one of the others.
pub fn device(index: usize) -> usize {
    index % ringfuse::cuda::device_count().unwrap()
}

#[derive(Clone)]
pub struct Gpu(pub Arc<CudaStream>);

impl Gpu {
    /// With a stream of its own. This waits for the whole device, so it comes before any operation.
    pub fn new(index: usize) -> Self {
        Self(CudaContext::new(device(index)).unwrap().new_stream().unwrap())
    }

    pub fn all(count: usize) -> Vec<Self> {
        (0..count).map(Self::new).collect()
    }

    /// Holds up the stream, as a slow kernel would, until the result is dropped.
    pub fn block(&self) -> Sender<()> {
        unsafe extern "C" fn wait(released: *mut c_void) {
            let _ = unsafe { Box::from_raw(released.cast::<Receiver<()>>()) }.recv();
        }
        let (release, released) = channel::<()>();
        let released = Box::into_raw(Box::new(released)).cast();
        self.0.context().bind_to_thread().unwrap();
        unsafe { sys::cuLaunchHostFunc(self.0.cu_stream(), Some(wait), released) }
            .result()
            .unwrap();
        release
    }
}

impl Memory for Gpu {
    type Of<T: Value> = CudaSlice<T>;

    fn store<T: Value>(&self, values: &[T]) -> CudaSlice<T> {
        self.0.clone_htod(values).unwrap()
    }

    fn load<T: Value>(buffer: &CudaSlice<T>) -> Vec<T> {
        buffer.stream().clone_dtoh(buffer).unwrap()
    }
}
