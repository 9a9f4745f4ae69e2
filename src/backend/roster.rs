//! The contributors to a batch, in the order in which algorithms number them.

use crate::collective::Lineup;
use crate::protocol::{Batch, Layout, Rank, RankSet};

#[derive(Default)]
pub(super) struct Roster {
    set: RankSet,
    contributors: RankSet,
    /// By host, and within a host by rank.
    pub lineup: Lineup,
    /// Each participant's rank within the process set.
    pub places: Vec<usize>,
    /// The participants in rank order.
    pub by_rank: Vec<usize>,
}

impl Roster {
    /// Most batches have the ranks of the one before, and cost nothing here.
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
            places: ranks.iter().map(|&rank| batch.set.position(rank)).collect(),
            lineup: Lineup::new(ranks, me, &|rank| layout.leader_of(rank)),
            by_rank,
        };
    }
}
