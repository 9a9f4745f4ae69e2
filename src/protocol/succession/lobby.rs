//! The processes that wait to be let in.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Peer, PeerId};
use crate::error::{Error, error};
use crate::protocol::{RankSet, limits};

/// A candidate that has not knocked for this long is taken to have gone.
const EXPIRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Lobby(BTreeMap<PeerId, Entry>);

struct Entry {
    peer: Peer,
    founders: Option<usize>,
    knocked: Duration,
}

impl Lobby {
    pub fn admit(&mut self, peer: Peer, founders: Option<usize>, now: Duration) {
        if self.0.len() < limits::ELASTIC_RANKS || self.0.contains_key(&peer.id) {
            self.0.insert(peer.id, Entry { peer, founders, knocked: now });
        }
    }

    pub fn remove(&mut self, id: PeerId) {
        self.0.remove(&id);
    }

    pub fn expire(&mut self, now: Duration) {
        self.0.retain(|_, entry| now - entry.knocked <= EXPIRY);
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Peer> {
        self.0.values().map(|entry| &entry.peer)
    }

    /// A process for each rank of a new job of `size`, with `me` as rank 0, or else the ranks that
    /// have none.
    pub fn founders(&self, me: PeerId, size: usize) -> Result<Vec<Peer>, RankSet> {
        let offers = self.0.values().filter(|entry| entry.founders == Some(size));
        let seated: BTreeMap<_, _> = offers
            .filter_map(|Entry { peer, .. }| Some((peer.seat?, peer)))
            .filter(|&(seat, peer)| seat < size && (seat > 0 || peer.id == me))
            .collect();
        match RankSet::range(0..size).difference(&seated.keys().copied().collect()) {
            missing if missing.is_empty() => Ok(seated.into_values().cloned().collect()),
            missing => Err(missing),
        }
    }
}

/// Why a candidate with these settings cannot be let in, if it cannot.
pub(super) fn objection(ours: &[(String, String)], theirs: &[(String, String)]) -> Option<Error> {
    let ((name, ours), (_, theirs)) = ours.iter().zip(theirs).find(|(a, b)| a != b)?;
    Some(error!(
        Config,
        "{name} must be the same on all ranks, but it is {theirs} here and {ours} in the job"
    ))
}
