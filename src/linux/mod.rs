//! Every call that only Linux has. A port to another system replaces this module.

pub(crate) mod cpus;
mod epoll;
pub(crate) mod fork;
mod heap;
mod memory;
pub(crate) mod unix;

pub(crate) use epoll::{Poller, Readiness, Watch};
pub use heap::Block;
pub(crate) use heap::{Heap, HeapView};
pub(crate) use memory::Mapping;

pub(crate) fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Bytes from the kernel's random number generator.
pub(crate) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    const { assert!(N <= 256, "the kernel fills only short requests in one call") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
