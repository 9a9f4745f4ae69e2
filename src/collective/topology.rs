//! The participants of a batch, and how they lie on hosts.
//!
//! Algorithms know a participant by its index in [`Topology::ranks`], where the participants of one
//! host are adjacent.
//!
//! A *rail* is a group with one participant from each host: rail 0 has the first participant of
//! each host, rail 1 the second, and so on. There are as many rails as the smallest host has
//! participants. For example, hosts with the participants {0, 1, 2} and {3, 4} have the rails {0,
//! 3} and {1, 4}, and participant 2 is on no rail. In an allreduce or an allgather, data passes
//! between hosts only along the rails.

use std::ops::Range;

use proto::Rank;

#[derive(Default)]
pub(crate) struct Topology {
    /// The rank in the job of each participant.
    pub ranks: Vec<Rank>,
    /// The index of this participant.
    pub me: usize,
    /// The indices of each host's participants.
    pub(super) hosts: Vec<Range<usize>>,
    /// The index in `hosts` of this participant's host.
    pub(super) host: usize,
    /// The number of rails.
    pub(super) rails: usize,
    /// How many ranks' values each participant brings to a reduction. That is 1, except in the
    /// topology of a rail, where a participant brings the values of its whole host.
    pub(super) rank_counts: Vec<usize>,
    /// The topology of this participant's rail, if it is on a rail and there are two levels.
    pub(super) rail: Option<Box<Topology>>,
}

impl Topology {
    /// `host_of` gives the same number for ranks that share memory. `ranks` must be sorted by it.
    pub fn new(ranks: Vec<Rank>, me: usize, host_of: &dyn Fn(Rank) -> usize) -> Self {
        let mut hosts: Vec<Range<usize>> = Vec::new();
        for of_host in ranks.chunk_by(|&a, &b| host_of(a) == host_of(b)) {
            let start = hosts.last().map_or(0, |host| host.end);
            hosts.push(start..start + of_host.len());
        }
        let host = hosts.partition_point(|host| host.end <= me);
        let rails = hosts.iter().map(Range::len).min().expect("this rank takes part");
        let rank_counts = vec![1; ranks.len()];
        let index = me - hosts[host].start;
        let mut topology = Self { ranks, me, hosts, host, rails, rank_counts, rail: None };
        if topology.has_two_levels() && index < rails {
            let on_rail = |host: &Range<usize>| topology.ranks[host.start + index];
            let rail = Self::new(topology.hosts.iter().map(on_rail).collect(), host, &|rank| rank);
            let rank_counts = topology.hosts.iter().map(Range::len).collect();
            topology.rail = Some(Box::new(Self { rank_counts, ..rail }));
        }
        topology
    }

    pub fn is_on_one_host(&self) -> bool {
        self.hosts.len() == 1
    }

    /// Whether there are several hosts, and at least one of them has several participants.
    pub(super) fn has_two_levels(&self) -> bool {
        (2..self.ranks.len()).contains(&self.hosts.len())
    }

    /// The indices of the participants on this host.
    pub(super) fn local(&self) -> Range<usize> {
        self.hosts[self.host].clone()
    }

    /// This participant's index among those of its host. If it is on a rail, this is the rail.
    pub(super) fn local_index(&self) -> usize {
        self.me - self.local().start
    }
}
