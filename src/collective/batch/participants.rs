//! The contributors to a batch, in the order in which algorithms number them.

use proto::{Batch, Layout, Rank, RankSet};

use crate::collective::Topology;

#[derive(Default)]
pub(super) struct Participants {
    set: RankSet,
    contributors: RankSet,
    /// The participants are ordered by host, and within a host by rank.
    pub topology: Topology,
    /// Each participant's rank within the process set.
    pub positions: Vec<usize>,
    /// The participants' indices, in rank order.
    pub by_rank: Vec<usize>,
}

impl Participants {
    /// Makes these the participants of `batch`. That costs nothing if the previous batch had the same.
    pub fn update(&mut self, layout: &Layout, rank: Rank, batch: &Batch) {
        if self.set == batch.set && self.contributors == batch.contributors {
            return;
        }
        let mut ranks: Vec<Rank> = batch.contributors.iter().collect();
        ranks.sort_by_key(|&rank| layout.leader_of(rank));
        let mut by_rank: Vec<usize> = (0..ranks.len()).collect();
        by_rank.sort_by_key(|&participant| ranks[participant]);
        let me = by_rank[batch.contributors.position(rank)];
        *self = Self {
            set: batch.set.clone(),
            contributors: batch.contributors.clone(),
            positions: ranks.iter().map(|&rank| batch.set.position(rank)).collect(),
            topology: Topology::new(ranks, me, &|rank| layout.leader_of(rank)),
            by_rank,
        };
    }
}
