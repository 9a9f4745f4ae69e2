//! Who drives the core, and how they wait.
//!
//! The driver's seat is a lock. The background thread takes it when the doorbell, a socket or a
//! tick wakes it. A caller that must wait takes it over, so that a blocking call costs no thread
//! switch; any further callers sleep until their results are in.
//!
//! Whoever leaves the seat empty either arms the doorbell and then finds nothing to do, or rings
//! it. So news never waits for a driver.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;

use super::core::Ended;
use super::inbox::Inbox;
use super::patience::Patience;
use super::witness::Witness;
use super::{Accounts, Completion, Core, Operation, Scope};
use crate::backend::gpu::Gpus;
use crate::bootstrap::Wiring;
use crate::config::Settings;
use crate::error::{Error, Result, error};
use crate::linux::Watch;
use crate::linux::fork::Birthplace;
use crate::protocol::{Policy, Request};
use crate::report::Launcher;
use crate::transport::{Bell, Rest};

thread_local! {
    static QUIET: Cell<*const Driver> = const { Cell::new(std::ptr::null()) };
}

pub(crate) struct Driver {
    inbox: Inbox,
    birthplace: Birthplace,
    /// Empty once the core has ended, which closes its links.
    seat: CachePadded<Mutex<Option<Box<Core>>>>,
    /// A caller has the seat or is about to take it, and answers for the doorbell.
    claimed: AtomicBool,
    bell: Bell,
    watch: Watch,
    tick: Duration,
    spans_hosts: bool,
    caller: Patience,
    background: Patience,
}

impl Driver {
    pub(super) fn new(
        wiring: Wiring,
        gpus: Arc<Gpus>,
        accounts: &Accounts,
        settings: &Settings,
    ) -> io::Result<Self> {
        let &Settings { fusion_threshold, peer_timeout, stall_warning, stall_timeout, .. } =
            settings;
        let policy = Policy { fusion_threshold, peer_timeout, stall_warning, stall_timeout };
        let [caller, background] = Patience::of_caller_and_background(wiring.cores_per_rank);
        Ok(Self {
            inbox: Inbox::new(Witness::new(Launcher::of(settings))),
            birthplace: Birthplace::here(),
            claimed: AtomicBool::new(false),
            bell: wiring.bell.clone(),
            watch: Watch::new(wiring.poller.clone())?,
            tick: policy.tick(),
            spans_hosts: wiring.spans_hosts,
            caller,
            background,
            seat: Mutex::new(Some(Box::new(Core::new(wiring, gpus, accounts, policy)))).into(),
        })
    }

    /// A forked child has a copy of the engine but not its thread, and must leave both alone.
    pub fn check_process(&self) -> Result<()> {
        if !self.birthplace.is_in_child() {
            return Ok(());
        }
        Err(error!(
            Closed,
            "this process is a forked child, such as a data loader, and cannot use its parent's communicator"
        ))
    }

    /// Hands over an operation, which must be followed by [`nudge`](Self::nudge) or
    /// [`wait`](Self::wait). After an error the engine holds nothing of it.
    pub fn submit(&self, scope: &Scope, request: Request, operation: Operation) -> Result<()> {
        self.check_process()?;
        self.inbox.submit(scope, request, operation)
    }

    /// Makes sure that someone looks at the inbox.
    pub fn nudge(&self) {
        if !self.birthplace.is_in_child() && !std::ptr::eq(QUIET.get(), self) {
            self.bell.ring(true);
        }
    }

    /// Runs `submit` without nudges from this thread. The caller must then wait, or nudge.
    pub fn quietly<T>(&self, submit: impl FnOnce() -> T) -> T {
        let outer = QUIET.replace(self);
        let result = catch_unwind(AssertUnwindSafe(submit));
        QUIET.set(outer);
        result.unwrap_or_else(|panic| {
            self.nudge();
            resume_unwind(panic)
        })
    }

    pub fn leave(&self, scope: &Scope) {
        if !self.birthplace.is_in_child() {
            self.inbox.leave(scope);
            self.nudge();
        }
    }

    pub(super) fn abort(&self, cause: Error) {
        if !self.birthplace.is_in_child() {
            self.inbox.abort(cause);
            self.nudge();
        }
    }

    pub(super) fn supersede(&self, cause: Error) {
        self.inbox.supersede(cause);
        self.nudge();
    }

    pub(super) fn start_recording(&self) {
        self.inbox.record(None);
        self.nudge();
    }

    /// Returns when all members' traces are in the timeline, or the engine has ended.
    pub(super) fn stop_recording(&self) {
        let stopped = Completion::new(());
        self.inbox.record(Some(stopped.clone()));
        self.nudge();
        // An engine that has ended takes no more commands.
        while !stopped.is_done() && self.seat.try_lock().is_none_or(|seat| seat.is_some()) {
            self.wait(&stopped, Instant::now().checked_add(self.tick));
        }
    }

    pub fn failure(&self) -> Option<Error> {
        self.check_process().err().or_else(|| self.inbox.failure())
    }

    /// Whether another rank has failed this one, or one of its operations.
    pub fn has_blamed_peer(&self) -> bool {
        self.inbox.witness.is_victim()
    }

    /// Returns when the operation is done or the deadline has passed. It never unwinds.
    pub fn wait<P: ?Sized>(&self, completion: &Completion<P>, deadline: Option<Instant>) {
        if completion.is_done() {
            return;
        } else if let Err(why) = self.check_process() {
            return completion.complete(Err(why));
        }
        completion.waiters.fetch_add(1, Relaxed);
        self.drive_or_park(completion, deadline);
        completion.waiters.fetch_sub(1, Relaxed);
    }

    fn drive_or_park<P: ?Sized>(&self, completion: &Completion<P>, deadline: Option<Instant>) {
        if self.claimed.swap(true, AcqRel) {
            self.bell.ring(true);
            return completion.park(deadline);
        }
        let mut seat = self.seat.lock();
        let is_over =
            || completion.is_done() || deadline.is_some_and(|deadline| Instant::now() >= deadline);
        if seat.as_mut().is_some_and(|core| self.drive_as_caller(core, is_over, deadline).is_err())
        {
            *seat = None;
            self.bell.wake();
        }
        // Before the lock is released: the background thread, if it is next, must not take the
        // claim of a caller who has already left for that of one who is coming.
        self.claimed.store(false, Release);
    }

    fn drive_as_caller(
        &self,
        core: &mut Core,
        is_over: impl Fn() -> bool,
        deadline: Option<Instant>,
    ) -> Result<(), Ended> {
        // Every TCP segment would wake the background thread, only for it to find the seat taken.
        let mut muted = self.spans_hosts && self.watch.mute(true).is_ok();
        if self.bell.doorbell().is_armed(Rest::Waiting) {
            self.bell.doorbell().disarm();
        }
        self.caller.take_place(&self.bell);
        let mut drive = || {
            let mut last_moved = None;
            // One turn even if the time is up, or polling would only keep others from the seat.
            let mut is_first = true;
            while std::mem::take(&mut is_first) || !is_over() {
                if core.turn(&self.inbox)? {
                    last_moved = None;
                } else if !self.caller.pause(core.now() - *last_moved.get_or_insert(core.now())) {
                    muted = muted || self.watch.mute(true).is_ok();
                    if self.may_sleep(core, Rest::Waiting)? {
                        let left = deadline.map_or(Duration::MAX, |deadline| {
                            deadline.saturating_duration_since(Instant::now())
                        });
                        core.poll_sockets(left.min(core.until_tick()));
                    }
                    self.bell.doorbell().disarm();
                    self.caller.take_place(&self.bell);
                }
            }
            self.vacate(core)
        };
        let result = drive();
        if muted && let Err(why) = self.watch.mute(false) {
            core.break_down(&why);
        }
        result
    }

    /// Arms the doorbell and looks for news once more. That look may swallow the wake-up of a ring
    /// which brought nothing of use yet, so the doorbell must still be armed afterwards.
    fn may_sleep(&self, core: &mut Core, rest: Rest) -> Result<bool, Ended> {
        self.bell.doorbell().arm(rest);
        Ok(!core.turn(&self.inbox)? && self.bell.doorbell().is_armed(rest))
    }

    /// Leaves the engine at rest, or else to the background thread.
    fn vacate(&self, core: &mut Core) -> Result<(), Ended> {
        let doorbell = self.bell.doorbell();
        // The usual end of a short blocking call: the doorbell was never disarmed, so nothing
        // urgent has come, and nothing else matters to an idle engine.
        if core.rest() == Rest::Idle && doorbell.is_armed(Rest::Idle) {
            return Ok(());
        }
        // A turn here often finds no more than a peer's next request, which is not worth a wake-up.
        for _ in 0..3 {
            if core.is_moving_data() {
                break;
            }
            if self.may_sleep(core, core.rest())? {
                return Ok(());
            }
        }
        doorbell.disarm();
        self.bell.wake();
        Ok(())
    }

    /// The background thread. It returns when the core has ended.
    pub(super) fn run_in_background(&self) {
        let mut woken = Ok(true);
        loop {
            // After a mere tick, a taken seat means that a caller is seeing to everything.
            let seat = if matches!(woken, Ok(false)) {
                self.seat.try_lock()
            } else {
                Some(self.seat.lock())
            };
            let mut nap = self.tick;
            if let Some(mut seat) = seat {
                let Some(core) = seat.as_mut() else { return };
                if let Err(why) = &woken {
                    core.break_down(why);
                }
                if self.drive_in_background(core).is_err() {
                    *seat = None;
                    return;
                }
                nap = core.until_tick();
            }
            woken = self.watch.wait(nap);
        }
    }

    fn drive_in_background(&self, core: &mut Core) -> Result<(), Ended> {
        let doorbell = self.bell.doorbell();
        doorbell.disarm();
        core.poll_sockets(Duration::ZERO);
        let mut last_moved = None;
        while !self.claimed.load(Acquire) {
            if core.turn(&self.inbox)? {
                last_moved = None;
            } else if core.rest() == Rest::Idle
                || !self.background.pause(core.now() - *last_moved.get_or_insert(core.now()))
            {
                if self.may_sleep(core, core.rest())? {
                    break;
                }
                doorbell.disarm();
            }
        }
        Ok(())
    }
}
