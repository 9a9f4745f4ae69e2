//! Orders one operation between the caller's streams and the stream on which ringfuse runs it.
//!
//! At submission, an event is recorded on each of the caller's streams. ringfuse's stream waits for
//! those events, runs the batch, and records another event. If the caller uses `wait_on_stream`, the
//! caller's streams then wait for that event.
//!
//! Only the caller's thread touches the caller's streams, because the handle of CUDA's per-thread
//! default stream means a different stream on each thread.

use std::any::Any;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::allocator::AllocatorStream;
use super::device::{Allocation, ContextGuard, Event, Stream};
use super::history::Repeat;
use super::plan::Addresses;
use super::ticket::Ticket;
use crate::buffer::{Location, Output, Regions, Storage};
use crate::engine::{DeviceLaunch, DeviceOperands};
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
    /// Of two operations on one stream, the event of that with the higher number covers both.
    number: u64,
    /// Whether the caller's streams are capturing a CUDA graph.
    pub is_captured: bool,
    /// Taken when the operation is launched, or ends without that.
    pub ticket: Mutex<Option<Ticket>>,
    /// What the member has learnt from the earlier uses of the call, if it is of a kind that can go ahead.
    pub repeat: OnceLock<Arc<Repeat>>,
    /// The stream that runs the operation. It is set before any kernel is queued there.
    batch_stream: OnceLock<Stream>,
    /// The event that follows the batch's last kernel, for as long as a stream may have to wait for it.
    end: Mutex<Option<Arc<Event>>>,
    /// After the launch, the operation's results. Whoever takes them first passes them on: the caller in
    /// `wait_on_stream`, or else the engine.
    outputs: Mutex<Option<Vec<Output>>>,
}

impl StreamSync {
    pub fn of(launch: &DeviceLaunch) -> Arc<Self> {
        let operands: Arc<dyn Any + Send + Sync> = launch.payload.clone();
        operands.downcast().expect("this backend has accepted it")
    }

    /// Runs on the caller's thread, with the arguments of `DeviceBackend::accept`.
    pub fn new(
        tensors: &[&Regions],
        result_bytes: &[usize],
        served: Option<usize>,
    ) -> Result<Self, String> {
        let mut streams = SmallVec::<[_; 1]>::new();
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
        let is_captured = are_capturing(&streams)?;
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
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let mut this = Self::default();
        this.number = NUMBERS.fetch_add(1, SeqCst);
        let events = streams.iter().map(|stream| Ok((stream.clone(), stream.record_event()?)));
        this.caller_streams = events.collect::<Result<_>>().map_err(|why| why.to_string())?;
        this.addresses = addresses;
        this.input_bytes = tensors[0].input.len();
        this.allocator = allocator;
        this.results = Mutex::new(results);
        this.is_captured = is_captured;
        Ok(this)
    }

    /// It is false for an operation that was never captured.
    pub fn has_capture_ended(&self) -> Result<bool> {
        Ok(self.is_captured && !self.caller_streams[0].0.is_capturing()?)
    }

    pub fn has_all_outputs(&self) -> bool {
        self.addresses.iter().all(|tensor| tensor.output.is_some())
    }

    /// Has an entry for each tensor.
    pub fn addresses(&self) -> Vec<Addresses> {
        if !self.addresses.is_empty() {
            return self.addresses.to_vec();
        }
        vec![Addresses { input: self.copy.get().map_or(0, Allocation::address), output: None }]
    }

    /// Makes `batch_stream` wait for everything that was on the callers' streams at submission. That
    /// covers the kernels which write the inputs, and those which still use a supplied output.
    pub fn wait_for_inputs(operations: &[Arc<Self>], batch_stream: &Stream) -> Result<()> {
        let mut latest = SmallVec::<[(u64, &Stream, &Event); 2]>::new();
        for operation in operations {
            operation.batch_stream.get_or_init(|| batch_stream.clone());
            for (stream, submitted) in &operation.caller_streams {
                let own = (operation.number, stream, submitted);
                match latest.iter_mut().find(|it| it.1 == stream && stream.is_same_on_all_threads())
                {
                    Some(known) if known.0 < own.0 => *known = own,
                    Some(_) => {}
                    None => latest.push(own),
                }
            }
        }
        latest.iter().try_for_each(|(_, _, submitted)| batch_stream.wait(submitted))
    }

    pub fn keep_result(&self, tensor: usize, memory: Box<dyn Any + Send>) {
        self.results.lock().push((tensor, memory));
    }

    pub fn set_launched(&self, done: Arc<Event>, mut outputs: Vec<Output>) {
        for (tensor, memory) in self.results.lock().drain(..) {
            outputs[tensor].storage = Some(Storage::Device(memory));
        }
        *self.end.lock() = Some(done);
        *self.outputs.lock() = Some(outputs);
        self.ticket.lock().take();
    }

    /// The event that follows the batch's last kernel. `None` before the launch, and once it has run.
    pub fn end_of_batch(&self) -> Option<Arc<Event>> {
        self.end.lock().clone()
    }

    /// For an operation that has ended well. Returns its results, unless the caller has taken them already.
    pub fn confirm(&self) -> Option<Vec<Output>> {
        if !self.is_captured {
            self.end.lock().take();
        }
        self.take_launched()
    }

    /// Makes the caller's streams wait for `event`.
    fn order_after(&self, event: &Event) -> Result<()> {
        self.caller_streams.iter().try_for_each(|(stream, _)| stream.wait(event))
    }
}

fn are_capturing(streams: &[Stream]) -> Result<bool, String> {
    let mut capturing = 0;
    for stream in streams {
        capturing += usize::from(stream.is_capturing().map_err(|why| why.to_string())?);
    }
    if capturing == 0 {
        Ok(false)
    } else if capturing < streams.len() {
        Err("only some of the call's streams are capturing a CUDA graph".to_owned())
    } else if !streams[0].0.context().has_async_alloc() {
        Err("a call cannot be captured in a CUDA graph on a device that has no memory pool"
            .to_owned())
    } else {
        Ok(true)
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

    fn take_launched(&self) -> Option<Vec<Output>> {
        self.outputs.lock().take()
    }

    fn order_after_launch(&self) -> Result<()> {
        let _context = ContextGuard::new();
        self.end_of_batch().map_or(Ok(()), |end| self.order_after(&end))
    }

    fn note_end(&self) {
        self.ticket.lock().take();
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
        self.end.get_mut().take();
        self.outputs.get_mut().take();
    }
}
