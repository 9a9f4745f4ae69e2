//! `ringfuse::cuda`, and what else the `cuda` feature adds.

use std::fmt::Debug;
use std::sync::Arc;

use ringfuse::cuda::cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut};
use ringfuse::cuda::{Foreign, device_count, init};
use ringfuse::{Buffer, BufferMut, Communicator, Config, Element, Pending, Result};

function!(device_count => fn() -> Result<usize>);
function!(
    for[A1: IntoIterator<Item = usize>] init => fn(A1) -> Result<Vec<Communicator>>
);

// Foreign
function!(
    for[T: Element, A1: Send + 'static]
    Foreign::<T>::new =>
    unsafe fn(u64, usize, Arc<CudaStream>, A1) -> Foreign<T>
);
implements!(for[T: Send] Foreign<T>: Send);
implements!(for[T: Unpin] Foreign<T>: Unpin);
implements!(for[T] Foreign<T>: Debug);

// Buffers on a GPU
implements!(for[T: Element] Foreign<T>: Buffer<Element = T, Owned = CudaSlice<T>>);
implements!(for[T: Element] CudaSlice<T>: Buffer<Element = T, Owned = CudaSlice<T>>);
implements!(for[T: Element] CudaView<'_, T>: Buffer<Element = T, Owned = CudaSlice<T>>);
implements!(for[T: Element] CudaViewMut<'_, T>: Buffer<Element = T, Owned = CudaSlice<T>>);
implements!(for[T: Element] Foreign<T>: BufferMut);
implements!(for[T: Element] CudaSlice<T>: BufferMut);
implements!(for[T: Element] CudaViewMut<'_, T>: BufferMut);

// Methods that the feature adds to other types
function!(for[T, B] Pending::<T, B>::wait_on_stream => fn(Pending<T, B>) -> Result<T>);
function!(
    for[A1: IntoIterator<Item = usize>]
    Config::init_devices =>
    fn(&Config, A1) -> Result<Vec<Communicator>>
);
function!(Communicator::device => fn(&Communicator) -> Option<usize>);
function!(
    for[T, A1: FnOnce() -> T] Communicator::between_launches::<T> => fn(&Communicator, A1) -> T
);
