//! Launcher detection, with the variables that each launcher's documentation or source gives.

use super::launcher::{Launcher, detect};
use super::{MpiStart, RendezvousAddress, RendezvousConfig};
use crate::config::{Config, Environment, Settings};
use crate::error::Result;

const TORCHRUN: &str = "RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none MASTER_ADDR=a MASTER_PORT=29500";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=7 PMIX_RANK=1";
const HYDRA: &str = "PMI_RANK=4 PMI_SIZE=6 MPI_LOCALNRANKS=3";
const HOROVODRUN: &str =
    "HOROVOD_RANK=3 HOROVOD_SIZE=4 HOROVOD_LOCAL_SIZE=4 HOROVOD_GLOO_RENDEZVOUS_PORT=4711";
const SBATCH: &str = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=12";
const SRUN: &str =
    "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=12 SLURM_STEP_ID=0";

fn parse(variables: &[&str]) -> (Settings, Environment) {
    let pairs = variables.iter().flat_map(|text| text.split_whitespace());
    let environment = pairs.map(|pair| pair.split_once('=').unwrap()).collect();
    (Settings::resolve(&Config::new(), &environment).unwrap().0, environment)
}

fn place(variables: &[&str]) -> Option<(Launcher, usize, Option<usize>, bool)> {
    let (settings, environment) = parse(variables);
    detect(&settings, &environment)
        .unwrap()
        .map(|found| (found.launcher, found.rank, found.size, found.one_host))
}

fn address(variables: &[&str]) -> Result<RendezvousAddress> {
    let (settings, environment) = parse(variables);
    let no_mpi = |_: Option<&_>, _: &_| Ok(MpiStart::Unavailable("the test has no MPI".into()));
    Ok(RendezvousConfig::of_launcher(&settings, &environment, no_mpi)?.unwrap().address)
}

#[test]
fn each_launcher_is_recognised() {
    assert_eq!(place(&[TORCHRUN]), Some((Launcher::Torchrun, 2, Some(4), true)));
    assert_eq!(place(&["RANK=1 WORLD_SIZE=2"]), Some((Launcher::Torchrun, 1, Some(2), true)));
    assert_eq!(place(&[OPEN_MPI]), Some((Launcher::OpenMpi, 1, Some(3), true)));
    assert_eq!(place(&[HYDRA]), Some((Launcher::Hydra, 4, Some(6), false)));
    assert_eq!(place(&[SRUN]), Some((Launcher::Slurm { pmi: false }, 5, Some(8), true)));
    let two_nodes = "SLURM_STEP_NUM_NODES=2 PMI_RANK=5 PMI_SIZE=8";
    assert_eq!(place(&[SRUN, two_nodes]), Some((Launcher::Slurm { pmi: true }, 5, Some(8), false)));
    assert_eq!(place(&[HOROVODRUN]), Some((Launcher::Horovodrun, 3, Some(4), true)));
    assert_eq!(place(&["PMIX_RANK=3"]), Some((Launcher::Pmi, 3, None, true)));
}

#[test]
fn a_batch_script_is_not_a_launcher() {
    assert_eq!(place(&[SBATCH, "WORLD_SIZE=8"]), None);
}

#[test]
fn torchrun_within_ringfuse_run_is_refused() {
    let outer = "RINGFUSE_LAUNCHER=a RINGFUSE_RANK=0 RINGFUSE_SIZE=1";
    let error = address(&[outer, TORCHRUN]).err().unwrap();
    assert!(error.to_string().contains("only one of the two launchers"), "{error}");
}

#[test]
fn the_innermost_launcher_counts() {
    let launcher = |variables: &[&str]| place(variables).unwrap().0;
    assert_eq!(launcher(&[SRUN, OPEN_MPI]), Launcher::OpenMpi);
    assert_eq!(launcher(&[SRUN, HYDRA]), Launcher::Hydra);
    assert_eq!(launcher(&[SRUN, OPEN_MPI, TORCHRUN]), Launcher::Torchrun);
    assert_eq!(launcher(&[SRUN, TORCHRUN, "RINGFUSE_RANK=0 RINGFUSE_SIZE=2"]), Launcher::Settings);
}

#[test]
fn a_slurm_step_of_one_task_gives_way_to_any_job_inside_it() {
    let size = |inner| place(&[SRUN, "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", inner]).unwrap().2;
    let inner_jobs =
        ["RANK=1 WORLD_SIZE=4", "HOROVOD_RANK=1 HOROVOD_SIZE=4", "PMI_RANK=1 PMI_SIZE=4"];
    assert_eq!(inner_jobs.map(size), [Some(4); 3]);
    assert_eq!(["", "WORLD_SIZE=4", "RANK=0 WORLD_SIZE=1"].map(size), [Some(1); 3]);
}

#[test]
fn a_launcher_that_tells_no_size_is_not_taken_for_the_slurm_step_around_it() {
    let step = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
    let hydra_with_port = "PMI_ID=2 PMI_PORT=a:1 MPI_LOCALNRANKS=3";
    let inner = Some((Launcher::Pmi, 2, None, true));
    assert_eq!(place(&[hydra_with_port]), inner);
    assert_eq!(place(&[SRUN, hydra_with_port]), inner);
    assert_eq!(place(&[SRUN, step, hydra_with_port]), inner);
    assert_eq!(place(&[SRUN, step, "PMI_RANK=0 PMI_SIZE=1", hydra_with_port]), inner);
    assert_eq!(place(&[SRUN, step, "PMIX_RANK=2 PMIX_NAMESPACE=prterun-a-1@1"]), inner);
    let alone = Some((Launcher::Slurm { pmi: true }, 0, Some(1), true));
    assert_eq!(place(&[SRUN, step, "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.12.0"]), alone);
}

#[test]
fn with_a_secret_rank_0_listens_beside_pytorchs_master() {
    let coordinator = |variables| match address(&[
        "RANK=1 WORLD_SIZE=2 RINGFUSE_SECRET=0123456789abcdef",
        variables,
    ])
    .unwrap()
    {
        RendezvousAddress::Network { addresses, .. } => addresses.join(","),
        RendezvousAddress::Host { .. } => "this host".to_owned(),
    };
    assert_eq!(coordinator("MASTER_ADDR=a"), "a:29600");
    assert_eq!(coordinator("MASTER_ADDR=fd00::1 MASTER_PORT=65535"), "[fd00::1]:65435");
    assert_eq!(coordinator("MASTER_ADDR=a MASTER_PORT=23456 LOCAL_WORLD_SIZE=1"), "a:23556");
    assert_eq!(coordinator("MASTER_ADDR=a RINGFUSE_COORDINATOR=b:1"), "b:1");
    assert_eq!(coordinator("MASTER_ADDR=a LOCAL_WORLD_SIZE=2"), "this host");
    assert_eq!(coordinator("MASTER_ADDR=a RINGFUSE_SECRET="), "this host");
}

#[test]
fn jobs_and_restarts_have_different_rendezvous_addresses() {
    let job = |variables: &[&str]| match address(variables).unwrap() {
        RendezvousAddress::Host { job } => job,
        RendezvousAddress::Network { .. } => panic!("one host needs no network"),
    };
    assert_eq!(job(&[SRUN]), job(&[SRUN, "SLURM_PROCID=6"]));
    assert_ne!(job(&[SRUN]), job(&[SRUN, "SLURM_STEP_ID=1"]));
    assert_ne!(job(&[TORCHRUN]), job(&[TORCHRUN, "MASTER_PORT=29501"]));
    assert_ne!(job(&[TORCHRUN]), job(&[TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"]));
}

#[test]
fn what_is_missing_is_named_and_never_means_rank_0_of_1() {
    let cases: [(&[&str], &str); 15] = [
        (&[TORCHRUN, "LOCAL_WORLD_SIZE=2"], "Set RINGFUSE_SECRET to"),
        (&[SRUN, "SLURM_STEP_NUM_NODES=2"], "Add `--mpi=pmi2` to srun"),
        (&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_RANK="], "-x RINGFUSE_SECRET` to mpirun"),
        (&[HYDRA, "PMI_FD=1000000"], "PMI_FD is not open"),
        (&[HOROVODRUN, "HOROVOD_LOCAL_SIZE=2"], "Replace horovodrun with `ringfuse run`"),
        (&[HOROVODRUN, "HOROVOD_ELASTIC=1"], "Replace horovodrun with `ringfuse run`"),
        (&["HOROVOD_RANK=0 HOROVOD_SIZE=2"], "Replace horovodrun with `ringfuse run`"),
        (&[TORCHRUN, "RINGFUSE_COORDINATOR=a:1"], "RINGFUSE_SECRET is not"),
        (
            &[TORCHRUN, "RINGFUSE_COORDINATOR=node-a RINGFUSE_SECRET=0123456789abcdef"],
            "expected host:port",
        ),
        (
            &[TORCHRUN, "RINGFUSE_COORDINATOR=tcp://a:1 RINGFUSE_SECRET=0123456789abcdef"],
            "expected host:port",
        ),
        (&["RINGFUSE_COORDINATOR=a:1 RINGFUSE_SECRET=0123456789abcdef"], "no launcher"),
        (&["RINGFUSE_RANK=0"], "must be set together"),
        (&["RINGFUSE_RANK=0 RINGFUSE_SIZE=2"], "set RINGFUSE_JOB"),
        (&["RINGFUSE_RANK=2 RINGFUSE_SIZE=2"], "out of range"),
        (&["OMPI_COMM_WORLD_SIZE=2"], "OMPI_COMM_WORLD_RANK is not"),
    ];
    for (variables, expected) in cases {
        let error =
            address(variables).err().unwrap_or_else(|| panic!("{variables:?} was accepted"));
        assert!(error.to_string().contains(expected), "{error}");
    }
}
