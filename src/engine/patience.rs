//! What a driver does while it has nothing to do: spin, then yield, then sleep.

use std::time::Duration;

use crate::linux::cpus;
use crate::transport::Bell;

#[derive(Clone, Copy)]
pub(super) struct Patience {
    yield_after: Duration,
    sleep_after: Duration,
}

impl Patience {
    /// A thread spins only on a core that no other thread of the job needs.
    pub fn of_caller_and_background(cores_per_rank: usize) -> [Self; 2] {
        let micros = match cores_per_rank {
            0 => [(0, 200), (0, 20)],
            1 => [(20, 500), (0, 20)],
            _ => [(20, 500), (20, 100)],
        };
        micros.map(|(yield_after, sleep_after)| Self {
            yield_after: Duration::from_micros(yield_after),
            sleep_after: Duration::from_micros(sleep_after),
        })
    }

    /// Gets a caller that is about to spin off the processor of a neighbour's caller.
    ///
    /// Linux likes to wake a thread on its waker's processor, and takes many milliseconds to part
    /// two that keep yielding to each other. Meanwhile a short call takes ten times as long.
    pub fn take_place(self, bell: &Bell) {
        if self.yield_after.is_zero() {
            return;
        }
        if bell.has_neighbour_on(cpus::current()) {
            cpus::move_to(|cpu| !bell.has_neighbour_on(cpu));
        }
        bell.show_processor(cpus::current());
    }

    /// Returns false if the driver has been `idle` long enough to sleep.
    pub fn pause(self, idle: Duration) -> bool {
        if idle < self.yield_after {
            std::hint::spin_loop();
        } else if idle < self.sleep_after {
            std::thread::yield_now();
        }
        idle < self.sleep_after
    }
}
