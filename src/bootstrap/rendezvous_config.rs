//! What a rank must know before the rendezvous: its number, the job's size and where rank 0
//! listens.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use proto::{Layout, Rank, limits};

use super::launcher::{self, Launcher, Placement};
use super::network;
use super::store::{Contact, Store};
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

/// Where rank 0 waits for the other ranks.
pub(crate) enum RendezvousAddress {
    /// A Unix socket that is named after the job. All ranks are on this host.
    Host { job: String },
    /// A TCP port. Each connection to it must prove that it knows `secret`.
    Network {
        /// Texts of the form `host:port`, of which at least one leads to rank 0.
        addresses: Vec<String>,
        /// Rank 0's listener, if rank 0 had to open it early in order to learn its port.
        listener: Option<OwnedFd>,
        secret: Vec<u8>,
    },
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
    /// `through_mpi` is tried first. Its inner error says why MPI cannot start this process, and
    /// the config then comes from the launcher's variables, its store and the settings.
    pub fn of_launcher(
        settings: &Settings,
        environment: &Environment,
        through_mpi: impl FnOnce(Option<&Placement>, &Settings) -> Result<Result<Self, String>>,
    ) -> Result<Option<Self>> {
        let placement = launcher::detect(settings, environment)?;
        let why_no_mpi = match through_mpi(placement.as_ref(), settings)? {
            Ok(config) => return Ok(Some(config)),
            Err(why) => why,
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
        let ask_store = || store.map_or(Err("it offers no PMIx".into()), Store::job_size);
        let size = placement.size.map_or_else(ask_store, Ok).map_err(|why| {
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
        let address = RendezvousAddress::of_launcher(&placement, size, settings)?;
        let config = Self::new(rank, size, address, Err(why_no_mpi));
        Ok(Some(Self { run, may_be_pinned: launcher.may_pin(), ..config }))
    }
}

impl RendezvousAddress {
    fn of_launcher(placement: &Placement, size: usize, settings: &Settings) -> Result<Self> {
        let &Placement { launcher, rank, one_host, store, .. } = placement;
        if size == 1 {
            return Ok(Self::Host { job: String::new() });
        } else if let Some(addresses) = placement.coordinator(settings) {
            let (secret, addresses) = (secret(settings)?, network::split_coordinator(addresses)?);
            return Ok(Self::Network { addresses, listener: None, secret });
        }
        // An unknown launcher of MPI programs does not say whether all ranks are on one host.
        let why = match store.filter(|_| !one_host || launcher == Launcher::Pmi) {
            None => "it offers them no way to find each other".to_owned(),
            Some(store) => match store.exchange(rank, size, settings)? {
                Ok((Contact { addresses, secret }, listener)) => {
                    let addresses = addresses.iter().map(ToString::to_string).collect();
                    return Ok(Self::Network { addresses, listener, secret: secret.into() });
                }
                Err(why) => why,
            },
        };
        match settings.job.clone().or(placement.job.clone()) {
            Some(job) if one_host => Ok(Self::Host { job }),
            None if one_host => Err(error!(
                Config,
                "this job has no name that distinguishes it from other jobs on this host: set \
                 RINGFUSE_JOB on every rank or, for several hosts, RINGFUSE_COORDINATOR and \
                 RINGFUSE_SECRET"
            )),
            _ => Err(error!(
                Config,
                "{launcher} has started {size} ranks on several hosts, but {why}. {}",
                launcher.advice()
            )),
        }
    }
}

/// Returns the secret, which every job with a coordinator address must have.
pub(crate) fn secret(settings: &Settings) -> Result<Vec<u8>> {
    settings.secret.as_ref().map(|secret| secret.0.clone().into()).ok_or_else(|| {
        error!(
            Config,
            "RINGFUSE_COORDINATOR is set but RINGFUSE_SECRET is not. Set it to the same long \
             random text on every rank, so that no other process can connect to the job"
        )
    })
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
