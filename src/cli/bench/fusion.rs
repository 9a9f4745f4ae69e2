//! `ringfuse bench fusion`: times training steps at each fusion threshold, and recommends one.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;

use super::case::{Case, Collective};
use super::element_type::Type;
use super::measure::{Measurement, SAMPLES};
use super::plot::Plot;
use super::report::Report;
use super::setup::{Setup, config};
use super::workload::Workload;
use crate::Transport;
use crate::cli::error::Result;

const THRESHOLDS: [&str; 8] =
    ["off", "64KiB", "256KiB", "1MiB", "4MiB", "16MiB", "64MiB", "256MiB"];
/// A threshold whose time is within this factor of the best counts as equally good. The smallest such
/// threshold is recommended, because it returns results soonest and takes the least memory on a GPU.
const TOLERANCE: f64 = 1.03;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub(super) setup: Setup,
    /// The element type
    #[arg(long = "type", value_name = "TYPE", ignore_case = true, default_value = "f32")]
    element: Type,
    /// The transport: auto, shm, tcp or mpi
    #[arg(long)]
    transport: Option<Transport>,
    /// How long each rank computes before it submits each tensor, such as 200us
    #[arg(long, value_name = "TIME", value_parser = compute_time, default_value = "0s")]
    compute: Duration,
    /// The thresholds to try, separated by commas
    #[arg(long, value_parser = threshold, value_delimiter = ',', default_values = THRESHOLDS)]
    thresholds: Vec<u64>,
    /// How many times to measure each threshold. The median is reported
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..), default_value = "3")]
    rounds: u8,
    /// resnet50, bert-base, small-1000, or a file with the element counts of a step's tensors
    #[arg(value_name = "WORKLOAD", value_parser = Workload::parse, default_values = ["resnet50", "bert-base", "small-1000"])]
    workloads: Vec<Workload>,
}

impl Arguments {
    pub(super) fn check(&self) -> Result<(), String> {
        self.element.check(&self.workloads)
    }
}

fn compute_time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(&text.to_lowercase()).ok();
    time.filter(|time| time.as_secs() < 60)
        .ok_or("expected a time under a minute, with its unit, such as 200us")
}

fn threshold(text: &str) -> Result<u64, &'static str> {
    let size = if text.trim().eq_ignore_ascii_case("off") { "0" } else { text.trim() };
    size.parse().map(|ByteSize(bytes)| bytes).map_err(|_| "expected a size such as 4MiB, or off")
}

/// The threshold, spelt as a value for `RINGFUSE_FUSION_THRESHOLD`.
fn show(threshold: u64) -> String {
    match threshold {
        0 => "off".to_owned(),
        bytes if bytes % (1 << 20) == 0 => format!("{}MiB", bytes >> 20),
        bytes if bytes % (1 << 10) == 0 => format!("{}KiB", bytes >> 10),
        bytes => bytes.to_string(),
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let &Arguments { ref setup, element, compute, ref thresholds, ref workloads, .. } = arguments;
    let count = usize::from(arguments.rounds) * thresholds.len();
    let comm = config(arguments.transport).init()?;
    let mut report = Report::new(&comm, setup, count * workloads.len() * setup.samples(), true)?;
    comm.close()?;

    let collective = Collective::Allreduce;
    let device = setup.device;
    let mut lines = Vec::new();
    for workload in workloads {
        // The thresholds alternate, so that a slow spell of the machine does not hit only one.
        let mut measured = vec![Vec::new(); thresholds.len()];
        for (index, &threshold) in thresholds.iter().enumerate().cycle().take(count) {
            report.progress.set_message(format!("{}: {}", workload.name, show(threshold)));
            let comm = &config(arguments.transport).fusion_threshold(threshold as usize).init()?;
            let progress = &report.progress;
            let is_grouped = false;
            let has_outputs = false;
            let case = Case {
                comm,
                workload,
                collective,
                device,
                is_grouped,
                has_outputs,
                compute,
                progress,
            };
            measured[index].push(element.measure(case)?);
            comm.close()?;
        }
        let medians: Vec<_> = measured.into_iter().map(median).collect();
        lines.push((workload.name.clone(), tabulate(&mut report, workload, thresholds, &medians)?));
    }

    let recommended = recommend(thresholds, &lines);
    report.line(format!("Recommended: RINGFUSE_FUSION_THRESHOLD={}", show(recommended)))?;
    let plot = Plot {
        title: format!("Fusion on {} ranks", comm.size()),
        axes: ["fusion threshold", "step time against the best"],
        categories: thresholds.iter().copied().map(show).collect(),
        lines,
    };
    let compute = compute.as_secs_f64() * 1e6;
    let summary = json!({"recommended_threshold": recommended, "compute_microseconds": compute});
    report.finish(summary, &plot)
}

/// The measurement with the median time, but with the wrong elements of all the measurements.
fn median(mut all: Vec<Measurement>) -> Measurement {
    all.sort_by(|a, b| a.micros.total_cmp(&b.micros));
    Measurement { wrong: all.iter().map(|one| one.wrong).sum(), ..all[all.len() / 2] }
}

/// Prints one workload's table, and returns each threshold's time divided by the best time.
fn tabulate(
    report: &mut Report<'_>,
    workload: &Workload,
    thresholds: &[u64],
    medians: &[Measurement],
) -> Result<Vec<f64>> {
    let best = medians.iter().map(|median| median.micros).fold(f64::INFINITY, f64::min);
    let tensors = medians[0].tensors;
    let size = ByteSize(medians[0].bytes as u64);
    report
        .line(format!("{}: {tensors} tensors, {size}, {SAMPLES} steps a round", workload.name))?;
    report.line("threshold     step us  against best  batches a step  wrong")?;
    for (&threshold, median) in thresholds.iter().zip(medians) {
        let Measurement { micros, batches, wrong, .. } = median;
        let name = show(threshold);
        let ratio = micros / best;
        report
            .line(format!("{name:>9}  {micros:10.1}  {ratio:12.2}  {batches:14.1}  {wrong:5}"))?;
        report.add_row(workload, median, json!({"threshold": threshold}));
    }
    report.line("")?;
    Ok(medians.iter().map(|median| median.micros / best).collect())
}

/// A threshold's cost is the geometric mean, over the workloads, of its time divided by the best.
fn recommend(thresholds: &[u64], lines: &[(String, Vec<f64>)]) -> u64 {
    let cost = |index: usize| {
        (lines.iter().map(|(_, times)| times[index].ln()).sum::<f64>() / lines.len() as f64).exp()
    };
    let best = (0..thresholds.len()).map(cost).fold(f64::INFINITY, f64::min);
    let good = (0..thresholds.len()).filter(|&index| cost(index) <= best * TOLERANCE);
    good.map(|index| thresholds[index]).min().unwrap_or_default()
}
