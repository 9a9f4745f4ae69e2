//! How the thread that holds the progress lock runs the event loop, and how that thread waits and sleeps.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use sync::{Driven, Ended, Role, SleepFlag, SleepState};

use super::EventLoop;
use crate::error::error;

impl Driven for EventLoop {
    /// This never unwinds, because a blocking caller must not return while its buffer is in use.
    fn progress(&mut self) -> Result<bool, Ended> {
        let moved = catch_unwind(AssertUnwindSafe(|| self.pass())).unwrap_or_else(|_| {
            let cause = error!(System, "the engine of rank {} panicked", self.first_rank);
            let _ = catch_unwind(AssertUnwindSafe(|| {
                self.node.abort(cause.0.clone());
                self.transmit()
            }));
            Err(self.fail(&cause))
        })?;
        if moved {
            self.backoff.reset();
        }
        Ok(moved)
    }

    fn sleep_flag(&self) -> SleepFlag<'_> {
        self.shared.notifier.sleep_flag()
    }

    fn sleep_state(&self) -> SleepState {
        let is_closing = self.active_ranks.is_empty();
        let expects_news = is_closing
            || self.shared.inbox.has_commands()
            || self.recorder.is_draining()
            || self.node.is_holding_decisions();
        if self.is_idle() && self.is_flushed() && !expects_news {
            SleepState::Idle
        } else {
            SleepState::Waiting
        }
    }

    fn is_moving_data(&self) -> bool {
        self.host_backlog() > 0
    }

    fn until_tick(&self) -> Duration {
        let until_dial = self.network.as_ref().map_or(Duration::MAX, |it| it.longest_sleep());
        self.clock.until_tick().min(until_dial)
    }

    fn begin(&mut self, role: Role) {
        self.backoff.reset();
        if role == Role::Background {
            return self.poll_sockets(Duration::ZERO);
        }
        self.is_caller_driving = true;
        // Every TCP segment is news. On one host, no wake-up comes until this caller sleeps.
        self.must_suspend_background = self.network.is_some();
        self.backoff.avoid_busy_cpu(&self.shared.notifier);
    }

    fn back_off(&mut self, role: Role) -> bool {
        let spins_for_device = role == Role::Caller
            && self.backoff.has_spare_core()
            && self.device_status().backlog > 0;
        let keeps_polling = self.backoff.pause(role, spins_for_device, self.clock.now());
        self.set_devices_urgent(spins_for_device && keeps_polling);
        if !keeps_polling && role == Role::Caller {
            self.suspend_background();
        }
        keeps_polling
    }

    fn sleep(&mut self, deadline: Option<Instant>) {
        let left = deadline.map_or(Duration::MAX, |end| end.duration_since(Instant::now()));
        self.poll_sockets(left.min(self.until_tick()));
        self.backoff.avoid_busy_cpu(&self.shared.notifier);
    }

    fn end(&mut self) {
        self.is_caller_driving = false;
        self.set_devices_urgent(false);
        if std::mem::take(&mut self.is_background_suspended)
            && let Err(why) = self.shared.background_poller.suspend(false)
        {
            self.abort_for_poller(&why);
        }
    }

    fn wake(&self) {
        self.shared.notifier.wake();
    }
}

impl EventLoop {
    fn set_devices_urgent(&mut self, is_urgent: bool) {
        self.devices.iter_mut().for_each(|devices| devices.set_urgent(is_urgent));
    }
}
