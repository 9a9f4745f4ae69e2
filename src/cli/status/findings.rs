//! What follows from a job's reports: the state of each rank, and why the job is slow or stuck.

use std::time::Duration;

use proto::{Activity, Diagnosis, Layout, Member, Rank, RankReport, RankSet, Usage, long_wait};

use super::ask::Job;
use crate::cli::straggler::{self, Finding, show_time};
use crate::telemetry::status::VERSION;

/// One rank's line of the table.
pub struct Row<'a> {
    pub rank: Rank,
    pub member: &'a Member,
    pub state: &'static str,
    pub report: Option<&'a RankReport>,
    /// How long the other ranks have waited for this rank on average, since the job started.
    pub waited_for: Duration,
}

impl Job {
    pub fn rows(&self) -> Vec<Row<'_>> {
        let Some(layout) = &self.layout else { return Vec::new() };
        let waits = straggler::mean_waits(&self.usages(|it| &it.total));
        let silent = self.silent_ranks(layout);
        let row = |rank| {
            let report = self.reports.get(&rank);
            let state = match report.map(|it| it.activity) {
                Some(Activity::Computing) => "computing",
                Some(Activity::Waiting) => "waiting",
                Some(Activity::Transferring) => "transferring",
                Some(Activity::Joined) => "joined",
                Some(Activity::Exited) => "exited",
                None if silent.contains(rank) => "silent",
                None if self.has_exited(rank) => "exited",
                None => "unknown",
            };
            let member = &layout.members()[layout.member_of(rank)];
            Row {
                rank,
                member,
                state,
                report,
                waited_for: waits.get(&rank).copied().unwrap_or_default(),
            }
        };
        (0..layout.size()).map(row).collect()
    }

    /// Sentences without their full stops. The first is the conclusion.
    pub fn findings(&self) -> Vec<String> {
        let Some(layout) = &self.layout else { return vec![self.explain_silence()] };
        let mut sentences = Vec::new();
        let silent = self.silent_ranks(layout);
        if !silent.is_empty() {
            let who = layout.describe_ranks(&silent);
            let verb = silent.verb("is", "are");
            sentences.push(format!(
                "{who} {verb} silent: stopped, starved of processor time or cut off"
            ));
        }
        let step = self.step();
        let open = self.coordinator.as_ref().map_or(&[][..], |it| &it.open);
        let limit = long_wait(step);
        let all_wait =
            self.reports.values().all(|it| it.idle >= limit && it.activity != Activity::Computing);
        // An unmatched send or receive matters only if no rank is left that could match it.
        let limit = if all_wait { Duration::ZERO } else { limit };
        sentences.extend(
            Diagnosis::new(open, limit, layout, &self.reports)
                .iter()
                .flat_map(Diagnosis::sentences),
        );

        let name =
            |rank| format!("rank {rank} ({})", layout.members()[layout.member_of(rank)].hostname);
        let finding = straggler::find(&self.usages(|it| &it.recent));
        let idle = self.reports.values().map(|it| it.idle).min().unwrap_or_default();
        if !sentences.is_empty() {
            let is_straggler = matches!(finding, Finding::Straggler(..));
            sentences.extend(
                is_straggler
                    .then(|| format!("while the job runs, {}", finding.describe(name, step))),
            );
        } else if idle >= long_wait(step) {
            sentences.push(format!(
                "no rank waits for another, and no operation has ended for {}",
                show_time(idle)
            ));
        } else {
            sentences.push(finding.describe(name, step));
        }
        sentences
    }

    /// The median of the ranks' lengths of a step.
    pub fn step(&self) -> Option<Duration> {
        let mut steps: Vec<_> = self.reports.values().filter_map(|report| report.step).collect();
        steps.sort_unstable();
        steps.get(steps.len() / 2).copied()
    }

    fn usages(&self, period: impl Fn(&RankReport) -> &Usage) -> Vec<(Rank, &Usage)> {
        self.reports.values().map(|report| (report.rank, period(report))).collect()
    }

    /// The ranks that have not answered although the query has reached their members. It cannot reach a
    /// member of another host if a member on the way there is silent.
    fn silent_ranks(&self, layout: &Layout) -> RankSet {
        let first_rank = |member: usize| layout.members()[member].ranks.start;
        let has_answered = |member| self.reports.contains_key(&first_rank(member));
        let host = self.local_members.keys().next().map(|&member| layout.members()[member].host);
        let passes_on = |member: usize| {
            has_answered(member)
                && (Some(layout.members()[member].host) != host || Some(member) == host)
        };
        let is_reached = |member| {
            let mut neighbours = layout.parent(member).into_iter().chain(layout.children(member));
            self.local_members.contains_key(&member)
                || Some(layout.members()[member].host) != host
                    && neighbours.any(passes_on)
                    && !self.has_exited(first_rank(member))
        };
        let silent = (0..layout.members().len())
            .filter(|&member| !has_answered(member) && is_reached(member));
        silent.flat_map(|member| layout.members()[member].ranks.clone()).collect()
    }

    fn explain_silence(&self) -> String {
        if self.version != VERSION {
            return format!(
                "the job runs ringfuse {}, so ask it with the command of that version",
                self.version
            );
        }
        let pids: Vec<_> =
            self.local_members.values().flatten().take(8).map(u32::to_string).collect();
        format!(
            "the job's processes on this host are all silent, and probably stopped (pid {})",
            pids.join(", ")
        )
    }
}

/// The rank's recent operations and bytes a second. They are zero if it has been idle for longer than
/// the recent period has lasted.
pub fn rates(report: &RankReport) -> [f64; 2] {
    let Usage { period, operations, bytes, .. } = report.recent;
    let seconds =
        if report.idle > period { f64::INFINITY } else { (period + report.idle).as_secs_f64() };
    [operations, bytes].map(|count| if count == 0 { 0.0 } else { count as f64 / seconds })
}
