//! Pins how often a repeated call allocates. Allocations are a large part of a small call's time, and
//! unlike that time they can be counted exactly. If a change lowers a count, lower it here too.
//!
//! The allocator counts for the whole process, because any thread may run the engine. So this file is
//! a program of its own, and has only one test.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use ringfuse::{Communicator, Config, ReduceOp, Result, Transport};

const CALLS: usize = 201;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does all the work. The trait's other methods call these two.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        // SAFETY: the caller has promised what `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the memory came from `System`, with this layout.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// The allocations of all ranks together when each makes `call` once. This is the median of many
/// calls, because the first one fills caches, and the engine's tick falls into a few others.
fn allocations(ranks: usize, transport: Transport, call: fn(&Communicator) -> Result<()>) -> usize {
    let barrier = Barrier::new(ranks);
    let body = move |comm: Communicator| {
        let mut counts = [0; CALLS];
        for count in &mut counts {
            let before = ALLOCATIONS.load(SeqCst);
            barrier.wait();
            call(&comm)?;
            barrier.wait();
            *count = ALLOCATIONS.load(SeqCst) - before;
            barrier.wait();
        }
        counts.sort_unstable();
        Result::<_>::Ok(counts[CALLS / 2])
    };
    let job = move || Config::new().transport(transport).launch(ranks, body);
    support::within_deadline(job).unwrap()[0]
}

fn asynchronous(comm: &Communicator) -> Result<()> {
    comm.allreduce_async("gradient", [1.0_f32; 256], ReduceOp::Sum).wait()?;
    Ok(())
}

fn blocking(comm: &Communicator) -> Result<()> {
    comm.allreduce("loss", &mut [1.0_f32; 256], ReduceOp::Sum)
}

#[test]
fn a_repeated_allreduce_allocates_a_fixed_number_of_times() {
    let counts = [
        ("asynchronous, one rank", allocations(1, Transport::Shm, asynchronous), 3),
        ("asynchronous, two ranks", allocations(2, Transport::Shm, asynchronous), 7),
        ("blocking, one rank", allocations(1, Transport::Shm, blocking), 1),
        // Through shared memory, the ranks' timing would decide whether the call is negotiated.
        ("blocking, two ranks", allocations(2, Transport::Tcp, blocking), 17),
    ];
    let found = counts.map(|(case, found, _)| (case, found));
    let pinned = counts.map(|(case, _, pinned)| (case, pinned));
    assert_eq!(found, pinned);
}
