//! What each launcher says about a process through its environment.

use std::fmt;

use crate::config::{Environment, Settings};
use crate::error::{Result, error};
use crate::linux::unix;
use crate::protocol::Rank;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Launcher {
    /// `ringfuse run`, or whatever else sets `RINGFUSE_RANK`.
    Settings,
    Torchrun,
    OpenMpi,
    /// The `mpirun` of MPICH, Intel MPI and MVAPICH.
    Hydra,
    /// `pmi` says whether srun offers MPI its services.
    Slurm {
        pmi: bool,
    },
    /// Some other launcher of MPI programs.
    Pmi,
}

impl Launcher {
    pub fn may_pin(self) -> bool {
        !matches!(self, Self::Settings | Self::Torchrun)
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Settings => "RINGFUSE_RANK",
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "Open MPI's mpirun",
            Self::Hydra => "MPICH's mpirun",
            Self::Slurm { .. } => "srun",
            Self::Pmi => "an MPI launcher",
        })
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Placement {
    pub launcher: Launcher,
    pub rank: Rank,
    pub size: Option<usize>,
    /// Differs between jobs that run on this host at the same time.
    pub job: Option<String>,
    /// False if the launcher says that some ranks are elsewhere.
    pub one_host: bool,
}

/// Launchers nest, and the innermost one counts: Slurm may start mpirun, and either may start
/// torchrun or `ringfuse run`.
pub(super) fn detect(settings: &Settings, environment: &Environment) -> Result<Option<Placement>> {
    match (settings.rank, settings.size) {
        (Some(rank), size @ Some(_)) => {
            return Ok(Some(Placement {
                launcher: Launcher::Settings,
                rank,
                size,
                job: None,
                one_host: true,
            }));
        }
        (None, None) => {}
        _ => return Err(error!(Config, "RINGFUSE_RANK and RINGFUSE_SIZE must be set together")),
    }
    let has = |name| environment.get(name).is_some();
    let number = |name| {
        let parse = |text: &str| {
            text.parse().map_err(|_| error!(Config, "{name}={text:?}: expected a whole number"))
        };
        environment.get(name).map(parse).transpose()
    };
    let identify = |names: &[&str]| {
        let values: Vec<_> = names
            .iter()
            .filter_map(|name| Some(format!("{name}={}", environment.get(name)?)))
            .collect();
        (!values.is_empty()).then(|| values.join(" "))
    };
    // `local` is how many ranks this host has, where the launcher says so.
    let place = |launcher, rank: &'static str, size: &'static str, local: Option<usize>, job| {
        let missing = || error!(Config, "{size} is set, as {launcher} does, but {rank} is not");
        let (rank, size): (Rank, Option<usize>) =
            (number(rank)?.ok_or_else(missing)?, number(size)?);
        Ok(Some(Placement {
            launcher,
            rank,
            size,
            job,
            one_host: local.is_none_or(|local| Some(local) == size),
        }))
    };

    let torchrun = || {
        let job = identify(&[
            "TORCHELASTIC_RUN_ID",
            "TORCHELASTIC_RESTART_COUNT",
            "MASTER_ADDR",
            "MASTER_PORT",
        ]);
        place(Launcher::Torchrun, "RANK", "WORLD_SIZE", number("LOCAL_WORLD_SIZE")?, job)
    };
    if has("TORCHELASTIC_RUN_ID") && has("WORLD_SIZE") {
        torchrun()
    } else if has("OMPI_COMM_WORLD_SIZE") {
        // Open MPI 4's namespace has only 16 bits that differ between runs; the key is random.
        let job = identify(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
        let local = number("OMPI_COMM_WORLD_LOCAL_SIZE")?;
        place(Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", local, job)
    } else if has("MPI_LOCALNRANKS") && has("PMI_SIZE") {
        // Hydra names no job, but one proxy process serves all of a job's ranks on a host.
        let proxy = number("PMI_FD")?
            .and_then(|socket: usize| unix::inherited_peer(socket.try_into().ok()?));
        let job = proxy.map(|pid| format!("hydra {pid}"));
        place(Launcher::Hydra, "PMI_RANK", "PMI_SIZE", number("MPI_LOCALNRANKS")?, job)
    } else if has("SLURM_STEP_NUM_TASKS") {
        // Only srun sets the step's variables. A batch script has SLURM_PROCID too.
        let launcher = Launcher::Slurm { pmi: has("PMIX_RANK") || has("PMI_RANK") };
        let job = identify(&["SLURM_JOB_ID", "SLURM_STEP_ID"]);
        let local = number("SLURM_STEP_NUM_NODES")?.filter(|&nodes| nodes > 1).map(|_| 0);
        place(launcher, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", local, job)
    } else if has("WORLD_SIZE") && has("RANK") {
        // PyTorch's convention without torchrun. It comes last because scripts often export these
        // for a torchrun that they go on to start.
        torchrun()
    } else if let Some(rank) =
        ["PMIX_RANK", "PMI_RANK", "PMI_ID"].into_iter().find(|name| has(name))
    {
        place(
            Launcher::Pmi,
            rank,
            "PMI_SIZE",
            None,
            identify(&["PMIX_NAMESPACE", "PMI_JOBID", "PMI_PORT"]),
        )
    } else {
        Ok(None)
    }
}
