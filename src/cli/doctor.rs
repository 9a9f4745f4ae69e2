//! `ringfuse doctor`: what this build and machine offer and, under a launcher, whether a job works.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write as _;

use crate::config::{Config, Environment, Settings};
use crate::{Communicator, ReduceOp};
use crate::{bootstrap, device, reduce};

use crate::cli::Failure;

pub fn main() -> Result<u8, Failure> {
    let environment = Environment::of_process();
    let (settings, warnings) = Settings::resolve(&Config::new(), &environment)?;
    let mut machine = bootstrap::survey(&settings, &environment);
    machine.push(("vector instructions", reduce::instruction_set().to_owned()));
    machine.extend(device::survey(settings.gpu.nccl_library.as_deref()));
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
    // Where the job cannot start, each process says what it sees.
    if !comm.as_ref().is_ok_and(|comm| comm.rank() > 0) {
        std::io::stdout().write_all(text.as_bytes())?;
    }
    let comm = comm?;
    if comm.size() > 1 {
        examine(&comm)?;
    }
    comm.close()?;
    Ok(0)
}

fn examine(comm: &Communicator) -> Result<(), Failure> {
    let (rank, size) = (comm.rank(), comm.size());
    let mut transports = BTreeMap::<String, usize>::new();
    for transport in
        (0..size).filter(|&peer| peer != rank).filter_map(|peer| comm.transport_to(peer))
    {
        *transports.entry(transport.to_string()).or_default() += 1;
    }
    let transports: Vec<_> =
        transports.iter().map(|(name, peers)| format!("{name} to {peers}")).collect();
    let line = format!(
        "  rank {rank}: {}, pid {}, local rank {} of {}; {}\n",
        rustix::system::uname().nodename().to_string_lossy(),
        std::process::id(),
        comm.local_rank(),
        comm.local_size(),
        transports.join(", ")
    );
    let lines = comm.allgather("ranks", line.as_bytes())?;
    let mut hosts = [u32::from(comm.local_rank() == 0)];
    comm.allreduce("hosts", &mut hosts, ReduceOp::Sum)?;

    // One size for each algorithm.
    let mut wrong = [0_u64];
    for len in [3, 1 << 20] {
        let mut values: Vec<u64> = (0..len).map(|index| index + rank as u64).collect();
        comm.allreduce("check", &mut values, ReduceOp::Sum)?;
        let expected = (0..).map(|index| index * size as u64 + (0..size as u64).sum::<u64>());
        wrong[0] +=
            values.into_iter().zip(expected).filter(|(value, expected)| value != expected).count()
                as u64;
    }
    comm.allreduce("wrong", &mut wrong, ReduceOp::Sum)?;
    if rank == 0 {
        let mut out = std::io::stdout();
        writeln!(
            out,
            "\nJob: {size} ranks on {} host{}",
            hosts[0],
            if hosts == [1] { "" } else { "s" }
        )?;
        out.write_all(lines.as_slice())?;
        writeln!(
            out,
            "  allreduce of 24 B and 8 MiB: {}",
            if wrong == [0] { "right" } else { "WRONG" }
        )?;
    }
    if wrong == [0] { Ok(()) } else { Err(format!("{} elements were wrong", wrong[0]).into()) }
}
