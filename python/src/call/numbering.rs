//! The numbers of a group's ranks, which may have any order. A process set has them in rising order.

use ringfuse::erased::Kind;

use super::request::Operation;
use super::round::Match;

pub struct Numbering {
    /// For each rank of the process set, its number in the group.
    pub ranks: Vec<usize>,
}

impl Numbering {
    /// `members` has the job's number of each rank of the group. `None` if the two orders are the same.
    pub fn of(members: &[usize]) -> Option<Self> {
        let mut ranks = Vec::from_iter(0..members.len());
        ranks.sort_by_key(|&rank| members[rank]);
        (!members.is_sorted()).then_some(Self { ranks })
    }

    /// Gives the operation's root or peer its number in the process set. The library refuses one that is
    /// out of range.
    pub fn renumber(&self, operation: &mut Operation) {
        let (Operation::OnArrays { kind, .. }
        | Operation::Refusal { round: Match::Transfer(kind), .. }) = operation
        else {
            return;
        };
        if let Kind::Broadcast { root: rank }
        | Kind::Reduce { root: rank, .. }
        | Kind::Gather { root: rank }
        | Kind::Scatter { root: rank }
        | Kind::Send { to: rank, .. }
        | Kind::Receive { from: Some(rank), .. } = kind
        {
            *rank = self.ranks.iter().position(|other| other == rank).unwrap_or(*rank);
        }
    }
}
