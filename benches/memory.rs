//! How much memory a rank needs beyond its tensors: during a 1 GiB allreduce, and over a million
//! operations with ever-new names. It fails if either is over the documented bound.
//!
//!     cargo bench --bench memory

use std::process::{Command, ExitCode};

use ringfuse::{Communicator, ReduceOp};

const MOST_EXTRA_MIB: f64 = 32.0;
const MOST_GROWTH_MIB: f64 = 1.0;

fn main() -> ringfuse::Result<ExitCode> {
    let before = mebibytes("VmRSS");
    let comm = ringfuse::init()?;
    let is_within_bounds = if comm.size() > 1 {
        large_tensor(&comm, before)? & new_names(&comm, before)?
    } else {
        [("shm", "2"), ("tcp", "2"), ("shm", "4")].into_iter().all(|(transport, ranks)| {
            println!("{ranks} ranks over {transport}");
            let mut job = Command::new(env!("CARGO_BIN_EXE_ringfuse"));
            job.args(["run", "-n", ranks]).arg(std::env::current_exe().unwrap());
            job.env("RINGFUSE_TRANSPORT", transport).status().unwrap().success()
        })
    };
    Ok(if is_within_bounds { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn large_tensor(comm: &Communicator, before: f64) -> ringfuse::Result<bool> {
    let mut tensor = vec![1.0_f32; 1 << 28];
    comm.allreduce("large", &mut tensor, ReduceOp::Sum)?;
    assert!(tensor.iter().all(|&value| value == comm.size() as f32));
    let extra = mebibytes("VmHWM") - before - 1024.0;
    println!("peak during a 1 GiB allreduce: {extra:.1} MiB beyond the tensor");
    Ok(extra <= MOST_EXTRA_MIB)
}

/// The tables of names fill and empty in cycles, so this compares the peaks of two halves.
fn new_names(comm: &Communicator, before: f64) -> ringfuse::Result<bool> {
    let mut peaks = [0.0_f64; 2];
    for index in 0..1_000_000 {
        comm.allreduce(&format!("step {index}"), &mut [1.0_f32], ReduceOp::Sum)?;
        if index % 1000 == 0 {
            peaks[index / 500_000] = peaks[index / 500_000].max(mebibytes("VmRSS") - before);
        }
    }
    let [first, second] = peaks;
    println!(
        "peak over a million new names: {first:.1} MiB in the first half, {second:.1} MiB in the second"
    );
    Ok(second - first <= MOST_GROWTH_MIB)
}

/// Resident memory includes the shared memory that this process has touched.
fn mebibytes(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}
