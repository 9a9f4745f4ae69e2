//! Operations on devices, from their decision to their result. The launch thread does the work.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::executor::Executor;
use super::inbox::Inbox;
use super::ledger::Entry;
use super::{Operation, Reply};
use crate::backend::gpu::{Gpus, Order, Post, Report, Task};
use crate::error::{Error, Result, error};
use crate::protocol::{
    Batch, Bulletin, Clique, CliqueId, Descriptor, Directive, Layout, MemberId, Node, Policy,
    RankSet,
};
use crate::transport::Bell;
use crate::warning::warn;

/// A task that the launch thread has been given.
struct Open {
    number: u64,
    clique: Clique,
    /// For a batch, its place among the clique's and its first operation.
    batch: Option<(u64, Arc<Descriptor>)>,
    operations: Vec<Operation>,
    /// With the index of each one's executor.
    entries: Vec<(usize, Entry)>,
    bytes: usize,
}

pub(super) struct Offload {
    gpus: Arc<Gpus>,
    layout: Arc<Layout>,
    me: MemberId,
    policy: Policy,
    bell: Bell,
    /// Opened for the first task.
    post: Option<Post>,
    open: VecDeque<Open>,
    given: u64,
    /// How many batches each clique has had.
    cliques: BTreeMap<CliqueId, u64>,
    /// Since when nothing has ended, and whether that has been warned of.
    waiting: Option<(Duration, bool)>,
    failure: Option<Error>,
}

impl Offload {
    pub fn new(
        gpus: Arc<Gpus>,
        layout: Arc<Layout>,
        me: MemberId,
        policy: Policy,
        bell: Bell,
    ) -> Self {
        let (post, open, given, cliques, waiting, failure) = Default::default();
        Self { gpus, layout, me, policy, bell, post, open, given, cliques, waiting, failure }
    }

    /// How many tasks have not ended.
    pub fn backlog(&self) -> usize {
        self.open.len()
    }

    /// Whether other members may still ask this one to take part in something.
    pub fn is_needed(&self) -> bool {
        !self.open.is_empty() || !self.cliques.is_empty()
    }

    /// How many tasks there have been.
    pub fn given(&self) -> u64 {
        self.given
    }

    /// How many of the first tasks have all ended.
    pub fn ended(&self) -> u64 {
        self.open.front().map_or(self.given, |open| open.number)
    }

    pub fn run(&mut self, batch: Batch, executors: &mut [Executor], now: Instant) {
        let clique = batch.clique.clone().expect("a device batch has a clique");
        let (mut operations, mut handovers, mut entries) = (Vec::new(), Vec::new(), Vec::new());
        for (index, executor) in executors.iter_mut().enumerate() {
            let rank = executor.rank;
            if !batch.contributors.contains(rank) {
                continue;
            }
            let first = operations.len();
            let (entry, own) = executor.hand_over(&batch, now);
            entries.push((index, entry));
            operations.extend(own);
            let own = operations[first..].iter().map(|operation| {
                operation.launch.as_ref().expect("its tensors are on a device").payload.clone()
            });
            handovers.push((rank, own.collect()));
        }
        let batches =
            self.cliques.get_mut(&clique.id).expect("a clique is formed before it is used");
        *batches += 1;
        let bytes = batch.bytes;
        let place = Some((*batches, batch.items[0].descriptor.clone()));
        self.give(
            Task::Run(batch, handovers),
            Open { number: self.given, clique, batch: place, operations, entries, bytes },
        );
    }

    pub fn direct(
        &mut self,
        clique: Clique,
        directive: Directive,
        executors: &mut [Executor],
        inbox: &Inbox,
    ) {
        let task = match directive {
            Directive::Invite(id) => return self.send(Order::Invitation(clique.id, id)),
            Directive::Confirm => return self.confirm(clique.id, executors, inbox),
            Directive::Form(devices) => {
                self.cliques.insert(clique.id, 0);
                Task::Form(clique.clone(), devices)
            }
            Directive::Dissolve => {
                self.cliques.remove(&clique.id);
                Task::Dissolve(clique.id)
            }
        };
        let (operations, entries) = Default::default();
        self.give(
            task,
            Open { number: self.given, clique, batch: None, operations, entries, bytes: 0 },
        );
    }

    /// Handles the launch thread's reports, and returns whether there were any.
    pub fn advance(&mut self, node: &mut Node, now: Duration) -> Result<bool> {
        if self.open.is_empty() {
            return Ok(false);
        }
        let mut moved = false;
        while let Some(report) = self.post.as_ref().and_then(Post::receive) {
            moved = true;
            match report {
                Report::Invitation(clique, id) => node.tell(clique, Bulletin::Invitation(id)),
                Report::Launched(number) => {
                    self.open[self.index(number)]
                        .operations
                        .iter()
                        .for_each(Operation::announce_launch);
                }
                Report::Landed(number) => self.land(number, node),
                Report::Failed(cause) => self.failure = Some(cause),
            }
        }
        if let Some(cause) = self.failure.take() {
            return Err(Error::new(cause.kind(), format!("{}: {cause}", self.describe())));
        }
        self.watch(now).map(|()| moved)
    }

    /// Aborts all communicators, and then ends every operation with `cause`.
    pub fn fail(&mut self, inbox: &Inbox, cause: &Error) {
        let operations: Vec<_> = self.open.drain(..).flat_map(|open| open.operations).collect();
        self.send(keep(&operations, 0));
        self.post = None;
        operations.into_iter().for_each(|operation| inbox.finish(operation, Err(cause.clone())));
    }

    fn give(&mut self, task: Task, open: Open) {
        if self.post.is_none() {
            let Self { gpus, layout, me, policy, bell, .. } = self;
            let ranks = layout.members()[*me].ranks.clone();
            match Post::open(
                gpus.clone(),
                ranks,
                layout.size(),
                policy.fusion_threshold,
                bell.clone(),
            ) {
                Ok(post) => self.post = Some(post),
                Err(cause) => self.failure = Some(cause),
            }
        }
        self.send(Order::Do(open.number, task));
        self.open.push_back(open);
        self.given += 1;
    }

    fn send(&self, order: Order) {
        if let Some(post) = &self.post {
            post.send(order);
        }
    }

    fn index(&self, number: u64) -> usize {
        self.open.partition_point(|open| open.number < number)
    }

    fn land(&mut self, number: u64, node: &mut Node) {
        let index = self.index(number);
        self.waiting = None;
        match &self.open[index] {
            Open { clique, batch: Some((batch, _)), .. } => {
                let ranks = RankSet::range(self.layout.members()[self.me].ranks.clone());
                node.tell(clique.clone(), Bulletin::Landed { batch: *batch, ranks });
            }
            _ => drop(self.open.remove(index)),
        }
    }

    fn confirm(&mut self, clique: CliqueId, executors: &mut [Executor], inbox: &Inbox) {
        let oldest =
            self.open.iter().position(|open| open.clique.id == clique && open.batch.is_some());
        let open = oldest.and_then(|index| self.open.remove(index)).expect("a batch has landed");
        open.entries.into_iter().for_each(|(index, entry)| executors[index].ledger.close(entry));
        let remains = keep(&open.operations, open.bytes);
        for operation in open.operations {
            let outputs = operation.launch.as_ref().map(|launch| launch.payload.take_outputs());
            inbox.finish(operation, Ok(Reply::Outputs(outputs.unwrap_or_default())));
        }
        self.send(remains);
        self.waiting = None;
    }

    /// NCCL has no timeout of its own, and a member whose GPU is stuck still sends heartbeats.
    fn watch(&mut self, now: Duration) -> Result<()> {
        let (since, was_warned) = *self.waiting.get_or_insert((now, false));
        let waited = now - since;
        let report = |this: &Self| {
            format!(
                "{} has not ended after {:.1} s, although all ranks have asked for it. Either the \
                 work that yields an input is still running on some GPU, or NCCL is stuck, which \
                 NCCL_DEBUG=INFO may explain",
                this.describe(),
                waited.as_secs_f64()
            )
        };
        if self.open.is_empty() {
            self.waiting = None;
        } else if waited >= self.policy.stall_timeout {
            return Err(error!(Stalled, "the job has stalled: {}", report(self)));
        } else if waited >= self.policy.stall_warning && !was_warned {
            self.waiting = Some((since, true));
            warn(&report(self));
        }
        Ok(())
    }

    /// The oldest open task, and where it is.
    fn describe(&self) -> String {
        let who = self.layout.describe(self.me);
        match self.open.front() {
            Some(Open { batch: Some((_, descriptor)), .. }) => {
                format!("on the GPU of {who}, {descriptor}")
            }
            Some(Open { clique, .. }) => {
                format!("on {who}, the NCCL communicator of {}", clique.ranks)
            }
            None => format!("on the GPU of {who}"),
        }
    }
}

/// If a handle has been dropped, the last reference to its buffers must be the launch thread's.
fn keep(operations: &[Operation], bytes: usize) -> Order {
    Order::Discard(
        Box::new(operations.iter().map(Operation::keep_alive).collect::<Vec<_>>()),
        bytes,
    )
}
