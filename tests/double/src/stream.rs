//! Streams, each of which is a thread with a queue of work, and the calls that wait for whole devices.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use crate::capture::{Branch, check_unsafe_call};
use crate::controls::{
    count, deadlock, deadlock_timeout, random_delay, require, violation, wait_for,
};

/// How many NCCL kernels have been launched on any device and have not ended.
pub static KERNELS: AtomicUsize = AtomicUsize::new(0);
/// With so many kernels queued on a stream, the next launch blocks, and no abort ends that.
const LAUNCH_QUEUE: usize = 1023;
/// The driver's lock, which every launch needs.
static DRIVER: Mutex<()> = Mutex::new(());
static STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());
static DEFAULT_STREAMS: Mutex<BTreeMap<usize, Arc<Stream>>> = Mutex::new(BTreeMap::new());

thread_local! {
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
    static PER_THREAD_STREAMS: RefCell<BTreeMap<usize, Arc<Stream>>> = RefCell::default();
}

pub fn current_device() -> usize {
    CURRENT.get().unwrap_or_else(|| violation("no context is current"))
}

/// A point in a stream, for which other threads can wait.
#[derive(Default)]
pub struct Mark(Mutex<bool>, Condvar);

impl Mark {
    pub fn reach(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    pub fn is_reached(&self) -> bool {
        *self.0.lock().unwrap()
    }

    pub fn wait(&self, who: &str) {
        let reached = self.0.lock().unwrap();
        if self
            .1
            .wait_timeout_while(reached, deadlock_timeout(), |reached| !*reached)
            .unwrap()
            .1
            .timed_out()
        {
            deadlock(who);
        }
    }
}

pub struct Stream {
    pub device: usize,
    /// Whether a non-blocking NCCL group still has to queue its kernel on this stream.
    pub is_reserved: AtomicBool,
    /// Only ringfuse asks for a priority.
    pub has_priority: AtomicBool,
    /// Its part in the graph that it is capturing, if it is.
    pub branch: Mutex<Option<Branch>>,
    kernels: Arc<AtomicUsize>,
    queue: Sender<Box<dyn FnOnce() + Send>>,
}

impl Stream {
    fn new() -> Arc<Self> {
        let (queue, work) = channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(move || {
            work.into_iter().for_each(|work| {
                random_delay();
                work();
            })
        });
        let (is_reserved, has_priority, branch, kernels) = Default::default();
        Arc::new(Self {
            device: current_device(),
            is_reserved,
            has_priority,
            branch,
            kernels,
            queue,
        })
    }

    pub fn create() -> usize {
        let stream = Self::new();
        let handle = Arc::as_ptr(&stream) as usize;
        STREAMS.lock().unwrap().insert(handle, stream);
        handle
    }

    pub fn destroy(handle: usize) {
        STREAMS.lock().unwrap().remove(&handle);
    }

    pub fn of(handle: usize) -> Arc<Self> {
        let special = |streams: &mut BTreeMap<_, _>| {
            Arc::clone(streams.entry(current_device()).or_insert_with(Self::new))
        };
        match handle {
            0 | 1 => special(&mut DEFAULT_STREAMS.lock().unwrap()),
            2 => PER_THREAD_STREAMS.with_borrow_mut(special),
            _ => {
                let stream = STREAMS.lock().unwrap().get(&handle).cloned();
                stream.unwrap_or_else(|| violation("a stream is used that does not exist"))
            }
        }
    }

    pub fn is_capturing(&self) -> bool {
        self.branch.lock().unwrap().is_some()
    }

    /// Has `queue` put its work on this stream now, or on another at each replay of the graph that this one
    /// is capturing.
    pub fn queue_or_capture(&self, queue: impl Fn(&Self) + Send + Sync + 'static) {
        let mut branch = self.branch.lock().unwrap();
        if let Some(branch) = &mut *branch {
            return branch.add(Arc::new(queue));
        }
        drop(branch);
        queue(self);
    }

    pub fn push_capturable(&self, work: impl Fn() + Clone + Send + Sync + 'static) {
        count_call();
        self.queue_or_capture(move |stream| stream.push(work.clone()));
    }

    /// Returns what the kernel must call when it has run.
    pub fn count_kernel(&self) -> impl FnOnce() + use<> {
        let kernels = self.kernels.clone();
        require(kernels.fetch_add(1, SeqCst) < LAUNCH_QUEUE, "the queue of launches is full");
        move || _ = kernels.fetch_sub(1, SeqCst)
    }

    pub fn push(&self, work: impl FnOnce() + Send + 'static) {
        require(!self.is_capturing(), "a stream is used in a way that cannot be captured");
        require(
            !self.is_reserved.load(SeqCst),
            "a stream is used before its NCCL group has succeeded",
        );
        self.push_for_group(work);
    }

    pub fn push_for_group(&self, work: impl FnOnce() + Send + 'static) {
        self.queue.send(Box::new(work)).unwrap();
    }

    pub fn mark(&self) -> Arc<Mark> {
        let mark = Arc::new(Mark::default());
        let reached = mark.clone();
        self.push(move || reached.reach());
        mark
    }
}

pub fn lock_driver() -> MutexGuard<'static, ()> {
    wait_for("a launch waits for a call that synchronises the device", || DRIVER.try_lock().ok())
}

/// Waits for NCCL's kernels on the device and all its peers, and blocks all launches meanwhile.
pub fn synchronise_peers(call: &str) {
    check_resource_change(call);
    check_unsafe_call(call);
    let _driver = lock_driver();
    wait_for(&format!("{call} waits for a kernel of NCCL"), || {
        (KERNELS.load(SeqCst) == 0).then_some(())
    });
}

pub fn is_nccl_thread() -> bool {
    std::fs::read_to_string("/proc/thread-self/comm").unwrap().trim() == "ringfuse-gpu"
}

/// For each call that queues something on a stream, or makes or destroys an event.
pub fn count_call() {
    if !is_nccl_thread() {
        count("calls of other threads");
    }
}

/// Checks that ringfuse's NCCL thread allocates, frees and loads only while no NCCL kernel is in flight.
pub fn check_resource_change(call: &str) {
    if is_nccl_thread() {
        count("library resources");
        require(
            KERNELS.load(SeqCst) == 0,
            &format!("the library calls {call} while a kernel is in flight"),
        );
    }
}

/// Also waits for every stream of the current device.
pub fn synchronise_device(call: &str) {
    synchronise_peers(call);
    let all = [&STREAMS, &DEFAULT_STREAMS].map(|streams| streams.lock().unwrap().clone());
    for stream in
        all.iter().flat_map(BTreeMap::values).filter(|stream| stream.device == current_device())
    {
        let mark = Arc::new(Mark::default());
        let reached = mark.clone();
        stream.push_for_group(move || reached.reach());
        mark.wait(&format!("{call} waits for a stream"));
    }
}
