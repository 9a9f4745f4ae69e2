//! Anonymous memory that other processes can map. It comes from `memfd_create`, so it does not need
//! `/dev/shm`, and the kernel frees it when the last process that uses it ends.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Page-aligned memory that starts out as zeros. Pages cost nothing until they are touched.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    pub(super) len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out nothing but a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: the same reasons hold as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Creates a file for [`shared`](Self::shared). The file is sealed against shrinking, because a
    /// process that shrank it would crash the others with SIGBUS.
    pub fn create_file(len: usize) -> io::Result<OwnedFd> {
        Self::check_file_size(len)?;
        let file = memfd_create("ringfuse", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, len as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(file)
    }

    /// Fails if a file of `len` bytes would exceed `ulimit -f`. The kernel would send SIGXFSZ
    /// instead.
    pub fn check_file_size(len: usize) -> io::Result<()> {
        match getrlimit(Resource::Fsize).current {
            Some(most) if most < len as u64 => Err(io::Error::other("`ulimit -f` is too low")),
            _ => Ok(()),
        }
    }

    /// Maps all of `file`, which must have exactly `len` bytes.
    pub fn shared(file: impl AsFd, len: usize) -> io::Result<Self> {
        if fstat(&file)?.st_size as usize != len {
            return Err(io::Error::other("the shared memory has the wrong size"));
        }
        Self::part(file, 0, len)
    }

    /// Maps a range of `file`. The range may pass the end of the file, but a page must not be
    /// touched until the file has grown to include it.
    pub fn part(file: impl AsFd, offset: usize, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start =
            unsafe { mmap(null_mut(), len, ACCESS, MapFlags::SHARED, file, offset as u64) }?;
        Ok(Self::new(start.cast(), len))
    }

    pub fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start = unsafe { mmap_anonymous(null_mut(), len, ACCESS, MapFlags::PRIVATE) }?;
        Ok(Self::new(start.cast(), len))
    }

    /// Keeps the values, but keeps later writes from reaching `file` and the other processes.
    ///
    /// # Safety
    ///
    /// This must be a shared mapping of `file` at `offset`.
    pub unsafe fn make_copy_on_write(&self, file: impl AsFd, offset: usize) -> io::Result<()> {
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: this replaces only our own range, in one step, with pages that hold the same values.
        unsafe { mmap(self.start.as_ptr().cast(), self.len, ACCESS, flags, file, offset as u64) }?;
        Ok(())
    }

    fn new(start: *mut u8, len: usize) -> Self {
        Self { start: NonNull::new(start).expect("the kernel maps nothing at address zero"), len }
    }

    /// Returns a pointer to `len` bytes at `offset`, which must lie within the mapping.
    pub fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the assertion shows that `offset` is within the mapping.
        unsafe { self.start.add(offset) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and whatever points into it keeps it alive.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
