//! Starts a test's processes, on the double or on real GPUs.

pub mod double;
mod gpu;

use std::ffi::OsString;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use support::program::{Outcome, finish, rank_program};
use support::skip::skip_for_hardware;

pub use self::gpu::{Gpu, device};

const VARIANT: &str = "TEST_VARIANT";

/// A release of NCCL for each set of the behaviours in `tests/double/src/releases.rs`.
pub const RELEASES: [u32; 6] = [2_18_06, 2_21_05, 2_22_03, 2_25_01, 2_26_06, 2_30_07];

pub fn is_real() -> bool {
    std::env::var("TEST_GPU").is_ok_and(|value| value == "real")
}

/// Chooses how often a test repeats something. Real GPUs usually get fewer repetitions, because
/// processes that share a GPU are slow, and so is creating a real NCCL communicator.
pub fn repetitions(on_double: usize, on_real: usize) -> usize {
    if is_real() { on_real } else { on_double }
}

/// The number of this process in the test's job.
pub fn process_index() -> usize {
    std::env::var("RINGFUSE_RANK").unwrap().parse().unwrap()
}

/// The text that [`Job::variant`] passed to this process, which selects one case of the test.
pub fn variant() -> String {
    std::env::var(VARIANT).unwrap()
}

/// A test's body, to be run in several processes. Each process runs the test function again, so
/// `Job::new` must be the test's first step, as `rank_program` explains.
#[derive(Clone)]
pub struct Job {
    program: Vec<String>,
    variables: Vec<(&'static str, OsString)>,
}

impl Job {
    pub fn new<F: FnOnce() -> ringfuse::Result<()>>(body: F) -> Self {
        let job = Self { program: rank_program(body), variables: Vec::new() };
        match std::env::var("TEST_NCCL_VERSION") {
            Ok(version) => job.as_release(version.parse().unwrap()),
            Err(_) => job,
        }
    }

    /// Makes the double behave as this release of NCCL, with the variables that `docs/gpu.md` advises.
    pub fn as_release(&self, version: u32) -> Self {
        let is_old = version < 2_23_00;
        self.variable("TEST_DOUBLE", format!("nccl version={version}"))
            .variable("NCCL_P2P_DIRECT_DISABLE", if is_old { "1" } else { "0" })
            .variable("NCCL_RUNTIME_CONNECT", if is_old { "0" } else { "1" })
    }

    /// Starts each process through `command`, which gets the process's command line as its last arguments.
    pub fn through(&self, command: &[&str]) -> Self {
        let mut job = self.clone();
        job.program.splice(..0, command.iter().map(|&word| word.to_owned()));
        job
    }

    /// On real GPUs, this reports the test as skipped and returns `None`.
    pub fn on_double(self) -> Option<Self> {
        self.skip_if(is_real(), "it needs the double's controls")
    }

    /// On the double, this reports the test as skipped and returns `None`.
    #[allow(dead_code, reason = "only the tests of candle need it")]
    pub fn on_real_gpus(self) -> Option<Self> {
        self.skip_if(!is_real(), "the double cannot run its kernels")
    }

    /// If a process cannot have this many ranks here, this reports the test as skipped and returns `None`.
    pub fn with_local_ranks(self, ranks: usize) -> Option<Self> {
        let shares_a_gpu = is_real() && ringfuse::cuda::device_count().unwrap() < ranks;
        let is_refused = shares_a_gpu && nccl().version() < nccl_sys::Version(2_30_03);
        self.variable("NCCL_MULTI_RANK_GPU_ENABLE", if shares_a_gpu { "1" } else { "0" })
            .skip_if(is_refused, "several ranks of one process on one GPU need NCCL 2.30.3")
    }

    fn skip_if(self, is_skipped: bool, why: &str) -> Option<Self> {
        if is_skipped {
            skip_for_hardware(why);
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
                let has_few_gpus = ringfuse::cuda::device_count().unwrap() < gpu::DEVICES;
                command.envs(
                    has_few_gpus.then(|| variables_for_a_shared_gpu(process)).into_iter().flatten(),
                );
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

    /// Runs the job, and checks that every process exits with status 0.
    #[track_caller]
    pub fn run_ok(&self, processes: usize) -> Vec<Outcome> {
        let outcomes = self.run(processes);
        let reports: Vec<_> = outcomes.iter().map(|outcome| &outcome.stderr[..]).collect();
        assert!(outcomes.iter().all(|outcome| outcome.code == Some(0)), "{}", reports.join("\n"));
        outcomes
    }
}

/// NCCL refuses two ranks on one GPU, unless these variables make it believe that they are on two hosts.
fn variables_for_a_shared_gpu(process: usize) -> Vec<(&'static str, String)> {
    let off = ["NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE", "NCCL_RAS_ENABLE"].map(|name| (name, "0"));
    let set = [("NCCL_NET", "Socket"), ("NCCL_IB_DISABLE", "1"), ("NCCL_MAX_CTAS", "2")];
    let fixed = off.into_iter().chain(set).map(|(name, value)| (name, value.to_owned()));
    fixed.chain([("NCCL_HOSTID", format!("process-{process}"))]).collect()
}

pub fn nccl() -> nccl_sys::Library {
    let path = std::env::var_os("RINGFUSE_NCCL_LIBRARY").unwrap_or("libnccl.so.2".into());
    unsafe { nccl_sys::Library::open(path) }.unwrap()
}
