//! Recognises the launcher that started this process, and reads the rank and the job's size from
//! the environment variables that the launcher has set.

use std::fmt;

use proto::Rank;

use super::store::Store;
use crate::config::{Environment, Settings};
use crate::error::{Error, Result, error};
use crate::sys::unix;

/// PyTorch's own store listens on `MASTER_PORT`, so rank 0 listens this far above that port. The
/// next port would not do, because users give it to a second job.
const PORT_OFFSET: usize = 100;
const DEFAULT_MASTER_PORT: usize = 29500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Launcher {
    /// `ringfuse run`, or anything else that sets `RINGFUSE_RANK`.
    Settings,
    /// torchrun, or anything else that sets PyTorch's `RANK` and `WORLD_SIZE`, as Kubeflow does.
    Torchrun,
    /// `horovodrun --gloo`, or Horovod on Ray or Spark. With MPI, horovodrun runs mpirun.
    Horovodrun,
    OpenMpi,
    /// The `mpirun` of MPICH, Intel MPI and MVAPICH.
    Hydra,
    /// `srun`. `pmi` is true if it offers PMI or PMIx, which MPI needs in order to start.
    Slurm {
        pmi: bool,
    },
    /// Any other launcher of MPI programs.
    Pmi,
}

impl Launcher {
    /// Whether this launcher may pin each process to a core.
    pub fn may_pin(self) -> bool {
        !matches!(self, Self::Settings | Self::Torchrun | Self::Horovodrun)
    }

    /// Says what to add so that ranks on several hosts can find each other without a store.
    pub fn advice(self) -> String {
        let secret = "RINGFUSE_SECRET to a long random text";
        let both =
            format!("RINGFUSE_COORDINATOR to a free host:port of rank 0's host and {secret}");
        match self {
            Self::Torchrun => format!("Set {secret}, the same on every host"),
            Self::Horovodrun => {
                "Replace horovodrun with `ringfuse run`, which takes its flags".into()
            }
            Self::OpenMpi => format!(
                "Set {both}, and add `-x RINGFUSE_COORDINATOR -x RINGFUSE_SECRET` to mpirun"
            ),
            Self::Slurm { pmi: false } => "Add `--mpi=pmi2` to srun".into(),
            Self::Slurm { pmi: true } => format!("Try srun's other `--mpi` type, or export {both}"),
            Self::Settings | Self::Hydra | Self::Pmi => {
                format!("Set {both}, the same on every rank")
            }
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Settings => "RINGFUSE_RANK",
            Self::Torchrun => "torchrun",
            Self::Horovodrun => "horovodrun",
            Self::OpenMpi => "Open MPI's mpirun",
            Self::Hydra => "MPICH's mpirun",
            Self::Slurm { .. } => "srun",
            Self::Pmi => "an MPI launcher",
        })
    }
}

/// What the launcher says about this process.
#[derive(Debug, PartialEq)]
pub(crate) struct Placement {
    pub launcher: Launcher,
    pub rank: Rank,
    /// It is `None` if the launcher tells the job's size only through MPI.
    pub size: Option<usize>,
    /// A name that differs between the jobs that run on this host at the same time.
    pub job: Option<String>,
    /// It is false if the launcher says that some ranks are on other hosts.
    pub one_host: bool,
    /// The launcher's key-value store, if it has one that ringfuse can use.
    pub store: Option<Store>,
    /// Where rank 0 listens if the job has a secret but no `RINGFUSE_COORDINATOR`.
    pub default_coordinator: Option<String>,
}

impl Placement {
    /// Returns the value of `RINGFUSE_COORDINATOR`, or what stands in for it.
    pub fn coordinator<'a>(&'a self, settings: &'a Settings) -> Option<&'a String> {
        let default = self.default_coordinator.as_ref().filter(|_| settings.secret.is_some());
        settings.coordinator.as_ref().or(default)
    }
}

/// Returns `None` if no launcher has started this process.
///
/// One launcher can start another: Slurm may start mpirun, and either of them may start torchrun or
/// `ringfuse run`. The process then has the variables of all of them. The innermost launcher is the
/// one that counts, so the branches below go from the innermost to the outermost.
pub(crate) fn detect(settings: &Settings, environment: &Environment) -> Result<Option<Placement>> {
    if settings.rank.is_some() != settings.size.is_some() {
        return Err(error!(Config, "RINGFUSE_RANK and RINGFUSE_SIZE must be set together"));
    } else if let Some(rank) = settings.rank {
        return Ok(Some(Placement {
            launcher: Launcher::Settings,
            rank,
            size: settings.size,
            job: None,
            one_host: true,
            store: None,
            default_coordinator: None,
        }));
    }
    let has = |name: &str| environment.get(name).is_some();
    let number = |name: &str| {
        let bad = |text| error!(Config, "{name}={text:?}: expected a whole number");
        environment.get(name).map(|text| text.parse::<usize>().map_err(|_| bad(text))).transpose()
    };
    // Makes a name for the job from those of the variables that are set.
    let job_name = |names: &[&str]| {
        let pair = |name: &&str| Some(format!("{name}={}", environment.get(name)?));
        names.iter().filter_map(pair).reduce(|all, next| format!("{all} {next}"))
    };
    let pmi_socket = || Ok::<_, Error>(number("PMI_FD")?.and_then(|fd| fd.try_into().ok()));
    // `rank` and `size` name variables. `local` is the number of ranks on this host, if it is
    // known.
    let place = |launcher, rank: &str, size: &str, local: Option<usize>, job| {
        let missing = || error!(Config, "{size} is set, as {launcher} does, but {rank} is not");
        let (rank, size) = (number(rank)?.ok_or_else(missing)?, number(size)?);
        let one_host = local.is_none() || local == size;
        let pmi = pmi_socket()?.map(Store::Pmi);
        let pmix = has("PMIX_RANK").then_some(Store::Pmix);
        let store = match launcher {
            Launcher::OpenMpi => pmix,
            Launcher::Hydra => pmi,
            Launcher::Slurm { .. } | Launcher::Pmi => pmi.or(pmix),
            Launcher::Settings | Launcher::Torchrun | Launcher::Horovodrun => None,
        };
        Ok(Some(Placement {
            launcher,
            rank,
            size,
            job,
            one_host,
            store,
            default_coordinator: None,
        }))
    };
    let torchrun = || {
        let names =
            ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"];
        let local = number("LOCAL_WORLD_SIZE")?;
        let mut placed = place(Launcher::Torchrun, "RANK", "WORLD_SIZE", local, job_name(&names))?;
        if let Some(placement) = placed.as_mut().filter(|placement| placement.size != local)
            && let Some(host) = environment.get("MASTER_ADDR")
        {
            let port = number("MASTER_PORT")?.unwrap_or(DEFAULT_MASTER_PORT);
            placement.default_coordinator = Some(beside_master(host, port, placement.rank));
        }
        Ok(placed)
    };
    let horovodrun = || {
        if environment.get("HOROVOD_ELASTIC") == Some("1") {
            let advice = Launcher::Horovodrun.advice();
            return Err(error!(
                Config,
                "horovodrun cannot run an elastic job of ringfuse. {advice}"
            ));
        }
        let job = job_name(&["HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"]);
        let local = number("HOROVOD_LOCAL_SIZE")?.or(Some(0));
        place(Launcher::Horovodrun, "HOROVOD_RANK", "HOROVOD_SIZE", local, job)
    };
    // A step of one task, such as `srun --pty bash`, is often only where another launcher runs.
    let has_several = |size| environment.get(size).is_some_and(|size| size != "1");
    let has_inner_job = environment.get("SLURM_STEP_NUM_TASKS") == Some("1")
        && (has("RANK") && has_several("WORLD_SIZE")
            || has_several("HOROVOD_SIZE")
            || has_several("PMI_SIZE")
            || environment.get("PMIX_NAMESPACE").is_some_and(|it| !it.starts_with("slurm.")));

    if has("TORCHELASTIC_RUN_ID") && has("WORLD_SIZE") {
        torchrun()
    } else if has("OMPI_COMM_WORLD_SIZE") {
        // In Open MPI 4, only 16 bits of the namespace differ between runs. The second variable is
        // a random key, which makes the name unique.
        let job = job_name(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
        let local = number("OMPI_COMM_WORLD_LOCAL_SIZE")?;
        place(Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", local, job)
    } else if has("MPI_LOCALNRANKS") && has("PMI_ID") && !has_several("PMI_SIZE") {
        // With `-pmi-port`, Hydra tells the job's size only through MPI. Any `PMI_SIZE` and `PMI_FD`
        // are those of a Slurm step around it.
        let placed = place(Launcher::Pmi, "PMI_ID", "PMI_SIZE", None, job_name(&["PMI_PORT"]))?;
        Ok(placed.map(|placement| Placement { size: None, store: None, ..placement }))
    } else if has("MPI_LOCALNRANKS") && has("PMI_SIZE") {
        // Hydra gives the job no name. But one proxy process serves all of a job's ranks on a host,
        // through the socket `PMI_FD`, so the proxy's pid can serve as the name.
        let proxy = pmi_socket()?.and_then(unix::inherited_peer);
        let job = proxy.map(|pid| format!("hydra {pid}"));
        place(Launcher::Hydra, "PMI_RANK", "PMI_SIZE", number("MPI_LOCALNRANKS")?, job)
    } else if has("HOROVOD_SIZE") && has("HOROVOD_GLOO_RENDEZVOUS_PORT") {
        horovodrun()
    } else if has("SLURM_STEP_NUM_TASKS") && !has_inner_job {
        // Only srun sets the variables of a step. `SLURM_PROCID` is also set in a batch script.
        let launcher = Launcher::Slurm { pmi: has("PMIX_RANK") || has("PMI_RANK") };
        let job = job_name(&["SLURM_JOB_ID", "SLURM_STEP_ID"]);
        // With several nodes, any count that differs from the size means "not one host".
        let local = number("SLURM_STEP_NUM_NODES")?.filter(|&nodes| nodes > 1).map(|_| 0);
        place(launcher, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", local, job)
    } else if has("WORLD_SIZE") && has("RANK") {
        // These are PyTorch's variables without torchrun. They come after mpirun's and srun's,
        // because scripts often export them for a torchrun that they start later.
        torchrun()
    } else if has("HOROVOD_SIZE") {
        horovodrun()
    } else if let Some(rank) = ["PMIX_RANK", "PMI_RANK", "PMI_ID"].iter().find(|name| has(name)) {
        let job = job_name(&["PMIX_NAMESPACE", "PMI_JOBID", "PMI_PORT"]);
        place(Launcher::Pmi, rank, "PMI_SIZE", None, job)
    } else {
        Ok(None)
    }
}

/// `ringfuse run` removes torchrun's variables, so a process that has both was started by a torchrun
/// within it. All processes of that torchrun have inherited one `RINGFUSE_RANK`.
pub(super) fn check_no_inner_torchrun(environment: &Environment) -> Result<()> {
    let is_inner = ["RINGFUSE_LAUNCHER", "RINGFUSE_RANK", "TORCHELASTIC_RUN_ID"]
        .iter()
        .all(|it| environment.get(it).is_some());
    if is_inner && environment.get("WORLD_SIZE") != environment.get("RINGFUSE_SIZE") {
        return Err(error!(
            Config,
            "`ringfuse run` has started torchrun, whose processes would all take one rank. Use only one \
             of the two launchers"
        ));
    }
    Ok(())
}

/// Returns a `host:port` for rank 0, given PyTorch's `MASTER_ADDR` and `MASTER_PORT`.
fn beside_master(host: &str, port: usize, rank: Rank) -> String {
    let port =
        if port + PORT_OFFSET > u16::MAX.into() { port - PORT_OFFSET } else { port + PORT_OFFSET };
    if rank == 0 && host.eq_ignore_ascii_case("localhost") {
        // Older releases of Kubeflow tell this to rank 0 alone, and the other pods must reach it.
        format!("{}:{port}", crate::sys::hostname())
    } else if host.contains(':') && !host.starts_with('[') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}
