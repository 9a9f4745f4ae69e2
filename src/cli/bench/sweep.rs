//! The default benchmark: times each workload with each collective, element type and transport.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::json;

use super::case::{Case, Collective, Device, name_of};
use super::element_type::Type;
use super::measure::Measurement;
use super::plot::Plot;
use super::report::Report;
use super::setup::{Setup, config};
use super::workload::Workload;
use crate::Transport;
use crate::cli::error::Result;

const SIZES: [&str; 12] = [
    "16", "64", "256", "1KiB", "4KiB", "16KiB", "64KiB", "256KiB", "1MiB", "4MiB", "16MiB", "64MiB",
];
const COLUMNS: &str = "tensors        size     time us  algbw GB/s  busbw GB/s  wrong";

#[derive(clap::Args)]
#[group(id = "sweep")]
pub struct Arguments {
    #[command(flatten)]
    pub(super) setup: Setup,
    /// The collectives, separated by commas
    #[arg(long = "op", ignore_case = true, value_delimiter = ',', default_value = "allreduce")]
    collectives: Vec<Collective>,
    /// The element types, separated by commas
    #[arg(long = "type", ignore_case = true, value_delimiter = ',', default_value = "f32")]
    types: Vec<Type>,
    /// The transports: any of auto, shm, tcp and mpi, separated by commas
    #[arg(long = "transport", value_delimiter = ',')]
    transports: Vec<Transport>,
    /// Submit a step's tensors as one group
    #[arg(long)]
    grouped: bool,
    /// Write the result of an allgather, reducescatter or alltoall into a buffer that was made beforehand
    #[arg(long, conflicts_with = "grouped")]
    into: bool,
    /// Print only each workload's name and its median time in microseconds
    #[arg(long)]
    plain: bool,
    /// What to time. A size, such as 1024 or 64MiB, is one blocking call. The other workloads are
    /// training steps, which submit many tensors and then wait for all: resnet50, bert-base,
    /// small-1000, or a file with the element count of each tensor on a line. The file may also be a
    /// table, whose counts are in the column `numel`, or in its only column of numbers after the index.
    /// Title lines are skipped, and an ambiguous line is refused
    #[arg(value_name = "WORKLOAD", value_parser = Workload::parse, default_values = SIZES)]
    workloads: Vec<Workload>,
}

impl Arguments {
    pub(super) fn check(&self) -> Result<(), String> {
        if self.grouped && self.collectives.contains(&Collective::Alltoall) {
            return Err("alltoall has no grouped form".to_owned());
        }
        let has_several = |it: &Workload| it.lengths(proto::DType::U8).is_ok_and(|it| it.len() > 1);
        if self.into && self.workloads.iter().any(has_several) {
            return Err("--into takes only sizes as workloads".to_owned());
        }
        self.types.iter().try_for_each(|element| element.check(&self.workloads))
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let &Arguments { ref setup, ref collectives, ref types, ref workloads, plain, .. } = arguments;
    let device = setup.device;
    let is_grouped = arguments.grouped;
    let compute = Duration::ZERO;
    let mut transports: Vec<_> = arguments.transports.iter().copied().map(Some).collect();
    transports.extend(transports.is_empty().then_some(None));
    let tables: Vec<_> =
        collectives.iter().flat_map(|&c| types.iter().map(move |&t| (c, t))).collect();
    let bare = if device == Device::Cuda { "bare NCCL us" } else { "" };
    let samples = transports.len() * tables.len() * workloads.len() * setup.samples();
    let categories: Vec<_> = workloads.iter().map(|workload| workload.name.clone()).collect();
    let width = categories.iter().map(|it| it.chars().count()).fold("workload".len(), usize::max);

    let mut comm = config(transports[0]).init()?;
    let mut report = Report::new(&comm, setup, samples, !plain)?;
    let size = comm.size();
    let mut lines = Vec::new();
    for (index, &transport) in transports.iter().enumerate() {
        if index > 0 {
            comm.close()?;
            comm = config(transport).init()?;
        }
        let over = match device {
            Device::Cuda => "nccl".to_owned(),
            _ => transport.unwrap_or_default().to_string(),
        };
        for &(collective, element) in &tables {
            let operation = name_of(&collective);
            let dtype = name_of(&element);
            let title = format!("{operation} of {dtype} over {over}");
            if !plain {
                let gap = if lines.is_empty() { "" } else { "\n" };
                let buffers = name_of(&device);
                report.line(format!("{gap}{title}, on {size} ranks with {buffers} buffers"))?;
                report.line(format!("{:width$}  {COLUMNS}  {bare}", "workload"))?;
            }
            let mut line = Vec::new();
            for workload @ Workload { name, .. } in workloads {
                report.progress.set_message(format!("{title}: {name}"));
                let comm = &comm;
                let progress = &report.progress;
                let case = Case {
                    comm,
                    workload,
                    collective,
                    device,
                    is_grouped,
                    has_outputs: arguments.into,
                    compute,
                    progress,
                };
                let measured = element.measure(case)?;
                let algbw = measured.bytes as f64 / measured.micros / 1e3;
                let busbw = algbw * collective.bus_factor(size);
                report.line(if plain {
                    format!("{name} {:.2}", measured.micros)
                } else {
                    format!("{name:width$}  {}", columns(&measured, algbw, busbw))
                })?;
                let row = json!({
                    "collective": operation, "type": dtype, "transport": over,
                    "bare_nccl_microseconds": measured.bare_micros,
                    "algbw_gb_per_s": algbw, "busbw_gb_per_s": busbw,
                });
                report.add_row(workload, &measured, row);
                line.push(busbw);
            }
            lines.push((title, line));
        }
    }
    comm.close()?;
    let title = format!("Collectives on {size} ranks");
    let plot = Plot { title, axes: ["workload", "bus bandwidth (GB/s)"], categories, lines };
    report.finish(json!({"grouped": is_grouped}), &plot)
}

/// The figures that go under [`COLUMNS`]. The bandwidths are in GB/s, as nccl-tests defines them.
fn columns(measured: &Measurement, algbw: f64, busbw: f64) -> String {
    let &Measurement { tensors, bytes, micros, bare_micros, wrong, .. } = measured;
    let size = ByteSize(bytes as u64).to_string();
    let bare = bare_micros.map(|micros| format!("{micros:12.2}")).unwrap_or_default();
    format!("{tensors:7}  {size:>10}  {micros:10.2}  {algbw:10.2}  {busbw:10.2}  {wrong:5}  {bare}")
}
