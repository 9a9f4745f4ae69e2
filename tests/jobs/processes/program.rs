//! The programs that these tests start.

use std::process::Command;

pub use crate::support::program::{Outcome, Running, finish, rank_program};

pub const RINGFUSE: &str = env!("CARGO_BIN_EXE_ringfuse");

pub fn ringfuse(arguments: &[&str]) -> Command {
    let mut command = Command::new(RINGFUSE);
    command.args(arguments);
    command
}

/// A name for a job on this host that no other test has.
pub fn job_name() -> String {
    format!("test {:x}", fastrand::u128(..))
}

/// A rank that checks a sum and prints `sum ok on rank R of N`.
pub fn summing_rank() -> ringfuse::Result<()> {
    let comm = ringfuse::init()?;
    let values = comm
        .allreduce_async("x", vec![comm.rank() as u64; 100_000], ringfuse::ReduceOp::Sum)
        .wait()?;
    assert_eq!(values, [(0..comm.size() as u64).sum::<u64>(); 100_000]);
    println!("sum ok on rank {} of {}", comm.rank(), comm.size());
    Ok(())
}

impl Outcome {
    #[track_caller]
    pub fn assert_summed(&self, size: usize) {
        for rank in 0..size {
            crate::support::assert_mentions(
                &self.assert_success().stdout,
                &[&format!("sum ok on rank {rank} of {size}")],
            );
        }
    }
}
