//! Shared buffers for Python. An array comes with nothing but its address, so this module remembers
//! which addresses lie in a shared buffer.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use ringfuse::erased::{self, Location, SharedBlock};

use super::dlpack::Bytes;

/// The length and the block of each buffer, by its address.
static BUFFERS: Mutex<BTreeMap<usize, (usize, Weak<SharedBlock>)>> = Mutex::new(BTreeMap::new());
/// Spares the lock in a program that has no shared buffers.
static HAS_BUFFERS: AtomicBool = AtomicBool::new(false);

pub fn allocate(comm: &ringfuse::Communicator, len: usize) -> ringfuse::Result<Bytes> {
    let block = erased::shared_block(comm, len)?;
    let (start, mut buffers) = (block.start().as_ptr(), BUFFERS.lock());
    buffers.retain(|_, (_, block)| block.strong_count() > 0);
    buffers.insert(start.expose_provenance(), (len, Arc::downgrade(&block)));
    HAS_BUFFERS.store(true, Relaxed);
    Ok(Bytes::owned_by(block, start, len))
}

/// The location of a tensor in host memory.
pub fn location_of(address: usize) -> Location {
    let find = || {
        let buffers = BUFFERS.lock();
        let (start, (len, block)) = buffers.range(..=address).next_back()?;
        block.upgrade().filter(|_| address < start + len)
    };
    HAS_BUFFERS.load(Relaxed).then(find).flatten().map_or(Location::Host, Location::Shared)
}
