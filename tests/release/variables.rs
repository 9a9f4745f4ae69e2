//! The environment variables that the release reads, tried on `ringfuse doctor`.
//!
//! Two groups are tested elsewhere. `tests/python/test_release.py` has Horovod's variables, which
//! only the Python package reads. `tests/gpu` has those of CUDA and NCCL, which need a device.

use crate::command::ringfuse;

/// Each setting, a value for it, and how `ringfuse doctor` shows that value.
const SETTINGS: &[(&str, &str, &str)] = &[
    ("RINGFUSE_TRANSPORT", "auto", "auto"),
    ("RINGFUSE_TRANSPORT", "shm", "shm"),
    ("RINGFUSE_TRANSPORT", "TCP", "tcp"),
    ("RINGFUSE_TRANSPORT", "mpi", "mpi"),
    ("RINGFUSE_FUSION_THRESHOLD", "64MiB", "67108864"),
    ("RINGFUSE_FUSION_THRESHOLD", "64 mb", "64000000"),
    ("RINGFUSE_FUSION_THRESHOLD", "4321", "4321"),
    ("RINGFUSE_FUSION_THRESHOLD", "off", "0"),
    ("RINGFUSE_SEND_BUFFER", "1MiB", "1048576"),
    ("RINGFUSE_START_TIMEOUT", "10 min", "10m"),
    ("RINGFUSE_PEER_TIMEOUT", "41s", "41s"),
    ("RINGFUSE_STALL_WARNING", "500ms", "500ms"),
    ("RINGFUSE_STALL_TIMEOUT", "never", "never"),
    ("RINGFUSE_COORDINATOR", "127.0.0.1:29500", "127.0.0.1:29500"),
    ("RINGFUSE_SECRET", support::SECRET, "set"),
    ("RINGFUSE_INTERFACE", "lo", "lo"),
    ("RINGFUSE_JOB", "name", "name"),
    ("RINGFUSE_MIN_RANKS", "7", "7"),
    ("RINGFUSE_TIMELINE", "/dev/null", "/dev/null"),
    ("RINGFUSE_NCCL_LIBRARY", "/absent/libnccl.so", "/absent/libnccl.so"),
];

/// The variables by which each launcher says that this process is rank 7 of 5.
const PLACEMENTS: &[&str] = &[
    "RINGFUSE_RANK=7 RINGFUSE_SIZE=5",
    "RANK=7 WORLD_SIZE=5",
    // TORCHELASTIC_RUN_ID says that torchrun runs inside the other launcher.
    "RANK=7 WORLD_SIZE=5 TORCHELASTIC_RUN_ID=a SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=3",
    "OMPI_COMM_WORLD_RANK=7 OMPI_COMM_WORLD_SIZE=5",
    "PMI_RANK=7 PMI_SIZE=5 MPI_LOCALNRANKS=5",
    "SLURM_PROCID=7 SLURM_STEP_NUM_TASKS=5",
    "PMIX_RANK=7 PMI_SIZE=5",
    "PMI_RANK=7 PMI_SIZE=5",
    "PMI_ID=7 PMI_SIZE=5",
];

const TORCHRUN: &str = "RANK=0 WORLD_SIZE=2";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2";
const MPICH: &str = "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2";
const SLURM: &str = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2";

/// The other numbers that a launcher gives.
const NUMBERS: &[(&str, &str)] = &[
    (TORCHRUN, "LOCAL_WORLD_SIZE"),
    (OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE"),
    (MPICH, "MPI_LOCALNRANKS"),
    (MPICH, "PMI_FD"),
    (SLURM, "SLURM_STEP_NUM_NODES"),
];

/// The variables that tell a job from the others on its host. With the `mpi` feature, MPI starts
/// the jobs of its own launchers, and their variables are not needed.
const JOB_NAMES: &[(&str, &[&str])] = &[
    (
        TORCHRUN,
        &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"],
    ),
    (SLURM, &["SLURM_JOB_ID", "SLURM_STEP_ID"]),
    #[cfg(not(feature = "mpi"))]
    (OPEN_MPI, &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]),
    #[cfg(not(feature = "mpi"))]
    ("PMI_RANK=0 PMI_SIZE=2", &["PMIX_NAMESPACE", "PMI_JOBID", "PMI_PORT"]),
];

/// All that `ringfuse doctor` prints with these variables. It waits only briefly for other ranks.
fn doctor<'a>(variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let mut command = ringfuse("doctor");
    let output = command.env("RINGFUSE_START_TIMEOUT", "50ms").envs(variables).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

fn pairs(variables: &str) -> impl Iterator<Item = (&str, &str)> {
    variables.split(' ').map(|pair| pair.split_once('=').unwrap())
}

#[test]
fn every_setting_takes_its_value_from_its_variable() {
    for &(variable, value, shown) in SETTINGS {
        let output = doctor([(variable, value)]);
        let is_shown = output.lines().any(|line| line.split_whitespace().eq([variable, shown]));
        assert!(is_shown, "{variable}={value} is not shown as {shown}:\n{output}");
    }
}

#[test]
fn the_variable_that_run_sets_for_its_ranks_is_known() {
    assert!(doctor([("RINGFUSE_ABSENT", "a")]).contains("RINGFUSE_ABSENT"));
    assert!(!doctor([("RINGFUSE_LAUNCHER", "a")]).contains("RINGFUSE_LAUNCHER is not"));
}

#[test]
fn every_launcher_gives_the_rank_and_the_size() {
    for placement in PLACEMENTS {
        // A coordinator keeps MPI from starting. The job fails before it uses the address.
        let output = doctor(pairs(placement).chain([("RINGFUSE_COORDINATOR", "127.0.0.1:29500")]));
        let is_read = output.lines().any(|line| line.contains("rank 7") && line.contains("size 5"));
        assert!(is_read, "{placement}:\n{output}");
    }
}

#[test]
fn every_other_number_of_a_launcher_is_read() {
    for &(launcher, variable) in NUMBERS {
        let output = doctor(pairs(launcher).chain([(variable, "many")]));
        assert!(output.contains(&format!("{variable}=\"many\"")), "{variable}:\n{output}");
    }
}

#[test]
fn every_name_that_a_launcher_gives_to_a_job_is_enough_to_wait_for_its_ranks() {
    let waits = |output: &str| output.lines().last().unwrap().contains("RINGFUSE_START_TIMEOUT");
    let name = std::process::id().to_string();
    for &(launcher, variables) in JOB_NAMES {
        let output = doctor(pairs(launcher));
        assert!(!waits(&output), "{launcher}:\n{output}");
        for &variable in variables {
            let output = doctor(pairs(launcher).chain([(variable, &name[..])]));
            assert!(waits(&output), "{variable}:\n{output}");
        }
    }
}
