//! The words of a stall report. A *stall* is an operation that has waited too long for some ranks.

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;

use crate::parting::describe_parting;
use crate::phrases::{abridge, list_operations};
use crate::{Activity, Layout, Name, Rank, RankReport, RankSet, WaitingOperation};

/// A report has at most this many lines of each kind.
const LINES: usize = 4;

/// The answers that have come, by rank.
pub type RankReports = BTreeMap<Rank, RankReport>;

/// After this time, `ringfuse status` takes a wait for a stall. `step` is the length of the job's steps.
pub fn long_wait(step: Option<Duration>) -> Duration {
    Duration::from_secs(2).max(3 * step.unwrap_or_default())
}

/// Open operations that have the same waiting ranks and the same missing ranks.
pub struct Stall<'a> {
    /// The oldest comes first.
    pub operations: Vec<&'a WaitingOperation>,
}

impl<'a> Stall<'a> {
    /// `operations` must have the oldest first, and the result then has too.
    pub fn group(operations: impl IntoIterator<Item = &'a WaitingOperation>) -> Vec<Self> {
        let mut stalls = Vec::new();
        let mut places = HashMap::default();
        for operation in operations {
            let place =
                *places.entry((&operation.waiting, &operation.missing)).or_insert(stalls.len());
            if place == stalls.len() {
                stalls.push(Self { operations: Vec::new() });
            }
            stalls[place].operations.push(operation);
        }
        stalls
    }

    pub fn oldest(&self) -> &'a WaitingOperation {
        self.operations[0]
    }

    /// For example `ranks 0-1 have waited 60.0 s for rank 2 (node-b, pid 4711) to submit barrier`.
    pub fn describe(&self, layout: &Layout) -> String {
        let WaitingOperation { waiting, missing, waited, .. } = self.oldest();
        let titles = self.operations.iter().map(|operation| &operation.title[..]);
        format!(
            "{waiting} {} waited {:.1} s for {} to submit {}",
            waiting.verb("has", "have"),
            waited.as_secs_f64(),
            layout.describe_ranks(missing),
            list_operations(titles, self.operations.len()),
        )
    }
}

/// What is known about the operations that have waited too long.
pub struct Diagnosis<'a> {
    pub stalls: Vec<Stall<'a>>,
    /// The *hung* ranks. Others wait for them, while they wait for nobody and submit nothing.
    pub hung: RankSet,
    missing: RankSet,
    layout: &'a Layout,
    reports: &'a RankReports,
}

impl<'a> Diagnosis<'a> {
    /// Examines the operations of `open` that have stalled for `limit` or longer, if there are any.
    pub fn new(
        open: &'a [WaitingOperation],
        limit: Duration,
        layout: &'a Layout,
        reports: &'a RankReports,
    ) -> Option<Self> {
        Self::of(open, |it| it.stalled >= limit, limit, layout, reports)
    }

    /// Examines the operations that `is_stalled` picks, which have waited for about `limit`.
    pub(crate) fn of(
        open: &'a [WaitingOperation],
        is_stalled: impl Fn(&&WaitingOperation) -> bool + Copy,
        limit: Duration,
        layout: &'a Layout,
        reports: &'a RankReports,
    ) -> Option<Self> {
        let counts = |it: &&WaitingOperation| !(it.key.name.is_transfer() && it.stalled.is_zero());
        let mut missing = RankSet::default();
        let mut waiting = RankSet::default();
        open.iter().filter(is_stalled).for_each(|operation| missing.add(&operation.missing));
        // A rank that polls a receive looks as if it were computing, but it may be waiting for a hung rank.
        let is_held_up = |it: &&WaitingOperation| match it.key.name {
            Name::Receive(_) => it.missing.intersects(&missing),
            Name::Send(_) => false,
            _ => true,
        };
        open.iter().filter(is_held_up).for_each(|operation| waiting.add(&operation.waiting));
        let is_hung = |rank: &Rank| {
            reports
                .get(rank)
                .is_some_and(|it| it.activity == Activity::Computing && it.idle >= limit / 2)
        };
        let hung: RankSet = missing.difference(&waiting).iter().filter(is_hung).collect();
        // A wait for a hung rank is the cause of the other waits, so it comes first, even if it is younger.
        let is_cause =
            |it: &&WaitingOperation| counts(it) && !hung.is_empty() && hung.includes(&it.missing);
        let mut stalls = Stall::group(open.iter().filter(|it| is_stalled(it) || is_cause(it)));
        stalls.sort_by_key(|stall| {
            let missing = &stall.oldest().missing;
            (!hung.includes(missing), !hung.intersects(missing))
        });
        (!stalls.is_empty()).then_some(Self { stalls, hung, missing, layout, reports })
    }

    /// Sentences with neither a capital nor a full stop. They say who waits for whom, where the missing
    /// ranks stand, where the ranks' sequences parted, and what may help.
    pub fn sentences(&self) -> Vec<String> {
        let mut sentences: Vec<_> =
            self.stalls.iter().take(LINES).map(|it| it.describe(self.layout)).collect();
        if let Some(rest) = self.stalls.get(LINES..).filter(|rest| !rest.is_empty()) {
            let count: usize = rest.iter().map(|stall| stall.operations.len()).sum();
            sentences.push(format!("the number of further open operations is {count}"));
        }
        sentences.extend(self.describe_lines());
        let mut involved = self.missing.clone();
        self.stalls.iter().for_each(|stall| involved.add(&stall.oldest().waiting));
        sentences
            .extend(describe_parting(involved.iter().filter_map(|rank| self.reports.get(&rank))));
        sentences.extend(self.advice().map(str::to_owned));
        sentences
    }

    /// Says on which line of its program each missing rank stands, as far as that is known.
    fn describe_lines(&self) -> Option<String> {
        let mut by_line = BTreeMap::<&str, RankSet>::new();
        for rank in self.missing.iter() {
            if let Some(line) = self.reports.get(&rank).and_then(|report| report.line.as_ref()) {
                by_line.entry(line).or_default().insert(rank);
            }
        }
        let mut by_line: Vec<_> = by_line.into_iter().collect();
        by_line.sort_by_key(|(_, ranks)| (!ranks.intersects(&self.hung), ranks.nth(0)));
        let parts = by_line
            .iter()
            .map(|(line, ranks)| format!("{ranks} {} at {line}", ranks.verb("is", "are")));
        (!by_line.is_empty()).then(|| abridge(parts, LINES, "; "))
    }

    /// There is advice only if all missing ranks have gone on to something else.
    fn advice(&self) -> Option<&'static str> {
        let missing: Vec<_> =
            self.missing.iter().map(|rank| self.reports.get(&rank)).collect::<Option<_>>()?;
        if missing.iter().any(|report| report.open == 0) {
            return None;
        }
        let has_tensors =
            |it: &WaitingOperation| matches!(it.key.name, Name::Tensor(_) | Name::Unnamed);
        // Such a stall is a further step of ranks that have more batches than the others.
        let is_repeated = |stall: &&Stall<'_>| {
            let mut waiting =
                stall.oldest().waiting.iter().filter_map(|rank| self.reports.get(&rank));
            let done = waiting.next().map_or(&[][..], |report| &report.done);
            stall.operations.iter().any(|it| has_tensors(it) && done.contains(&it.title))
        };
        let mut titles =
            self.stalls.iter().map(Stall::oldest).filter(|it| has_tensors(it)).map(|it| &it.title);
        let first_title = titles.next();
        if self.stalls.iter().filter(is_repeated).count() == 1 {
            Some(
                "if ranks have different numbers of batches, call join() on every rank after its last one",
            )
        } else if titles.any(|title| Some(title) != first_title) {
            Some("all ranks must give a tensor the same name")
        } else {
            None
        }
    }
}
