//! The latest operations, from which a stall report shows where ranks went different ways.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::process_set::ProcessSet;
use super::stall::abridge;
use super::{Descriptor, RankSet, SetId};

const REMEMBERED: usize = 256;
/// How many closed turns are shown for each rank, and how many open ones.
const SHOWN: usize = 3;

/// Closed turns with the ranks that took them, the newest last.
#[derive(Default)]
pub(super) struct History(VecDeque<(Arc<Descriptor>, RankSet)>);

impl History {
    pub fn note(&mut self, descriptor: &Arc<Descriptor>, ranks: &RankSet) {
        if self.0.len() == REMEMBERED {
            self.0.pop_front();
        }
        self.0.push_back((descriptor.clone(), ranks.clone()));
    }

    /// Ranks with the same story share a line.
    pub fn describe(&self, sets: &BTreeMap<SetId, ProcessSet>, ranks: &RankSet) -> String {
        let mut open = Vec::new();
        for set in sets.values() {
            open.extend(
                set.open_turns().map(|(turn, _)| {
                    (turn.since, turn.descriptor.to_string(), turn.arrived.clone())
                }),
            );
            open.extend(set.joining().map(|(ranks, since)| (since, "join".to_owned(), ranks)));
        }
        open.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));

        let mut stories = BTreeMap::<(Vec<usize>, Vec<usize>), RankSet>::new();
        for rank in ranks.iter() {
            let closed = (0..self.0.len()).rev().filter(|&index| self.0[index].1.contains(rank));
            let waiting = (0..open.len()).filter(|&index| open[index].2.contains(rank));
            let story = (closed.take(SHOWN).collect(), waiting.take(SHOWN + 1).collect());
            stories.entry(story).or_default().insert(rank);
        }
        let mut stories: Vec<_> = stories.into_iter().collect();
        stories.sort_by_key(|(_, ranks)| ranks.nth(0));
        let lines = stories.iter().map(|((closed, waiting), ranks)| {
            let closed: Vec<_> =
                closed.iter().rev().map(|&index| self.0[index].0.to_string()).collect();
            let mut names: Vec<_> = waiting.iter().map(|&index| &open[index].1[..]).collect();
            names.iter_mut().skip(SHOWN).for_each(|name| *name = "more");
            let did = if closed.is_empty() { "nothing".to_owned() } else { closed.join(", ") };
            let waits = if names.is_empty() { "nothing".to_owned() } else { names.join(", ") };
            format!("{ranks} did {did} and then submitted {waits}")
        });
        format!("Most recently, {}", abridge(lines, 8, "; "))
    }
}
