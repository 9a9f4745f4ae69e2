//! The benchmark of each workload for each collective, type and transport.

use std::time::Duration;

use crate::Transport;
use bytesize::ByteSize;
use serde_json::json;

use super::case::{Case, Collective, Device, word};
use super::measure::{Measurement, SAMPLES, measure};
use super::plot::Plot;
use super::report::Report;
use super::value::Type;
use super::workload::Workload;
use super::{Setup, config};
use crate::cli::Failure;

const SIZES: [&str; 12] = [
    "16", "64", "256", "1KiB", "4KiB", "16KiB", "64KiB", "256KiB", "1MiB", "4MiB", "16MiB", "64MiB",
];

#[derive(clap::Args)]
#[group(id = "sweep")]
pub struct Arguments {
    #[command(flatten)]
    pub(super) setup: Setup,
    /// The collectives, separated by commas
    #[arg(
        long = "op",
        value_name = "COLLECTIVES",
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        default_value = "allreduce"
    )]
    collectives: Vec<Collective>,
    /// The element types, separated by commas
    #[arg(
        long = "type",
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        default_value = "f32"
    )]
    types: Vec<Type>,
    /// Any of auto, shm, tcp and mpi, separated by commas
    #[arg(long = "transport", value_delimiter = ',')]
    transports: Vec<Transport>,
    /// Submit a step's tensors as one group
    #[arg(long)]
    grouped: bool,
    /// Print only each workload's name and its median time in microseconds
    #[arg(long)]
    plain: bool,
    /// A size (1024, 64MiB) is one blocking call. A step is resnet50, bert-base, small-1000 or a
    /// file of element counts; its tensors are all submitted and then all waited for
    #[arg(value_name = "WORKLOAD", value_parser = Workload::parse, default_values = SIZES)]
    workloads: Vec<Workload>,
}

impl Arguments {
    pub(super) fn check(&self) -> Result<(), String> {
        if self.grouped && self.collectives.contains(&Collective::Alltoall) {
            return Err("alltoall has no grouped form".to_owned());
        }
        for workload in &self.workloads {
            self.types.iter().try_for_each(|&element| workload.lengths(element).map(drop))?;
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<u8, Failure> {
    let Arguments { setup, collectives, types, workloads, .. } = arguments;
    let mut transports: Vec<_> = arguments.transports.iter().copied().map(Some).collect();
    transports.extend(transports.is_empty().then_some(None));
    let timings = if setup.device == Device::Cuda { 2 } else { 1 };
    let samples =
        transports.len() * collectives.len() * types.len() * workloads.len() * timings * SAMPLES;
    let steps: Vec<_> = workloads.iter().map(|workload| workload.name.clone()).collect();
    let width = steps.iter().map(|name| name.chars().count()).fold("workload".len(), usize::max);

    let mut comm = config(transports[0]).init()?;
    let mut report = Report::new(&comm, setup, samples, !arguments.plain)?;
    let (size, mut lines) = (comm.size(), Vec::new());
    for (index, &transport) in transports.iter().enumerate() {
        if index > 0 {
            comm.close()?;
            comm = config(transport).init()?;
        }
        let over = match setup.device {
            Device::Cuda => "nccl".to_owned(),
            _ => transport.unwrap_or_default().to_string(),
        };
        for (&collective, &element) in
            collectives.iter().flat_map(|c| types.iter().map(move |t| (c, t)))
        {
            let title = format!("{} of {} over {over}", word(&collective), word(&element));
            if !arguments.plain {
                let gap = if lines.is_empty() { "" } else { "\n" };
                let bare = if setup.device == Device::Cuda { "bare NCCL us" } else { "" };
                report.line(format!(
                    "{gap}{title}, on {size} ranks with {} buffers",
                    word(&setup.device)
                ))?;
                report.line(format!(
                    "{:width$}  tensors        size     time us  algbw GB/s  busbw GB/s  wrong  {bare}",
                    "workload"
                ))?;
            }
            let mut line = Vec::new();
            for workload in workloads {
                let (name, device, is_grouped) = (&workload.name, setup.device, arguments.grouped);
                report.progress.set_message(format!("{title}: {name}"));
                let case = Case {
                    workload,
                    collective,
                    element,
                    device,
                    is_grouped,
                    compute: Duration::ZERO,
                };
                let Measurement { tensors, bytes, micros, bare_micros, batches, wrong } =
                    measure(&comm, case, &|| report.progress.inc(1))?;
                let algorithm = bytes as f64 / micros / 1e3;
                let bus = algorithm * collective.bus_factor(size);
                report.line(if arguments.plain {
                    format!("{name} {micros:.2}")
                } else {
                    let size = ByteSize(bytes as u64).to_string();
                    let bare = bare_micros.map(|micros| format!("{micros:12.2}")).unwrap_or_default();
                    format!(
                        "{name:width$}  {tensors:7}  {size:>10}  {micros:10.2}  {algorithm:10.2}  {bus:10.2}  {wrong:5}  {bare}"
                    )
                })?;
                report.rows.push(json!({
                    "collective": word(&collective), "type": word(&element), "transport": over,
                    "workload": name, "tensors": tensors, "bytes": bytes, "batches": batches,
                    "microseconds": micros, "bare_nccl_microseconds": bare_micros,
                    "algbw_gb_per_s": algorithm, "busbw_gb_per_s": bus, "wrong": wrong,
                }));
                report.wrong += wrong;
                line.push(bus);
            }
            lines.push((title, line));
        }
    }
    comm.close()?;
    let title = format!("Collectives on {size} ranks");
    let plot = Plot { title, axes: ["workload", "bus bandwidth (GB/s)"], steps, lines };
    report.finish(json!({"grouped": arguments.grouped}), &plot)
}
