//! Keeps one rank's operations from their request to their result, and carries out the decisions on
//! them. In host memory it carries out one decision at a time, in the global order.

use std::collections::VecDeque;
use std::iter::{once, repeat_n};
use std::sync::Arc;
use std::time::{Duration, Instant};

use proto::{
    Activity, Batch, Checked, Descriptor, Key, NoRoom, Outcome, Overdue, Rank, RankReport,
};

use super::answers::NO_REQUEST;
use super::inbox::Inbox;
use super::metrics::{Metrics, OpenSpan};
use super::open_operations::{OpenBucket, OpenOperation, OpenOperations};
use super::outbox::{DeviceCopier, Outbox};
use super::running_batch::{self, Lent, RunningBatch};
use super::{DeviceLaunch, Operation, Reply, STUCK_AFTER};
use crate::collective::{HostBackend, Operands};
use crate::error::{Error, Result};
use crate::transport::{FuturePoller, Polled};

/// How many of a rank's open operations a report names.
const REPORTED: usize = 4;

/// A decision that waits to be carried out.
enum Task {
    Run(Batch, OpenSpan),
    /// This waits until so many of the member's device tasks have ended. So a barrier or a join that
    /// succeeds also proves that all earlier operations on devices have succeeded.
    Control(Outcome, u64, OpenSpan),
}

pub(crate) struct Executor {
    pub rank: Rank,
    pub metrics: Metrics,
    /// The operations that have no decision yet.
    open: OpenOperations,
    outbox: Outbox,
    tasks: VecDeque<Task>,
    /// The operations of the running batch, and then those of the tasks.
    decided: VecDeque<OpenOperation>,
    /// `None` while the running batch has it, and forever after a batch has failed.
    lent: Option<Lent>,
    /// The running batch. It holds buffers of `decided`, so it must be dropped before those operations
    /// are finished.
    batch: Box<dyn RunningBatch>,
    span: Option<OpenSpan>,
    /// The first tick since the running batch last moved any data.
    still_since: Option<Duration>,
    /// The backend of a failed batch. It is kept because closing its links would give the peers a
    /// second, misleading cause of failure.
    failed_host: Option<Box<HostBackend>>,
    poller: FuturePoller,
}

impl Executor {
    pub fn new(rank: Rank, host: HostBackend, metrics: Metrics, send_buffer: usize) -> Self {
        Self {
            rank,
            metrics,
            open: OpenOperations::default(),
            outbox: Outbox::new(rank, send_buffer),
            tasks: VecDeque::new(),
            decided: VecDeque::new(),
            lent: Some(Lent { host: Box::new(host), operands: Vec::new() }),
            batch: running_batch::none(),
            span: None,
            still_since: None,
            failed_host: None,
            poller: FuturePoller::new(),
        }
    }

    /// Keeps an operation whose request is being sent.
    pub(super) fn open(&mut self, operation: OpenOperation) {
        self.open.push(operation);
    }

    pub(super) fn open_bucket(&mut self, bucket: OpenBucket) {
        self.open.push_bucket(bucket);
    }

    /// The operation that a decision on this key answers. The sends in the outbox are the older ones.
    fn take(&mut self, key: &Key) -> Checked<OpenOperation> {
        if !self.outbox.is_empty()
            && let Some(send) = self.outbox.take(key, 0)
        {
            return Ok(send);
        }
        self.open.take(key).ok_or(NO_REQUEST)
    }

    /// After an error of this or another method that takes a decision, the job must fail at once.
    pub fn queue_batch(&mut self, batch: Batch, now: Instant) -> Checked {
        let span = self.accept(&batch, now)?;
        self.tasks.push_back(Task::Run(batch, span));
        Ok(())
    }

    /// Takes out the operations of the batch that was last [accepted](Self::accept), which runs on devices.
    pub fn take_for_device(&mut self, batch: &Batch) -> impl Iterator<Item = Operation> {
        self.decided.drain(self.decided.len() - batch.items.len()..).map(|open| open.operation)
    }

    /// Finds and checks the operations that a batch answers.
    pub fn accept(&mut self, batch: &Batch, now: Instant) -> Checked<OpenSpan> {
        let first = self.decided.len();
        let bucket = batch.items.as_bucket();
        if let Some(whole) = bucket.and_then(|it| self.open.take_bucket(&it.descriptor)) {
            self.decided.extend(whole.into_single());
            // Equal buckets have equal calls, so the first can stand for all.
            self.decided[first].check_item(&batch.items[0], batch, self.rank)?;
        } else {
            for item in &batch.items {
                let operation = self.take(&item.key_for(self.rank))?;
                self.decided.push_back_mut(operation).check_item(item, batch, self.rank)?;
            }
        }
        let operations = batch.items.iter().zip(self.decided.range(first..));
        let operations = operations
            .map(|(item, open)| (&item.descriptor, open.submitted_at, bucket.unwrap_or(item).last));
        Ok(self.metrics.open(Some(batch), operations, now))
    }

    /// Returns the operation's tensors, if it is going to end and they are on a device.
    pub fn queue_control(
        &mut self,
        descriptor: &Arc<Descriptor>,
        outcome: Outcome,
        last: Rank,
        device_tasks: u64,
        now: Instant,
    ) -> Checked<Option<DeviceLaunch>> {
        let key = &descriptor.key;
        let (operation, outcome) = match outcome {
            Outcome::SendQueued => {
                self.outbox.push(self.open.take(key).ok_or(NO_REQUEST)?);
                return Ok(None);
            }
            Outcome::SendRefused { position, cause } => {
                (self.outbox.take(key, position).ok_or(NO_REQUEST)?, Outcome::Failed(cause))
            }
            outcome => (self.take(key)?, outcome),
        };
        let open = self.decided.push_back_mut(operation);
        open.check_outcome(descriptor, &outcome)?;
        let span = self.metrics.open(None, once((descriptor, open.submitted_at, last)), now);
        self.tasks.push_back(Task::Control(outcome, device_tasks, span));
        Ok(open.operation.launch.clone())
    }

    /// How many decisions have not been carried out.
    pub fn backlog(&self) -> usize {
        let has_running_batch = self.lent.is_none();
        self.tasks.len() + usize::from(has_running_batch)
    }

    /// Whether no data is moving, and a caller is waiting for an operation that was submitted before
    /// `moment` and still has no decision.
    pub fn is_blocked_since(&self, moment: Instant) -> bool {
        let mut open = self.open.iter().chain(self.outbox.waiting());
        self.decided.is_empty()
            && open.any(|it| it.submitted_at <= moment && it.operation.is_awaited())
    }

    /// The oldest unmatched transfer that holds up a caller, if it was submitted before `moment` and no
    /// data is moving.
    pub fn awaited_transfer(&self, moment: Instant) -> Option<Key> {
        let open = self.open.iter().chain(self.outbox.waiting());
        let transfers = open.filter(|it| it.descriptor.key.name.is_transfer());
        let awaited = transfers.filter(|it| it.operation.holds_up_caller());
        let oldest = awaited.min_by_key(|it| it.submitted_at)?;
        (self.decided.is_empty() && oldest.submitted_at <= moment)
            .then(|| oldest.descriptor.key.clone())
    }

    /// A send for which a caller waits, and to which only a new decision can give room.
    pub fn no_room(&self) -> Option<NoRoom> {
        self.outbox.no_room().filter(|_| self.decided.is_empty() && !self.open.has_send())
    }

    /// Must be called at each tick. If a batch is running, this returns its first operation, and for how
    /// long it has moved no data.
    pub fn standstill(&mut self, now: Duration) -> Option<(&Descriptor, Duration)> {
        let first = self.decided.front().filter(|_| self.batch.is_running())?;
        Some((&first.descriptor, now - *self.still_since.get_or_insert(now)))
    }

    /// The oldest operation whose own timeout has run out. Must be called at each tick.
    pub fn overdue(&self, now: Duration) -> Option<Overdue> {
        let decided = self.decided.iter().map(OpenOperation::view);
        let all = decided.chain(self.open.iter()).chain(self.outbox.waiting());
        let expired = all.filter_map(|open| Some((open, open.operation.expired_timeout(now)?)));
        let is_stuck = self.batch.is_running()
            && self.still_since.is_some_and(|since| now - since >= STUCK_AFTER);
        let (oldest, timeout) = expired.min_by_key(|(open, _)| open.submitted_at)?;
        let key = oldest.descriptor.key.clone();
        let title = oldest.descriptor.title();
        Some(Overdue { rank: self.rank, key, title, timeout, is_stuck })
    }

    pub fn report(&self) -> RankReport {
        let mut open: Vec<_> = self.open.iter().chain(self.outbox.waiting()).collect();
        open.sort_by_key(|it| it.submitted_at);
        let activity = if self.open.has_join() {
            Activity::Joined
        } else if !self.decided.is_empty() {
            Activity::Transferring
        } else if open.iter().any(|it| it.operation.is_awaited()) {
            Activity::Waiting
        } else {
            Activity::Computing
        };
        let submitted = open.iter().map(|it| it.descriptor.title()).take(REPORTED);
        RankReport {
            activity,
            submitted: submitted.collect(),
            open: open.len(),
            ..self.metrics.report()
        }
    }

    /// Whether any operation waits for a decision.
    pub fn has_requests(&self) -> bool {
        !(self.open.is_empty() && self.outbox.is_empty())
    }

    pub fn is_idle(&self) -> bool {
        !self.has_requests() && self.decided.is_empty()
    }

    /// Does a bounded amount of work, and returns whether there was any. After an error nothing
    /// more runs, and the operations wait for [`fail`](Self::fail).
    pub fn progress(&mut self, inbox: &Inbox, ended_device_tasks: u64) -> Result<bool> {
        let started = self.start_next(inbox, ended_device_tasks);
        let Some(batch) = self.batch.future() else { return Ok(started) };
        let (mut lent, result) = match self.poller.poll(batch) {
            Polled::Ready(finished) => finished,
            Polled::Blocked => return Ok(started),
            Polled::Moved => {
                self.still_since = None;
                return Ok(true);
            }
        };
        self.batch.clear();
        if let Err(cause) = result {
            self.failed_host = Some(lent.host);
            return Err(cause);
        }
        let operands = &mut lent.operands;
        self.metrics.close(self.span.take().expect("a batch has a span"));
        self.metrics.add_fallbacks(operands.iter().filter(|it| it.has_fallen_back()).count());
        for Operands { tensors, outputs, .. } in operands.drain(..) {
            drop(tensors);
            self.finish_next(inbox, Ok(Reply::Outputs(outputs)));
        }
        self.lent = Some(lent);
        Ok(true)
    }

    /// Works on the copies of sends that have no receive, and returns whether there was anything to do.
    #[inline]
    pub fn copy_sends(
        &mut self,
        inbox: &Inbox,
        devices: Option<&mut (dyn DeviceCopier + 'static)>,
    ) -> bool {
        self.outbox.progress(inbox, devices)
    }

    /// Ends the trace of the running batch, when the job has failed.
    pub fn end_trace(&mut self) {
        if let Some(span) = self.span.take() {
            self.metrics.close_trace(span);
        }
    }

    /// Ends every operation with `cause`, unless it has an error of its own. Afterwards nothing touches a caller's memory.
    #[allow(unsafe_code)]
    pub fn fail(&mut self, inbox: &Inbox, cause: &Error) {
        self.batch.clear();
        // A rank that gets an error such as a mismatch often ends the job at once. The others must still get
        // that error, or an elastic job would take it for a lost rank and try again.
        let mut own_errors = VecDeque::new();
        for task in &self.tasks {
            match task {
                Task::Control(Outcome::Failed(failure), ..) => own_errors.push_back(Some(failure)),
                Task::Control(..) => own_errors.push_back(None),
                Task::Run(batch, _) => own_errors.extend(batch.items.iter().map(|_| None)),
            }
        }
        let mut errors =
            repeat_n(None, self.decided.len().saturating_sub(own_errors.len())).chain(own_errors);
        let open = self.outbox.drain().chain(self.open.drain());
        for operation in self.decided.drain(..).map(|it| it.operation).chain(open) {
            // SAFETY: the batch is gone.
            unsafe { operation.quarantine() };
            let own = errors.next().flatten().cloned().map(Error);
            inbox.finish(operation, Err(own.unwrap_or_else(|| cause.clone())));
        }
    }

    fn start_next(&mut self, inbox: &Inbox, ended_device_tasks: u64) -> bool {
        let may_start = |task: &mut Task| {
            self.lent.is_some()
                && !matches!(*task, Task::Control(_, needed, _) if needed > ended_device_tasks)
        };
        match self.tasks.pop_front_if(may_start) {
            None => return false,
            Some(Task::Control(outcome, _, span)) => {
                self.metrics.close(span);
                let result = match outcome {
                    Outcome::BarrierPassed | Outcome::SendDropped => Ok(Reply::DONE),
                    Outcome::SendQueued | Outcome::SendRefused { .. } => {
                        unreachable!("no task has it")
                    }
                    Outcome::Joined { last } => Ok(Reply::Joined { last }),
                    Outcome::Recalled { by } => Ok(Reply::Recalled { by }),
                    Outcome::SetCreated(id) => Ok(Reply::SetCreated(id)),
                    Outcome::Failed(failure) => Err(Error(failure)),
                };
                self.finish_next(inbox, result);
            }
            Some(Task::Run(batch, span)) => {
                self.span = Some(span);
                self.still_since = None;
                let operations = self.decided.range_mut(..batch.items.len());
                let mut lent = self.lent.take().expect("checked above");
                let tensors = operations.map(|it| std::mem::take(&mut it.operation.tensors));
                lent.operands.extend(tensors.map(Operands::new));
                self.batch.start(batch, lent);
            }
        }
        true
    }

    fn finish_next(&mut self, inbox: &Inbox, result: Result<Reply>) {
        let oldest = self.decided.pop_front().expect("a task has its operations");
        inbox.finish(oldest.operation, result);
    }
}
