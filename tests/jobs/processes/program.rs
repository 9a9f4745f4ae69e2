//! The programs that these tests start.

use std::process::Command;

use rustix::process::Pid;
pub use support::program::{Outcome, Running, finish, rank_program};

pub const RINGFUSE: &str = env!("CARGO_BIN_EXE_ringfuse");

pub fn ringfuse(arguments: &[&str]) -> Command {
    let mut command = Command::new(RINGFUSE);
    command.args(arguments);
    command
}

/// The process that a line such as `[0] ready 4711` names.
pub fn last_word_as_pid(line: &str) -> Pid {
    Pid::from_raw(line.rsplit(' ').next().unwrap().parse().unwrap()).unwrap()
}

/// Returns a job name that no other test uses.
pub fn job_name() -> String {
    format!("test {:x}", fastrand::u128(..))
}

/// The body of a rank that checks the result of an allreduce and prints `sum ok on rank R of N`.
pub fn summing_rank() -> ringfuse::Result<()> {
    let comm = ringfuse::init()?;
    let values = comm
        .allreduce_async("x", vec![comm.rank() as u64; 100_000], ringfuse::ReduceOp::Sum)
        .wait()?;
    assert_eq!(values, [(0..comm.size() as u64).sum::<u64>(); 100_000]);
    println!("sum ok on rank {} of {}", comm.rank(), comm.size());
    Ok(())
}

/// Checks that `size` ranks ran [`summing_rank`] to its end.
#[track_caller]
pub fn assert_summed(outcome: &Outcome, size: usize) {
    for rank in 0..size {
        support::assert_mentions(
            &outcome.assert_success().stdout,
            &[&format!("sum ok on rank {rank} of {size}")],
        );
    }
}

/// Makes every write to this process's stderr block, until the result is dropped.
pub fn block_stderr() -> impl Drop {
    struct Blocked(std::os::fd::OwnedFd, #[expect(dead_code)] std::io::PipeReader);
    impl Drop for Blocked {
        fn drop(&mut self) {
            rustix::stdio::dup2_stderr(&self.0).unwrap();
        }
    }
    let (reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while rustix::io::write(&writer, &[0; 4096]).is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    let original = rustix::io::dup(std::io::stderr()).unwrap();
    rustix::stdio::dup2_stderr(writer).unwrap();
    Blocked(original, reader)
}
