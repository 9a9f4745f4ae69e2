//! A stream on one device, with which a test copies its values to and from that device.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use ringfuse::Pending;
use ringfuse::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream, DeviceRepr, sys};
use support::model::{Memory, Value};

/// The most devices that a test uses in one process.
pub const DEVICES: usize = 4;

/// The `index`-th device of a process. On a machine with few GPUs, several indices give the same one.
pub fn device(index: usize) -> usize {
    index % ringfuse::cuda::device_count().unwrap()
}

#[derive(Clone)]
pub struct Gpu(pub Arc<CudaStream>);

impl Gpu {
    /// Creates a new stream. That may wait for the whole device, so do it before any operation starts.
    pub fn new(index: usize) -> Self {
        Self(CudaContext::new(device(index)).unwrap().new_stream().unwrap())
    }

    pub fn all(count: usize) -> Vec<Self> {
        (0..count).map(Self::new).collect()
    }

    /// Blocks the stream, as a slow kernel would, until the returned value is dropped.
    pub fn block_stream(&self) -> Sender<()> {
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

/// Lets cudarc copy any `Value`. That trait knows nothing of CUDA, so it does not imply `DeviceRepr`.
#[repr(transparent)]
struct Stored<T>(T);

unsafe impl<T: Value> DeviceRepr for Stored<T> {}

impl Memory for Gpu {
    type Of<T: Value> = CudaSlice<T>;

    fn store<T: Value>(&self, values: &[T]) -> CudaSlice<T> {
        // NCCL's kernels read whole words, which compute-sanitizer would report.
        let bytes = size_of_val(values).next_multiple_of(if super::is_real() { 16 } else { 1 });
        let mut stored = unsafe { self.0.alloc(bytes / size_of::<T>()) }.unwrap();
        self.0
            .memcpy_htod(&Vec::from_iter(values.iter().copied().map(Stored)), &mut stored)
            .unwrap();
        unsafe { self.0.upgrade_device_ptr(stored.leak(), values.len()) }
    }

    fn wait_for_launch<T, B>(pending: Pending<T, B>) -> ringfuse::Result<T> {
        pending.wait_on_stream()
    }

    fn load<T: Value>(buffer: &CudaSlice<T>) -> Vec<T> {
        let view = unsafe { buffer.transmute::<Stored<T>>(buffer.len()) }.unwrap();
        buffer.stream().clone_dtoh(&view).unwrap().into_iter().map(|Stored(value)| value).collect()
    }
}
