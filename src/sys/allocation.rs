//! Allocates memory that is about to be overwritten in full, at the least cost.
#![allow(unsafe_code)]

use bytemuck::Pod;
use rustix::mm::{Advice, madvise};

const HUGE_PAGE: usize = 2 << 20;
/// From this size on, malloc usually maps new memory for each block, whose every page then faults.
const LARGE_BYTES: usize = 4 * HUGE_PAGE;

/// Returns `len` elements with arbitrary values, or `None` if there is not enough memory.
pub(crate) fn unfilled_vec<T: Pod>(len: usize) -> Option<Vec<T>> {
    let mut elements = Vec::<T>::new();
    elements.try_reserve_exact(len).ok()?;
    let start = elements.as_mut_ptr().cast::<u8>();
    let bytes = len * size_of::<T>();
    if bytes >= LARGE_BYTES {
        let skipped = start.align_offset(HUGE_PAGE);
        let whole = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies within the allocation, and this advice changes no value. A kernel with no
        // huge pages refuses it, which is harmless.
        let _ = unsafe { madvise(start.add(skipped).cast(), whole, Advice::LinuxHugepage) };
    }
    // SAFETY: the assembly is only a comment, but the compiler must assume that it has written to all of
    // the allocation. So the elements count as initialised, and any bytes are a valid `T`.
    unsafe {
        std::arch::asm!("/* {} */", in(reg) start, options(nostack, preserves_flags));
        elements.set_len(len);
    }
    Some(elements)
}
