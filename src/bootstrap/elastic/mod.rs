//! How the processes of an elastic job find each other between generations, and learn of deaths.
//!
//! A *door* is where a process that knows nobody can knock: a numbered local socket in a job on one
//! host, and otherwise one of the coordinator's addresses.

mod address;
mod post;
mod will;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use self::post::{Mail, Post};
use super::launcher::{self, Placement};
use super::{Company, Meeting, Venue, check_rank, network};
use crate::config::{Environment, Settings};
use crate::error::{Error, Result, error};
use crate::linux;
use crate::protocol::succession::Roster;
use crate::protocol::{Rank, limits};

/// Where this process looks for its job.
#[derive(Clone)]
pub(crate) struct Whereabouts {
    /// The rank that its launcher gave it.
    pub seat: Option<Rank>,
    /// How many processes found the job, if this one is among them.
    pub founders: Option<usize>,
    doors: Doors,
    may_be_pinned: bool,
}

#[derive(Clone)]
enum Doors {
    Host { job: String },
    Network { addresses: Vec<String>, secret: Vec<u8> },
}

impl Whereabouts {
    pub fn of(settings: &Settings, environment: &Environment) -> Result<Self> {
        let placement = launcher::detect(settings, environment)?;
        let (seat, size, job, one_host, may_be_pinned) = match placement {
            Some(Placement { launcher, rank, size, job, one_host }) => {
                (Some(rank), size, job, one_host, launcher.may_pin())
            }
            None if settings.coordinator.is_some() || settings.job.is_some() => {
                (None, None, None, true, false)
            }
            None => (Some(0), Some(1), None, true, false),
        };
        if let Some(size) = size {
            check_rank(0, size)?;
            let (least, most) = (settings.min_ranks.unwrap_or(1), limits::ELASTIC_RANKS);
            if !(least..=most).contains(&size) {
                return Err(error!(
                    Config,
                    "this elastic job must start with {least} (RINGFUSE_MIN_RANKS) to {most} ranks, \
                     not {size}"
                ));
            }
        }
        let doors = match (&settings.coordinator, settings.job.clone().or(job)) {
            (Some(addresses), _) => Doors::Network {
                addresses: network::split_coordinator(addresses)?,
                secret: super::secret(settings)?,
            },
            (None, Some(job)) if one_host => Doors::Host { job },
            (None, None) if size == Some(1) => {
                let random = linux::random::<16>()
                    .map_err(|why| error!(System, "cannot name the job: {why}"))?;
                Doors::Host { job: format!("alone {random:?}") }
            }
            (None, _) => {
                return Err(error!(
                    Config,
                    "an elastic job needs RINGFUSE_COORDINATOR and RINGFUSE_SECRET or, on one host, \
                     RINGFUSE_JOB, the same on every rank"
                ));
            }
        };
        let founders = size.filter(|&size| seat.is_some_and(|seat| seat < size));
        Ok(Self { seat, founders, doors, may_be_pinned })
    }

    /// How long the doors of a running job may take to answer.
    pub fn search_time(&self) -> Duration {
        match &self.doors {
            Doors::Network { addresses, .. } if addresses.len() > 1 => address::PATIENCE,
            _ => Duration::from_millis(200),
        }
    }

    /// Where the members of `roster` start its engines. No process of another generation gets in.
    pub fn meeting(
        &self,
        roster: &Roster,
        rank: Rank,
        called_off: Arc<OnceLock<Error>>,
    ) -> Meeting {
        let job = format!("generation {} of {:x}", roster.generation, roster.founder.0);
        let (first, size) = (&roster.members[0], roster.members.len());
        let venue = match &self.doors {
            Doors::Host { .. } => Venue::Host { job },
            Doors::Network { secret, .. } => Venue::Network {
                addresses: (first.addresses.iter())
                    .map(|at| std::net::SocketAddr::new(at.ip(), first.meeting_port).to_string())
                    .collect(),
                listener: None,
                secret: [secret, job.as_bytes()].concat(),
            },
        };
        Meeting {
            rank,
            size,
            venue,
            run: None,
            mpi: Err("the job is elastic".to_owned()),
            may_be_pinned: self.may_be_pinned,
            company: Company::Generation(called_off),
        }
    }
}
