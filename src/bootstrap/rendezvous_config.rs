//! What a rank must know before the rendezvous: its number, the job's size and where rank 0
//! listens.

use std::io;
use std::sync::{Arc, OnceLock};

use proto::{Layout, Rank, limits};

use super::address::RendezvousAddress;
use super::launcher::{self, Launcher, Placement};
use super::store::Failure;
use crate::config::{Environment, Settings};
use crate::error::{Error, Result, error};
use crate::sys;
use crate::transport::{ExternalTransport, Notifier};

/// Starts an external transport once the job's layout is known. The transport must use the
/// notifier to wake this member whenever one of its links has moved data.
pub(crate) type StartTransport =
    Box<dyn FnOnce(Arc<Layout>, Notifier) -> io::Result<Arc<dyn ExternalTransport>> + Send>;

/// Who this rank is, and where it finds rank 0.
pub(crate) struct RendezvousConfig {
    pub rank: Rank,
    pub size: usize,
    pub address: RendezvousAddress,
    /// A name for this run of the job, which is the same on all its hosts. Rank 0 refuses a process
    /// with another name, such as one that is left over from an earlier run at the same address.
    pub run: Option<String>,
    /// Starts the MPI transport, or says why MPI cannot carry this rank's data.
    pub mpi: Result<StartTransport, String>,
    /// Whether the launcher is one that pins its processes to cores.
    pub may_be_pinned: bool,
    pub rank_kind: RankKind,
}

/// What the job's ranks are. Storing an error in a variant's cell cancels the start-up.
pub(crate) enum RankKind {
    Processes,
    /// Threads of this process. A thread that fails to start cancels the others.
    Threads(Arc<OnceLock<Error>>),
    /// The members of one generation of an elastic job. The next generation cancels this one.
    Generation(Arc<OnceLock<Error>>),
}

/// The result of an attempt to start through the MPI library that ringfuse is linked to.
pub(crate) enum MpiStart {
    Started(RendezvousConfig),
    /// MPI cannot start this process, for this reason. The process then starts without MPI.
    Unavailable(String),
}

impl RendezvousConfig {
    /// For a process that is not pinned, in a run that has no name.
    pub fn new(
        rank: Rank,
        size: usize,
        address: RendezvousAddress,
        mpi: Result<StartTransport, String>,
    ) -> Self {
        let rank_kind = RankKind::Processes;
        Self { rank, size, address, run: None, mpi, may_be_pinned: false, rank_kind }
    }

    /// Returns one config for each rank of a job whose ranks are threads of this process.
    pub fn of_threads(size: usize, cancelled: &Arc<OnceLock<Error>>) -> Result<Vec<Self>> {
        check_rank(0, size)?;
        let id = sys::random().map_err(|why| error!(System, "cannot name the job: {why}"))?;
        let job = format!("threads {:x}", u128::from_le_bytes(id));
        let config = |rank| {
            let address = RendezvousAddress::Host { job: job.clone() };
            let mpi = Err("no MPI launcher has started it".to_owned());
            let rank_kind = RankKind::Threads(cancelled.clone());
            Self { rank_kind, ..Self::new(rank, size, address, mpi) }
        };
        Ok((0..size).map(config).collect())
    }

    /// Whether there are other ranks, and they are threads of this process.
    pub fn has_thread_ranks(&self) -> bool {
        matches!(self.rank_kind, RankKind::Threads(_)) && self.size > 1
    }

    /// Returns the config that this process's launcher implies, or `None` without a launcher.
    ///
    /// `through_mpi` is tried first. If MPI is unavailable, the config comes from the launcher's
    /// variables, its store and the settings.
    pub fn of_launcher(
        settings: &Settings,
        environment: &Environment,
        through_mpi: impl FnOnce(Option<&Placement>, &Settings) -> Result<MpiStart>,
    ) -> Result<Option<Self>> {
        launcher::check_no_inner_torchrun(environment)?;
        let placement = launcher::detect(settings, environment)?;
        let why_no_mpi = match through_mpi(placement.as_ref(), settings)? {
            MpiStart::Started(config) => return Ok(Some(config)),
            MpiStart::Unavailable(why) => why,
        };
        let Some(placement) = placement else {
            return match settings.coordinator {
                None => Ok(None),
                Some(_) => Err(error!(
                    Config,
                    "RINGFUSE_COORDINATOR is set, but no launcher has given this process a rank. \
                     Start it with mpirun, srun or torchrun, or set RINGFUSE_RANK and RINGFUSE_SIZE"
                )),
            };
        };
        let &Placement { launcher, rank, store, .. } = &placement;
        let size = match (placement.size, store) {
            (Some(size), _) => Ok(size),
            (None, Some(store)) => store.job_size(),
            (None, None) => Err("it offers no PMIx".to_owned()),
        };
        let size = size.map_err(|why| {
            error!(
                Startup,
                "{launcher} has started this process as rank {rank} and does not tell the job's \
                 size, because {why}. Set RINGFUSE_RANK, RINGFUSE_SIZE and RINGFUSE_JOB"
            )
        })?;
        check_rank(rank, size)?;
        // The names that other launchers give to a job may differ between its hosts.
        let is_job_wide = matches!(launcher, Launcher::OpenMpi | Launcher::Slurm { .. });
        let run = settings.job.clone().or(placement.job.clone().filter(|_| is_job_wide));
        let address = address_under_launcher(&placement, size, settings)?;
        let config = Self::new(rank, size, address, Err(why_no_mpi));
        Ok(Some(Self { run, may_be_pinned: launcher.may_pin(), ..config }))
    }
}

fn address_under_launcher(
    placement: &Placement,
    size: usize,
    settings: &Settings,
) -> Result<RendezvousAddress> {
    let &Placement { launcher, rank, one_host, store, .. } = placement;
    if size == 1 {
        return Ok(RendezvousAddress::Host { job: String::new() });
    } else if let Some(list) = placement.coordinator(settings) {
        return RendezvousAddress::of_coordinator(list, settings);
    }
    // An unknown launcher of MPI programs does not say whether all ranks are on one host.
    let may_span_hosts = !one_host || launcher == Launcher::Pmi;
    let why_no_store = match store {
        Some(store) if may_span_hosts => match store.address(rank, size, settings) {
            Ok(address) => return Ok(address),
            Err(Failure::Unusable(why)) => why,
            Err(Failure::Fatal(error)) => return Err(error),
            Err(Failure::TimedOut) => {
                return Err(error!(
                    Startup,
                    "rank {rank} has waited for RINGFUSE_START_TIMEOUT, and not all {size} ranks \
                     have started. The launcher does not say which are missing, so look at their \
                     output"
                ));
            }
        },
        _ => "it offers them no way to find each other".to_owned(),
    };
    match settings.job.clone().or(placement.job.clone()) {
        Some(job) if one_host => Ok(RendezvousAddress::Host { job }),
        None if one_host => Err(error!(
            Config,
            "this job has no name that distinguishes it from other jobs on this host: set \
             RINGFUSE_JOB on every rank or, for several hosts, RINGFUSE_COORDINATOR and \
             RINGFUSE_SECRET"
        )),
        _ => Err(error!(
            Config,
            "{launcher} has started {size} ranks on several hosts, but {why_no_store}. {}",
            launcher.advice()
        )),
    }
}

pub(crate) fn check_rank(rank: Rank, size: usize) -> Result<()> {
    if !(1..=limits::RANKS).contains(&size) {
        Err(error!(Config, "a job has 1 to {} ranks, not {size}", limits::RANKS))
    } else if rank >= size {
        Err(error!(
            Config,
            "rank {rank} is out of range for a job of size {size}: ranks count from 0"
        ))
    } else {
        Ok(())
    }
}
