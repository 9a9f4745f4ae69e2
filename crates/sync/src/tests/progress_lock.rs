//! The real [`ProgressLock`], driving an engine whose operations have no data. An operation is done
//! once its caller has submitted it and a peer has decided it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use loom::sync::Condvar;
use loom::thread::{self, JoinHandle};

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicBool, AtomicU32};
use super::{Mutex, model};
use crate::{Driven, Ended, ProgressLock, Role, SleepFlag, SleepState};

/// Each operation is one bit in the sets below.
const FIRST: u32 = 1;
const SECOND: u32 = 2;

/// What threads block on: the wake-up socket, and the results.
#[derive(Default)]
struct Blocking {
    has_wake_up: bool,
    /// Whether the background thread sleeps through wake-ups.
    is_suspended: bool,
    done: u32,
}

struct Shared {
    flag: AtomicU32,
    submitted: AtomicU32,
    decided: AtomicU32,
    done: AtomicU32,
    is_aborted: AtomicBool,
    blocking: Mutex<Blocking>,
    changed: Condvar,
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut Blocking)) {
        change(&mut self.blocking.lock());
        self.changed.notify_all();
    }

    fn block_until(&self, is_over: impl Fn(&Blocking) -> bool) {
        let mut blocking = self.blocking.lock();
        while !is_over(&blocking) {
            blocking = self.changed.wait(blocking).unwrap();
        }
    }

    fn notify(&self, is_urgent: bool) {
        if SleepFlag(&self.flag).must_wake(is_urgent) {
            self.change(|blocking| blocking.has_wake_up = true);
        }
    }

    /// A decision is not urgent news, since an idle engine cannot be waiting for it.
    fn decide(&self, operation: u32) {
        self.decided.fetch_or(operation, Relaxed);
        self.notify(false);
    }

    fn abort(&self) {
        self.is_aborted.store(true, Relaxed);
        self.notify(true);
    }
}

struct Engine {
    shared: Arc<Shared>,
    taken: u32,
    done: u32,
    /// An engine with TCP links reads its sockets in every pass, which can consume a wake-up.
    spans_hosts: bool,
}

impl Engine {
    fn drain_socket(&self) {
        self.shared.blocking.lock().has_wake_up = false;
    }

    fn finish(&mut self, done: u32) {
        self.done = done;
        self.shared.done.store(done, Release);
        self.shared.change(|blocking| blocking.done = done);
    }
}

impl Driven for Engine {
    fn progress(&mut self) -> Result<bool, Ended> {
        if self.spans_hosts {
            self.drain_socket();
        }
        if self.shared.is_aborted.load(Relaxed) {
            self.finish(FIRST | SECOND);
            return Err(Ended);
        }
        let before = (self.taken, self.done);
        self.taken = self.shared.submitted.load(Relaxed);
        let done = self.taken & self.shared.decided.load(Relaxed);
        if done != self.done {
            self.finish(done);
        }
        Ok(before != (self.taken, self.done))
    }

    fn sleep_flag(&self) -> SleepFlag<'_> {
        SleepFlag(&self.shared.flag)
    }

    fn sleep_state(&self) -> SleepState {
        if self.taken == self.done { SleepState::Idle } else { SleepState::Waiting }
    }

    fn is_moving_data(&self) -> bool {
        // This makes a caller that leaves with only the first operation pending wake the background.
        self.spans_hosts && self.taken & !self.done == FIRST
    }

    fn until_tick(&self) -> Duration {
        Duration::MAX
    }

    fn begin(&mut self, role: Role) {
        if role == Role::Background {
            self.drain_socket();
        }
    }

    fn back_off(&mut self, role: Role) -> bool {
        if role == Role::Caller {
            self.shared.blocking.lock().is_suspended = true;
        }
        false
    }

    fn sleep(&mut self, _: Option<Instant>) {
        self.shared.block_until(|blocking| blocking.has_wake_up);
        self.drain_socket();
    }

    fn end(&mut self) {
        self.shared.change(|blocking| blocking.is_suspended = false);
    }

    fn wake(&self) {
        self.shared.change(|blocking| blocking.has_wake_up = true);
    }
}

#[derive(Clone)]
struct Member(Arc<Shared>, Arc<ProgressLock<Engine>>);

impl Member {
    /// Also returns the background thread.
    fn start(spans_hosts: bool) -> (Self, JoinHandle<()>) {
        let [flag, submitted, decided, done] = [0; 4].map(AtomicU32::new);
        let (is_aborted, changed) = (AtomicBool::new(false), Condvar::new());
        let blocking = Mutex::new(Blocking::default());
        let shared =
            Arc::new(Shared { flag, submitted, decided, done, is_aborted, blocking, changed });
        let engine = Engine { shared: shared.clone(), taken: 0, done: 0, spans_hosts };
        let member = Self(shared, Arc::new(ProgressLock::new(engine)));
        let background = member.spawn(|Self(shared, lock)| {
            while lock.drive_in_background(true).is_ok() {
                shared.block_until(|blocking| blocking.has_wake_up && !blocking.is_suspended);
            }
        });
        (member, background)
    }

    fn spawn(&self, body: impl FnOnce(Self) + Send + 'static) -> JoinHandle<()> {
        let member = self.clone();
        thread::spawn(move || body(member))
    }

    fn call_async(&self, operation: u32) {
        self.0.submitted.fetch_or(operation, Relaxed);
        self.0.notify(true);
    }

    fn call_blocking(&self, operation: u32) {
        let Self(shared, lock) = self;
        shared.submitted.fetch_or(operation, Relaxed);
        let is_done = || shared.done.load(Acquire) & operation != 0;
        if !lock.drive_as_caller(is_done, None) {
            shared.notify(true);
            self.await_result(operation);
        }
        assert!(is_done());
    }

    /// Waits without driving the engine, as an awaited future does.
    fn await_result(&self, operation: u32) {
        self.0.block_until(|blocking| blocking.done & operation != 0);
    }

    fn stop(self, threads: [JoinHandle<()>; 2]) {
        self.0.abort();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert!(self.1.has_ended());
    }
}

fn on_one_host_and_on_several(test: fn(Member, JoinHandle<()>)) {
    for spans_hosts in [false, true] {
        model(2, move || {
            let (member, background) = Member::start(spans_hosts);
            test(member, background);
        });
    }
}

#[test]
fn an_operation_that_is_pending_when_a_caller_leaves_is_finished_in_the_background() {
    on_one_host_and_on_several(|member, background| {
        let peer =
            member.spawn(|member| [SECOND, FIRST].into_iter().for_each(|it| member.0.decide(it)));
        member.call_async(FIRST);
        member.call_blocking(SECOND);
        member.await_result(FIRST);
        member.stop([peer, background]);
    });
}

#[test]
fn an_operation_submitted_after_a_blocking_call_wakes_the_background_thread() {
    on_one_host_and_on_several(|member, background| {
        let peer =
            member.spawn(|member| [FIRST, SECOND].into_iter().for_each(|it| member.0.decide(it)));
        member.call_blocking(FIRST);
        member.call_async(SECOND);
        member.await_result(SECOND);
        member.stop([peer, background]);
    });
}

#[test]
fn a_second_caller_gets_its_result_whichever_caller_drives() {
    on_one_host_and_on_several(|member, background| {
        member.0.decide(SECOND);
        let other = member.spawn(|member| {
            member.call_blocking(SECOND);
            member.0.decide(FIRST);
        });
        member.call_blocking(FIRST);
        member.await_result(SECOND);
        member.stop([other, background]);
    });
}

#[test]
fn a_caller_that_leaves_hands_a_sleeping_caller_over_to_the_background_thread() {
    on_one_host_and_on_several(|member, background| {
        member.0.decide(SECOND);
        let other = member.spawn(|member| member.call_blocking(FIRST));
        member.call_blocking(SECOND);
        member.0.decide(FIRST);
        member.await_result(FIRST);
        member.stop([other, background]);
    });
}

#[test]
fn the_background_thread_exits_when_the_engine_ends_under_a_caller() {
    on_one_host_and_on_several(|member, background| {
        let peer = member.spawn(|member| member.0.abort());
        member.call_blocking(FIRST);
        [peer, background].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
