//! How callers and the background thread reach the event loop: they submit commands, notify the
//! engine, and wait for results. [`ProgressLock`] has the rules for which thread runs the loop.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use proto::{Descriptor, Key, LeaveCause, Rank, RankArgs};
use sync::ProgressLock;

use super::command::Command;
use super::detached::Detached;
use super::event_loop::{EventLoop, SharedState};
use super::inbox::{Inbox, is_in_callback};
use super::unreported::Unreported;
use super::{Charge, Completion, DeviceLaunch, Operation, SetState, UnnegotiatedCall};
use crate::error::{Error, Result, error};
use crate::sys::fork::ForkGuard;

pub(crate) struct Driver {
    pub(super) shared: Arc<SharedState>,
    fork_guard: ForkGuard,
    event_loop: ProgressLock<EventLoop>,
    tick: Duration,
}

impl Driver {
    pub(super) fn new(event_loop: EventLoop, shared: Arc<SharedState>, tick: Duration) -> Self {
        Self {
            shared,
            fork_guard: ForkGuard::here(),
            event_loop: ProgressLock::new(event_loop),
            tick,
        }
    }

    /// Fails in a forked child. The child has a copy of the engine but not its thread, and any of the
    /// engine's locks may be held forever, so the child must not touch the engine.
    pub fn check_process(&self) -> Result<()> {
        if !self.fork_guard.is_in_child() {
            return Ok(());
        }
        Err(error!(
            Closed,
            "this process is a forked child, such as a data loader, and cannot use its parent's communicator"
        ))
    }

    /// Puts an operation into the inbox. The caller must then [`wait`](Self::wait) if it has said that it
    /// `will_wait`, and else [`notify`](Self::notify) the engine. After an error, the engine holds nothing
    /// of the operation.
    #[inline]
    pub fn submit(
        &self,
        set: &SetState,
        descriptor: &Arc<Descriptor>,
        args: &mut RankArgs,
        operation: Operation,
        will_wait: bool,
    ) -> Result<()> {
        self.check_process()?;
        self.shared.inbox.submit(set, descriptor, args, operation, will_wait)
    }

    /// Tries to run a call on the unnegotiated path, and returns whether it has. That never waits
    /// for long. If it has not, the caller must submit the call.
    pub fn run_unnegotiated(&self, set: &SetState, call: &mut UnnegotiatedCall<'_>) -> bool {
        self.event_loop.try_visit(|event_loop| event_loop.run_unnegotiated(set, call)) == Some(true)
    }

    /// Makes sure that some thread looks at the inbox, if that has commands.
    #[inline]
    pub fn notify(&self) {
        if self.shared.inbox.has_commands() {
            self.send(|_| ());
        }
    }

    /// Says that the program wants a result of `rank`, although it may not wait for that here. The calls
    /// that the rank holds then start.
    #[inline]
    pub fn end_bursts(&self, rank: Rank) {
        if !self.fork_guard.is_in_child() && self.shared.inbox.end_bursts(rank) {
            self.notify();
        }
    }

    /// Must be called before a wait for the launch of an operation that ends only with that launch. It
    /// launches the operation from this thread, if that need not wait for its decision.
    pub fn launch_ahead(&self, rank: Rank, launch: &DeviceLaunch) {
        let Some(devices) = self.shared.devices.as_ref().filter(|_| !self.fork_guard.is_in_child())
        else {
            return;
        };
        let announce = |key: &Key| self.shared.inbox.push(Command::LaunchedAhead(key.clone()));
        devices.launch_ahead(rank, launch, &announce);
        if self.shared.stats.len() > 1 {
            // Another rank's thread may be asleep in the engine, waiting for the same launch.
            self.shared.notifier.notify(true);
        }
    }

    pub fn leave(&self, set: &SetState) {
        let cause = if std::thread::panicking() { LeaveCause::Panic } else { LeaveCause::Close };
        self.leave_because(set, cause);
    }

    pub fn leave_because(&self, set: &SetState, cause: LeaveCause) {
        self.send(|inbox| inbox.leave(set, cause));
    }

    /// Lets `push` put a command into the inbox, and notifies the engine. A forked child does nothing.
    pub(super) fn send(&self, push: impl FnOnce(&Inbox)) {
        if !self.fork_guard.is_in_child() {
            push(&self.shared.inbox);
            self.shared.notifier.notify(true);
        }
    }

    /// Returns when the traces of all members are in the timeline, or when the engine has ended.
    pub(super) fn stop_recording(&self) {
        let stopped = Completion::new(());
        self.send(|inbox| inbox.record(Some(stopped.clone())));
        // An engine that has ended takes no more commands, and would never complete `stopped`.
        while !self.is_over(&stopped) && !self.event_loop.has_ended() {
            self.drive(&stopped, Instant::now().checked_add(self.tick));
        }
    }

    /// Why the job has failed, if it has.
    pub fn failure(&self) -> Option<Error> {
        self.check_process().err().or_else(|| self.shared.inbox.failure())
    }

    /// Whether this member's first failure was caused by another rank.
    pub fn has_failed_by_peer(&self) -> bool {
        self.shared.inbox.failure_origin.is_peer()
    }

    /// The job's failure, if it is that the other ranks have given up waiting for this member's.
    pub fn hang(&self) -> Option<&Error> {
        self.shared.inbox.failure_origin.hang.get()
    }

    pub fn unreported(&self) -> &Arc<Unreported> {
        &self.shared.inbox.unreported
    }

    fn detached(&self, rank: Rank) -> &Arc<Detached> {
        let all = &self.shared.detached;
        &all[rank - all[0].0].1
    }

    /// Counts an operation as detached. `None` in a forked child.
    pub fn charge(&self, rank: Rank, bytes: usize) -> Option<Charge> {
        self.check_process().ok().map(|()| self.detached(rank).charge(bytes))
    }

    /// Counts the operation as detached until it ends. If its `error_matters`, that is kept for `close`.
    pub fn detach<P>(
        &self,
        rank: Rank,
        completion: &Completion<P>,
        bytes: usize,
        error_matters: bool,
    ) {
        let Some(charge) = self.charge(rank, bytes) else { return };
        let unreported = error_matters.then(|| self.unreported().clone());
        completion.detach(move |result| {
            drop(charge);
            if let (Some(unreported), Err(error)) = (unreported, result) {
                unreported.record("a call that nobody has waited for has failed", error);
            }
        });
    }

    /// Whether an asynchronous call may return without waiting for detached operations to end.
    pub fn has_room(&self, rank: Rank) -> bool {
        !self.detached(rank).is_full() || is_in_callback() || self.failure().is_some()
    }

    /// Returns when there [is room](Self::has_room) or has just been, or when the deadline has passed.
    pub fn wait_for_room(&self, rank: Rank, deadline: Option<Instant>) {
        if !self.has_room(rank)
            && let Some(room) = self.detached(rank).room()
        {
            self.wait(rank, &room, deadline);
        }
    }

    /// Whether there is nothing to wait for. In a forked child, the completion's lock must not be taken.
    pub fn is_over<P: ?Sized>(&self, completion: &Completion<P>) -> bool {
        completion.is_done() || self.fork_guard.is_in_child()
    }

    /// Returns when the operation is done or the deadline has passed, and in a forked child at once.
    /// This never unwinds.
    #[inline]
    pub fn wait<P: ?Sized>(
        &self,
        rank: Rank,
        completion: &Completion<P>,
        deadline: Option<Instant>,
    ) {
        // Even a wait that has nothing to wait for ends a burst, or timing would decide where bursts end.
        if self.is_over(completion) || deadline.is_some() && is_in_callback() {
            return self.end_bursts(rank);
        }
        self.shared.inbox.end_bursts(rank);
        self.drive(completion, deadline);
    }

    fn drive<P: ?Sized>(&self, completion: &Completion<P>, deadline: Option<Instant>) {
        completion.waiters.fetch_add(1, Relaxed);
        if !self.event_loop.drive_as_caller(|| completion.is_done(), deadline) {
            self.notify();
            completion.park(deadline);
        }
        completion.waiters.fetch_sub(1, Relaxed);
    }

    /// The body of the background thread. It returns when the engine has ended.
    pub(super) fn run_in_background(&self, rank: usize) {
        let mut has_news = true;
        while let Ok(until_tick) = self.event_loop.drive_in_background(has_news) {
            let woken = self.shared.background_poller.wait(until_tick.unwrap_or(self.tick));
            has_news = woken.unwrap_or_else(|why| {
                let cause = error!(System, "rank {rank} cannot wait for its sockets: {why}");
                self.send(|inbox| inbox.abort(cause));
                true
            });
        }
    }
}
