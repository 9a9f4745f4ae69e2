//! One turn of the engine: take in what is new, let the protocol decide, send, and move data.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Accounts;
use super::clock::Clock;
use super::control::{ControlLink, Incoming};
use super::executor::Executor;
use super::inbox::{Command, Inbox};
use super::ledger::Ledger;
use super::offload::Offload;
use super::recorder::Recorder;
use crate::backend::Host;
use crate::backend::gpu::Gpus;
use crate::bootstrap::{HeldSockets, Wiring};
use crate::error::{Error, ErrorKind, Result, error};
use crate::linux::Poller;
use crate::protocol::{Decision, Event, Message, Node, Policy, Rank, RankSet, SetId};
use crate::transport::{Chime, Rest};
use crate::warning::warn;

/// With this many batches in hand, the coordinator lets the next ones fill up.
const BATCHES_AHEAD: usize = 2;
/// A data link usually breaks because some rank has failed, perhaps a third one. The control links
/// get this long to bring that first cause: members notice a frozen one up to two ticks apart.
const GRACE: Duration = Duration::from_secs(1);
/// How long the cause of a failure may take to get out.
const LINGER: Duration = Duration::from_millis(300);
/// A caller that has waited this long for a decision counts as blocked.
const BLOCKED: Duration = Duration::from_millis(500);
/// A long run of submissions goes out in parts, so that the coordinator works on the first meanwhile.
const COMMANDS_PER_TURN: usize = 128;

/// The member has finished, or the job has failed. All operations have their results.
pub(super) struct Ended;

pub(super) struct Core {
    node: Node,
    /// In the order of the node's neighbours.
    control: Vec<ControlLink>,
    /// One for each of this member's ranks, in order.
    executors: Vec<Executor>,
    offload: Offload,
    recorder: Recorder,
    poller: Arc<Poller>,
    chime: Arc<Chime>,
    clock: Clock,
    first_rank: Rank,

    _held: HeldSockets,
    /// If not, sockets bring only wake-ups and deaths, and a turn need not ask the kernel.
    spans_hosts: bool,
    /// The ranks that have not left the job.
    staying: RankSet,
    /// A data link's error, and when it becomes the job's.
    suspicion: Option<(Error, Duration)>,
}

impl Core {
    pub fn new(wiring: Wiring, gpus: Arc<Gpus>, accounts: &Accounts, policy: Policy) -> Self {
        let Wiring {
            layout,
            me,
            poller,
            chime,
            bell,
            mut control,
            meshes,
            spans_hosts,
            origin,
            heap,
            held,
            ..
        } = wiring;
        let ranks = layout.members()[me].ranks.clone();
        let executor = |((rank, mesh), stats)| {
            let ledger = Ledger::new(rank, Arc::clone(stats), origin);
            Executor::new(rank, Host::new(layout.clone(), rank, mesh, heap.clone()), ledger)
        };
        let node = Node::new(layout.clone(), me, policy);
        control.sort_by_key(|(member, _)| *member);
        assert!(node.neighbours().eq(control.iter().map(|(member, _)| *member)));
        Self {
            node,
            control: control.into_iter().map(|(_, link)| ControlLink::new(link)).collect(),
            executors: ranks.clone().zip(meshes).zip(&accounts.stats).map(executor).collect(),
            offload: Offload::new(gpus, layout, me, policy, bell),
            recorder: Recorder::new(accounts.timeline.clone()),
            poller,
            chime,
            clock: Clock::new(policy.tick()),
            first_rank: ranks.start,

            _held: held,
            spans_hosts,
            staying: RankSet::range(ranks),
            suspicion: None,
        }
    }

    /// Does a bounded amount of work and returns whether there was any. If there was none, there
    /// is none until the doorbell rings, a socket has news or a tick is due.
    ///
    /// This never unwinds: a blocking caller must not return while its buffer is still in use.
    pub fn turn(&mut self, inbox: &Inbox) -> Result<bool, Ended> {
        catch_unwind(AssertUnwindSafe(|| self.try_turn(inbox))).unwrap_or_else(|_| {
            let cause = error!(System, "the engine of rank {} panicked", self.first_rank);
            let _ = catch_unwind(AssertUnwindSafe(|| {
                self.node.abort(cause.clone());
                self.transmit()
            }));
            Err(self.fail(inbox, &cause))
        })
    }

    /// Waits at most `timeout` for news on a socket.
    pub fn poll_sockets(&mut self, timeout: Duration) {
        if let Err(why) = self.poller.poll(timeout) {
            self.break_down(&why);
        }
        self.chime.drain();
    }

    /// Fails the job, at the next turn, over a system call that should always work.
    pub fn break_down(&mut self, why: &std::io::Error) {
        self.node
            .abort(error!(System, "rank {} cannot wait for its sockets: {why}", self.first_rank));
    }

    /// How lightly the engine must sleep.
    pub fn rest(&self) -> Rest {
        let idle = self.is_idle()
            && !self.recorder.is_draining()
            && !self.staying.is_empty()
            && self.control.iter().all(ControlLink::is_flushed);
        if idle { Rest::Idle } else { Rest::Waiting }
    }

    pub fn is_moving_data(&self) -> bool {
        self.host_backlog() > 0
    }

    fn host_backlog(&self) -> usize {
        self.executors.iter().map(Executor::backlog).max().unwrap_or(0)
    }

    fn is_idle(&self) -> bool {
        self.executors.iter().all(Executor::is_idle) && self.offload.backlog() == 0
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    pub fn until_tick(&self) -> Duration {
        self.clock.until_tick()
    }

    fn try_turn(&mut self, inbox: &Inbox) -> Result<bool, Ended> {
        let (now, tick) = self.clock.read();
        if self.spans_hosts || tick {
            self.poll_sockets(Duration::ZERO);
        }
        // In this order: requests that piled up while this member slept came before its own.
        let mut moved = self.receive(now) | self.take_commands(inbox, now);
        if tick {
            self.tick(now);
        }
        if let Some((cause, _)) = self.suspicion.take_if(|(_, due)| now >= *due) {
            self.node.abort(cause);
        }
        let reported = self.offload.advance(&mut self.node, now);
        moved |= self.weigh(reported, now);
        let (on_host, on_devices) = (self.host_backlog(), self.offload.backlog());
        self.node.flush(|next| match next {
            Decision::Run(batch) if batch.clique.is_some() => on_devices >= BATCHES_AHEAD,
            _ => on_host >= BATCHES_AHEAD,
        });
        self.recorder.collect(&mut self.executors, &mut self.node);
        if self.staying.is_empty() && self.is_idle() && !self.offload.is_needed() {
            self.node.retire();
        }
        self.transmit();
        while let Some(event) = self.node.poll_event() {
            moved = true;
            match event {
                Event::Decided(decision) => self.assign(decision, inbox),
                Event::Warning(text) => warn(&text),
                Event::Record(on) => self.recorder.switch(on, &mut self.executors),
                Event::Traced(trace) => self.recorder.write(trace),
                Event::Failed(cause) => {
                    self.linger();
                    return Err(self.fail(inbox, &cause));
                }
                Event::Finished => return Err(Ended),
            }
        }
        moved |= self.recorder.drain(&self.executors, &mut self.node);
        for index in 0..self.executors.len() {
            let advanced = self.executors[index].advance(inbox, self.offload.ended());
            moved |= self.weigh(advanced, now);
        }
        Ok(moved)
    }

    fn tick(&mut self, now: Duration) {
        let long_ago =
            self.clock.moment().checked_sub(BLOCKED).filter(|_| self.offload.backlog() == 0);
        for executor in &self.executors {
            if long_ago.is_some_and(|moment| executor.is_blocked_since(moment)) {
                self.node.blocked(executor.rank, now);
            }
        }
        self.node.handle_tick(now);
        self.poller.find_cuts(now);
    }

    /// Returns whether a backend has moved. Its error becomes the job's, at once or after the grace.
    fn weigh(&mut self, advanced: Result<bool>, now: Duration) -> bool {
        match advanced {
            Ok(moved) => return moved,
            Err(cause) if cause.kind() == ErrorKind::PeerLost => {
                self.suspicion.get_or_insert((cause, now + GRACE));
            }
            Err(cause) => self.node.abort(cause),
        }
        true
    }

    fn assign(&mut self, decision: Decision, inbox: &Inbox) {
        let (executors, now) = (self.executors.iter_mut(), self.clock.moment());
        match decision {
            Decision::Clique(clique, directive) => {
                self.offload.direct(clique, directive, &mut self.executors, inbox)
            }
            Decision::Run(batch) if batch.clique.is_some() => {
                self.offload.run(*batch, &mut self.executors, now)
            }
            Decision::Run(batch) => {
                let mut own =
                    executors.filter(|executor| batch.contributors.contains(executor.rank));
                let first = own.next().expect("a decision goes only to members that it concerns");
                own.for_each(|executor| executor.run(batch.clone(), now));
                first.run(batch, now);
            }
            Decision::Settle { ranks, descriptor, verdict, last } => {
                for executor in executors.filter(|executor| ranks.contains(executor.rank)) {
                    executor.settle(&descriptor, verdict.clone(), last, self.offload.given(), now);
                }
            }
        }
    }

    fn take_commands(&mut self, inbox: &Inbox, now: Duration) -> bool {
        let mut moved = false;
        for command in std::iter::from_fn(|| inbox.pop()).take(COMMANDS_PER_TURN) {
            moved = true;
            match command {
                Command::Submit(request, operation) => {
                    self.executors[request.rank - self.first_rank]
                        .open(request.descriptor.key.clone(), (operation, self.clock.moment()));
                    self.node.submit(request, now);
                }
                // Leaving the job covers every process set, and nothing may follow the goodbye.
                Command::Leave(rank, _) if !self.staying.contains(rank) => {}
                Command::Leave(rank, set) => {
                    if set == SetId::WORLD {
                        self.staying = self.staying.difference(&RankSet::single(rank));
                    }
                    self.node.leave(rank, set, now);
                }
                Command::Abort(cause) => self.node.abort(cause),
                Command::Record(stopped) => {
                    self.node.record(stopped.is_none());
                    self.recorder.waiter = stopped;
                }
            }
        }
        moved
    }

    /// Returns whether anything has come that more may follow. A sign of life is no reason to spin.
    fn receive(&mut self, now: Duration) -> bool {
        let mut moved = false;
        for (index, link) in self.control.iter_mut().enumerate() {
            link.receive(|incoming| {
                moved |= !matches!(
                    incoming,
                    Incoming::Message(Message::Heartbeat | Message::Blocked(_))
                );
                match incoming {
                    Incoming::Message(message) => self.node.handle_message(index, message, now),
                    Incoming::Garbage(why) => self.node.handle_garbage(index, &why),
                    Incoming::Closed => self.node.handle_link_closed(index),
                }
            });
        }
        moved
    }

    /// All that a turn has for one neighbour goes in one write.
    fn transmit(&mut self) {
        while let Some(transmit) = self.node.poll_transmit() {
            self.control[transmit.link].enqueue(transmit.message, transmit.urgent);
        }
        self.control.iter_mut().for_each(ControlLink::flush);
    }

    /// Gives the cause of a failure a moment to get out from behind earlier messages.
    fn linger(&mut self) {
        let deadline = Instant::now() + LINGER;
        while !self.control.iter().all(ControlLink::is_flushed) && Instant::now() < deadline {
            self.poll_sockets(Duration::from_millis(1));
            self.transmit();
        }
    }

    fn fail(&mut self, inbox: &Inbox, cause: &Error) -> Ended {
        inbox.fail(cause);
        self.executors.iter_mut().for_each(|executor| executor.fail(inbox, cause));
        self.offload.fail(inbox, cause);
        Ended
    }
}
