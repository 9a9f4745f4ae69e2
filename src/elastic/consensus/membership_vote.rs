//! One process's part in the votes that admit new members and drop lost ones. This file passes each
//! event to the process's current role, and changes the role when a generation is chosen.

use std::sync::Arc;
use std::time::Duration;

use super::acceptor::Acceptor;
use super::candidate::Candidate;
use super::generation::{Generation, Peer, PeerId};
use super::message::{AcceptorState, Body, Message, Recipient};
use super::state::{Rules, State};
use crate::error::{Error, Result, error};

/// What the network tells the consensus.
pub(crate) enum Event {
    Message(Message),
    /// The process has certainly ended, and this was its last state.
    Death(PeerId, AcceptorState),
    /// Nothing listens at the process's addresses. That ends the wait for it, but proves no death.
    Unreachable(PeerId),
    /// Nothing listens at the seed address with this index.
    VacantSeed(usize),
}

/// Times are counted from the moment at which this value is made.
#[derive(Default)]
pub(crate) struct Consensus {
    state: State,
    /// What this process uses until it is admitted.
    candidate: Candidate,
    /// `Some` from the moment at which this process is admitted.
    acceptor: Option<Acceptor>,
}

impl Consensus {
    pub fn new(me: Peer, rules: Rules) -> Self {
        Self { state: State { me, rules, ..State::default() }, ..Self::default() }
    }

    /// What the others may learn once this process is dead. The caller must record it where they can
    /// find it before sending any message.
    pub fn acceptor_state(&self, is_work_done: bool) -> AcceptorState {
        let Some(acceptor) = &self.acceptor else { return AcceptorState::default() };
        let generation = self.state.generation.clone();
        AcceptorState { generation, vote: acceptor.vote.clone(), is_work_done }
    }

    /// Whether any process waits to be admitted.
    pub fn has_candidates(&self) -> bool {
        !self.state.candidates.is_empty()
    }

    /// Whether this process is a member of a generation that needs a successor.
    pub fn is_voting(&self) -> bool {
        self.acceptor.as_ref().is_some_and(Acceptor::is_voting)
    }

    /// Updates [`Peer::is_hidden`] of this process.
    pub fn set_hidden(&mut self, is_hidden: bool) {
        self.state.me.is_hidden = is_hidden;
    }

    /// Whether a member of this generation has died before the work was done.
    pub fn has_lost_member(&self) -> bool {
        !self.state.is_work_done && self.state.members().any(|member| self.state.is_dead(member.id))
    }

    /// Starts the vote on a successor to the generation with this number, unless it has one already.
    pub fn end_generation(&mut self, number: u64, now: Duration) {
        if let Some(acceptor) = &mut self.acceptor
            && self.state.current().id.number == number
        {
            acceptor.start_vote(now);
        }
        self.handle_tick(now);
    }

    /// Ends this process's part in the job, and tells the others. Those on other hosts would have no
    /// other proof that it has ended.
    pub fn leave(&mut self, is_work_done: bool) {
        let last_state = self.acceptor_state(is_work_done);
        let state = &mut self.state;
        let others: Vec<_> = state.members().cloned().chain(state.candidates.peers()).collect();
        others.iter().for_each(|peer| state.send(peer, Body::Leave(last_state.clone())));
        state.has_ended = true;
    }

    pub fn handle(&mut self, event: Event, now: Duration) {
        match event {
            Event::Message(_) if self.state.has_ended => return,
            Event::Message(message) if !message.is_plausible() => {
                self.end_for_bad_message(&format!("the process ({})", message.from.description));
            }
            Event::Death(_, last_state) if !last_state.is_plausible() => {
                self.end_for_bad_message("a process that has died");
            }
            Event::Message(message) => self.handle_message(message, now),
            Event::Death(id, last_state) => self.handle_death(id, last_state, now),
            Event::Unreachable(id) => {
                self.state.candidates.remove(id);
                if let Some(acceptor) = &mut self.acceptor {
                    acceptor.unreachable.insert(id);
                }
            }
            Event::VacantSeed(seed) => _ = self.candidate.seeds_without_job.insert(seed),
        }
        self.handle_tick(now);
    }

    /// Must be called at least as often as messages are to be sent again, which is every 100 ms.
    pub fn handle_tick(&mut self, now: Duration) {
        self.state.candidates.expire(now);
        let chosen = match &mut self.acceptor {
            _ if self.state.has_ended => None,
            None => self.candidate.advance(&mut self.state, now),
            Some(acceptor) => acceptor.advance(&mut self.state, now),
        };
        let Some(next) = chosen else { return };
        let dropped: Vec<_> = self.state.members().filter(|it| !next.has(it.id)).cloned().collect();
        for peer in dropped.iter().chain(&next.members) {
            self.state.send(peer, Body::Chosen(next.clone()));
        }
        self.learn(next, now);
    }

    pub fn poll_message(&mut self) -> Option<(Recipient, Message)> {
        self.state.outbox.pop_front()
    }

    /// `Ok` says that this process is a member of a new generation, and that the one before is over.
    /// `Err` says why this process has no further part in the job. Nothing follows an error.
    pub fn poll_outcome(&mut self) -> Option<Result<Arc<Generation>>> {
        self.state.outcomes.pop_front()
    }

    fn end_for_bad_message(&mut self, who: &str) {
        let why = "it has a generation, ballot or count out of range";
        self.state.end(error!(PeerLost, "{who} sent a bad message: {why}"));
    }

    fn handle_message(&mut self, message: Message, now: Duration) {
        let Message { from, generation: theirs, body } = message;
        let ours = self.state.generation_id();
        let state = &mut self.state;
        match (body, &mut self.acceptor) {
            (Body::Leave(last_state), _) => self.handle_death(from.id, last_state, now),
            (Body::Chosen(generation), _) => self.learn(generation, now),
            // A candidate answers only those that offer to start a new job with it.
            (Body::AdmissionRequest { initial_size: None, .. }, None) => {}
            (Body::AdmissionRequest { .. }, _) if state.is_dead(from.id) => {}
            (Body::AdmissionRequest { settings, initial_size }, acceptor) => {
                match (settings_mismatch(&state.rules.shared_settings, &settings), acceptor) {
                    (Some(cause), _) => state.send(&from, Body::AdmissionRefused(cause.0)),
                    (None, None) => state.candidates.insert(from, initial_size, now),
                    // A member queues a candidate only once the candidate knows the current
                    // generation, because that shows that messages reach it.
                    _ if theirs != ours => state.send(&from, Body::Chosen(state.current())),
                    _ if state.current().has(from.id) => state.send(&from, Body::Ping),
                    _ => {
                        state.send(&from, Body::Ping);
                        state.candidates.insert(from, initial_size, now);
                    }
                }
            }
            // Several seed addresses may lead to one process, even to the one that asks.
            (Body::Probe(seed), None) if ours.is_none() && from.id != state.me.id => {
                state.send(&from, Body::NoJob(seed));
            }
            (Body::Probe(seed) | Body::NoJob(seed), None) if ours.is_none() => {
                self.candidate.seeds_without_job.insert(seed);
            }
            // Of two processes in different generations, the one that is behind must catch up.
            _ if theirs.is_some_and(|id| id.is_after(ours)) => state.send(&from, Body::Ping),
            _ if ours.is_some_and(|id| id.is_after(theirs)) => {
                state.send(&from, Body::Chosen(state.current()));
            }
            (Body::AdmissionRefused(cause), None) => state.end(Error(cause)),
            (Body::Ping, None) => self.candidate.answered_at = now,
            (body, Some(acceptor)) if theirs == ours && state.current().has(from.id) => {
                acceptor.handle(state, &from, body, now);
            }
            _ => {}
        }
    }

    fn handle_death(&mut self, id: PeerId, last_state: AcceptorState, now: Duration) {
        let AcceptorState { generation, vote, is_work_done } = last_state;
        let theirs = generation.as_ref().map(|generation| generation.id);
        self.state.deaths.insert(id, (theirs, vote));
        self.state.candidates.remove(id);
        if let Some(generation) = generation {
            self.learn(generation, now);
        }
        self.state.is_work_done |= is_work_done && theirs == self.state.generation_id();
    }

    /// Moves on to a generation that has been chosen, unless this process is past it already.
    fn learn(&mut self, generation: Arc<Generation>, now: Duration) {
        let ours = self.state.generation_id();
        let state = &mut self.state;
        let is_candidate = self.acceptor.is_none();
        let is_listed = generation.has(state.me.id);
        // A candidate takes any generation that lists it, unless it knows a later one of that job.
        let is_new = if is_candidate && is_listed {
            !ours.is_some_and(|ours| ours.is_after(Some(generation.id)))
        } else {
            generation.id.is_after(ours)
        };
        if state.has_ended || !is_new {
            return;
        }
        state.deaths.retain(|id, _| generation.has(*id));
        generation.members.iter().for_each(|member| state.candidates.remove(member.id));
        state.generation = Some(generation.clone());
        state.is_work_done = false;
        if is_candidate && !is_listed {
            self.candidate = Candidate { answered_at: now, ..Candidate::default() };
            return;
        }
        // A dropped member starts afresh too: its last state must show that its generation is over.
        self.acceptor = Some(Acceptor::default());
        if is_listed {
            return state.outcomes.push_back(Ok(generation));
        }
        let number = generation.id.number;
        state.end(error!(
            PeerLost,
            "the job has gone on without this process, as generation {number}. The process was \
             stopped, starved of CPU time or cut off for too long. Start it again to be admitted"
        ));
    }
}

/// The error for a candidate whose settings differ from the job's. The candidate is who reads it.
fn settings_mismatch(ours: &[(String, String)], theirs: &[(String, String)]) -> Option<Error> {
    let ((name, ours), (_, theirs)) = ours.iter().zip(theirs).find(|(a, b)| a != b)?;
    Some(error!(
        Config,
        "{name} must be the same on all ranks, but it is {theirs} here and {ours} in the job"
    ))
}
