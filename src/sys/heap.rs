//! Allocates shared buffers, which the other members of the host can map too.
//!
//! The buffers lie in the host's shared file, after the queues. Each member allocates from its own
//! *arena*, a range of that file which takes no memory until it is used. An *address* is an offset
//! in the file, and so means the same to all members of the host.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate, fstat};

use super::Mapping;
use super::fork::ForkGuard;

const ARENA_BYTES: usize = 1 << 40;

/// A first-fit allocator for one member's arena.
pub(crate) struct Heap {
    file: OwnedFd,
    /// The address and the length of each free range. Adjacent ranges are always merged.
    free: Mutex<BTreeMap<usize, usize>>,
    fork_guard: ForkGuard,
}

impl Heap {
    /// `member` is an index among the members of the host.
    pub fn new(file: OwnedFd, member: usize) -> Self {
        let free = Mutex::new([((member + 1) * ARENA_BYTES, ARENA_BYTES)].into());
        Self { file, free, fork_guard: ForkGuard::here() }
    }

    fn reserve(&self, len: usize) -> io::Result<usize> {
        let mut free = self.free.lock();
        let fit = free.iter().find(|(_, room)| **room >= len);
        let (&address, &room) =
            fit.ok_or_else(|| io::Error::other("a process may have at most 1 TiB"))?;
        Mapping::check_file_size(address + len)?;
        free.remove(&address);
        if room > len {
            free.insert(address + len, room - len);
        }
        Ok(address)
    }

    /// Frees a range and gives its pages back to the system, so the next buffer there starts as
    /// zeros.
    fn release(&self, mut address: usize, mut len: usize) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // A forked child must not free the buffers that it inherits, because the parent uses them.
        if self.fork_guard.is_in_child()
            || fallocate(&self.file, punch, address as u64, len as u64).is_err()
        {
            return;
        }
        let mut free = self.free.lock();
        len += free.remove(&(address + len)).unwrap_or(0);
        if let Some((&before, &room)) = free.range(..address).next_back()
            && before + room == address
        {
            address = before;
            len += room;
        }
        free.insert(address, len);
    }
}

/// The memory of one shared buffer. It starts out as zeros.
pub struct SharedBlock {
    mapping: Mapping,
    /// The heap and the address in it. A member with no neighbours has none, and uses private
    /// memory.
    place: Option<(Arc<Heap>, usize)>,
    is_quarantined: AtomicBool,
}

impl SharedBlock {
    pub(crate) fn new(heap: Option<&Arc<Heap>>, bytes: usize) -> io::Result<Self> {
        let system = rustix::system::sysinfo();
        if bytes as u64 > system.totalram as u64 * u64::from(system.mem_unit) {
            return Err(io::Error::other("that is more memory than this host has"));
        }
        let len = bytes.max(1).next_multiple_of(rustix::param::page_size());
        let (mapping, place) = match heap {
            None => (Mapping::private(len)?, None),
            Some(heap) => {
                let address = heap.reserve(len)?;
                // The pages are allocated here, so that a lack of memory is an error and not a
                // SIGBUS.
                let take =
                    || fallocate(&heap.file, FallocateFlags::empty(), address as u64, len as u64);
                let mapping = rustix::io::retry_on_intr(take)
                    .map_err(io::Error::from)
                    .and_then(|()| Mapping::part(&heap.file, address, len))
                    .inspect_err(|_| heap.release(address, len))?;
                (mapping, Some((heap.clone(), address)))
            }
        };
        Ok(Self { mapping, place, is_quarantined: AtomicBool::new(false) })
    }

    /// The first byte.
    pub fn start(&self) -> NonNull<u8> {
        self.mapping.at(0, 0)
    }

    /// Returns the address at which the other members can map the byte that this process has at
    /// `local`, if this block is in `heap`.
    pub(crate) fn address_in(&self, heap: &Arc<Heap>, local: usize) -> Option<usize> {
        let (ours, address) = self.place.as_ref()?;
        let is_shared = Arc::ptr_eq(ours, heap) && !self.is_quarantined.load(Relaxed);
        is_shared.then(|| address + (local - self.start().addr().get()))
    }

    /// Takes the block away from the other members, with its values, and never frees the shared pages.
    /// After a failure, a frozen peer may wake up and still use them. `written` has the local addresses
    /// of the bytes to which peers may write.
    ///
    /// # Safety
    ///
    /// Nothing in this process may be using the bytes of `written`.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn quarantine(&self, written: Range<usize>) {
        if let Some((heap, address)) = &self.place
            && !self.is_quarantined.swap(true, Relaxed)
            // SAFETY: the mapping is still the shared one of this range of the file.
            && let Err(why) = unsafe { self.mapping.make_copy_on_write(&heap.file, *address) }
        {
            eprintln!("ringfuse: cannot take a shared buffer back from the other ranks: {why}");
            std::process::abort();
        }
        // A page still shows the peers' writes until this process has written to it.
        let page = rustix::param::page_size();
        let mut address = written.start;
        while address < written.end {
            let byte = self.mapping.at(address - self.start().addr().get(), 1);
            // SAFETY: the byte is one of `written`, so this thread is its only user in this process.
            unsafe { byte.write_volatile(byte.read_volatile()) };
            address = (address + 1).next_multiple_of(page);
        }
    }
}

impl Drop for SharedBlock {
    fn drop(&mut self) {
        if let Some((heap, address)) = &self.place
            && !self.is_quarantined.load(Relaxed)
        {
            heap.release(*address, self.mapping.len);
        }
    }
}

/// One rank's mappings of its neighbours' arenas. Each mapping grows when more of it is needed.
pub(crate) struct HeapView {
    heap: Arc<Heap>,
    arenas: BTreeMap<usize, Mapping>,
    /// The size of the file when it was last looked at. It never shrinks.
    file_bytes: usize,
}

impl HeapView {
    pub fn new(heap: Arc<Heap>) -> Self {
        Self { heap, arenas: BTreeMap::new(), file_bytes: 0 }
    }

    /// Maps `len` bytes at `address`. This invalidates all pointers that [`at`](Self::at) has
    /// returned.
    pub fn map_range(&mut self, address: usize, len: usize) -> io::Result<()> {
        let arena = address / ARENA_BYTES;
        let end = (address % ARENA_BYTES).saturating_add(len);
        // The address comes from a peer, and touching a page beyond the end of the file raises SIGBUS.
        if address.saturating_add(len) > self.file_bytes {
            self.file_bytes = fstat(&self.heap.file)?.st_size as usize;
        }
        if arena == 0 || end > ARENA_BYTES || address.saturating_add(len) > self.file_bytes {
            return Err(io::Error::other("its address is out of range"));
        }
        if self.arenas.get(&arena).is_none_or(|mapping| mapping.len < end) {
            let len = end.next_power_of_two().max(1 << 30);
            let mapping = Mapping::part(&self.heap.file, arena * ARENA_BYTES, len)?;
            self.arenas.insert(arena, mapping);
        }
        Ok(())
    }

    /// Returns a pointer to a range that has been [mapped](Self::map_range).
    pub fn at(&self, address: usize, len: usize) -> NonNull<u8> {
        self.arenas[&(address / ARENA_BYTES)].at(address % ARENA_BYTES, len)
    }
}
