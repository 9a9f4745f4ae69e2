//! What callers hand to the engine. The driver polls it without taking a lock.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use std::sync::atomic::Ordering::Relaxed;

use crossbeam::queue::SegQueue;
use parking_lot::Mutex;

use super::witness::Witness;
use super::{Completion, Operation, Reply, Scope};
use crate::error::{Error, Result};
use crate::protocol::{Name, Rank, Request, SetId};

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Whether an engine is running the program's code on this thread, and so cannot be waited for.
pub(super) fn is_in_callback() -> bool {
    IN_CALLBACK.get()
}

pub(super) enum Command {
    Submit(Request, Operation),
    Leave(Rank, SetId),
    Abort(Error),
    /// Starts the timeline, or stops it and completes this when the last trace is in.
    Record(Option<Arc<Completion>>),
}

pub(super) struct Inbox {
    commands: SegQueue<Command>,
    /// Why the job failed, if it has. Held while a command is checked and pushed, so that none
    /// slips in behind a join, a leave or the failure.
    failure: Mutex<Option<Error>>,
    pub witness: Witness,
}

impl Inbox {
    pub fn new(witness: Witness) -> Self {
        Self { commands: SegQueue::new(), failure: Mutex::new(None), witness }
    }

    /// On an error the operation is dropped without having been seen by the engine.
    pub fn submit(&self, scope: &Scope, request: Request, operation: Operation) -> Result<()> {
        let failure = self.failure.lock();
        if let Some(cause) = &*failure {
            return Err(cause.clone());
        }
        scope.admit(&request.descriptor)?;
        if request.descriptor.key.name == Name::Join {
            scope.joined.store(true, Relaxed);
        }
        self.commands.push(Command::Submit(request, operation));
        Ok(())
    }

    pub fn leave(&self, scope: &Scope) {
        let failure = self.failure.lock();
        if !scope.left.swap(true, Relaxed) && failure.is_none() {
            if scope.id == SetId::WORLD {
                self.witness.confess();
            }
            self.commands.push(Command::Leave(scope.rank, scope.id));
        }
    }

    pub fn abort(&self, cause: Error) {
        self.witness.confess();
        self.commands.push(Command::Abort(cause));
    }

    /// Like `abort`, but later calls get `cause` even if the job has failed for another.
    pub fn supersede(&self, cause: Error) {
        *self.failure.lock() = Some(cause.clone());
        self.abort(cause);
    }

    pub fn record(&self, stopped: Option<Arc<Completion>>) {
        self.commands.push(Command::Record(stopped));
    }

    pub fn pop(&self) -> Option<Command> {
        // `is_empty` is the cheaper way to find nothing, which is what a spinning driver finds.
        if self.commands.is_empty() { None } else { self.commands.pop() }
    }

    /// Fails what is in the inbox and all that would have come.
    pub fn fail(&self, cause: &Error) {
        self.witness.observe(cause);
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

    pub fn finish(&self, operation: Operation, result: Result<Reply>) {
        if let Err(error) = &result {
            self.witness.observe(error);
        }
        // This runs a waker or a destructor of the program's. If that panics, the result has been
        // stored all the same, and other callers must not be left waiting.
        let outer = IN_CALLBACK.replace(true);
        let _ = catch_unwind(AssertUnwindSafe(|| operation.finish(result)));
        IN_CALLBACK.set(outer);
    }
}
