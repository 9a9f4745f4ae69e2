//! The state that a process keeps in every role: as candidate, as acceptor and as proposer.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::admission_queue::AdmissionQueue;
use super::generation::{Generation, GenerationId, Peer, PeerId};
use super::message::{Body, Message, Recipient, SharedSettings, Vote};
use crate::error::{Error, Result};

/// How often a process that waits for an answer sends its message again.
const RESEND_INTERVAL: Duration = Duration::from_millis(100);

/// The settings that the consensus follows.
#[derive(Clone, Default)]
pub(crate) struct Rules {
    pub min_ranks: usize,
    /// The size of generation 0, if this process is one of those that would start a new job.
    pub initial_size: Option<usize>,
    /// What errors call each seed address.
    pub seeds: Vec<String>,
    pub start_timeout: Duration,
    pub peer_timeout: Duration,
    pub shared_settings: SharedSettings,
}

#[derive(Default)]
pub(super) struct State {
    pub me: Peer,
    pub rules: Rules,
    /// The newest generation that this process knows of, whether or not it is a member.
    pub generation: Option<Arc<Generation>>,
    pub candidates: AdmissionQueue,
    /// The processes that are proven dead, each with its last generation and its last vote.
    pub deaths: BTreeMap<PeerId, (Option<GenerationId>, Vote)>,
    /// Whether a member has ended after the job's work was done.
    pub is_work_done: bool,
    /// Whether this process has no further part in the job.
    pub has_ended: bool,
    pub outbox: VecDeque<(Recipient, Message)>,
    pub outcomes: VecDeque<Result<Arc<Generation>>>,
}

impl State {
    /// The generation of this process, which must be a member.
    pub fn current(&self) -> Arc<Generation> {
        self.generation.clone().expect("a member has a generation")
    }

    pub fn generation_id(&self) -> Option<GenerationId> {
        self.generation.as_ref().map(|generation| generation.id)
    }

    /// The members of the newest generation, or none if no generation is known.
    pub fn members(&self) -> impl Iterator<Item = &Peer> {
        self.generation.iter().flat_map(|generation| &generation.members)
    }

    pub fn is_dead(&self, id: PeerId) -> bool {
        self.deaths.contains_key(&id)
    }

    /// The last vote of each member that is proven dead. A member that died before it learnt of this
    /// generation has cast no vote in it.
    pub fn votes_of_dead(&self) -> Vec<(PeerId, Vote)> {
        let last_vote = |&Peer { id, .. }: &Peer| {
            let (cast_in, vote) = self.deaths.get(&id)?;
            Some((
                id,
                if *cast_in == self.generation_id() { vote.clone() } else { Vote::default() },
            ))
        };
        self.members().filter_map(last_vote).collect()
    }

    /// Sends nothing to this process itself, or to a process that is proven dead.
    pub fn send(&mut self, to: &Peer, body: Body) {
        if to.id != self.me.id && !self.is_dead(to.id) {
            self.enqueue(Recipient::Peer(to.clone()), body);
        }
    }

    pub fn enqueue(&mut self, to: Recipient, body: Body) {
        let message = Message { from: self.me.clone(), generation: self.generation_id(), body };
        self.outbox.push_back((to, message));
    }

    /// Ends this process's part in the job. Only the first cause is reported.
    pub fn end(&mut self, cause: Error) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.outcomes.push_back(Err(cause));
        }
    }
}

/// Whether a message that was last sent at `sent_at` must be sent now. If so, `sent_at` is updated.
pub(super) fn should_send(sent_at: &mut Option<Duration>, now: Duration) -> bool {
    let is_due = sent_at.is_none_or(|sent_at| now - sent_at >= RESEND_INTERVAL);
    if is_due {
        *sent_at = Some(now);
    }
    is_due
}
