//! Where this process looks for its job, and where the rendezvous of each generation takes place.
//! Both follow from the settings and from the launcher's variables.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use link::Credential;
use proto::{Rank, limits};

use crate::bootstrap::launcher::{self, Placement};
use crate::bootstrap::{RankKind, RendezvousAddress, RendezvousConfig, check_rank, network};
use crate::config::{Environment, Settings};
use crate::elastic::consensus::Generation;
use crate::error::{Error, Result, error};
use crate::sys;

pub(crate) struct Discovery {
    /// The rank that the launcher gave this process.
    pub launcher_rank: Option<Rank>,
    /// The size of generation 0, if this process is one of those that would start a new job.
    pub initial_size: Option<usize>,
    pub(super) seeds: Seeds,
    may_be_pinned: bool,
}

#[derive(Clone)]
pub(super) enum Seeds {
    /// Numbered local sockets that are named after the job.
    Host { job: String },
    /// The addresses in `RINGFUSE_COORDINATOR`.
    Network { addresses: Vec<String>, secret: Vec<u8> },
}

impl Discovery {
    pub fn new(settings: &Settings, environment: &Environment) -> Result<Self> {
        let placement = launcher::detect(settings, environment)?;
        let may_be_pinned = placement.as_ref().is_some_and(|it| it.launcher.may_pin());
        let coordinator = placement.as_ref().and_then(|it| it.coordinator(settings));
        let coordinator = coordinator.or(settings.coordinator.as_ref()).cloned();
        let (launcher_rank, size, job, one_host) = match placement {
            Some(Placement { rank, size, job, one_host, .. }) => (Some(rank), size, job, one_host),
            // A process that knows a job but has no rank can only be admitted to a running job.
            None if settings.coordinator.is_some() || settings.job.is_some() => {
                (None, None, None, true)
            }
            None => (Some(0), Some(1), None, true),
        };
        size.map(|size| check_rank(0, size)).transpose()?;
        let (least, most) = (settings.min_ranks.unwrap_or(1), limits::ELASTIC_RANKS);
        if let Some(size) = size.filter(|size| !(least..=most).contains(size)) {
            return Err(error!(
                Config,
                "this elastic job must start with {least} (RINGFUSE_MIN_RANKS) to {most} ranks, \
                 not {size}"
            ));
        }
        let seeds = match (&coordinator, settings.job.clone().or(job)) {
            (Some(addresses), _) => Seeds::Network {
                addresses: network::split_coordinator(addresses)?,
                secret: crate::bootstrap::secret(settings)?,
            },
            (None, Some(job)) if one_host => Seeds::Host { job },
            (None, None) if size == Some(1) => {
                let failed = |why| error!(System, "cannot make up a name for the job: {why}");
                Seeds::Host { job: format!("alone {:?}", sys::random::<16>().map_err(failed)?) }
            }
            (None, _) => {
                return Err(error!(
                    Config,
                    "an elastic job needs RINGFUSE_COORDINATOR and RINGFUSE_SECRET or, on one host, \
                     RINGFUSE_JOB. Give every rank the same values"
                ));
            }
        };
        let initial_size = size.filter(|&size| launcher_rank.is_some_and(|rank| rank < size));
        Ok(Self { launcher_rank, initial_size, seeds, may_be_pinned })
    }

    /// Each process holds three descriptors for each other process of its host, and rank 0 holds five.
    pub fn allow_open_files(&self) -> Result<()> {
        let size = self.initial_size.unwrap_or(0);
        let limit = sys::allow_open_files(8 * size.max(limits::ELASTIC_LOCAL_RANKS));
        let needed = 5 * size + 8;
        if matches!(self.seeds, Seeds::Host { .. }) && limit < needed {
            return Err(error!(
                Config,
                "an elastic job of {size} ranks on one host needs more than {needed} open files in a process, \
                 but the hard limit is {limit}. Raise the limit, for example with `ulimit -n {}`",
                (8 * size).next_power_of_two()
            ));
        }
        Ok(())
    }

    /// What errors call each seed address.
    pub fn seed_names(&self) -> Vec<String> {
        match &self.seeds {
            Seeds::Network { addresses, .. } => addresses.clone(),
            Seeds::Host { .. } => {
                vec![
                    "another process of this job on this host".to_owned();
                    limits::ELASTIC_LOCAL_RANKS
                ]
            }
        }
    }

    /// Where the members of `generation` connect their engines. The name or the secret is unique to
    /// the generation, so no process of another one gets in. An error in `cancel` stops the start.
    pub fn rendezvous(
        &self,
        generation: &Generation,
        rank: Rank,
        cancel: Arc<OnceLock<Error>>,
    ) -> RendezvousConfig {
        let job = format!("generation {} of {:x}", generation.id.number, generation.id.job.0);
        let first = &generation.members[0];
        let with_port =
            |at: &SocketAddr| SocketAddr::new(at.ip(), first.rendezvous_port).to_string();
        let address = match &self.seeds {
            Seeds::Host { .. } => RendezvousAddress::Host { job },
            Seeds::Network { secret, .. } => RendezvousAddress::Network {
                addresses: first.addresses.iter().map(with_port).collect(),
                listener: None,
                credential: Credential::of_secret(secret, job.as_bytes()),
            },
        };
        let no_mpi = Err("the job is elastic".to_owned());
        let config = RendezvousConfig::new(rank, generation.members.len(), address, no_mpi);
        let rank_kind = RankKind::Generation(cancel);
        RendezvousConfig { may_be_pinned: self.may_be_pinned, rank_kind, ..config }
    }
}
