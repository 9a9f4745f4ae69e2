//! The coordinator's count of the votes for the plans of one process set.
//!
//! A rank takes its vote back when it forgets a plan, so the ranks' limits on memory bound this too.

use std::collections::BTreeMap;

use super::{Outline, Verdict, Vote};
use crate::{Digest, RankSet};

#[derive(Default)]
pub(crate) struct Votes(BTreeMap<Digest, (Outline, RankSet)>);

impl Votes {
    /// `ranks` are those of the set. Returns what they must be told, if anything.
    pub fn count(&mut self, vote: Vote, ranks: &RankSet) -> Option<Verdict> {
        let Vote { rank, plan, outline } = vote;
        let verdict = |is_in_force| Verdict { ranks: ranks.clone(), plan, is_in_force };
        if let Some(outline) = outline {
            let (_, voters) = self.0.entry(plan.digest).or_insert((outline, RankSet::default()));
            voters.insert(rank);
            return (voters == ranks).then(|| verdict(true));
        }
        let (_, voters) = self.0.get_mut(&plan.digest)?;
        let was_in_force = voters == ranks;
        *voters = voters.difference(&RankSet::single(rank));
        if was_in_force || voters.is_empty() {
            self.0.remove(&plan.digest);
        }
        was_in_force.then(|| verdict(false))
    }

    pub fn in_force<'a>(&'a self, ranks: &'a RankSet) -> impl Iterator<Item = &'a Outline> {
        self.0.values().filter(move |(_, voters)| voters == ranks).map(|(outline, _)| outline)
    }
}
