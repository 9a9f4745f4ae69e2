//! Pins how often a repeated call allocates. Allocations are a large part of a small call's time, and
//! unlike that time they can be counted exactly. If a change lowers a count, lower it here too.
//!
//! The allocator counts for the whole process, because any thread may run the engine. So this file is
//! a program of its own, and has only one test.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, LazyLock};

use ringfuse::{Communicator, Config, ReduceOp, Result, Transport, UNNAMED};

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

/// The allocations of all ranks together when each makes `call` once. This is the lower quartile of
/// many calls, because the first ones fill caches, and the engine's tick falls into a few others.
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
        Result::<_>::Ok(counts[CALLS / 4])
    };
    let job = move || Config::new().transport(transport).launch(ranks, body);
    support::within_deadline(job).unwrap()[0]
}

fn asynchronous(comm: &Communicator) -> Result<()> {
    comm.allreduce_async("gradient", [1.0_f32; 256], ReduceOp::Sum).wait()?;
    Ok(())
}

fn blocking(comm: &Communicator) -> Result<()> {
    comm.allreduce("loss", &mut [1.0_f32; 4096], ReduceOp::Sum)
}

fn unnamed_of_several_shapes(comm: &Communicator) -> Result<()> {
    (1..20).try_for_each(|length| comm.broadcast(UNNAMED, &mut [0; 20][..length], 0))?;
    comm.barrier()
}

/// So many calls of 4 bytes, of which every other one has a name.
fn step<const COUNT: usize>(comm: &Communicator) -> Result<()> {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
        (0..1000).map(|it| if it % 2 == 0 { it.to_string() } else { UNNAMED.into() }).collect()
    });
    let start = |index: usize| comm.allreduce_async(&NAMES[index], [1.0_f32], ReduceOp::Sum);
    std::array::from_fn::<_, COUNT, _>(start).into_iter().try_for_each(|it| it.wait().map(drop))
}

#[test]
fn a_repeated_call_allocates_nothing_and_a_bucket_a_few_times() {
    let counts = [
        ("asynchronous, one rank", allocations(1, Transport::Shm, asynchronous), 0),
        ("asynchronous, two ranks", allocations(2, Transport::Shm, asynchronous), 0),
        ("blocking, one rank", allocations(1, Transport::Shm, blocking), 0),
        ("blocking, two ranks", allocations(2, Transport::Shm, blocking), 0),
        ("unnamed, one rank", allocations(1, Transport::Shm, unnamed_of_several_shapes), 0),
        ("a step of 100 calls", allocations(2, Transport::Shm, step::<100>), 4),
        ("a step of 1,000 calls", allocations(2, Transport::Shm, step::<1000>), 4),
    ];
    let found = counts.map(|(case, found, _)| (case, found));
    let pinned = counts.map(|(case, _, pinned)| (case, pinned));
    assert_eq!(found, pinned);
}
