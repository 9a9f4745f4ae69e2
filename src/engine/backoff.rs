//! What the driving thread does while it has no work: it spins, then yields, and then sleeps.

use std::time::{Duration, Instant};

use sync::Role;

use crate::sys::cpus;
use crate::transport::Notifier;

pub(super) struct Backoff {
    /// Whole cores for each rank on this machine. It is 0 if the ranks outnumber the cores.
    cores_per_rank: usize,
    /// When the driving thread last began to find no work.
    idle_since: Option<Duration>,
}

impl Backoff {
    pub fn new(cores_per_rank: usize) -> Self {
        Self { cores_per_rank, idle_since: None }
    }

    /// Says that there has been work, or that another thread has begun to drive.
    pub fn reset(&mut self) {
        self.idle_since = None;
    }

    /// Whether a second thread of the rank can spin beside its caller.
    pub fn has_spare_core(&self) -> bool {
        self.cores_per_rank > 1
    }

    /// Spins or yields once. Returns false if the thread has been idle for long enough to sleep.
    pub fn pause(&mut self, role: Role, waits_for_device: bool, now: Duration) -> bool {
        // A thread spins only if it has a core that no other thread of the job needs.
        let (yield_after_us, sleep_after_us) = match (role, self.cores_per_rank) {
            // After so long, the time that it takes to wake up no longer counts.
            (Role::Caller, _) if waits_for_device => (20, 20_000),
            (Role::Caller, 0) => (0, 200),
            (Role::Caller, _) => (20, 500),
            (Role::Background, 0 | 1) => (0, 20),
            (Role::Background, _) => (20, 100),
        };
        let idle = now - *self.idle_since.get_or_insert(now);
        if idle >= Duration::from_micros(sleep_after_us) {
            return false;
        } else if idle >= Duration::from_micros(yield_after_us) {
            std::thread::yield_now();
        } else {
            std::hint::spin_loop();
        }
        true
    }

    /// Spins or yields once. Returns false if no rank has arrived for so long that this rank should
    /// withdraw and negotiate, since only then can it sleep. `since` starts out as `None`.
    pub fn pause_in_slot_gather(&self, since: &mut Option<Instant>, ranks: usize) -> bool {
        let now = Instant::now();
        let has_own_core = self.cores_per_rank > 0;
        // If the ranks outnumber the cores, the missing rank may have to wait for all the others' turns.
        let limit = Duration::from_micros(if has_own_core { 50 } else { 100 * ranks as u64 });
        if now - *since.get_or_insert(now) > limit {
            return false;
        } else if has_own_core {
            std::hint::spin_loop();
        } else {
            std::thread::yield_now();
        }
        true
    }

    /// Moves a caller that is about to spin off a processor on which another rank's caller spins. The
    /// thread's affinity mask is the same afterwards.
    ///
    /// Linux likes to wake a thread on the processor of its waker, and takes many milliseconds to
    /// separate two threads that keep yielding to each other. Meanwhile a short call takes ten times
    /// as long.
    pub fn avoid_busy_cpu(&self, notifier: &Notifier) {
        if self.cores_per_rank == 0 {
            return;
        }
        if notifier.is_used_by_neighbour(cpus::current()) {
            cpus::move_to(|cpu| !notifier.is_used_by_neighbour(cpu));
        }
        notifier.publish_processor(cpus::current());
    }
}
