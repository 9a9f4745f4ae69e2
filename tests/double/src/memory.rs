//! Device memory. Every access is checked at the moment when a stream makes it, so a use after a free
//! is caught.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use crate::controls::{get, require, violation};

pub const POISON: u8 = 0xa5;
/// This many bytes follow each allocation. They reveal a write past its end.
const GUARD: usize = 256;
/// This many freed allocations are kept, so that their addresses do not become valid again at once.
const QUARANTINE: usize = 64;

/// Each allocation's length and device.
static LIVE: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());
static FREED: Mutex<VecDeque<(usize, usize)>> = Mutex::new(VecDeque::new());

fn layout(len: usize) -> Layout {
    Layout::from_size_align(len + GUARD, 256).unwrap()
}

pub fn allocate(len: usize, device: usize) -> usize {
    if len == 0 {
        return 0;
    }
    let start = unsafe { alloc(layout(len)) };
    unsafe { start.write_bytes(POISON, len + GUARD) };
    LIVE.lock().unwrap().insert(start as usize, (len, device));
    start as usize
}

pub fn free(address: usize) {
    if address == 0 {
        return;
    }
    let block = LIVE.lock().unwrap().remove(&address);
    let (len, _) = block.unwrap_or_else(|| violation("memory is freed that is not allocated"));
    let bytes = unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len + GUARD) };
    require(bytes[len..].iter().all(|&byte| byte == POISON), "a write has run past an allocation");
    bytes.fill(POISON);
    let mut freed = FREED.lock().unwrap();
    freed.push_back((address, len));
    while freed.len() > QUARANTINE || freed.iter().map(|(_, len)| len).sum::<usize>() > 32 << 20 {
        let (address, len) = freed.pop_front().unwrap();
        unsafe { dealloc(address as *mut u8, layout(len)) };
    }
}

pub fn access(address: usize, len: usize, device: usize) -> &'static mut [u8] {
    if len == 0 {
        return &mut [];
    }
    let block =
        LIVE.lock().unwrap().range(..=address).next_back().map(|(&start, &block)| (start, block));
    match block {
        Some((start, (size, owner))) if address + len <= start + size => {
            require(owner == device, "memory of another device is used");
            unsafe { std::slice::from_raw_parts_mut(address as *mut u8, len) }
        }
        _ if get("host tensors") != 0 => unsafe {
            std::slice::from_raw_parts_mut(address as *mut u8, len)
        },
        _ => violation("memory is used that is not allocated, or has been freed"),
    }
}
