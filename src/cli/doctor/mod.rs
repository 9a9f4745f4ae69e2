//! `ringfuse doctor`: shows what this build and this machine offer. Under a launcher, it also shows
//! how the ranks are connected, and checks that an allreduce gives the right result.

mod gpus;

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write as _;

use super::error::Result;
use crate::config::{Config, Environment, Settings};
use crate::{Communicator, ReduceOp, bootstrap};

pub fn main() -> Result<u8> {
    let environment = Environment::of_process();
    let (settings, warnings) = Settings::resolve(&Config::new(), &environment)?;
    let mut machine = bootstrap::describe_host(&settings, &environment);
    let mpi = cfg_select! {
        feature = "mpi" => { crate::mpi::library() }
        _ => { "none: this build lacks the `mpi` feature".to_owned() }
    };
    machine.push(("MPI", mpi));
    machine.push(("vector instructions", kernels::instruction_set().to_owned()));
    let (gpu_findings, gpu_lines) = gpus::examine(&settings, &environment);
    machine.extend(gpu_lines);
    let comm = crate::init();
    let mut text = format!("ringfuse {}\n", env!("CARGO_PKG_VERSION"));
    for (topic, finding) in machine {
        writeln!(text, "  {topic:20} {finding}")?;
    }
    writeln!(text, "\nSettings")?;
    for (variable, value) in settings.list() {
        writeln!(text, "  {variable:26} {value}")?;
    }
    for warning in warnings {
        writeln!(text, "  {warning}")?;
    }
    // Only rank 0 prints this. But if the job cannot start, each process prints what it sees.
    if !comm.as_ref().is_ok_and(|comm| comm.rank() > 0) {
        std::io::stdout().write_all(text.as_bytes())?;
    }
    let comm = comm?;
    if comm.size() > 1 {
        check_job(&comm)?;
    }
    let problems = gpus::problems_of_job(&comm, gpu_findings)?;
    if comm.rank() == 0 && !problems.is_empty() {
        writeln!(std::io::stdout(), "\nWhat can break NCCL\n  {}", problems.join("\n  "))?;
    }
    comm.close()?;
    Ok(0)
}

fn check_job(comm: &Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let mut transports = BTreeMap::<String, usize>::new();
    let peers = (0..size).filter(|&peer| peer != rank);
    for transport in peers.filter_map(|peer| comm.transport_to(peer)) {
        *transports.entry(transport.to_string()).or_default() += 1;
    }
    let links: Vec<_> =
        transports.iter().map(|(name, peers)| format!("{name} to {peers}")).collect();
    let process = format!("{}, pid {}", crate::sys::hostname(), std::process::id());
    let place = format!("local rank {} of {}", comm.local_rank(), comm.local_size());
    let line = format!("  rank {rank}: {process}, {place}; {}\n", links.join(", "));
    let lines = comm.allgather("ranks", line.as_bytes())?;
    let mut hosts = [u32::from(comm.local_rank() == 0)];
    comm.allreduce("hosts", &mut hosts, ReduceOp::Sum)?;

    // A small and a large allreduce, because they use different algorithms.
    let mut wrong = [0_u64];
    for len in [3, 1 << 20] {
        let mut values: Vec<u64> = (0..len).map(|index| index + rank as u64).collect();
        comm.allreduce("check", &mut values, ReduceOp::Sum)?;
        let expected = (0..).map(|index| index * size as u64 + (0..size as u64).sum::<u64>());
        wrong[0] += values.into_iter().zip(expected).filter(|(a, b)| a != b).count() as u64;
    }
    comm.allreduce("wrong", &mut wrong, ReduceOp::Sum)?;
    if rank == 0 {
        let mut out = std::io::stdout();
        let plural = if hosts == [1] { "" } else { "s" };
        writeln!(out, "\nJob: {size} ranks on {} host{plural}", hosts[0])?;
        out.write_all(lines.as_slice())?;
        let result = if wrong == [0] { "right" } else { "WRONG" };
        writeln!(out, "  allreduce of 24 B and 8 MiB: {result}")?;
    }
    if wrong == [0] { Ok(()) } else { Err(format!("{} elements were wrong", wrong[0]).into()) }
}
