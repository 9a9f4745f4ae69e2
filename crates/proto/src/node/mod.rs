//! One member's part of the protocol. This file passes requests up the tree and decisions down. The
//! files beside it handle the node's `ending`, `plans`, `queries`, `stalls` and the `timeline`.

mod ending;
mod plans;
mod queries;
mod stalls;
mod timeline;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::back_pressure::Paced;
use crate::coordinator::{Alarm, Coordinator};
use crate::relay::Relay;
use crate::{
    Backlog, CommCommand, CommEvent, Decision, Descriptor, Failure, Layout, LeaveCause, MemberId,
    Message, Name, NcclComm, NoRoom, Policy, Query, Rank, RankReports, RankSet, Report, Request,
    SetId, Trace, Verdict, failure,
};

/// What a node asks its engine to do.
#[derive(Debug)]
pub enum Event {
    /// The engine must carry out this decision, after all earlier ones.
    Decided(Decision),
    /// The engine must pass this to the planners of its ranks.
    Verdict(Verdict),
    Warning(String),
    /// Whether to record the decisions that follow. After `false`, the engine must call
    /// [`Node::recorded`].
    Record(bool),
    /// A trace for the timeline. Only member 0 gets these.
    Traced(Trace),
    /// The engine must call [`Node::answer`], now or soon.
    Asked(Query),
    /// One member's answer to the call of [`Node::ask`] that returned this number.
    Answered(u64, Box<Report>),
    /// The job is over. No event follows.
    Failed(Failure),
    /// No member needs this one any more. No event follows.
    Finished,
}

/// A message for a neighbour.
pub struct Transmit {
    /// An index into [`Node::neighbours`].
    pub link: usize,
    pub message: Message,
    /// Whether the neighbour must be woken for the message even if its own ranks have nothing pending.
    pub urgent: bool,
}

/// A stall report that waits for the ranks' answers.
struct PendingReport {
    alarm: Alarm,
    number: u64,
    deadline: Duration,
    asked: RankSet,
    answers: RankReports,
}

/// The parent or a child of this member.
struct Neighbour {
    member: MemberId,
    /// The ranks that the neighbour serves itself.
    own: RankSet,
    /// For a child, all ranks that are reached through it. Empty for the parent.
    subtree: RankSet,
    last_heard: Duration,
    last_interrupted: Duration,
    open: bool,
    /// The child has been told to stop recording, and has not confirmed that yet.
    has_traces_to_send: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The member's own work is done, but its children may still need it as relay or coordinator.
    Retired,
    /// The member is waiting for its parent to answer a goodbye.
    Closing,
    Ended,
}

pub struct Node {
    layout: Arc<Layout>,
    policy: Policy,
    me: MemberId,
    ranks: RankSet,
    /// The parent first, unless this is member 0, and then the children.
    neighbours: Vec<Neighbour>,
    coordinator: Option<Box<Coordinator>>,
    /// `None` on member 0, and on a member with only one rank in its subtree.
    relay: Option<Box<Relay>>,
    paced: Paced,
    phase: Phase,
    /// How many queries this member has made.
    queries: u64,
    pending_report: Option<Box<PendingReport>>,
    hung: RankSet,
    transmits: VecDeque<Transmit>,
    events: VecDeque<Event>,
}

const PARENT: usize = 0;

impl Node {
    /// The times that later calls give must be counted from this call.
    pub fn new(layout: Arc<Layout>, me: MemberId, policy: Policy) -> Self {
        let ranks_of = |member: MemberId| RankSet::range(layout.members()[member].ranks.clone());
        let neighbour = |member, subtree| Neighbour {
            member,
            own: ranks_of(member),
            subtree,
            last_heard: Duration::ZERO,
            last_interrupted: Duration::ZERO,
            open: true,
            has_traces_to_send: false,
        };
        let parent = layout.parent(me).map(|parent| neighbour(parent, RankSet::default()));
        let children = layout.children(me).map(|child| neighbour(child, layout.subtree(child)));
        let subtree = layout.subtree(me);
        Self {
            me,
            ranks: ranks_of(me),
            relay: (me != 0 && subtree.len() > 1).then(|| Box::new(Relay::new(subtree))),
            neighbours: parent.into_iter().chain(children).collect(),
            coordinator: (me == 0).then(|| Box::new(Coordinator::new(layout.clone(), policy))),
            layout,
            policy,
            paced: Paced::default(),
            phase: Phase::Running,
            queries: 0,
            pending_report: None,
            hung: RankSet::default(),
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

    /// Says that all ranks of the job have run an operation without negotiating it. Stall reports and the
    /// result of a join take it into account.
    pub fn note_unnegotiated(&mut self, descriptor: &Descriptor, now: Duration) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.note_unnegotiated(descriptor, now);
        }
    }

    /// Whether a timeout is known to have ended the process set. Only member 0 knows of any.
    pub fn has_set_failed(&self, set: SetId) -> bool {
        self.coordinator.as_ref().is_some_and(|coordinator| coordinator.has_failed(set))
    }

    /// Says that `rank` will submit nothing more to `set`, or to the sets made from it.
    pub fn leave(&mut self, rank: Rank, set: SetId, cause: LeaveCause, now: Duration) {
        match &mut self.coordinator {
            Some(coordinator) => {
                self.events.extend(coordinator.leave(rank, set, cause, now).map(Event::Warning));
            }
            None => {
                if let Some(relay) = &mut self.relay {
                    relay.leave(set, |request| self.transmits.push_back(upward(request)));
                }
                self.send(PARENT, Message::Leave { rank, set, cause }, true);
            }
        }
    }

    /// Says that a caller waits for a send that cannot be copied. The send fails if it never could be.
    pub fn report_no_room(&mut self, no_room: Box<NoRoom>) {
        match &mut self.coordinator {
            Some(coordinator) => coordinator.refuse_if_stuck(*no_room),
            None => self.send(PARENT, Message::NoRoom(no_room), true),
        }
    }

    /// Makes the engine give a warning.
    pub fn warn(&mut self, text: String) {
        self.events.push_back(Event::Warning(text));
    }

    /// Passes a member's report of the batches that it has run toward the coordinator.
    fn report_batches(&mut self, rank: Rank, ran: [usize; 2]) {
        match &mut self.coordinator {
            Some(coordinator) => {
                coordinator.backlogs.handle_report(self.layout.member_of(rank), ran)
            }
            // The report matters to member 0 only while it holds a decision, and then any news wakes it.
            None => self.send(PARENT, Message::Ran(rank, ran), self.neighbours[PARENT].member != 0),
        }
    }

    /// Passes news of an NCCL communicator toward the coordinator.
    pub fn report_comm_event(&mut self, nccl_comm: NcclComm, event: CommEvent) {
        let Some(coordinator) = &mut self.coordinator else {
            return self.send(PARENT, Message::CommEvent(nccl_comm, event), true);
        };
        let Some(command) = coordinator.nccl_comms.handle_event(&nccl_comm, event) else { return };
        match Decision::NcclComm(nccl_comm, command) {
            in_order @ Decision::NcclComm(_, CommCommand::Destroy) => {
                coordinator.decisions.push(in_order)
            }
            at_once => self.distribute(at_once),
        }
    }

    pub fn handle_message(&mut self, link: usize, message: Message, now: Duration) {
        let from_parent = self.is_parent(link);
        let neighbour = &mut self.neighbours[link];
        if self.phase == Phase::Ended || !neighbour.open {
            return;
        }
        neighbour.last_heard = now;
        if let Err(why) = message.check(&self.layout) {
            return self.handle_bad_message(link, why);
        }
        match message {
            Message::Request(request)
                if neighbour.subtree.contains(request.rank)
                    && neighbour.subtree.includes(&request.earlier) =>
            {
                self.submit(request, now)
            }
            Message::Leave { rank, set, cause } if neighbour.subtree.contains(rank) => {
                self.leave(rank, set, cause, now)
            }
            Message::CommEvent(nccl_comm, event) if !from_parent => {
                self.report_comm_event(nccl_comm, event)
            }
            Message::Decision(decision) if from_parent => self.distribute(decision),
            Message::Vote(vote) if neighbour.subtree.contains(vote.rank) => self.vote(*vote),
            Message::Verdict(verdict) if from_parent => self.announce_verdict(verdict),
            Message::Blocked(rank) if neighbour.subtree.contains(rank) => self.blocked(rank, now),
            Message::Awaits(rank, key) if neighbour.subtree.contains(rank) => {
                self.awaits(rank, key, now)
            }
            Message::Overdue(overdue) if neighbour.subtree.contains(overdue.rank) => {
                self.report_overdue(overdue, now)
            }
            Message::NoRoom(no_room) if neighbour.subtree.contains(no_room.rank) => {
                self.report_no_room(no_room)
            }
            Message::Ran(rank, ran) if neighbour.subtree.contains(rank) => {
                self.report_batches(rank, ran)
            }
            Message::Record(on) if from_parent => self.record(on),
            Message::Trace(trace) if neighbour.subtree.contains(trace.rank) => self.trace(trace),
            Message::Recorded if !from_parent => neighbour.has_traces_to_send = false,
            Message::Query(query) => self.spread(*query, Some(link)),
            Message::Answer(id, report) => self.pass_back(id, report, now),
            Message::Hung(ranks) if from_parent => self.announce_hung(ranks),
            Message::Abort(cause) => {
                neighbour.open = false;
                self.abort(cause);
            }
            Message::Heartbeat => {}
            Message::Goodbye if !from_parent => {
                self.send(link, Message::Goodbye, true);
                self.neighbours[link].open = false;
                self.close_if_unneeded();
            }
            Message::Goodbye if self.phase == Phase::Closing => self.end(Event::Finished),
            _ => self.handle_bad_message(link, "it is not that member's to send"),
        }
    }

    /// Says that the engine cannot carry out the decision that it has just been given. The job fails, and
    /// no further decision is given.
    pub fn reject_decision(&mut self, why: &str) {
        self.events.retain(|event| !matches!(event, Event::Decided(_)));
        match self.coordinator {
            Some(_) => self.abort(failure!(PeerLost, "some rank sent a bad message: {why}")),
            None => self.handle_bad_message(PARENT, why),
        }
    }

    pub fn handle_tick(&mut self, now: Duration) {
        if self.phase == Phase::Ended {
            return;
        }
        if let Some(cause) = self.silent_neighbour(now) {
            return self.abort(cause);
        }
        if let Some(relay) = &mut self.relay {
            relay.release(|request| self.transmits.push_back(upward(request)));
        }
        if self.phase != Phase::Closing {
            for link in 0..self.neighbours.len() {
                self.send(link, Message::Heartbeat, false);
            }
        }
        self.check_stalls(now);
    }

    /// On member 0, sends what the coordinator has decided, except what it holds back for ranks that
    /// are busy. On other members, reports what the coordinator needs to know of `backlog`.
    ///
    /// The backlog must cover every decision that [`poll_event`](Self::poll_event) has returned.
    pub fn flush(&mut self, backlog: Backlog) {
        match &mut self.coordinator {
            Some(coordinator) => coordinator.note_own_backlog(backlog),
            None => {
                if let Some(ran) = self.paced.take_report(backlog) {
                    self.report_batches(self.layout.members()[self.me].ranks.start, ran);
                }
            }
        }
        while self.phase != Phase::Ended
            && let Some(decision) = self.coordinator.as_mut().and_then(|it| it.poll_decision())
        {
            self.distribute(decision);
        }
    }

    /// Whether the coordinator is holding decisions back. Any message must then wake this member.
    pub fn is_holding_decisions(&self) -> bool {
        self.coordinator.as_ref().is_some_and(|coordinator| !coordinator.decisions.is_empty())
    }

    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front()?;
        if let Event::Decided(decision) = &event
            && self.coordinator.is_none()
        {
            self.paced.note(&self.layout, self.me, decision);
        }
        Some(event)
    }

    fn distribute(&mut self, decision: Decision) {
        if let Some(relay) = &mut self.relay {
            relay.handle_decision(&decision);
        }
        for link in 0..self.neighbours.len() {
            let Neighbour { own, subtree, .. } = &self.neighbours[link];
            if subtree.intersects(decision.ranks()) {
                let is_expected =
                    own.intersects(decision.ranks()) && !matches!(decision, Decision::NcclComm(..));
                self.send(link, Message::Decision(decision.clone()), !is_expected);
            }
        }
        if self.ranks.intersects(decision.ranks()) {
            self.events.push_back(Event::Decided(decision));
        }
    }

    fn child_links(&self) -> Range<usize> {
        let first = if self.is_parent(PARENT) { PARENT + 1 } else { 0 };
        first..self.neighbours.len()
    }

    fn is_parent(&self, link: usize) -> bool {
        link == PARENT && self.coordinator.is_none()
    }

    fn send(&mut self, link: usize, message: Message, urgent: bool) {
        if self.neighbours[link].open {
            self.transmits.push_back(Transmit { link, message, urgent });
        }
    }
}

/// A request on its way to the parent.
fn upward(request: Request) -> Transmit {
    // An operation of the whole job needs the parent's own ranks too, so the parent may sleep until they
    // submit something. A join, a transfer or an operation on a subset may complete without them, and is urgent.
    let key = &request.descriptor.key;
    let urgent = key.set != SetId::WORLD
        || key.name.is_transfer()
        || matches!(key.name, Name::Join | Name::Set(_));
    Transmit { link: PARENT, message: Message::Request(request), urgent }
}
