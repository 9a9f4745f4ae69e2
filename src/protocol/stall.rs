//! Operations that have waited too long for some ranks, and the words for them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::process_set::ProcessSet;
use super::{Layout, RankSet, SetId};

/// Operations that wait for the same ranks.
struct Stall {
    missing: RankSet,
    waiting: RankSet,
    waited: Duration,
    operations: Vec<String>,
}

/// Describes what has waited for `limit` or longer, if anything has.
///
/// Ranks that wait in `join` are stalled only while the job makes no progress, which it last did
/// at `progress`.
pub(super) fn report(
    sets: &BTreeMap<SetId, ProcessSet>,
    layout: &Layout,
    now: Duration,
    progress: Duration,
    limit: Duration,
) -> Option<String> {
    let mut stalls: Vec<Stall> = Vec::new();
    let mut note = |operation: &dyn std::fmt::Display,
                    since: Duration,
                    waiting: &RankSet,
                    missing: RankSet| {
        let waited = now - since;
        if waited < limit {
            return;
        }
        match stalls.iter_mut().find(|stall| stall.missing == missing && stall.waiting == *waiting)
        {
            Some(stall) => {
                stall.waited = stall.waited.max(waited);
                stall.operations.push(operation.to_string());
            }
            None => stalls.push(Stall {
                missing,
                waiting: waiting.clone(),
                waited,
                operations: vec![operation.to_string()],
            }),
        }
    };
    for set in sets.values() {
        for (turn, missing) in set.open_turns() {
            note(&turn.descriptor, turn.since, &turn.arrived, missing);
        }
        if let Some((waiting, since)) = set.joining() {
            note(&"join", since.max(progress), &waiting, set.not_joined());
        }
    }
    stalls.iter_mut().for_each(|stall| stall.operations.sort());
    stalls.sort_by(|a, b| b.waited.cmp(&a.waited).then_with(|| a.operations.cmp(&b.operations)));
    let lines = stalls.iter().map(|stall| describe(stall, layout));
    (!stalls.is_empty()).then(|| abridge(lines, 8, "; "))
}

fn describe(Stall { missing, waiting, waited, operations }: &Stall, layout: &Layout) -> String {
    format!(
        "{waiting} {} waited {:.1} s for {} to submit {}",
        waiting.verb("has", "have"),
        waited.as_secs_f64(),
        layout.describe_ranks(missing),
        abridge(operations.iter().cloned(), 5, ", "),
    )
}

pub(super) fn abridge(
    parts: impl ExactSizeIterator<Item = String>,
    shown: usize,
    separator: &str,
) -> String {
    let more = parts
        .len()
        .checked_sub(shown)
        .filter(|&more| more > 0)
        .map(|more| format!("and {more} more"));
    parts.take(shown).chain(more).collect::<Vec<_>>().join(separator)
}
