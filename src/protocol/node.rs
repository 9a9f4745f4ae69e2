//! One member's part of the protocol: relaying, liveness and the end of the job.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::coordinator::Coordinator;
use super::relay::Relay;
use super::{
    Bulletin, Clique, Decision, Layout, MemberId, Message, Name, Rank, RankSet, Request, SetId,
    Trace,
};
use crate::error::{Error, error};

/// The settings that the protocol uses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub fusion_threshold: usize,
    pub peer_timeout: Duration,
    pub stall_warning: Duration,
    pub stall_timeout: Duration,
}

impl Policy {
    /// How often [`Node::handle_tick`] must be called.
    pub fn tick(&self) -> Duration {
        let shortest = self.peer_timeout.min(self.stall_warning).min(self.stall_timeout);
        (shortest / 8).clamp(Duration::from_millis(1), Duration::from_millis(250))
    }
}

/// What a node asks its engine to do.
#[derive(Debug)]
pub(crate) enum Event {
    /// Carry this out, after all earlier decisions.
    Decided(Decision),
    Warning(String),
    /// Whether to record the decisions that follow. After `false`, call [`Node::recorded`].
    Record(bool),
    /// For the timeline, on member 0.
    Traced(Trace),
    /// The job is over. Nothing follows.
    Failed(Error),
    /// No member needs this one any more. Nothing follows.
    Finished,
}

/// A message for a neighbour.
pub(crate) struct Transmit {
    /// An index into [`Node::neighbours`].
    pub link: usize,
    pub message: Message,
    /// Whether the neighbour must act on it even if its own ranks have nothing pending.
    pub urgent: bool,
}

struct Neighbour {
    member: MemberId,
    /// The ranks of the neighbour itself, and for a child, all that are reached through it.
    own: RankSet,
    subtree: RankSet,
    heard: Duration,
    open: bool,
    /// It has been told to stop recording, and has yet to confirm.
    owes_traces: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// Own work is done, but children may still need a relay or a coordinator.
    Retired,
    /// Waiting for the parent to answer a goodbye.
    Parting,
    Ended,
}

pub(crate) struct Node {
    layout: Arc<Layout>,
    policy: Policy,
    ranks: RankSet,
    /// The parent first, unless this is member 0, and then the children.
    neighbours: Vec<Neighbour>,
    coordinator: Option<Box<Coordinator>>,
    /// `None` where there is nothing to merge.
    relay: Option<Box<Relay>>,
    phase: Phase,
    transmits: VecDeque<Transmit>,
    events: VecDeque<Event>,
}

const PARENT: usize = 0;

impl Node {
    /// Time starts at zero here.
    pub fn new(layout: Arc<Layout>, me: MemberId, policy: Policy) -> Self {
        let ranks_of = |member: MemberId| RankSet::range(layout.members()[member].ranks.clone());
        let neighbour = |member, subtree| Neighbour {
            member,
            own: ranks_of(member),
            subtree,
            heard: Duration::ZERO,
            open: true,
            owes_traces: false,
        };
        let parent = layout.parent(me).map(|parent| neighbour(parent, RankSet::default()));
        let children = layout.children(me).map(|child| neighbour(child, layout.subtree(child)));
        let subtree = layout.subtree(me);
        Self {
            ranks: ranks_of(me),
            relay: (me != 0 && subtree.len() > 1).then(|| Box::new(Relay::new(subtree))),
            neighbours: parent.into_iter().chain(children).collect(),
            coordinator: (me == 0).then(|| Box::new(Coordinator::new(layout.clone(), policy))),
            layout,
            policy,
            phase: Phase::Running,
            transmits: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// The members at the other end of this node's links, in the order of their indices.
    pub fn neighbours(&self) -> impl Iterator<Item = MemberId> + '_ {
        self.neighbours.iter().map(|neighbour| neighbour.member)
    }

    pub fn submit(&mut self, request: Request, now: Duration) {
        if self.phase == Phase::Ended {
            return;
        }
        if let Some(coordinator) = &mut self.coordinator {
            if let Err(cause) = coordinator.request(request, now) {
                self.abort(cause);
            }
        } else if let Some(relay) = &mut self.relay {
            relay.offer(request, |request| self.transmits.push_back(upward(request)));
        } else {
            self.transmits.push_back(upward(request));
        }
    }

    /// Says that `rank` will submit nothing more to `set`, or to the sets made from it.
    pub fn leave(&mut self, rank: Rank, set: SetId, now: Duration) {
        match &mut self.coordinator {
            Some(coordinator) => coordinator.leave(rank, set, now),
            None => {
                if let Some(relay) = &mut self.relay {
                    relay.leave(set, |request| self.transmits.push_back(upward(request)));
                }
                self.send(PARENT, Message::Leave { rank, set }, true);
            }
        }
    }

    /// Says that a caller of `rank` has long been waiting for a decision. It counts for about a tick.
    pub fn blocked(&mut self, rank: Rank, now: Duration) {
        match &mut self.coordinator {
            Some(coordinator) => coordinator.blocked(rank, now),
            None => self.send(PARENT, Message::Blocked(rank), true),
        }
    }

    /// Passes news of a clique towards the coordinator.
    pub fn tell(&mut self, clique: Clique, bulletin: Bulletin) {
        let Some(coordinator) = &mut self.coordinator else {
            return self.send(PARENT, Message::Bulletin(clique, bulletin), true);
        };
        if let Some(directive) = coordinator.cliques.hear(&clique, bulletin) {
            self.distribute(Decision::Clique(clique, directive));
        }
    }

    /// Starts or stops the timeline on this member and all below it.
    pub fn record(&mut self, on: bool) {
        for link in usize::from(self.coordinator.is_none())..self.neighbours.len() {
            self.neighbours[link].owes_traces = !on;
            self.send(link, Message::Record(on), true);
        }
        self.events.push_back(Event::Record(on));
    }

    /// Passes a trace towards member 0.
    pub fn trace(&mut self, trace: Trace) {
        match self.phase {
            Phase::Parting | Phase::Ended => {}
            _ if self.coordinator.is_some() => self.events.push_back(Event::Traced(trace)),
            _ => self.send(PARENT, Message::Trace(trace), false),
        }
    }

    /// Says that this member's own traces have all been passed on. Returns whether those of its
    /// subtree have too, and must be called again until it does.
    pub fn recorded(&mut self) -> bool {
        let is_complete = !self.neighbours.iter().any(|child| child.open && child.owes_traces);
        if is_complete && self.coordinator.is_none() && self.phase != Phase::Parting {
            self.send(PARENT, Message::Recorded, true);
        }
        is_complete
    }

    /// Says that this member's ranks have all left the job, and that their operations have ended.
    pub fn retire(&mut self) {
        if self.phase == Phase::Running {
            self.phase = Phase::Retired;
            self.part_if_unneeded();
        }
    }

    /// Ends the job on all members. Only the first cause counts.
    pub fn abort(&mut self, cause: Error) {
        if self.phase != Phase::Ended {
            for link in 0..self.neighbours.len() {
                self.send(link, Message::Abort(cause.clone()), true);
            }
            self.end(Event::Failed(cause));
        }
    }

    pub fn handle_message(&mut self, link: usize, message: Message, now: Duration) {
        let from_parent = self.is_parent(link);
        let neighbour = &mut self.neighbours[link];
        if self.phase == Phase::Ended || !neighbour.open {
            return;
        }
        neighbour.heard = now;
        match message {
            Message::Request(request)
                if neighbour.subtree.contains(request.rank)
                    && neighbour.subtree.includes(&request.earlier) =>
            {
                self.submit(request, now)
            }
            Message::Leave { rank, set } if neighbour.subtree.contains(rank) => {
                self.leave(rank, set, now)
            }
            Message::Bulletin(clique, bulletin) if !from_parent => self.tell(clique, bulletin),
            Message::Decision(decision) if from_parent => self.distribute(decision),
            Message::Blocked(rank) if neighbour.subtree.contains(rank) => self.blocked(rank, now),
            Message::Record(on) if from_parent => self.record(on),
            Message::Trace(trace) if neighbour.subtree.contains(trace.rank) => self.trace(trace),
            Message::Recorded if !from_parent => neighbour.owes_traces = false,
            Message::Abort(cause) => {
                neighbour.open = false;
                self.abort(cause);
            }
            Message::Heartbeat => {}
            Message::Goodbye if !from_parent => {
                self.send(link, Message::Goodbye, true);
                self.neighbours[link].open = false;
                self.part_if_unneeded();
            }
            Message::Goodbye if self.phase == Phase::Parting => self.end(Event::Finished),
            _ => self.handle_garbage(link, "it is not that member's to send"),
        }
    }

    /// Says that the link brought bytes which are no message.
    pub fn handle_garbage(&mut self, link: usize, why: &str) {
        let who = self.layout.describe(self.neighbours[link].member);
        self.abort(error!(PeerLost, "{who} sent a bad message: {why}"));
    }

    /// Says that the link has closed, after all that it brought has been handled.
    pub fn handle_link_closed(&mut self, link: usize) {
        if !std::mem::take(&mut self.neighbours[link].open) {
            return;
        }
        if self.phase == Phase::Parting {
            return self.end(Event::Finished);
        }
        let who = self.layout.describe(self.neighbours[link].member);
        self.abort(error!(
            PeerLost,
            "{who} has crashed, or exited without closing its communicator. If ranks have different \
             numbers of batches, call join() on every rank after its last one"
        ));
    }

    pub fn handle_tick(&mut self, now: Duration) {
        if self.phase == Phase::Ended {
            return;
        }
        let timeout = self.policy.peer_timeout;
        if let Some(silent) = self
            .neighbours
            .iter()
            .find(|neighbour| neighbour.open && now - neighbour.heard > timeout)
        {
            let who = self.layout.describe(silent.member);
            return self.abort(error!(
                PeerLost,
                "{who} has been unresponsive for {timeout:?} (RINGFUSE_PEER_TIMEOUT): the process is \
                 stopped or starved, or the network to it is down"
            ));
        }
        if let Some(relay) = &mut self.relay {
            relay.release(|request| self.transmits.push_back(upward(request)));
        }
        if self.phase != Phase::Parting {
            for link in 0..self.neighbours.len() {
                self.send(link, Message::Heartbeat, false);
            }
        }
        match self.coordinator.as_mut().map(|coordinator| coordinator.check_stalls(now)) {
            Some(Ok(Some(warning))) => self.events.push_back(Event::Warning(warning)),
            Some(Err(cause)) => self.abort(cause),
            Some(Ok(None)) | None => {}
        }
    }

    /// Releases what the coordinator has decided since the last call. While this member `is_busy`
    /// with earlier batches of their kind, those that need it stay back and go on filling up.
    pub fn flush(&mut self, is_busy: impl Fn(&Decision) -> bool) {
        while self.phase != Phase::Ended
            && let Some(coordinator) = &mut self.coordinator
            && coordinator
                .decisions
                .front()
                .is_some_and(|next| !(is_busy(next) && next.ranks().intersects(&self.ranks)))
            && let Some(decision) = coordinator.decisions.pop()
        {
            self.distribute(decision);
        }
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn distribute(&mut self, decision: Decision) {
        if let Some(relay) = &mut self.relay {
            relay.note(&decision);
        }
        for link in 0..self.neighbours.len() {
            let Neighbour { own, subtree, .. } = &self.neighbours[link];
            if subtree.intersects(decision.ranks()) {
                let is_expected =
                    own.intersects(decision.ranks()) && !matches!(decision, Decision::Clique(..));
                self.send(link, Message::Decision(decision.clone()), !is_expected);
            }
        }
        if self.ranks.intersects(decision.ranks()) {
            self.events.push_back(Event::Decided(decision));
        }
    }

    fn part_if_unneeded(&mut self) {
        let needed = (0..self.neighbours.len())
            .any(|link| self.neighbours[link].open && !self.is_parent(link));
        if self.phase != Phase::Retired || needed {
            return;
        }
        if self.coordinator.is_some() {
            self.end(Event::Finished);
        } else {
            self.send(PARENT, Message::Goodbye, true);
            self.phase = Phase::Parting;
        }
    }

    fn is_parent(&self, link: usize) -> bool {
        link == PARENT && self.coordinator.is_none()
    }

    fn send(&mut self, link: usize, message: Message, urgent: bool) {
        if self.neighbours[link].open {
            self.transmits.push_back(Transmit { link, message, urgent });
        }
    }

    fn end(&mut self, event: Event) {
        self.phase = Phase::Ended;
        self.neighbours.iter_mut().for_each(|neighbour| neighbour.open = false);
        self.events.push_back(event);
    }
}

fn upward(request: Request) -> Transmit {
    // An operation of the whole job needs the parent's own ranks too, so it can wait until they
    // submit something. A join may complete other operations, and cannot wait.
    let key = &request.descriptor.key;
    let urgent = key.set != SetId::WORLD || matches!(key.name, Name::Join | Name::Set(_));
    Transmit { link: PARENT, message: Message::Request(request), urgent }
}
