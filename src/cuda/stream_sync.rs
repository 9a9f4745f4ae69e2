//! Orders one operation between the caller's streams and the stream on which ringfuse runs it.
//!
//! At submission, an event is recorded on each of the caller's streams. ringfuse's stream waits for
//! those events, runs the batch, and records another event. If the caller uses `wait_on_stream`, the
//! caller's streams then wait for that event.
//!
//! Only the caller's thread touches the caller's streams, because the handle of CUDA's per-thread
//! default stream means a different stream on each thread.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::allocator::AllocatorStream;
use super::device::{Allocation, ContextGuard, Event, Stream};
use super::plan::Addresses;
use crate::buffer::{Location, Output, Regions, Storage};
use crate::engine::DeviceOperands;
use crate::error::Result;

/// The device memory and the streams of one operation. The default is the empty copy of a send.
#[derive(Default)]
pub(crate) struct StreamSync {
    /// Has an entry for each of the caller's tensors.
    addresses: SmallVec<[Addresses; 1]>,
    input_bytes: usize,
    /// The tensor, if the operation sends a copy of a caller's tensor. It then has no caller's streams.
    pub copy: OnceLock<Allocation>,
    /// Allocates the results that have no memory when the batch is launched, if the caller has one.
    pub allocator: Option<Arc<AllocatorStream>>,
    /// Until the launch, the memory of the results, each with its tensor's index. It is kept here so
    /// that, if the launch fails, it is not freed before the batch's kernels have ended.
    results: Mutex<Vec<(usize, Box<dyn Any + Send>)>>,
    /// Each of the caller's streams, with the event that was recorded on it at submission.
    caller_streams: SmallVec<[(Stream, Event); 1]>,
    /// The stream that runs the operation. It is set before any kernel is queued there.
    batch_stream: OnceLock<Stream>,
    /// After the launch, the event that follows the batch's last kernel, and the operation's results.
    /// Whoever takes them first passes them on: the caller in `wait_on_stream`, or else the engine.
    launched: Mutex<Option<(Arc<Event>, Vec<Output>)>>,
}

impl StreamSync {
    /// Runs on the caller's thread, with the arguments of `DeviceBackend::accept`.
    pub fn new(
        tensors: &[&Regions],
        result_bytes: &[usize],
        served: Option<usize>,
    ) -> Result<Self, String> {
        let mut streams = Vec::new();
        let mut allocator = None;
        for region in
            tensors.iter().flat_map(|it| [&it.input].into_iter().chain(it.output.as_deref()))
        {
            let Location::Device(stream) = region.location() else {
                unreachable!("a call that mixes host and GPU memory has been refused already")
            };
            let stream = Stream(match stream.clone().downcast::<AllocatorStream>() {
                Ok(caller) => allocator.insert(caller).stream.clone(),
                Err(stream) => stream.downcast().map_err(|_| "a stream is not CUDA's")?,
            });
            if !streams.contains(&stream) {
                streams.push(stream);
            }
        }
        let device = streams[0].device();
        if let Some(other) = streams.iter().map(Stream::device).find(|&other| other != device) {
            return Err(format!(
                "the call has buffers on device {device} and on device {other}. Use one device for each call"
            ));
        }
        if let Some(served) = served.filter(|&served| served != device) {
            return Err(format!(
                "the buffer is on device {device}, but this rank serves device {served}"
            ));
        }
        if !streams.iter().all(|stream| stream.0.context().is_primary()) {
            return Err(format!("the buffer is not in the primary context of device {device}"));
        }
        let _context = ContextGuard::new();
        let addresses = tensors.iter().map(|Regions { input, output }| Addresses {
            input: input.address() as u64,
            output: output.as_ref().map(|output| output.address() as u64),
        });
        let mut addresses: SmallVec<_> = addresses.collect();
        let mut results = Vec::new();
        // A result that is allocated now saves the batch from waiting for idle devices. Without a memory
        // pool, allocating would wait for the whole device, which can deadlock during a launch.
        if allocator.is_none() && streams[0].0.context().has_async_alloc() {
            for (index, (tensor, &bytes)) in addresses.iter_mut().zip(result_bytes).enumerate() {
                if let Addresses { output: output @ None, .. } = tensor {
                    let (address, memory) = Allocation::for_result(&streams[0], bytes, None)
                        .map_err(|why| why.to_string())?;
                    *output = Some(address);
                    results.push((index, memory));
                }
            }
        }
        let events = streams.iter().map(|stream| Ok((stream.clone(), stream.record_event()?)));
        let caller_streams = events.collect::<Result<_>>().map_err(|why| why.to_string())?;
        Ok(Self {
            addresses,
            input_bytes: tensors[0].input.len(),
            copy: OnceLock::new(),
            allocator,
            results: Mutex::new(results),
            caller_streams,
            batch_stream: OnceLock::new(),
            launched: Mutex::new(None),
        })
    }

    /// Has an entry for each tensor.
    pub fn addresses(&self) -> Vec<Addresses> {
        if !self.addresses.is_empty() {
            return self.addresses.to_vec();
        }
        vec![Addresses { input: self.copy.get().map_or(0, Allocation::address), output: None }]
    }

    /// Makes `batch_stream` wait for everything that was on the caller's streams at submission. That
    /// covers the kernels which write the inputs, and those which still use a supplied output.
    pub fn wait_for_inputs(&self, batch_stream: &Stream) -> Result<()> {
        self.batch_stream.get_or_init(|| batch_stream.clone());
        self.caller_streams.iter().try_for_each(|(_, submitted)| batch_stream.wait(submitted))
    }

    pub fn keep_result(&self, tensor: usize, memory: Box<dyn Any + Send>) {
        self.results.lock().push((tensor, memory));
    }

    pub fn set_launched(&self, done: Arc<Event>, mut outputs: Vec<Output>) {
        for (tensor, memory) in self.results.lock().drain(..) {
            outputs[tensor].storage = Some(Storage::Device(memory));
        }
        *self.launched.lock() = Some((done, outputs));
    }

    /// The event that follows the batch's last kernel, from the launch until the results are taken.
    pub fn end_of_batch(&self) -> Weak<Event> {
        self.launched.lock().as_ref().map(|(done, _)| Arc::downgrade(done)).unwrap_or_default()
    }

    /// The results of an operation that has ended. There are none if the caller has taken them already.
    pub fn take_outputs(&self) -> Vec<Output> {
        let _context = ContextGuard::new();
        self.launched.lock().take().map(|(_, outputs)| outputs).unwrap_or_default()
    }

    /// Makes the caller's streams wait for `event`.
    fn order_after(&self, event: &Event) -> Result<()> {
        self.caller_streams.iter().try_for_each(|(stream, _)| stream.wait(event))
    }
}

impl DeviceOperands for StreamSync {
    fn device(&self) -> usize {
        self.caller_streams[0].0.device()
    }

    fn input_bytes(&self) -> usize {
        self.copy.get().map_or(self.input_bytes, |copy| copy.bytes)
    }

    fn keep_context(&self) -> Box<dyn Any> {
        Box::new(ContextGuard::new())
    }

    /// Returns `None` if the operation has ended already, or if CUDA fails to order the streams.
    fn order_after_launch(&self) -> Option<Vec<Output>> {
        let _context = ContextGuard::new();
        let mut launched = self.launched.lock();
        self.order_after(&launched.as_ref()?.0).ok()?;
        launched.take().map(|(_, outputs)| outputs)
    }

    /// After a failure, ringfuse's stream may still hold kernels that use the operation's memory.
    /// Whatever the caller does with the memory next, such as freeing it, must come after those.
    fn order_after_failure(&self) {
        let _context = ContextGuard::new();
        if let Some(stream) = self.batch_stream.get() {
            // If this fails, the CUDA context is broken and runs no more kernels anyway.
            let _ = stream.record_event().and_then(|end| self.order_after(&end));
        }
    }
}

/// Dropping an event or a stream changes the thread's current context, so the fields are dropped here,
/// under a guard.
impl Drop for StreamSync {
    fn drop(&mut self) {
        let _context = ContextGuard::new();
        self.caller_streams.clear();
        self.copy.take();
        self.allocator = None;
        self.results.get_mut().clear();
        self.batch_stream.take();
        self.launched.get_mut().take();
    }
}
