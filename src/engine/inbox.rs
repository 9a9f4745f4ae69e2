//! The queue through which callers hand commands to the engine. The event loop polls it without taking
//! a lock. An asynchronous call passes its planner first, which may hold it until its bucket is whole.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use proto::{Descriptor, LeaveCause, Name, Rank, RankArgs, Request, SetId, Verdict};

use super::command::Command;
use super::failure_origin::FailureOrigin;
use super::planners::Planners;
use super::unreported::Unreported;
use super::{Completion, Operation, Reply, SetState};
use crate::error::{Error, Result};

/// An empty queue keeps room for this many commands.
const KEPT_CAPACITY: usize = 4096;

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside an engine, running a waker or a destructor of the program's. Waiting
/// for the engine would then deadlock.
pub(crate) fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}

pub(crate) struct Inbox {
    /// This lock is held while a command is checked and pushed, so that no command slips in behind a
    /// join, a leave or the failure. No operation is finished under it.
    state: Mutex<State>,
    /// These mirror the state. The fences of the sleep flag order the first with the engine's sleep.
    has_commands: AtomicBool,
    has_bursts: AtomicBool,
    pub failure_origin: FailureOrigin,
    pub unreported: Arc<Unreported>,
}

struct State {
    /// Why the job failed, if it has.
    failure: Option<Error>,
    commands: VecDeque<Command>,
    planners: Planners,
}

impl State {
    #[inline]
    fn check(&self, set: &SetState, descriptor: &Descriptor) -> Result<()> {
        self.failure.as_ref().map_or_else(|| set.check_active(descriptor), |it| Err(it.clone()))
    }

    fn end_bursts(&mut self, rank: Rank) {
        self.planners.end_bursts(rank, &mut self.commands);
    }
}

impl Inbox {
    pub(super) fn new(failure_origin: FailureOrigin, planners: Planners) -> Self {
        let state = Mutex::new(State { failure: None, commands: VecDeque::new(), planners });
        let (has_commands, has_bursts, unreported) = Default::default();
        Self { state, has_commands, has_bursts, failure_origin, unreported }
    }

    #[inline]
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.has_commands.store(!state.commands.is_empty(), Relaxed);
        self.has_bursts.store(state.planners.has_bursts(), Relaxed);
        result
    }

    /// A call whose caller `will_wait` at once is never held. On an error the operation is dropped without
    /// having been seen by the engine. The caller still has its completion, so that runs no destructor.
    #[inline]
    pub fn submit(
        &self,
        set: &SetState,
        descriptor: &Arc<Descriptor>,
        args: &mut RankArgs,
        operation: Operation,
        will_wait: bool,
    ) -> Result<()> {
        self.change(|state| {
            state.check(set, descriptor)?;
            if !will_wait && state.planners.takes(descriptor, args) {
                let State { planners, commands, .. } = state;
                planners.add(set.rank, descriptor, args.device, operation, commands);
                return Ok(());
            }
            state.end_bursts(set.rank);
            if descriptor.key.name == Name::Join {
                set.joined.store(true, Relaxed);
            }
            let request = Request::new(set.rank, descriptor.clone(), std::mem::take(args));
            state.commands.push_back(Command::Submit(request, operation));
            Ok(())
        })
    }

    /// Releases the calls that `rank` holds, because it is about to wait. Returns false if no rank had a burst.
    #[inline]
    pub(super) fn end_bursts(&self, rank: Rank) -> bool {
        let has_bursts = self.has_bursts.load(Relaxed);
        if has_bursts {
            self.change(|state| state.end_bursts(rank));
        }
        has_bursts
    }

    /// Whether a blocking call could be submitted, and no command would come before it.
    pub(super) fn would_be_next(&self, set: &SetState, descriptor: &Descriptor) -> bool {
        self.change(|state| {
            // A call that is refused notifies nobody, so it must release nothing.
            if state.check(set, descriptor).is_err() {
                return false;
            }
            state.end_bursts(set.rank);
            state.commands.is_empty()
        })
    }

    pub fn leave(&self, set: &SetState, cause: LeaveCause) {
        self.change(|state| {
            if !set.left.swap(true, Relaxed) && state.failure.is_none() {
                if set.id == SetId::WORLD {
                    self.failure_origin.record_local();
                }
                state.planners.leave(set.rank, set.id, &mut state.commands);
                state.commands.push_back(Command::Leave(set.rank, set.id, cause));
            }
        });
    }

    pub fn abort(&self, cause: Error) {
        self.failure_origin.record_local();
        self.push(Command::Abort(cause));
    }

    /// Like `abort`, but later calls get `cause` even if the job has already failed for another reason.
    pub fn supersede(&self, cause: Error) {
        self.state.lock().failure = Some(cause.clone());
        self.abort(cause);
    }

    pub fn record(&self, stopped: Option<Arc<Completion>>) {
        self.push(Command::Record(stopped));
    }

    pub(super) fn push(&self, command: Command) {
        self.change(|state| state.commands.push_back(command));
    }

    pub(super) fn has_commands(&self) -> bool {
        self.has_commands.load(Relaxed)
    }

    pub(super) fn pop(&self) -> Option<Command> {
        if !self.has_commands() {
            return None;
        }
        self.change(|State { commands, .. }| {
            let command = commands.pop_front();
            if commands.is_empty() {
                commands.shrink_to(KEPT_CAPACITY);
            }
            command
        })
    }

    pub(super) fn handle_tick(&self) {
        self.change(|state| state.planners.handle_tick(&mut state.commands));
    }

    pub(super) fn handle_verdict(&self, verdict: &Verdict) {
        self.change(|state| state.planners.handle_verdict(verdict, &mut state.commands));
    }

    /// Fails all operations that are submitted later. Returns those in the inbox, which must be finished.
    pub fn fail(&self, cause: &Error) -> Vec<Operation> {
        self.failure_origin.record_error(cause);
        let (commands, held) = self.change(|state| {
            state.failure.get_or_insert_with(|| cause.clone());
            (std::mem::take(&mut state.commands), state.planners.clear())
        });
        let submitted = commands.into_iter().flat_map(|command| match command {
            Command::Submit(_, operation) => vec![operation],
            Command::SubmitBucket(_, operations) => operations,
            _ => Vec::new(),
        });
        submitted.chain(held).collect()
    }

    pub fn failure(&self) -> Option<Error> {
        self.state.lock().failure.clone()
    }

    /// Gives an operation its result.
    #[inline]
    pub fn finish(&self, operation: Operation, result: Result<Reply>) {
        if let Err(error) = &result {
            self.failure_origin.record_error(error);
        }
        // This runs a waker or a destructor of the program's. If that panics, the result has been
        // stored all the same, and other callers must not be left waiting.
        let outer = IN_CALLBACK.replace(true);
        let _ = catch_unwind(AssertUnwindSafe(|| operation.finish(result)));
        IN_CALLBACK.set(outer);
    }
}
