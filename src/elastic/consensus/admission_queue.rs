//! The candidates that have asked this process to be admitted, and are still waiting.

use std::collections::BTreeMap;
use std::time::Duration;

use proto::{RankSet, limits};

use super::generation::{Peer, PeerId};

/// A candidate that has not repeated its request for this long is taken to have gone.
const EXPIRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct AdmissionQueue(BTreeMap<PeerId, Entry>);

struct Entry {
    peer: Peer,
    /// The size of the new job that the candidate has offered to start, if any.
    initial_size: Option<usize>,
    requested_at: Duration,
}

impl AdmissionQueue {
    pub fn insert(&mut self, peer: Peer, initial_size: Option<usize>, now: Duration) {
        if self.0.len() < limits::ELASTIC_RANKS || self.0.contains_key(&peer.id) {
            self.0.insert(peer.id, Entry { peer, initial_size, requested_at: now });
        }
    }

    pub fn remove(&mut self, id: PeerId) {
        self.0.remove(&id);
    }

    pub fn expire(&mut self, now: Duration) {
        self.0.retain(|_, entry| now - entry.requested_at <= EXPIRY);
    }

    pub fn peers(&self) -> Vec<Peer> {
        self.0.values().map(|entry| entry.peer.clone()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The members for generation 0 of a new job of `size` ranks, in which `me` is rank 0. The error
    /// lists the ranks for which no process has come yet.
    pub fn initial_members(&self, me: PeerId, size: usize) -> Result<Vec<Peer>, RankSet> {
        let by_rank: BTreeMap<_, _> = (self.0.values())
            .filter(|entry| entry.initial_size == Some(size))
            .filter_map(|Entry { peer, .. }| Some((peer.launcher_rank?, peer)))
            .filter(|&(rank, peer)| rank < size && (rank > 0 || peer.id == me))
            .collect();
        let missing: RankSet = (0..size).filter(|rank| !by_rank.contains_key(rank)).collect();
        if missing.is_empty() { Ok(by_rank.into_values().cloned().collect()) } else { Err(missing) }
    }
}
