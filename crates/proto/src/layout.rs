//! The members of a job and their hosts, and the tree along which control messages travel.
//!
//! The lowest member of each host is its *leader*, and is the parent of the host's other members. The
//! leaders form a tree of their own. Its root is member 0, which runs the coordinator.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Rank, RankSet, limits};

/// How many leaders can be children of one leader. Two levels reach 1,057 hosts.
const FAN_OUT: usize = 32;

/// An engine's index. Members serve consecutive ranges of ranks.
pub type MemberId = usize;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub ranks: Range<Rank>,
    /// The lowest member on the same host.
    pub host: MemberId,
    /// The lowest member with which this member shares memory. That is `host`, unless shared memory is
    /// not used. Then the member is its own leader, as if it had a host to itself.
    pub leader: MemberId,
    pub hostname: String,
    pub pid: u32,
}

#[derive(Debug)]
pub struct Layout {
    members: Vec<Member>,
    member_of: Vec<MemberId>,
    parents: Vec<Option<MemberId>>,
    children: Vec<Vec<MemberId>>,
}

impl Layout {
    /// The layout of a list that has come from another process. `None` if no job has such members.
    pub fn checked(members: Vec<Member>) -> Option<Self> {
        let mut size = 0;
        let is_valid = |(id, Member { ranks, host, leader, .. }): (MemberId, &Member)| {
            ranks.start == std::mem::replace(&mut size, ranks.end)
                && (1..=limits::LOCAL_RANKS).contains(&ranks.len())
                && ranks.end <= limits::RANKS
                && *host <= id
                && *leader <= id
                && members[*leader].leader == *leader
        };
        (!members.is_empty() && members.iter().enumerate().all(is_valid))
            .then(|| Self::new(members))
    }

    pub fn new(members: Vec<Member>) -> Self {
        let member_of = members
            .iter()
            .enumerate()
            .flat_map(|(id, member)| member.ranks.clone().map(move |_| id));
        let mut leaders = Vec::new();
        let mut parents = Vec::new();
        let mut children = vec![Vec::new(); members.len()];
        for (id, member) in members.iter().enumerate() {
            let parent = if member.leader == id {
                leaders.push(id);
                leaders.len().checked_sub(2).map(|place| leaders[place / FAN_OUT])
            } else {
                Some(member.leader)
            };
            parents.push(parent);
            if let Some(parent) = parent {
                children[parent].push(id);
            }
        }
        Self { member_of: member_of.collect(), members, parents, children }
    }

    pub fn size(&self) -> usize {
        self.member_of.len()
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    pub fn member_of(&self, rank: Rank) -> MemberId {
        self.member_of[rank]
    }

    /// The ranks that share memory with `member`, its own included, in order.
    pub fn neighbouring_ranks(&self, member: MemberId) -> impl Iterator<Item = Rank> + '_ {
        self.neighbours(member).flat_map(|member| self.members[member].ranks.clone())
    }

    /// Equal for two ranks exactly when they share memory.
    pub fn leader_of(&self, rank: Rank) -> MemberId {
        self.members[self.member_of(rank)].leader
    }

    /// Whether all these ranks share memory with each other.
    pub(crate) fn share_memory(&self, ranks: &RankSet) -> bool {
        let mut leaders = ranks.iter().map(|rank| self.leader_of(rank));
        leaders.next().is_none_or(|first| leaders.all(|leader| leader == first))
    }

    /// The members that share memory with `member`, itself included, in order.
    pub fn neighbours(&self, member: MemberId) -> impl Iterator<Item = MemberId> + '_ {
        let leader = self.members[member].leader;
        (leader..self.members.len()).filter(move |&other| self.members[other].leader == leader)
    }

    /// `None` for member 0. A parent always has a lower number than its children.
    pub fn parent(&self, member: MemberId) -> Option<MemberId> {
        self.parents[member]
    }

    pub fn children(&self, member: MemberId) -> impl Iterator<Item = MemberId> + '_ {
        self.children[member].iter().copied()
    }

    /// The ranks that the coordinator reaches through `member`.
    pub fn subtree(&self, member: MemberId) -> RankSet {
        let mut ranks = RankSet::range(self.members[member].ranks.clone());
        self.children(member).for_each(|child| ranks.add(&self.subtree(child)));
        ranks
    }

    /// How messages refer to a member, for example `rank 3 (node-b, pid 4711)`.
    pub fn describe(&self, member: MemberId) -> String {
        let Member { ranks, hostname, pid, .. } = &self.members[member];
        format!("{} ({hostname}, pid {pid})", RankSet::range(ranks.clone()))
    }

    pub fn describe_rank(&self, rank: Rank) -> String {
        self.describe_ranks(&RankSet::single(rank))
    }

    /// Like [`describe`](Self::describe) for one rank, and only the numbers for more.
    pub fn describe_ranks(&self, ranks: &RankSet) -> String {
        match ranks.nth(0) {
            Some(rank) if ranks.len() == 1 => {
                let Member { hostname, pid, .. } = &self.members[self.member_of(rank)];
                format!("{ranks} ({hostname}, pid {pid})")
            }
            _ => ranks.to_string(),
        }
    }
}
