//! Finds the place at which the ranks' sequences of operations began to differ.

use std::collections::BTreeMap;

use crate::phrases::{abridge, list_operations};
use crate::{RankReport, RankSet};

/// At most this many different sequences are described.
const SHOWN: usize = 4;

/// Names the newest operation that all these ranks have done, and says what each has done and submitted
/// since. Ranks for which that is equal share a phrase. `None` if it is equal for all.
pub(crate) fn describe_parting<'a>(
    reports: impl Iterator<Item = &'a RankReport>,
) -> Option<String> {
    let reports: Vec<_> = reports.collect();
    let is_shared = |title: &&String| reports.iter().all(|report| report.done.contains(title));
    let shared = reports.first()?.done.iter().rev().find(is_shared);

    let mut groups = BTreeMap::<String, RankSet>::new();
    for RankReport { rank, done, submitted, open, .. } in reports {
        let start = done.iter().rposition(|title| Some(title) == shared).map_or(0, |at| at + 1);
        let titles = done[start..].iter().chain(submitted).map(String::as_str);
        groups.entry(list_operations(titles, done.len() - start + open)).or_default().insert(*rank);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, ranks)| ranks.nth(0));
    let phrases = groups.iter().map(|(sequence, ranks)| match &sequence[..] {
        "" => format!("{ranks} {} submitted nothing since", ranks.verb("has", "have")),
        _ => format!("{ranks} went on to {sequence}"),
    });
    let place =
        shared.map_or("before their last operations".to_owned(), |it| format!("after {it}"));
    (groups.len() > 1)
        .then(|| format!("the ranks parted {place}: {}", abridge(phrases, SHOWN, "; ")))
}
