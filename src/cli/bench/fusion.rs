//! `ringfuse bench fusion`: training steps at each fusion threshold.

use std::time::Duration;

use crate::Transport;
use bytesize::ByteSize;
use serde_json::json;

use super::case::{Case, Collective};
use super::measure::{Measurement, SAMPLES, measure};
use super::plot::Plot;
use super::report::Report;
use super::value::Type;
use super::workload::Workload;
use super::{Setup, config};
use crate::cli::Failure;

const THRESHOLDS: [&str; 8] =
    ["off", "64KiB", "256KiB", "1MiB", "4MiB", "16MiB", "64MiB", "256MiB"];
/// Thresholds within this factor of the best are as good, and the smallest of them is recommended:
/// it hands results back soonest, and takes the least memory on a GPU.
const AS_GOOD: f64 = 1.03;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub(super) setup: Setup,
    /// The element type
    #[arg(
        long = "type",
        value_name = "TYPE",
        value_enum,
        ignore_case = true,
        default_value = "f32"
    )]
    element: Type,
    /// auto, shm, tcp or mpi
    #[arg(long)]
    transport: Option<Transport>,
    /// How long each rank computes before it submits each tensor, such as 200us
    #[arg(long, value_name = "TIME", value_parser = compute_time, default_value = "0s")]
    compute: Duration,
    /// The thresholds to try, separated by commas
    #[arg(long, value_parser = threshold, value_delimiter = ',', default_values = THRESHOLDS)]
    thresholds: Vec<u64>,
    /// How often to go through the thresholds; each figure is the median
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..), default_value = "3")]
    rounds: u8,
    /// resnet50, bert-base, small-1000, or a file with the element counts of a step's tensors
    #[arg(value_name = "WORKLOAD", value_parser = Workload::parse, default_values = ["resnet50", "bert-base", "small-1000"])]
    workloads: Vec<Workload>,
}

impl Arguments {
    pub(super) fn check(&self) -> Result<(), String> {
        self.workloads.iter().try_for_each(|workload| workload.lengths(self.element).map(drop))
    }
}

fn compute_time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(&text.to_lowercase()).ok();
    time.filter(|time| time.as_secs() < 60)
        .ok_or("expected a time under a minute, with its unit, such as 200us")
}

fn threshold(text: &str) -> Result<u64, &'static str> {
    match text.trim() {
        off if off.eq_ignore_ascii_case("off") => Ok(0),
        size => size
            .parse()
            .map(|ByteSize(bytes)| bytes)
            .map_err(|_| "expected a size such as 4MiB, or off"),
    }
}

/// As `RINGFUSE_FUSION_THRESHOLD` takes it.
fn show(threshold: u64) -> String {
    match threshold {
        0 => "off".to_owned(),
        bytes if bytes % (1 << 20) == 0 => format!("{}MiB", bytes >> 20),
        bytes if bytes % (1 << 10) == 0 => format!("{}KiB", bytes >> 10),
        bytes => bytes.to_string(),
    }
}

pub fn run(arguments: &Arguments) -> Result<u8, Failure> {
    let &Arguments { ref setup, element, compute, ref thresholds, ref workloads, .. } = arguments;
    let (config, rounds) = (config(arguments.transport), usize::from(arguments.rounds));
    let comm = config.init()?;
    let mut report = Report::new(&comm, setup, rounds * thresholds.len() * workloads.len(), true)?;
    comm.close()?;

    let mut lines = Vec::new();
    for workload in workloads {
        let (collective, device) = (Collective::Allreduce, setup.device);
        let case = Case { workload, collective, element, device, is_grouped: false, compute };
        // Rounds go through all thresholds in turn, so that a slow spell does not fall on one.
        let mut measured: Vec<Vec<Measurement>> = thresholds.iter().map(|_| Vec::new()).collect();
        for index in (0..thresholds.len()).cycle().take(rounds * thresholds.len()) {
            report.progress.set_message(format!("{}: {}", workload.name, show(thresholds[index])));
            let comm = config.clone().fusion_threshold(thresholds[index] as usize).init()?;
            measured[index].push(measure(&comm, case, &|| ())?);
            report.progress.inc(1);
            comm.close()?;
        }
        lines.push((workload.name.clone(), tabulate(&mut report, workload, thresholds, measured)?));
    }

    let recommended = recommend(thresholds, &lines);
    report.line(format!("Recommended: RINGFUSE_FUSION_THRESHOLD={}", show(recommended)))?;
    let plot = Plot {
        title: format!("Fusion on {} ranks", comm.size()),
        axes: ["fusion threshold", "step time against the best"],
        steps: thresholds.iter().copied().map(show).collect(),
        lines,
    };
    let compute = compute.as_secs_f64() * 1e6;
    report.finish(
        json!({"recommended_threshold": recommended, "compute_microseconds": compute}),
        &plot,
    )
}

/// Prints one workload's table, and returns each threshold's time against the best.
fn tabulate(
    report: &mut Report<'_>,
    workload: &Workload,
    thresholds: &[u64],
    measured: Vec<Vec<Measurement>>,
) -> Result<Vec<f64>, Failure> {
    let median = |mut rounds: Vec<Measurement>| {
        rounds.sort_by(|a, b| a.micros.total_cmp(&b.micros));
        let wrong = rounds.iter().map(|round| round.wrong).sum();
        Measurement { wrong, ..rounds.swap_remove(rounds.len() / 2) }
    };
    let medians: Vec<_> = measured.into_iter().map(median).collect();
    let best = medians.iter().map(|median| median.micros).fold(f64::INFINITY, f64::min);
    let (name, Measurement { tensors, bytes, .. }) = (&workload.name, &medians[0]);
    report.line(format!(
        "{name}: {tensors} tensors, {}, {SAMPLES} steps a round",
        ByteSize(*bytes as u64)
    ))?;
    report.line("threshold     step us  against best  batches a step  wrong")?;
    for (&threshold, &Measurement { micros, batches, wrong, .. }) in thresholds.iter().zip(&medians)
    {
        report.line(format!(
            "{:>9}  {micros:10.1}  {:12.2}  {batches:14.1}  {wrong:5}",
            show(threshold),
            micros / best
        ))?;
        report.rows.push(json!({
            "workload": name, "tensors": tensors, "bytes": bytes, "threshold": threshold,
            "microseconds": micros, "batches": batches, "wrong": wrong,
        }));
        report.wrong += wrong;
    }
    report.line("")?;
    Ok(medians.iter().map(|median| median.micros / best).collect())
}

/// Weighs each threshold by the geometric mean of the workloads' times.
fn recommend(thresholds: &[u64], lines: &[(String, Vec<f64>)]) -> u64 {
    let cost = |index: usize| {
        (lines.iter().map(|(_, times)| times[index].ln()).sum::<f64>() / lines.len() as f64).exp()
    };
    let best = (0..thresholds.len()).map(cost).fold(f64::INFINITY, f64::min);
    let good = (0..thresholds.len()).filter(|&index| cost(index) <= best * AS_GOOD);
    good.map(|index| thresholds[index]).min().unwrap_or_default()
}
