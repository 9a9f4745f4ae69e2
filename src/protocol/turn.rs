//! One use of a name: the n-th requests of all ranks for one key.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::{Descriptor, Extents, Rank, RankSet, Request, Signature};

pub(super) struct Turn {
    pub arrived: RankSet,
    /// What the first rank sent.
    pub descriptor: Arc<Descriptor>,
    /// What other ranks sent, if it was something else. The first few variants are enough to
    /// explain a mismatch.
    dissent: Vec<(Arc<Descriptor>, RankSet)>,
    dissenters: RankSet,
    extents: Vec<(Rank, Extents)>,
    devices: Vec<(Rank, u16)>,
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
            extents: Vec::new(),
            devices: Vec::new(),
            since: now,
        };
        turn.add(request);
        turn
    }

    pub fn add(&mut self, Request { rank, descriptor, extents, device }: Request) {
        const VARIANTS: usize = 8;
        self.arrived.insert(rank);
        if !extents.is_empty() {
            self.extents.push((rank, extents));
        }
        if matches!(descriptor.signature, Signature::Tensors { on_device: true, .. }) {
            self.devices.push((rank, device));
        }
        if descriptor != self.descriptor {
            self.dissenters.insert(rank);
            if let Some((_, ranks)) =
                self.dissent.iter_mut().find(|(known, _)| *known == descriptor)
            {
                ranks.insert(rank);
            } else if self.dissent.len() < VARIANTS {
                self.dissent.push((descriptor, RankSet::single(rank)));
            }
        }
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

    /// Each rank's device in rank order, or `None` on the host.
    pub fn take_devices(&mut self) -> Option<Vec<u16>> {
        self.devices.sort_unstable();
        (!self.devices.is_empty())
            .then(|| self.devices.drain(..).map(|(_, device)| device).collect())
    }

    /// All ranks' extents in rank order.
    pub fn take_extents(&mut self) -> Extents {
        self.extents.sort_unstable_by_key(|(rank, _)| *rank);
        self.extents.drain(..).flat_map(|(_, extents)| extents).collect()
    }
}
