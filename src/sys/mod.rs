//! Wrappers of the Linux calls that several modules share: epoll, abstract Unix sockets, shared
//! memory, processor affinity, and handlers for forks and exits.
//!
//! A port to another system would replace this module. It would also have to change the few Linux
//! calls that are made where they are used: in the TCP sockets, the reports to `ringfuse run`, the
//! MPI exit handler, elastic jobs and the command.

mod allocation;
pub(crate) mod cpus;
mod epoll;
pub(crate) mod exit;
pub(crate) mod fork;
mod heap;
mod memory;
pub(crate) mod tcp;
pub(crate) mod unix;

pub(crate) use allocation::unfilled_vec;
pub(crate) use epoll::{BackgroundPoller, Poller, Readiness};
pub use heap::SharedBlock;
pub(crate) use heap::{Heap, HeapView};
pub(crate) use memory::Mapping;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Returns bytes from the kernel's random number generator.
pub(crate) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    const { assert!(N <= 256, "the kernel fills only short requests in one call") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}

/// Runs `handler` when the process exits, before all handlers that were registered earlier.
#[allow(unsafe_code)]
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function of the declared type.
    unsafe { libc::atexit(handler) };
}

/// Reads a socket option that rustix does not offer, or reads one from a raw descriptor. If `T` is
/// shorter than the option's value, it gets the first bytes.
#[allow(unsafe_code)]
fn socket_option<T: bytemuck::Pod>(socket: i32, level: i32, name: i32) -> Option<T> {
    let mut value = T::zeroed();
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `value`, and any bytes are a valid `T`. It
    // refuses a descriptor that is not an open socket.
    let status =
        unsafe { libc::getsockopt(socket, level, name, (&raw mut value).cast(), &mut len) };
    (status == 0).then_some(value)
}

/// Raises this process's limit of open files if it leaves too little room for `count` of ours, as far as
/// the hard limit allows. Returns the limit.
pub(crate) fn allow_open_files(count: usize) -> usize {
    /// What is left for the program's own files.
    const SPARE: u64 = 256;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let now = current.unwrap_or(u64::MAX);
    let wanted = (count as u64 + SPARE).min(maximum.unwrap_or(u64::MAX));
    let is_raised = wanted > now
        && setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum }).is_ok();
    (if is_raised { wanted } else { now }) as usize
}
