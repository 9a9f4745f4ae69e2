//! The driver's functions for devices, streams, events and memory.

use std::ffi::{c_char, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::Instant;

use crate::capture::{Branch, check_unsafe_call};
use crate::controls::{count, get, get_or, require};
use crate::memory;
use crate::stream::{
    CURRENT, Mark, Stream, check_resource_change, count_call, current_device, synchronise_device,
    synchronise_peers,
};

const FIRST_CONTEXT: usize = 0x1000;
const OUT_OF_MEMORY: u32 = 2;
const STUB_LIBRARY: u32 = 34;
const INVALID_DEVICE: u32 = 101;
const NOT_READY: u32 = 600;
const CAPTURED_EVENT: u32 = 907;

struct Event {
    device: usize,
    /// The point at which the event was last recorded, and the time at which its stream reached that point.
    latest: Mutex<Option<Record>>,
    /// The same point, if it was recorded in a capture.
    captured: Mutex<Option<Branch>>,
}

type Record = (Arc<Mark>, Arc<OnceLock<Instant>>);

impl Event {
    fn mark(&self) -> Option<Arc<Mark>> {
        self.latest.lock().unwrap().as_ref().map(|(mark, _)| mark.clone())
    }

    fn time(&self) -> Instant {
        *self.latest.lock().unwrap().as_ref().unwrap().1.get().unwrap()
    }
}

/// Exports functions that return success unless their body returns an error code.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            $body
            0
        }
    )+};
}

fn devices() -> i32 {
    get_or("devices", 8) as i32
}

fn is_too_large(len: usize) -> bool {
    len as u64 > get_or("largest allocation", u64::MAX)
}

/// CUDA registers exit handlers when it starts, and cannot be used once they have run.
fn register_exit_handler() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> i32;
    }
    extern "C" fn shut_down() {
        count("shut down");
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| assert_eq!(atexit(shut_down), 0));
}

type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

functions! {
    fn cuInit(_flags: u32) {
        register_exit_handler();
    }
    fn cuDriverGetVersion(version: Out<i32>) {
        if get("stub") != 0 {
            return STUB_LIBRARY;
        }
        version.write(get_or("driver version", 13_000) as i32);
    }
    fn cuGetErrorString(_error: u32, text: Out<*const c_char>) {
        text.write(c"an error of the double".as_ptr());
    }
    fn cuDeviceGetCount(count: Out<i32>) {
        count.write(devices());
    }
    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        if !(0..devices()).contains(&ordinal) {
            return INVALID_DEVICE;
        }
        device.write(ordinal);
    }
    fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) {
        uuid.write([device as u8; 16]);
    }
    fn cuDeviceGetUuid_v2(uuid: Out<[u8; 16]>, device: i32) {
        cuDeviceGetUuid(uuid, device);
    }
    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, _device: i32) {
        const MEMORY_POOLS_SUPPORTED: u32 = 115;
        require(attribute == MEMORY_POOLS_SUPPORTED, "the double lacks this attribute");
        value.write(i32::from(get("no pools") == 0));
    }
    fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        context.write(FIRST_CONTEXT + device as usize);
    }
    fn cuDevicePrimaryCtxRelease_v2(_device: i32) {}
    fn cuCtxGetCurrent(context: Out<usize>) {
        context.write(CURRENT.get().map_or(0, |device| FIRST_CONTEXT + device));
    }
    fn cuCtxSetCurrent(context: usize) {
        CURRENT.set(context.checked_sub(FIRST_CONTEXT));
    }
    fn cuCtxSynchronize() {
        count("waits of the host");
        synchronise_device("cuCtxSynchronize");
    }
    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        least.write(0);
        greatest.write(-5);
    }

    fn cuStreamCreate(stream: Out<usize>, _flags: u32) {
        check_resource_change("cuStreamCreate");
        stream.write(Stream::create());
    }
    fn cuStreamCreateWithPriority(stream: Out<usize>, flags: u32, _priority: i32) {
        cuStreamCreate(stream, flags);
        Stream::of(unsafe { stream.assume_init() }).has_priority.store(true, SeqCst);
    }
    fn cuStreamDestroy_v2(stream: usize) {
        Stream::destroy(stream);
    }
    fn cuStreamSynchronize(stream: usize) {
        count("waits of the host");
        Stream::of(stream).mark().wait("cuStreamSynchronize waits for its stream");
    }
    fn cuStreamWaitEvent(stream: usize, event: &Event, _flags: u32) {
        count_call();
        if let Some(branch) = &*event.captured.lock().unwrap() {
            branch.lead(&Stream::of(stream));
            return 0;
        }
        require(!Stream::of(stream).is_capturing(), "a capture waits for an event from outside it");
        if let Some(mark) = event.mark().filter(|mark| !mark.is_reached() && get("ignore waits") == 0) {
            if get("host tensors") != 0 && !Stream::of(stream).has_priority.load(SeqCst) {
                mark.wait("the host waits in place of a stream");
            }
            Stream::of(stream).push(move || mark.wait("a stream waits for an event"));
        }
    }
    fn cuLaunchHostFunc(stream: usize, function: extern "C" fn(usize), argument: usize) {
        Stream::of(stream).push(move || function(argument));
    }

    fn cuEventCreate(event: Out<Box<Event>>, _flags: u32) {
        count_call();
        let (latest, captured) = Default::default();
        event.write(Box::new(Event { device: current_device(), latest, captured }));
    }
    fn cuEventDestroy_v2(_event: Box<Event>) {
        count_call();
    }
    fn cuEventRecord(event: &Event, stream: usize) {
        let (stream, time) = (Stream::of(stream), Arc::new(OnceLock::new()));
        require(stream.device == event.device, "an event is recorded on another device");
        count_call();
        *event.captured.lock().unwrap() = stream.branch.lock().unwrap().clone();
        if stream.is_capturing() {
            return 0;
        }
        let mark = Arc::new(Mark::default());
        *event.latest.lock().unwrap() = Some((mark.clone(), time.clone()));
        stream.push(move || {
            time.get_or_init(Instant::now);
            mark.reach();
        });
    }
    fn cuEventQuery(event: &Event) {
        check_unsafe_call("cuEventQuery");
        if event.captured.lock().unwrap().is_some() {
            return CAPTURED_EVENT;
        }
        if event.mark().is_some_and(|mark| !mark.is_reached()) {
            return NOT_READY;
        }
    }
    fn cuEventSynchronize(event: &Event) {
        count("waits of the host");
        event.mark().inspect(|mark| mark.wait("cuEventSynchronize waits for its event"));
    }
    fn cuEventElapsedTime(milliseconds: Out<f32>, start: &Event, end: &Event) {
        milliseconds.write((end.time() - start.time()).as_secs_f32() * 1e3);
    }
    fn cuEventElapsedTime_v2(milliseconds: Out<f32>, start: &Event, end: &Event) {
        cuEventElapsedTime(milliseconds, start, end);
    }

    fn cuMemAlloc_v2(address: Out<usize>, len: usize) {
        synchronise_peers("cuMemAlloc");
        if is_too_large(len) {
            return OUT_OF_MEMORY;
        }
        address.write(memory::allocate(len, current_device()));
    }
    fn cuMemFree_v2(address: usize) {
        count("frees");
        synchronise_peers("cuMemFree");
        memory::free(address);
    }
    fn cuMemAllocAsync(address: Out<usize>, len: usize, stream: usize) {
        if !Stream::of(stream).is_capturing() {
            check_resource_change("cuMemAllocAsync");
        }
        if is_too_large(len) {
            return OUT_OF_MEMORY;
        }
        address.write(memory::allocate(len, Stream::of(stream).device));
    }
    fn cuMemFreeAsync(address: usize, stream: usize) {
        // A graph's own memory stays allocated here, and each replay uses it again.
        if Stream::of(stream).is_capturing() {
            Stream::of(stream).push_capturable(|| ());
            return 0;
        }
        check_resource_change("cuMemFreeAsync");
        Stream::of(stream).push(move || memory::free(address));
    }
    fn cuMemsetD8Async(address: usize, value: u8, len: usize, stream: usize) {
        let stream = Stream::of(stream);
        let device = stream.device;
        stream.push_capturable(move || memory::access(address, len, device).fill(value));
    }
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, len: usize, stream: usize) {
        let stream = Stream::of(stream);
        let device = stream.device;
        stream.push_capturable(move || memory::access(to, len, device).copy_from_slice(memory::access(from, len, device)));
    }
    // Pageable host memory is read before the call returns.
    fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, len: usize, stream: usize) {
        let (stream, bytes) = (Stream::of(stream), unsafe { std::slice::from_raw_parts(from, len) }.to_vec());
        let device = stream.device;
        stream.push(move || memory::access(to, len, device).copy_from_slice(&bytes));
    }
    // Pageable host memory has been written by the time the call returns.
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: usize, len: usize, stream: usize) {
        let stream = Stream::of(stream);
        count("waits of the host");
        stream.mark().wait("a copy to the host waits for its stream");
        unsafe { to.copy_from(memory::access(from, len, stream.device).as_ptr().cast(), len) };
    }
}
