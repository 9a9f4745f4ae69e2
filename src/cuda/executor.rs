//! The GPU part of the engine's event loop. It passes the coordinator's decisions to the NCCL thread
//! as tasks, tracks each task until it ends, and detects a GPU that has stalled.
//!
//! A batch ends in two stages. First the NCCL thread reports that the batch has ended on the local
//! devices, and this member tells the coordinator. Once all members have done so, the coordinator
//! *confirms* the batch, and only then do its operations succeed. The second stage is needed because
//! a kernel that is aborted on one rank can give the other ranks wrong values without an error.

use std::collections::BTreeMap;
use std::ops::Range;
use std::slice::from_ref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use proto::{
    Batch, Checked, CommCommand, CommEvent, Descriptor, Layout, MemberId, NcclComm, NcclCommId,
    Node, Policy, Rank, RankSet,
};

use super::ahead::REMEDY;
use super::nccl_thread::Shared;
use super::nccl_thread::{FromNcclThread, NcclThreadHandle, Task, ToNcclThread};
use super::plan::FusionBuffer;
use super::stream_sync::StreamSync;
use super::ticket::Ticket;
use crate::engine::{
    Completion, DeviceCopier, DeviceExecutor, DeviceLaunch, DeviceStatus, Executor, Inbox,
    OpenSpan, Operation, Reply, STUCK_AFTER,
};
use crate::error::{Error, Result, error};
use crate::transport::Notifier;

pub(super) struct GpuExecutor {
    pub layout: Arc<Layout>,
    pub me: MemberId,
    pub policy: Policy,
    pub shared: Arc<Shared>,
    pub notifier: Notifier,
    /// The thread is started for the first task, so a job of host tensors has none.
    pub thread: Option<NcclThreadHandle>,
    pub tasks: Tasks,
}

#[derive(Default)]
pub(super) struct Tasks {
    /// The tasks that have been sent to the NCCL thread and have not ended, by their numbers.
    unfinished: BTreeMap<u64, Unfinished>,
    /// One more than the number of the latest task that copies a send.
    after_copies: u64,
    /// How many tasks there have been, which is also the number of the next one.
    started: u64,
    /// For each NCCL communicator that exists, how many batches it has had.
    batch_counts: BTreeMap<NcclCommId, u64>,
    /// The communicators that are about to be destroyed.
    retiring: BTreeMap<NcclCommId, Ticket>,
    /// Those whose retirement this member has not answered yet, each with the number of batches that callers
    /// had launched ahead by then.
    unanswered: Vec<(NcclComm, u64)>,
    /// The time since which no task has ended, and whether a stall warning has been given for it.
    waiting_since: Option<(Duration, bool)>,
    /// An error that the next call of `progress` will return.
    failure: Option<Error>,
}

enum Unfinished {
    Batch(NcclComm, RunningBatch),
    /// Creates or destroys a communicator of these ranks.
    Comm {
        ranks: RankSet,
        _ticket: Ticket,
    },
    /// Has what the NCCL thread must be sent if the job fails, to keep the caller's buffer alive.
    CopySend(ToNcclThread),
}

struct RunningBatch {
    /// 1 for the first batch of its NCCL communicator, 2 for the second, and so on.
    sequence: u64,
    /// The batch's first operation, which stands for the batch in error messages.
    descriptor: Arc<Descriptor>,
    operations: Vec<Operation>,
    /// Each span comes with the index of the rank's executor that opened it.
    spans: Vec<(usize, OpenSpan)>,
    bytes: usize,
    has_ended_locally: bool,
}

const OUT_OF_TURN: &str = "an NCCL communicator is not in the state that it assumes";

impl DeviceExecutor for GpuExecutor {
    fn status(&self) -> DeviceStatus {
        let Tasks { unfinished, started, batch_counts, .. } = &self.tasks;
        let ended = *unfinished.keys().next().unwrap_or(started);
        DeviceStatus {
            backlog: unfinished.len(),
            started: *started,
            ended,
            decided_ahead: self.shared.ahead.adopted(),
            is_needed: !unfinished.is_empty() || !batch_counts.is_empty(),
        }
    }

    fn run(&mut self, batch: Batch, executors: &mut [Executor], now: Instant) -> Checked {
        let comm = batch.nccl_comm.clone().expect("a GPU batch has an NCCL communicator");
        let count = self.tasks.batch_counts.get_mut(&comm.id).ok_or(OUT_OF_TURN)?;
        *count += 1;
        // The executors keep their operations until all have accepted the batch, so an error loses none.
        let mut spans = Vec::new();
        for (index, executor) in executors.iter_mut().enumerate() {
            if batch.contributors.contains(executor.rank) {
                spans.push((index, executor.accept(&batch, now)?));
            }
        }
        let mut operations = Vec::new();
        let mut by_rank = BTreeMap::new();
        for &(index, _) in &spans {
            let first = operations.len();
            operations.extend(executors[index].take_for_device(&batch));
            let own = Vec::from_iter(operations[first..].iter().map(stream_sync));
            for (operation, item) in own.iter().zip(&batch.items) {
                operation.repeat.get().inspect(|repeat| repeat.learn(&batch, item));
            }
            by_rank.insert(executors[index].rank, own);
        }
        let descriptor = batch.items[0].descriptor.clone();
        let bytes = batch.bytes;
        let running = RunningBatch {
            sequence: *count,
            descriptor,
            operations,
            spans,
            bytes,
            has_ended_locally: false,
        };
        self.start_task(Task::Launch(batch, by_rank), Unfinished::Batch(comm, running));
        Ok(())
    }

    fn handle_command(
        &mut self,
        comm: NcclComm,
        command: CommCommand,
        executors: &mut [Executor],
        inbox: &Inbox,
    ) -> Checked {
        let exists = self.tasks.batch_counts.contains_key(&comm.id);
        match command {
            CommCommand::UniqueId(id) => self.send(ToNcclThread::UniqueId(comm.id, id)),
            CommCommand::Confirm => self.finish_oldest_batch(comm.id, executors, inbox)?,
            CommCommand::Create(_) if exists => return Err(OUT_OF_TURN),
            CommCommand::Retire if !exists => return Err(OUT_OF_TURN),
            CommCommand::Create(devices) => {
                self.tasks.batch_counts.insert(comm.id, 0);
                let record = Unfinished::Comm {
                    ranks: comm.ranks.clone(),
                    _ticket: self.shared.ahead.ticket(),
                };
                self.start_task(Task::CreateComm(comm, devices), record);
            }
            CommCommand::Retire => {
                self.tasks.retiring.insert(comm.id, self.shared.ahead.ticket());
                self.tasks.unanswered.push((comm, self.shared.ahead.begun()));
            }
            CommCommand::Destroy => {
                self.tasks.batch_counts.remove(&comm.id);
                let _ticket = self.tasks.retiring.remove(&comm.id).ok_or(OUT_OF_TURN)?;
                self.start_task(
                    Task::DestroyComm(comm.id),
                    Unfinished::Comm { ranks: comm.ranks, _ticket },
                );
            }
        }
        Ok(())
    }

    fn withdraw(&mut self, operations: &[DeviceLaunch], cause: &Error) -> Result<()> {
        let operations = Vec::from_iter(operations.iter().map(StreamSync::of));
        if operations.is_empty() || self.shared.ahead.withdraw(&operations) {
            return Ok(());
        }
        let who = self.layout.describe(self.me);
        let why = format!(
            "{cause}. The job cannot go on, because {who} has launched the call already. {REMEDY}"
        );
        Err(Error::new(cause.kind(), why))
    }

    fn set_urgent(&mut self, is_urgent: bool) {
        if self.thread.is_some() {
            self.shared.launches.is_urgent.store(is_urgent, Relaxed);
        }
    }

    fn progress(&mut self, node: &mut Node, now: Duration) -> Result<bool> {
        if self.tasks.unfinished.is_empty() && self.tasks.unanswered.is_empty() {
            return Ok(false);
        }
        let mut has_progressed = false;
        while let Some(message) = self.thread.as_ref().and_then(NcclThreadHandle::try_receive) {
            has_progressed = true;
            match message {
                FromNcclThread::UniqueId(comm, id) => {
                    node.report_comm_event(comm, CommEvent::UniqueId(id));
                }
                FromNcclThread::Launched(number) => {
                    if let Unfinished::Batch(_, batch) = &self.tasks.unfinished[&number] {
                        batch.operations.iter().for_each(Operation::announce_launch);
                    }
                }
                FromNcclThread::Ended(number) => self.on_ended_locally(number, node),
                FromNcclThread::Failed(cause) => self.tasks.failure = Some(cause),
            }
        }
        if let Some(cause) = self.tasks.failure.take() {
            return Err(Error::new(cause.kind(), format!("{}: {cause}", self.oldest_task())));
        }
        let (adopted, ranks) = (self.shared.ahead.adopted(), self.local_ranks());
        for (comm, _) in self.tasks.unanswered.extract_if(.., |(_, begun)| *begun <= adopted) {
            has_progressed = true;
            node.report_comm_event(comm, CommEvent::Retired(RankSet::range(ranks.clone())));
        }
        self.check_for_stall(node, now)?;
        Ok(has_progressed)
    }

    fn begin_to_fail(&mut self) -> bool {
        self.shared.ahead.stop() || self.status().ended < self.tasks.after_copies
    }

    fn fail(&mut self, inbox: &Inbox, cause: &Error) {
        let mut operations = Vec::new();
        for task in std::mem::take(&mut self.tasks.unfinished).into_values() {
            match task {
                Unfinished::Batch(_, batch) => operations.extend(batch.operations),
                Unfinished::CopySend(references) => self.send(references),
                Unfinished::Comm { .. } => {}
            }
        }
        self.send(drop_when_idle(&operations));
        // This aborts all communicators and waits for the thread, before any buffer goes back.
        self.thread = None;
        operations.into_iter().for_each(|operation| inbox.finish(operation, Err(cause.clone())));
    }
}

impl DeviceCopier for GpuExecutor {
    fn start_copy(&mut self, rank: Rank, send: &Operation) -> (u64, DeviceLaunch) {
        let number = self.tasks.started;
        let copy = Arc::new(StreamSync::default());
        *copy.ticket.lock() = Some(self.shared.ahead.ticket());
        let task = Task::CopySend { rank, send: stream_sync(send), copy: copy.clone() };
        self.start_task(task, Unfinished::CopySend(drop_when_idle(from_ref(send))));
        self.tasks.after_copies = number + 1;
        (number, Completion::new(copy))
    }

    fn has_ended(&self, task: u64) -> bool {
        !self.tasks.unfinished.contains_key(&task)
    }

    fn finish_copied(&mut self, send: Operation, inbox: &Inbox) {
        let references = drop_when_idle(from_ref(&send));
        inbox.finish(send, Ok(Reply::DONE));
        self.send(references);
    }
}

impl GpuExecutor {
    fn local_ranks(&self) -> Range<Rank> {
        self.layout.members()[self.me].ranks.clone()
    }

    fn start_task(&mut self, task: Task, record: Unfinished) {
        if self.thread.is_none() {
            let fusion_bytes =
                FusionBuffer::bytes_for(self.policy.fusion_threshold, self.layout.size());
            let (shared, notifier) = (self.shared.clone(), self.notifier.clone());
            match NcclThreadHandle::start(shared, self.local_ranks(), fusion_bytes, notifier) {
                Ok(thread) => self.thread = Some(thread),
                Err(cause) => self.tasks.failure = Some(cause),
            }
        }
        self.send(ToNcclThread::Task(self.tasks.started, task));
        self.tasks.unfinished.insert(self.tasks.started, record);
        self.tasks.started += 1;
    }

    fn send(&self, message: ToNcclThread) {
        if let Some(thread) = &self.thread {
            thread.send(message);
        }
    }

    /// A batch stays unfinished until the coordinator confirms it. Any other task is finished now.
    fn on_ended_locally(&mut self, number: u64, node: &mut Node) {
        self.tasks.waiting_since = None;
        let ranks = RankSet::range(self.local_ranks());
        if let Some(Unfinished::Batch(comm, batch)) = self.tasks.unfinished.get_mut(&number) {
            batch.has_ended_locally = true;
            let event = CommEvent::BatchDone { batch: batch.sequence, ranks };
            node.report_comm_event(comm.clone(), event);
        } else {
            self.tasks.unfinished.remove(&number);
        }
    }

    fn finish_oldest_batch(
        &mut self,
        id: NcclCommId,
        executors: &mut [Executor],
        inbox: &Inbox,
    ) -> Checked {
        let has_ended = |_: &u64, task: &mut Unfinished| matches!(task, Unfinished::Batch(comm, batch) if comm.id == id && batch.has_ended_locally);
        let oldest = self.tasks.unfinished.extract_if(.., has_ended).next();
        let Some((_, Unfinished::Batch(_, batch))) = oldest else { return Err(OUT_OF_TURN) };
        batch.spans.into_iter().for_each(|(index, span)| executors[index].metrics.close(span));
        // A caller that has taken an operation's results has also taken its buffers.
        let mut untaken = Vec::new();
        for operation in batch.operations {
            let outputs = stream_sync(&operation).confirm();
            untaken.extend(outputs.is_some().then(|| buffers_of(&operation)));
            inbox.finish(operation, Ok(Reply::Outputs(outputs.unwrap_or_default())));
        }
        if !untaken.is_empty() {
            self.send(ToNcclThread::DropWhenIdle(Box::new(untaken), batch.bytes));
        }
        self.tasks.waiting_since = None;
        Ok(())
    }

    /// Nothing else would notice a GPU that is stuck: NCCL has no timeout of its own, and the member
    /// still sends its heartbeats.
    fn check_for_stall(&mut self, node: &mut Node, now: Duration) -> Result<()> {
        let (since, has_warned) = *self.tasks.waiting_since.get_or_insert((now, false));
        let waited = now - since;
        let report = |this: &Self| {
            format!(
                "{} has not ended after {:.1} s, although all ranks have submitted it. Either a \
                 kernel that writes an input is still running on some GPU, or NCCL is stuck. Set \
                 NCCL_DEBUG=INFO to see NCCL's log",
                this.oldest_task(),
                waited.as_secs_f64()
            )
        };
        if self.tasks.unfinished.is_empty() {
            self.tasks.waiting_since = None;
        } else if waited >= self.policy.stall_timeout
            || (waited >= STUCK_AFTER && self.is_overdue(now))
        {
            return Err(error!(Stalled, "the job has stalled: {}", report(self)));
        } else if waited >= self.policy.stall_warning && !has_warned {
            self.tasks.waiting_since = Some((since, true));
            node.warn(report(self));
        }
        Ok(())
    }

    /// Whether an operation has outlasted the timeout that its caller has given it.
    fn is_overdue(&self, now: Duration) -> bool {
        self.tasks.unfinished.values().any(|task| match task {
            Unfinished::Batch(_, batch) => {
                batch.operations.iter().any(|it| it.expired_timeout(now).is_some())
            }
            _ => false,
        })
    }

    /// Describes this member and its oldest unfinished task, for an error or a warning.
    fn oldest_task(&self) -> String {
        let who = self.layout.describe(self.me);
        match self.tasks.unfinished.values().next() {
            Some(Unfinished::Batch(_, batch)) => {
                format!("on the GPU of {who}, {}", batch.descriptor)
            }
            Some(Unfinished::Comm { ranks, .. }) => {
                format!("on {who}, the NCCL communicator of {ranks}")
            }
            Some(Unfinished::CopySend(_)) => format!("on the GPU of {who}, the copy of a send"),
            None => format!("on the GPU of {who}"),
        }
    }
}

/// Gives the NCCL thread a reference to each operation's buffers. If the caller has dropped its handle,
/// that reference is the last one. The buffers are then freed by the NCCL thread, at a time when
/// freeing device memory cannot deadlock.
fn drop_when_idle(operations: &[Operation]) -> ToNcclThread {
    ToNcclThread::DropWhenIdle(Box::new(Vec::from_iter(operations.iter().map(buffers_of))), 0)
}

fn buffers_of(operation: &Operation) -> impl Send + use<> {
    (operation.completion.clone(), operation.launch.clone())
}

fn stream_sync(operation: &Operation) -> Arc<StreamSync> {
    StreamSync::of(operation.launch.as_ref().expect("its tensors are on a device"))
}
