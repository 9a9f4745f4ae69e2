//! Memory for buffers that the other members of the host map too.
//!
//! It lies in the host's shared file, behind the queues. Each member has an *arena* there, which is
//! a hole until it allocates. An *address* is an offset in the file.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::Mapping;
use super::fork::Birthplace;

pub(crate) const ARENA_BYTES: usize = 1 << 40;

pub(crate) struct Heap {
    file: OwnedFd,
    /// The length of the free range at each address. No two touch.
    free: Mutex<BTreeMap<usize, usize>>,
    birthplace: Birthplace,
}

impl Heap {
    /// For the host's `member`-th member.
    pub fn new(file: OwnedFd, member: usize) -> Self {
        let free = Mutex::new([((member + 1) * ARENA_BYTES, ARENA_BYTES)].into());
        Self { file, free, birthplace: Birthplace::here() }
    }

    fn reserve(&self, len: usize) -> io::Result<usize> {
        let mut free = self.free.lock();
        let fit = free.iter().find(|(_, room)| **room >= len);
        let (&address, &room) = fit.ok_or_else(|| io::Error::other("a process may have 1 TiB"))?;
        Mapping::check_file_size(address + len)?;
        free.remove(&address);
        if room > len {
            free.insert(address + len, room - len);
        }
        Ok(address)
    }

    /// Gives the pages back to the system. What is allocated there next starts out as zeros.
    fn release(&self, mut address: usize, mut len: usize) {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // A forked child has a copy of its parent's buffers, which are still in use there.
        if self.birthplace.is_in_child()
            || fallocate(&self.file, punch, address as u64, len as u64).is_err()
        {
            return;
        }
        let mut free = self.free.lock();
        len += free.remove(&(address + len)).unwrap_or(0);
        if let Some((&before, &room)) = free.range(..address).next_back()
            && before + room == address
        {
            (address, len) = (before, room + len);
        }
        free.insert(address, len);
    }
}

/// One buffer's pages, which start out as zeros.
pub struct Block {
    mapping: Mapping,
    len: usize,
    /// `None` for a member with no neighbours, whose memory is private.
    place: Option<(Arc<Heap>, usize)>,
    is_set_aside: AtomicBool,
}

impl Block {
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
                // Taking the pages now makes a lack of memory an error, and never a SIGBUS.
                let take =
                    || fallocate(&heap.file, FallocateFlags::empty(), address as u64, len as u64);
                let mapping = rustix::io::retry_on_intr(take)
                    .map_err(io::Error::from)
                    .and_then(|()| Mapping::part(&heap.file, address, len))
                    .inspect_err(|_| heap.release(address, len))?;
                (mapping, Some((heap.clone(), address)))
            }
        };
        Ok(Self { mapping, len, place, is_set_aside: AtomicBool::new(false) })
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.mapping.at(0, self.len)
    }

    /// Where the other users of `heap` find it, if they do.
    pub(crate) fn address_in(&self, heap: &Arc<Heap>) -> Option<usize> {
        let (ours, address) = self.place.as_ref()?;
        (Arc::ptr_eq(ours, heap) && !self.is_set_aside.load(Relaxed)).then_some(*address)
    }

    /// Leaves the pages for good to whichever peer may still write to them, and puts private zeros
    /// in their place.
    ///
    /// # Safety
    ///
    /// Nothing in this process may be using the memory.
    #[allow(unsafe_code)]
    pub(crate) unsafe fn set_aside(&self) {
        self.is_set_aside.store(true, Relaxed);
        // SAFETY: the caller's promise.
        if let Err(why) = unsafe { self.mapping.make_private() } {
            eprintln!("ringfuse: cannot take a shared buffer back from the other ranks: {why}");
            std::process::abort();
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some((heap, address)) =
            self.place.as_ref().filter(|_| !self.is_set_aside.load(Relaxed))
        {
            heap.release(*address, self.len);
        }
    }
}

/// One rank's mappings of its neighbours' arenas. Each reaches as far as has been needed.
pub(crate) struct HeapView {
    heap: Arc<Heap>,
    arenas: BTreeMap<usize, (Mapping, usize)>,
}

impl HeapView {
    pub fn new(heap: Arc<Heap>) -> Self {
        Self { heap, arenas: BTreeMap::new() }
    }

    /// Makes `len` bytes at `address` reachable. That ends the life of all earlier pointers.
    pub fn reach(&mut self, address: usize, len: usize) -> io::Result<()> {
        let (arena, end) = (address / ARENA_BYTES, address % ARENA_BYTES + len);
        if arena == 0 || end > ARENA_BYTES {
            return Err(io::Error::other("its address is out of range"));
        }
        if self.arenas.get(&arena).is_none_or(|(_, reach)| *reach < end) {
            let reach = end.next_power_of_two().max(1 << 30);
            let mapping = Mapping::part(&self.heap.file, arena * ARENA_BYTES, reach)?;
            self.arenas.insert(arena, (mapping, reach));
        }
        Ok(())
    }

    /// For a range that has been [reached](Self::reach).
    pub fn at(&self, address: usize, len: usize) -> NonNull<u8> {
        self.arenas[&(address / ARENA_BYTES)].0.at(address % ARENA_BYTES, len)
    }
}
