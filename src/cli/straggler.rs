//! Finds the *straggler*: the rank for which the others wait much longer than for any other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proto::{Rank, Usage};

/// A rank holds the others up if they wait for it during this share of their time.
const NOTICEABLE: f64 = 0.05;

pub enum Finding {
    /// The others wait for this rank during this share of their time.
    Straggler(Rank, f64),
    /// The ranks wait for each other during this share of their time, but for none in particular.
    Uneven(f64),
    Balanced,
}

/// For each rank, how long the others have waited for it, on average. Zeros are left out.
pub fn mean_waits(usages: &[(Rank, &Usage)]) -> BTreeMap<Rank, Duration> {
    let count_others = count_others(usages);
    let mut waits = BTreeMap::<_, Duration>::new();
    for (waiter, usage) in usages {
        for (late, time) in usage.waited_for.iter().filter(|(late, _)| late != waiter) {
            *waits.entry(*late).or_default() += *time / count_others(*late);
        }
    }
    waits
}

pub fn find(usages: &[(Rank, &Usage)]) -> Finding {
    let count_others = count_others(usages);
    let mut shares = BTreeMap::<Rank, f64>::new();
    for (waiter, usage) in usages {
        for &(late, time) in &usage.waited_for {
            // Negotiation takes time even for the rank that comes last. That part of a wait is not its fault.
            let weight = if late == *waiter { -1.0 } else { 1.0 / f64::from(count_others(late)) };
            *shares.entry(late).or_default() += weight * share(time, usage);
        }
    }
    let mut shares: Vec<_> = shares.into_iter().filter(|(_, share)| *share > 0.0).collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    let second = shares.get(1).map_or(0.0, |it| it.1);
    let beyond_negotiation = |(rank, usage): &(Rank, &Usage)| {
        let own = usage
            .waited_for
            .iter()
            .find(|(late, _)| late == rank)
            .map_or(0.0, |it| share(it.1, usage));
        share(usage.waiting_for_others, usage) - own * (usages.len() - 1) as f64
    };
    let mean = usages.iter().map(beyond_negotiation).sum::<f64>() / usages.len() as f64;
    match shares.first() {
        Some(&(rank, most)) if most >= NOTICEABLE.max(2.0 * second) => {
            Finding::Straggler(rank, most)
        }
        _ if mean >= NOTICEABLE => Finding::Uneven(mean),
        _ => Finding::Balanced,
    }
}

/// Gives the number of `usages` that are not a given rank's own. A rank that has been killed or is
/// silent has none, but the others may have waited for it.
fn count_others(usages: &[(Rank, &Usage)]) -> impl Fn(Rank) -> u32 {
    let ranks: BTreeSet<_> = usages.iter().map(|(rank, _)| *rank).collect();
    move |rank| (ranks.len() - usize::from(ranks.contains(&rank))) as u32
}

/// The share of the period of `usage` that `time` makes up.
pub fn share(time: Duration, usage: &Usage) -> f64 {
    if usage.period.is_zero() { 0.0 } else { time.div_duration_f64(usage.period).min(1.0) }
}

impl Finding {
    /// A sentence without its full stop. `name` describes a rank, and `step` is the length of a step.
    pub fn describe(&self, name: impl Fn(Rank) -> String, step: Option<Duration>) -> String {
        match (self, step) {
            (&Self::Straggler(rank, share), Some(step)) => format!(
                "{} is the slowest: the others wait {} for it in each step, which takes {}",
                name(rank),
                show_time(step.mul_f64(share)),
                show_time(step)
            ),
            (&Self::Straggler(rank, share), None) => format!(
                "{} is the slowest: the others wait for it during {:.0}% of their time",
                name(rank),
                100.0 * share
            ),
            (Self::Uneven(share), _) => format!(
                "no rank is always the slowest, but the ranks wait for each other during {:.0}% of their time",
                100.0 * share
            ),
            (Self::Balanced, _) => "no rank holds the others up".to_owned(),
        }
    }
}

/// A time with two or three digits, such as `140 ms`.
pub fn show_time(time: Duration) -> String {
    let seconds = time.as_secs_f64();
    let units = [(3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1e-6, "µs"));
    let count = seconds / size;
    if time.is_zero() {
        "0".to_owned()
    } else {
        let decimals = if count < 10.0 { 1 } else { 0 };
        format!("{count:.decimals$} {unit}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_for_a_rank_is_the_same_whether_or_not_that_rank_has_reported() {
        let (period, wait) = (Duration::from_secs(10), Duration::from_secs(9));
        let late = Usage { period, ..Usage::default() };
        let waiter = Usage { waited_for: vec![(2, wait)], ..late.clone() };
        let all = [(0, &waiter), (1, &waiter), (2, &late)];
        for usages in [&all[..], &all[..2], &all[..1]] {
            assert_eq!(mean_waits(usages), [(2, wait)].into());
            let finding = find(usages).describe(|rank| rank.to_string(), None);
            assert!(finding.ends_with("for it during 90% of their time"), "{finding}");
        }
    }
}
