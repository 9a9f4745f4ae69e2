//! The queue through which callers hand commands to the engine. The event loop polls it without taking
//! a lock.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use proto::{Descriptor, LeaveCause, Name, Rank, Request, SetId};

use super::failure_origin::FailureOrigin;
use super::unreported::Unreported;
use super::{Completion, Operation, Reply, SetState};
use crate::error::{Error, Result};
use crate::telemetry::Stacks;

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside an engine, running a waker or a destructor of the program's. Waiting
/// for the engine would then deadlock.
pub(crate) fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}

pub(super) enum Command {
    Submit(Request, Operation),
    Leave(Rank, SetId, LeaveCause),
    Abort(Error),
    /// `None` starts recording the timeline. `Some` stops it, and is completed when the last trace is in.
    Record(Option<Arc<Completion>>),
    /// The stacks for which some queries wait.
    Stacks(Option<Stacks>),
}

pub(crate) struct Inbox {
    commands: SegQueue<Command>,
    /// Why the job failed, if it has. This lock is held while a command is checked and pushed, so that
    /// no command slips in behind a join, a leave or the failure.
    failure: Mutex<Option<Error>>,
    pub failure_origin: FailureOrigin,
    pub unreported: Arc<Unreported>,
}

impl Inbox {
    pub fn new(failure_origin: FailureOrigin) -> Self {
        let (failure, unreported) = Default::default();
        Self { commands: SegQueue::new(), failure, failure_origin, unreported }
    }

    /// On an error the operation is dropped without having been seen by the engine.
    pub fn submit(&self, set: &SetState, request: Request, operation: Operation) -> Result<()> {
        let failure = self.failure.lock();
        if let Some(cause) = &*failure {
            return Err(cause.clone());
        }
        set.check_active(&request.descriptor)?;
        if request.descriptor.key.name == Name::Join {
            set.joined.store(true, Relaxed);
        }
        self.commands.push(Command::Submit(request, operation));
        Ok(())
    }

    /// Whether the operation could be submitted, and no command would come before it.
    pub(super) fn would_be_next(&self, set: &SetState, descriptor: &Descriptor) -> bool {
        let failure = self.failure.lock();
        failure.is_none() && set.check_active(descriptor).is_ok() && self.commands.is_empty()
    }

    pub fn leave(&self, set: &SetState, cause: LeaveCause) {
        let failure = self.failure.lock();
        if !set.left.swap(true, Relaxed) && failure.is_none() {
            if set.id == SetId::WORLD {
                self.failure_origin.record_local();
            }
            self.commands.push(Command::Leave(set.rank, set.id, cause));
        }
    }

    pub fn abort(&self, cause: Error) {
        self.failure_origin.record_local();
        self.commands.push(Command::Abort(cause));
    }

    /// Like `abort`, but later calls get `cause` even if the job has already failed for another reason.
    pub fn supersede(&self, cause: Error) {
        *self.failure.lock() = Some(cause.clone());
        self.abort(cause);
    }

    pub fn record(&self, stopped: Option<Arc<Completion>>) {
        self.commands.push(Command::Record(stopped));
    }

    pub(super) fn push(&self, command: Command) {
        self.commands.push(command);
    }

    pub(super) fn pop(&self) -> Option<Command> {
        // `is_empty` is the cheaper way to find nothing, which is what a spinning thread usually finds.
        if self.commands.is_empty() { None } else { self.commands.pop() }
    }

    /// Fails the operations in the inbox, and all that are submitted later.
    pub fn fail(&self, cause: &Error) {
        self.failure_origin.record_error(cause);
        self.failure.lock().get_or_insert_with(|| cause.clone());
        while let Some(command) = self.commands.pop() {
            if let Command::Submit(_, operation) = command {
                self.finish(operation, Err(cause.clone()));
            }
        }
    }

    pub fn failure(&self) -> Option<Error> {
        self.failure.lock().clone()
    }

    /// Gives an operation its result.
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
