//! The status as people read it.

use bytesize::ByteSize;
use proto::{Outline, RankSet, Stall, paragraph};

use super::ask::Job;
use super::findings::{Row, rates};
use crate::cli::straggler::show_time;

/// At most this many groups of open operations, and this many plans, are shown.
const GROUPS: usize = 20;
const COMMAND_CHARACTERS: usize = 60;

pub fn list(jobs: &[Job]) -> String {
    let entry = |job: &Job| format!("{}\n  {}.\n", title(job), job.findings()[0]);
    let entries: String = jobs.iter().map(entry).collect();
    printable(&format!(
        "{} jobs are running on this host. To see one, run `ringfuse status ID`.\n\n{entries}",
        jobs.len()
    ))
}

pub fn of_job(job: &Job) -> String {
    let mut text = format!("{}\n\n{}\n", paragraph(&job.findings()), title(job));
    let Some(layout) = &job.layout else { return printable(&text) };
    let titles =
        ["rank", "host", "pid", "state", "operations/s", "bytes/s", "waited for", "last operation"];
    text += &table(
        &[titles.map(str::to_owned)]
            .into_iter()
            .chain(job.rows().iter().map(cells))
            .collect::<Vec<_>>(),
    );

    if let Some(coordinator) = job.coordinator.as_ref().filter(|it| it.open_count > 0) {
        text += &format!("\nOpen operations: {}\n", coordinator.open_count);
        let groups = Stall::group(&coordinator.open);
        text.extend(
            groups.iter().take(GROUPS).map(|group| format!("  {}\n", group.describe(layout))),
        );
    }

    if let Some(coordinator) = job.coordinator.as_ref().filter(|it| !it.plans.is_empty()) {
        text += "\nPlans:\n";
        text.extend(coordinator.plans.iter().take(GROUPS).map(plan));
    }

    let mut stacks: Vec<(&str, RankSet)> = Vec::new();
    for (rank, own) in job.reports.values().filter_map(|it| Some((it.rank, it.stacks.as_deref()?)))
    {
        match stacks.iter_mut().find(|(known, _)| *known == own) {
            Some((_, ranks)) => ranks.insert(rank),
            None => stacks.push((own, RankSet::single(rank))),
        }
    }
    text.extend(stacks.iter().map(|(stacks, ranks)| format!("\nStacks of {ranks}:\n{stacks}\n")));
    printable(&text)
}

fn plan(plan: &Outline) -> String {
    let bytes = plan.buckets.iter().map(|it| it.bytes as u64).fold(0, u64::saturating_add);
    let batches = match plan.buckets.len() {
        1 => "1 batch".to_owned(),
        count => format!("{count} batches"),
    };
    let Outline { first, .. } = plan;
    format!("  {} operations of {} in {batches}, from {first}\n", plan.calls(), ByteSize(bytes))
}

fn title(job: &Job) -> String {
    let Some(layout) = &job.layout else { return format!("Job {}", job.id) };
    let hosts =
        layout.members().iter().enumerate().filter(|(id, member)| member.host == *id).count();
    let count = |count: usize, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let command: String = job.command.chars().take(COMMAND_CHARACTERS).collect();
    let ranks = count(layout.size(), "rank");
    let hosts = count(hosts, "host");
    format!(
        "Job {}, {ranks} on {hosts} for {}: {}",
        job.id,
        show_time(job.age),
        command.replace('\n', " ")
    )
}

fn cells(&Row { rank, member, state, report, waited_for }: &Row<'_>) -> [String; 8] {
    let [operations, bytes] =
        report.map(rates).map_or_else(Default::default, |[operations, bytes]| {
            [format!("{operations:.1}"), ByteSize(bytes as u64).to_string()]
        });
    let last = report.and_then(|it| it.done.last().cloned()).unwrap_or_default();
    [
        rank.to_string(),
        member.hostname.clone(),
        member.pid.to_string(),
        state.into(),
        operations,
        bytes,
        show_time(waited_for),
        last,
    ]
}

fn table(rows: &[[String; 8]]) -> String {
    const IS_NUMBER: [bool; 8] = [true, false, true, false, true, true, true, false];
    let widths: [_; 8] = std::array::from_fn(|at| {
        rows.iter().map(|row| row[at].chars().count()).fold(0, usize::max)
    });
    let line = |row: &[String; 8]| {
        let cells = row.iter().zip(widths).zip(IS_NUMBER).map(|((cell, width), is_number)| {
            if is_number { format!("{cell:>width$}  ") } else { format!("{cell:width$}  ") }
        });
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// A command line or a file's name may hold characters that a terminal would act on.
fn printable(text: &str) -> String {
    text.replace(|it: char| it.is_control() && it != '\n', "\u{fffd}")
}
