//! Starting programs with a deadline, and turning a test's closure into one.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;

use crate::support::DEADLINE;

pub const RINGFUSE: &str = env!("CARGO_BIN_EXE_ringfuse");
const IS_RANK: &str = "TEST_IS_RANK";

/// The command line that runs `body`. It must be the first thing that a test does: the command
/// runs the same test again, which then runs `body` here and exits.
pub fn rank_program<F: FnOnce() -> ringfuse::Result<()>>(body: F) -> Vec<String> {
    if std::env::var_os(IS_RANK).is_some() {
        let result = body().inspect_err(|error| eprintln!("error: {error}"));
        std::process::exit(result.is_err().into());
    }
    let path = std::any::type_name::<F>().split_once("::").unwrap().1;
    let test = path.strip_suffix("::{{closure}}").expect("the body is a closure within a test");
    let this = std::env::current_exe().unwrap().to_str().unwrap().to_owned();
    [&this, test, "--exact", "--nocapture", "--quiet"].map(str::to_owned).into()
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

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }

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

pub fn ringfuse(arguments: &[&str]) -> Command {
    let mut command = Command::new(RINGFUSE);
    command.args(arguments);
    command
}

/// Returns once the command, and all processes that share its outputs, have ended.
pub fn finish(command: &mut Command) -> Outcome {
    command.env(IS_RANK, "1").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let pipes: [Box<dyn Read + Send>; 2] =
        [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
    let readers = pipes.map(|pipe| {
        let (sender, text) = channel();
        std::thread::spawn(move || sender.send(std::io::read_to_string(pipe).unwrap()));
        text
    });
    let [stdout, stderr] = readers.map(|text| {
        text.recv_timeout(DEADLINE).unwrap_or_else(|_| {
            child.kill().unwrap();
            panic!("{command:?} hangs");
        })
    });
    Outcome { code: child.wait().unwrap().code(), stdout, stderr }
}
