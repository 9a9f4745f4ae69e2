//! One use of a name: the n-th requests of all ranks for one key.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::message::Detail;
use super::{Descriptor, Extents, RankSet, Request};

pub(super) struct Turn {
    pub arrived: RankSet,
    /// What the first rank sent.
    pub descriptor: Arc<Descriptor>,
    /// What other ranks sent, if it was something else. The first few variants are enough to
    /// explain a mismatch.
    dissent: Vec<(Arc<Descriptor>, RankSet)>,
    dissenters: RankSet,
    details: Vec<Detail>,
    /// When the first request came.
    pub since: Duration,
}

impl Turn {
    pub fn new(request: Request, now: Duration) -> Self {
        let mut turn = Self {
            arrived: RankSet::default(),
            descriptor: request.descriptor.clone(),
            dissent: Vec::new(),
            dissenters: RankSet::default(),
            details: Vec::new(),
            since: now,
        };
        turn.add(request);
        turn
    }

    pub fn add(&mut self, request: Request) {
        const VARIANTS: usize = 8;
        self.arrived.add(&request.earlier);
        self.arrived.insert(request.rank);
        if request.descriptor != self.descriptor {
            let (ranks, descriptor) = (request.ranks(), request.descriptor);
            self.dissenters.add(&ranks);
            if let Some(same) = self.dissent.iter_mut().find(|(known, _)| *known == descriptor) {
                same.1.add(&ranks);
            } else if self.dissent.len() < VARIANTS {
                self.dissent.push((descriptor, ranks));
            }
        }
        self.details.extend(request.details);
    }

    pub fn is_unanimous(&self) -> bool {
        self.dissenters.is_empty()
    }

    /// Each descriptor with the ranks that sent it, by lowest rank, so that a message about them
    /// does not depend on who came first.
    pub fn variants(&self) -> SmallVec<[(&Descriptor, RankSet); 2]> {
        let mut variants: SmallVec<[_; 2]> =
            self.dissent.iter().map(|(descriptor, ranks)| (&**descriptor, ranks.clone())).collect();
        variants.push((&self.descriptor, self.arrived.difference(&self.dissenters)));
        variants.sort_by_key(|(_, ranks)| ranks.nth(0));
        variants
    }

    /// All ranks' extents, and their devices unless they are on the host, in rank order.
    pub fn take_details(&mut self) -> (Extents, Option<Vec<u16>>) {
        if self.details.is_empty() {
            return Default::default();
        }
        self.details.sort_unstable_by_key(|detail| detail.rank);
        let devices = self.details.iter().map(|detail| detail.device).collect();
        (self.details.drain(..).flat_map(|detail| detail.extents).collect(), devices)
    }
}
