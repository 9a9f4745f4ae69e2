//! Starts a test's processes, on the double or on real GPUs.

pub mod double;
mod gpu;

use std::ffi::OsString;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub use self::gpu::{Gpu, device};
use crate::support::program::{Outcome, finish, rank_program};

const VARIANT: &str = "TEST_VARIANT";

pub fn is_real() -> bool {
    std::env::var("TEST_GPU").is_ok_and(|value| value == "real")
}

/// Processes take turns on a card, and real communicators are slow to make, so less is done there.
pub fn amount(on_double: usize, on_real: usize) -> usize {
    if is_real() { on_real } else { on_double }
}

pub fn process() -> usize {
    std::env::var("RINGFUSE_RANK").unwrap().parse().unwrap()
}

/// What [`Job::variant`] was given.
pub fn variant() -> String {
    std::env::var(VARIANT).unwrap()
}

/// A test's body as a program. Like `rank_program`, making it must be the test's first step.
#[derive(Clone)]
pub struct Job {
    program: Vec<String>,
    variables: Vec<(&'static str, OsString)>,
}

impl Job {
    pub fn new<F: FnOnce() -> ringfuse::Result<()>>(body: F) -> Self {
        Self { program: rank_program(body), variables: Vec::new() }
    }

    /// `None`, with a message, on real GPUs.
    pub fn on_double(self) -> Option<Self> {
        self.unless(is_real(), "it needs the double's controls")
    }

    /// `None`, with a message, if a process cannot have this many ranks.
    pub fn with_local_ranks(self, ranks: usize) -> Option<Self> {
        let shares_a_card = is_real() && ringfuse::cuda::device_count().unwrap() < ranks;
        let is_refused = shares_a_card && nccl().version() < nccl_sys::Version(2_30_03);
        self.variable("NCCL_MULTI_RANK_GPU_ENABLE", if shares_a_card { "1" } else { "0" })
            .unless(is_refused, "several ranks of one process on one card need NCCL 2.30.3")
    }

    fn unless(self, is_skipped: bool, why: &str) -> Option<Self> {
        if is_skipped {
            eprintln!("skipped: {why}");
        }
        (!is_skipped).then_some(self)
    }

    pub fn variable(&self, name: &'static str, value: impl Into<OsString>) -> Self {
        let mut job = self.clone();
        job.variables.push((name, value.into()));
        job
    }

    pub fn variant(&self, variant: &str) -> Self {
        self.variable(VARIANT, variant)
    }

    pub fn run(&self, processes: usize) -> Vec<Outcome> {
        static JOBS: AtomicUsize = AtomicUsize::new(0);
        let name = format!("gpu test {} {}", std::process::id(), JOBS.fetch_add(1, Relaxed));
        let run = |process: usize| {
            let mut command = Command::new(&self.program[0]);
            command
                .args(&self.program[1..])
                .env("RINGFUSE_JOB", &name)
                .env("RINGFUSE_RANK", process.to_string())
                .env("RINGFUSE_SIZE", processes.to_string());
            if is_real() {
                let is_crowded = ringfuse::cuda::device_count().unwrap() < gpu::DEVICES;
                command.envs(is_crowded.then(|| on_a_shared_card(process)).into_iter().flatten());
                command.env("NCCL_SOCKET_IFNAME", "lo");
            } else {
                command
                    .env("LD_LIBRARY_PATH", double::directory())
                    .env_remove("RINGFUSE_NCCL_LIBRARY");
            }
            finish(command.envs(self.variables.iter().cloned()))
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..processes).map(|process| scope.spawn(move || run(process))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Runs it, and checks that all processes end well.
    #[track_caller]
    pub fn pass(&self, processes: usize) -> Vec<Outcome> {
        let outcomes = self.run(processes);
        let reports: Vec<_> = outcomes.iter().map(|outcome| &outcome.stderr[..]).collect();
        assert!(outcomes.iter().all(|outcome| outcome.code == Some(0)), "{}", reports.join("\n"));
        outcomes
    }
}

/// NCCL refuses two ranks on one card unless it takes them for two hosts.
fn on_a_shared_card(process: usize) -> Vec<(&'static str, String)> {
    let off = ["NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE", "NCCL_RAS_ENABLE"].map(|name| (name, "0"));
    let set = [("NCCL_NET", "Socket"), ("NCCL_IB_DISABLE", "1"), ("NCCL_MAX_CTAS", "2")];
    let fixed = off.into_iter().chain(set).map(|(name, value)| (name, value.to_owned()));
    fixed.chain([("NCCL_HOSTID", format!("process-{process}"))]).collect()
}

pub fn nccl() -> nccl_sys::Library {
    let path = std::env::var_os("RINGFUSE_NCCL_LIBRARY").unwrap_or("libnccl.so.2".into());
    unsafe { nccl_sys::Library::open(path) }.unwrap()
}
