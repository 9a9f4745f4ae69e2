//! The settings and counters through which tests control the double, and the reporting of broken rules.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

/// A process starts with the settings in `TEST_DOUBLE`, such as `nccl version=22501,no pools=1`.
static VALUES: LazyLock<Mutex<BTreeMap<String, u64>>> = LazyLock::new(|| {
    let settings = std::env::var("TEST_DOUBLE").unwrap_or_default();
    let pairs = settings.split(',').filter_map(|setting| setting.split_once('='));
    Mutex::new(pairs.map(|(name, value)| (name.to_owned(), value.parse().unwrap())).collect())
});
/// This is called each time a group's kernel has been launched on one device.
pub static HOOK: Mutex<Option<extern "C" fn()>> = Mutex::new(None);

/// Reads a setting or a counter. Each is 0 until it is changed. The settings are:
///
/// - `deadlock timeout`: the milliseconds after which a wait counts as a deadlock.
/// - `strict`: every ungrouped NCCL call waits for its peers. Otherwise only the first one does.
/// - `no pools`: there are no memory pools, so allocating and freeing wait for the devices.
/// - `dead peer`: a kernel whose peer has gone spins (0), reports an error (1), or ends with wrong values (2).
/// - `spin`: NCCL's kernels spin until this is 0 again.
/// - `spin in groups`: a blocking group, or one that NCCL runs in the background, waits until this is 0 again.
/// - `fault`: NCCL's kernels report an internal error.
/// - `full shm`: creating a communicator fails with a system error, as it does if `/dev/shm` is full.
/// - `largest allocation`: a request for more bytes than this finds the device out of memory.
/// - `stub`: the driver is the CUDA toolkit's stub.
/// - `devices`: how many devices there are, if not 8.
/// - `ignore waits`: streams do not wait for events.
/// - `host tensors`: the program computes on the host. Any memory counts as a device's, and where a stream
///   would wait for an event, the thread waits instead. That does not hold for ringfuse's own streams.
/// - `driver version` and `nccl version`: the versions that the double reports, and behaves like.
///
/// The counters are:
///
/// - `kernels`: the launches of ringfuse's own kernels.
/// - `nccl calls`: the NCCL calls that move data.
/// - `nccl kernels`, `nccl kernels started` and `nccl kernels ended`: a group has one kernel on each device.
/// - `groups`: the groups that have begun to run.
/// - `background groups`: those for which NCCL has started a thread, which is what makes them slow.
/// - `nccl kernels of other threads`: those that any thread but ringfuse's NCCL thread has launched.
/// - `calls of other threads`: the same threads' calls that queue other work, or make or destroy an event.
/// - `waits of the host`: the calls that wait for a stream, an event or a device.
/// - `communicators`, `destroyed` and `aborts`: the communicators that were created, destroyed and aborted.
/// - `frees`: the calls of `cuMemFree` that have begun.
/// - `library resources`: the times that ringfuse's NCCL thread has allocated, freed or loaded something.
/// - `order 0`, `order 1` and so on: a digest of the NCCL calls on that device, in their order.
pub fn get(name: &str) -> u64 {
    VALUES.lock().unwrap().get(name).copied().unwrap_or(0)
}

pub fn get_or(name: &str, default: u64) -> u64 {
    Some(get(name)).filter(|&value| value != 0).unwrap_or(default)
}

pub fn count(name: &str) {
    *VALUES.lock().unwrap().entry(name.to_owned()).or_default() += 1;
}

/// Updates the value `name`, which is a digest of everything that has been added to it, in order.
pub fn add_to_digest(name: String, what: impl Hash) {
    let mut values = VALUES.lock().unwrap();
    let (value, mut hasher) = (values.entry(name).or_default(), DefaultHasher::new());
    (*value, what).hash(&mut hasher);
    *value = hasher.finish();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn double_get(name: *const c_char) -> u64 {
    get(unsafe { CStr::from_ptr(name) }.to_str().unwrap())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn double_set(name: *const c_char, value: u64) {
    let name = unsafe { CStr::from_ptr(name) }.to_str().unwrap();
    VALUES.lock().unwrap().insert(name.to_owned(), value);
}

#[unsafe(no_mangle)]
extern "C" fn double_set_hook(hook: Option<extern "C" fn()>) {
    *HOOK.lock().unwrap() = hook;
}

pub fn violation(what: &str) -> ! {
    let thread = std::thread::current();
    eprintln!("double: {what} (thread {:?})", thread.name().unwrap_or_default());
    unsafe extern "C" {
        safe fn _exit(status: i32) -> !;
    }
    // `exit` would not do, because a rule can also be broken while the exit handlers run.
    _exit(86)
}

pub fn require(holds: bool, otherwise: &str) {
    if !holds {
        violation(otherwise);
    }
}

pub fn deadlock_timeout() -> Duration {
    Duration::from_millis(get_or("deadlock timeout", 100_000))
}

pub fn deadlock(who: &str) -> ! {
    violation(&format!("deadlock: {who}"))
}

/// Polls `ready` until it gives a value. `who` describes the wait if it turns out to be a deadlock.
pub fn wait_for<T>(who: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match ready() {
            Some(value) => return value,
            None if start.elapsed() > deadlock_timeout() => deadlock(who),
            None => std::thread::sleep(Duration::from_micros(200)),
        }
    }
}

pub fn random_delay() {
    if fastrand::u8(..16) == 0 {
        std::thread::sleep(Duration::from_micros(fastrand::u64(..400)));
    }
}
