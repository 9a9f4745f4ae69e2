//! Start-up: who am I, where are the others, and the links to them.
//!
//! The launcher's variables, or MPI, give a [`Meeting`]. There the ranks exchange what they need
//! through rank 0, and [`connect`] makes the links. Threads start the same way as processes.

mod assemble;
mod clocks;
mod door;
pub(crate) mod elastic;
mod host;
mod launcher;
mod line;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
mod mpi;
pub(crate) mod network;
mod rendezvous;
mod wait;

use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

pub(crate) use assemble::{HeldSockets, Wiring, connect};
pub(crate) use mpi::before_finalize;
pub(crate) use wait::{Deadline, block_on};

use self::launcher::{Launcher, Placement};
use crate::config::{Environment, Settings};
use crate::error::{Error, Result, error};
use crate::linux;
use crate::protocol::{Rank, limits};
use crate::transport::MpiWorld;

/// Who this rank is, and where it finds rank 0.
pub(crate) struct Meeting {
    pub rank: Rank,
    pub size: usize,
    venue: Venue,
    /// What tells this run from others at the same venue, and is the same on all its hosts.
    run: Option<String>,
    /// What can carry data through MPI, or why nothing can.
    mpi: Result<MpiWorld, String>,
    /// Whether the launcher is one that pins its processes to cores.
    pub may_be_pinned: bool,
    company: Company,
}

/// Who the other ranks are. An error in the cell calls the start off.
enum Company {
    Processes,
    /// Of this process. One that has failed to start calls off the rest.
    Threads(Arc<OnceLock<Error>>),
    /// The members of one generation of an elastic job, which the next one calls off.
    Generation(Arc<OnceLock<Error>>),
}

enum Venue {
    /// A local socket that is named after the job.
    Host { job: String },
    Network {
        /// `host:port`s, of which at least one leads to rank 0.
        addresses: Vec<String>,
        /// Rank 0's listener, if it had to exist for the addresses to be known.
        listener: Option<OwnedFd>,
        secret: Vec<u8>,
    },
}

impl Meeting {
    /// A meeting for each rank of a job within this process.
    pub fn of_threads(size: usize, called_off: &Arc<OnceLock<Error>>) -> Result<Vec<Self>> {
        check_rank(0, size)?;
        let job =
            linux::random::<16>().map_err(|why| error!(System, "cannot name the job: {why}"))?;
        let meeting = |rank| {
            let venue = Venue::Host { job: format!("threads {:x}", u128::from_le_bytes(job)) };
            let mpi = Err("no MPI launcher has started it".to_owned());
            Self {
                rank,
                size,
                venue,
                run: None,
                mpi,
                may_be_pinned: false,
                company: Company::Threads(called_off.clone()),
            }
        };
        Ok((0..size).map(meeting).collect())
    }

    /// Whether there are other ranks, and they are threads of this process.
    pub fn is_of_threads(&self) -> bool {
        matches!(self.company, Company::Threads(_)) && self.size > 1
    }

    /// The meeting that this process's launcher implies, or `None` if no launcher started it.
    pub fn of_launcher(settings: &Settings, environment: &Environment) -> Result<Option<Self>> {
        let placement = launcher::detect(settings, environment)?;
        let why_no_mpi = match mpi::meet(placement.as_ref(), settings)? {
            Ok(meeting) => return Ok(Some(meeting)),
            Err(why) => why,
        };
        let Some(Placement { launcher, rank, size, job, one_host }) = placement else {
            return match settings.coordinator {
                None => Ok(None),
                Some(_) => Err(error!(
                    Config,
                    "RINGFUSE_COORDINATOR is set, but no launcher has given this process a rank. Start it \
                     with mpirun, srun or torchrun, or set RINGFUSE_RANK and RINGFUSE_SIZE"
                )),
            };
        };
        let Some(size) = size else {
            return Err(error!(
                Startup,
                "this process is rank {rank} of a job of {launcher}, which tells its size only through \
                 MPI, and {why_no_mpi}. Or set RINGFUSE_RANK, RINGFUSE_SIZE and RINGFUSE_JOB"
            ));
        };
        check_rank(rank, size)?;
        let is_global = matches!(launcher, Launcher::OpenMpi | Launcher::Slurm { .. });
        let run = settings.job.clone().or(job.clone().filter(|_| is_global));
        let venue = match (&settings.coordinator, settings.job.clone().or(job)) {
            _ if size == 1 => Venue::Host { job: String::new() },
            (Some(addresses), _) => Venue::Network {
                secret: secret(settings)?,
                addresses: network::split_coordinator(addresses)?,
                listener: None,
            },
            (None, Some(job)) if one_host => Venue::Host { job },
            (None, None) if one_host => {
                return Err(error!(
                    Config,
                    "nothing tells this job from others on this host: set RINGFUSE_JOB to a name of its \
                     own on every rank or, for several hosts, RINGFUSE_COORDINATOR and RINGFUSE_SECRET"
                ));
            }
            (None, _) => {
                return Err(error!(
                    Config,
                    "{launcher} has started {size} ranks on several hosts, and {why_no_mpi}. Set \
                     RINGFUSE_COORDINATOR to a free host:port of rank 0's host and RINGFUSE_SECRET to \
                     a long random text, the same on every rank"
                ));
            }
        };
        Ok(Some(Self {
            rank,
            size,
            venue,
            run,
            mpi: Err(why_no_mpi),
            may_be_pinned: launcher.may_pin(),
            company: Company::Processes,
        }))
    }
}

/// What start-up would find here, for people.
#[cfg(feature = "cli")]
pub(crate) fn survey(
    settings: &Settings,
    environment: &Environment,
) -> Vec<(&'static str, String)> {
    let launcher = match launcher::detect(settings, environment) {
        Ok(Some(Placement { launcher, rank, .. })) => format!("{launcher}; this is rank {rank}"),
        Ok(None) => "none".to_owned(),
        Err(why) => why.to_string(),
    };
    let shared_memory =
        host::can_share_memory().map_or_else(|why| format!("no: {why}"), |()| "yes".into());
    vec![
        (
            "host",
            format!(
                "{}, with {} processors for this process",
                linux::hostname(),
                linux::cpus::allowed().len()
            ),
        ),
        ("launcher", launcher),
        ("shared memory", shared_memory),
        (
            "interfaces",
            network::interfaces().map_or_else(|why| why.to_string(), |all| network::list(&all)),
        ),
        ("MPI", mpi::library()),
    ]
}

fn secret(settings: &Settings) -> Result<Vec<u8>> {
    settings.secret.as_ref().map(|secret| secret.0.clone().into()).ok_or_else(|| {
        error!(
            Config,
            "RINGFUSE_COORDINATOR is set but RINGFUSE_SECRET is not. Set it to the same long random \
             text on every rank, so that strangers cannot join the job"
        )
    })
}

fn check_rank(rank: Rank, size: usize) -> Result<()> {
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

#[cfg(test)]
#[path = "../../tests/unit/launchers.rs"]
mod tests;
