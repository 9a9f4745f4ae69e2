//! The participants of a batch, in the order in which algorithms number them.
//!
//! Those of one host are adjacent. Each host's first participant is on *rail* 0, its second on rail
//! 1, and so on, for as many rails as the smallest host can staff. Only participants on a rail
//! talk to other hosts, each to those on its own.

use std::ops::Range;

use crate::protocol::Rank;

#[derive(Default)]
pub(crate) struct Lineup {
    pub ranks: Vec<Rank>,
    pub me: usize,
    /// The participants of each host.
    pub(super) hosts: Vec<Range<usize>>,
    /// Which of them is this one's.
    pub(super) host: usize,
    pub(super) rails: usize,
    /// How many ranks' values each participant brings to a reduction.
    pub(super) weights: Vec<usize>,
    /// This participant's rail, if it is on one and the lineup has two levels.
    pub(super) rail: Option<Box<Lineup>>,
}

impl Lineup {
    /// `host_of` is equal for ranks that share memory, and never falls along `ranks`.
    pub fn new(ranks: Vec<Rank>, me: usize, host_of: &dyn Fn(Rank) -> usize) -> Self {
        let mut hosts: Vec<Range<usize>> = Vec::new();
        for together in ranks.chunk_by(|&a, &b| host_of(a) == host_of(b)) {
            let start = hosts.last().map_or(0, |host| host.end);
            hosts.push(start..start + together.len());
        }
        let host = hosts.partition_point(|host| host.end <= me);
        let rails = hosts.iter().map(Range::len).min().expect("this rank takes part");
        let weights = vec![1; ranks.len()];
        let mut lineup = Self { ranks, me, hosts, host, rails, weights, rail: None };
        if lineup.has_two_levels() && lineup.place() < rails {
            let on_rail = |host: &Range<usize>| lineup.ranks[host.start + lineup.place()];
            let rail = Self::new(lineup.hosts.iter().map(on_rail).collect(), host, &|rank| rank);
            let weights = lineup.hosts.iter().map(Range::len).collect();
            lineup.rail = Some(Box::new(Self { weights, ..rail }));
        }
        lineup
    }

    pub fn is_on_one_host(&self) -> bool {
        self.hosts.len() == 1
    }

    pub(super) fn has_two_levels(&self) -> bool {
        (2..self.ranks.len()).contains(&self.hosts.len())
    }

    /// The participants of this host.
    pub(super) fn local(&self) -> Range<usize> {
        self.hosts[self.host].clone()
    }

    /// This participant's number on its host.
    pub(super) fn place(&self) -> usize {
        self.me - self.local().start
    }
}
