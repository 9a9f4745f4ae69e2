//! `ringfuse bench`: times an in-place f32 sum on ordinary heap memory, negotiation included.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use ringfuse::{Communicator, Config, ReduceOp, Transport};

use crate::workload::Workload;
use crate::{Failure, run};

const SAMPLES: usize = 9;
/// A single tensor below this size is reduced `SHORT_CALLS` times in each sample.
const SHORT_BYTES: u64 = 16 << 20;
const SHORT_CALLS: u32 = 20;
/// Values repeat after a prime number of elements, so that a misplaced chunk shows.
const PERIOD: usize = 251;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start [default: the launcher's ranks under mpirun and the like, else 2]
    #[arg(short = 'n', long, alias = "np", value_parser = clap::value_parser!(u16).range(1..=run::MOST_RANKS))]
    ranks: Option<u16>,
    /// auto, shm or tcp
    #[arg(long)]
    transport: Option<Transport>,
    /// Print only each workload's name and its median time in microseconds
    #[arg(long)]
    plain: bool,
    /// This process is one of the ranks that the command started
    #[arg(long, hide = true)]
    as_rank: bool,
    /// A size (1024, 64MiB), reduced by one blocking call; or a file with the element counts of a
    /// step's tensors, which are all submitted and then all waited for
    #[arg(required = true, value_name = "WORKLOAD", value_parser = Workload::parse)]
    workloads: Vec<Workload>,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode, Failure> {
    if arguments.as_rank || arguments.ranks.is_none() {
        let config = arguments.transport.into_iter().fold(Config::new(), Config::transport);
        let comm = config.init()?;
        if arguments.as_rank || comm.size() > 1 {
            report(&comm, arguments)?;
            comm.close()?;
            return Ok(ExitCode::SUCCESS);
        }
    }
    let start = [std::env::current_exe()?.into(), "bench".into(), "--as-rank".into()];
    let program: Vec<OsString> = start.into_iter().chain(std::env::args_os().skip(2)).collect();
    run::launch(arguments.ranks.unwrap_or(2).into(), &program, false)
}

fn report(comm: &Communicator, arguments: &Arguments) -> Result<(), Failure> {
    let is_table = comm.rank() == 0 && !arguments.plain;
    let width = arguments
        .workloads
        .iter()
        .map(|workload| workload.name.len())
        .fold("workload".len(), usize::max);
    let mut out = std::io::stdout();
    let progress = if is_table {
        ProgressBar::new((arguments.workloads.len() * SAMPLES) as u64)
    } else {
        ProgressBar::hidden()
    };
    progress.set_style(ProgressStyle::with_template("{bar:30} {msg}")?);
    if is_table {
        writeln!(out, "allreduce of f32 on {} ranks, median of {SAMPLES} samples", comm.size())?;
        writeln!(
            out,
            "{:width$}  {:>8}  {:>10}  {:>12}  {:>8}",
            "workload", "tensors", "size", "microseconds", "GB/s"
        )?;
    }
    for workload in &arguments.workloads {
        progress.set_message(workload.name.clone());
        let micros = measure(comm, workload, &progress)?.as_secs_f64() * 1e6;
        let Workload { name, lengths } = workload;
        if is_table {
            let (size, rate) =
                (ByteSize(workload.bytes()).to_string(), workload.bytes() as f64 / micros / 1e3);
            progress.suspend(|| {
                writeln!(
                    out,
                    "{name:width$}  {:>8}  {size:>10}  {micros:>12.2}  {rate:>8.2}",
                    lengths.len()
                )
            })?;
        } else if comm.rank() == 0 {
            writeln!(out, "{name} {micros:.2}")?;
        }
    }
    progress.finish_and_clear();
    Ok(())
}

fn measure(
    comm: &Communicator,
    workload: &Workload,
    progress: &ProgressBar,
) -> Result<Duration, Failure> {
    let names: Vec<String> =
        (0..workload.lengths.len()).map(|index| format!("tensor {index}")).collect();
    let mut tensors: Vec<Vec<f32>> =
        workload.lengths.iter().map(|&length| vec![0.0; length]).collect();
    fill(&mut tensors, comm.rank());
    step(comm, &names, &mut tensors)?;
    check(&tensors, comm.size())
        .map_err(|why| format!("{}: rank {} has {why}", workload.name, comm.rank()))?;

    let calls = if tensors.len() == 1 && workload.bytes() < SHORT_BYTES { SHORT_CALLS } else { 1 };
    let mut samples = [Duration::ZERO; SAMPLES];
    for sample in &mut samples {
        fill(&mut tensors, comm.rank());
        comm.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            step(comm, &names, &mut tensors)?;
        }
        *sample = start.elapsed() / calls;
        progress.inc(1);
    }
    samples.sort();
    Ok(samples[SAMPLES / 2])
}

fn step(
    comm: &Communicator,
    names: &[String],
    tensors: &mut Vec<Vec<f32>>,
) -> ringfuse::Result<()> {
    if let [tensor] = &mut tensors[..] {
        return comm.allreduce(&names[0], tensor, ReduceOp::Sum);
    }
    let submit = |(name, tensor): (&String, _)| comm.allreduce_async(name, tensor, ReduceOp::Sum);
    let pending: Vec<_> = names.iter().zip(tensors.drain(..)).map(submit).collect();
    for handle in pending {
        tensors.push(handle.wait()?);
    }
    Ok(())
}

fn fill(tensors: &mut [Vec<f32>], rank: usize) {
    let pattern: Vec<f32> = (0..PERIOD).map(|index| (index + rank + 1) as f32).collect();
    for part in tensors.iter_mut().flat_map(|tensor| tensor.chunks_mut(PERIOD)) {
        part.copy_from_slice(&pattern[..part.len()]);
    }
}

fn check(tensors: &[Vec<f32>], size: usize) -> Result<(), String> {
    for (number, tensor) in tensors.iter().enumerate() {
        for (index, &value) in tensor.iter().enumerate() {
            let expected = (size * (index % PERIOD) + size * (size + 1) / 2) as f32;
            // Beyond 2^24, which takes thousands of ranks, f32 sums are rounded.
            let tolerance = if expected > 16_777_216.0 { expected * 1e-4 } else { 0.0 };
            if value.is_nan() || (value - expected).abs() > tolerance {
                return Err(format!(
                    "a wrong result: element {index} of tensor {number} is {value}, not {expected}"
                ));
            }
        }
    }
    Ok(())
}
