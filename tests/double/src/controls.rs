//! What tests can set and observe, and how a broken rule is reported.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::time::{Duration, Instant};

static VALUES: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());
/// Called after each device's launch within a group.
pub static HOOK: Mutex<Option<extern "C" fn()>> = Mutex::new(None);

/// A counter, or one of these settings, which are 0 unless they are set:
///
/// - `patience`: milliseconds after which a wait is a deadlock.
/// - `strict`: every ungrouped call waits for its peers, and not only the first.
/// - `no pools`: allocating and freeing synchronise.
/// - `dead peer`: a kernel whose peer has gone spins (0), reports an error (1) or ends on garbage (2).
/// - `spin`: NCCL's kernels do not start. `fault`: they report an internal error.
/// - `ignore waits`: streams do not wait for events.
/// - `driver version`, `nccl version`.
pub fn get(name: &str) -> u64 {
    VALUES.lock().unwrap().get(name).copied().unwrap_or(0)
}

pub fn get_or(name: &str, default: u64) -> u64 {
    Some(get(name)).filter(|&value| value != 0).unwrap_or(default)
}

pub fn count(name: &str) {
    *VALUES.lock().unwrap().entry(name.to_owned()).or_default() += 1;
}

/// Makes the value `name` a digest of all that has been noted under it, in order.
pub fn note(name: String, what: impl Hash) {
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
    std::process::exit(86)
}

pub fn require(holds: bool, otherwise: &str) {
    if !holds {
        violation(otherwise);
    }
}

pub fn patience() -> Duration {
    Duration::from_millis(get_or("patience", 100_000))
}

pub fn deadlock(who: &str) -> ! {
    violation(&format!("deadlock: {who}"))
}

pub fn wait_for<T>(who: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match ready() {
            Some(value) => return value,
            None if start.elapsed() > patience() => deadlock(who),
            None => std::thread::sleep(Duration::from_micros(200)),
        }
    }
}

pub fn dawdle() {
    if fastrand::u8(..16) == 0 {
        std::thread::sleep(Duration::from_micros(fastrand::u64(..400)));
    }
}
