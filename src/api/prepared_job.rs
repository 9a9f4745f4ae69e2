//! Starts a job whose ranks a front knows by other means than a launcher's variables, such as a
//! communicator of mpi4py or a store of PyTorch.

use std::time::Duration;

use proto::Rank;

use super::Communicator;
use crate::bootstrap::{
    self, Bootstrap, KeyValueBootstrap, KeyValueStore, RendezvousConfig, UserChoices,
};
use crate::config::{Config, Environment, Settings};
use crate::error::Result;

/// A job whose ranks know where rank 0 is, but have not connected to it. Connecting is a step of its
/// own, because a bootstrap may be tied to its thread, and a front may connect on another thread.
pub struct PreparedJob {
    rendezvous: RendezvousConfig,
}

/// The ranks that meet in a [`KeyValueStore`].
#[derive(Clone, Copy)]
pub struct StoreGroup {
    /// This process's rank.
    pub rank: Rank,
    /// The number of ranks.
    pub size: usize,
    /// Whether these are all the launcher's ranks. `RINGFUSE_COORDINATOR` is the address of the
    /// launcher's rank 0, so a job of other ranks cannot use it.
    pub has_all_ranks: bool,
    /// How long the ranks wait for each other in the store. The default is the start timeout.
    pub timeout: Option<Duration>,
}

impl PreparedJob {
    /// All ranks of `bootstrap` must call this together.
    pub fn through<B: Bootstrap>(config: &Config, bootstrap: &mut B) -> Result<Self, B::Error> {
        bootstrap::check_rank(bootstrap.rank(), bootstrap.size())?;
        let (settings, _) = Settings::resolve(config, &Environment::of_process())
            .map_err(|error| bootstrap::fail_together(bootstrap, error))?;
        Self::new(&settings, bootstrap, UserChoices { use_coordinator: true, use_secret: false })
    }

    /// All ranks of `group` must call this together. The store may hold the keys of earlier jobs.
    pub fn through_store<S: KeyValueStore>(
        config: &Config,
        store: &S,
        group: StoreGroup,
    ) -> Result<Self, S::Error> {
        bootstrap::check_rank(group.rank, group.size)?;
        let (settings, _) = Settings::resolve(config, &Environment::of_process())?;
        let timeout = group.timeout.unwrap_or(settings.start_timeout);
        let mut bootstrap = KeyValueBootstrap::connect(store, group.rank, group.size, timeout)?;
        // Anyone who can reach a store may be able to change it, so a secret of the user's is safer.
        let choices = UserChoices { use_coordinator: group.has_all_ranks, use_secret: true };
        Self::new(&settings, &mut bootstrap, choices)
    }

    fn new<B: Bootstrap>(
        settings: &Settings,
        bootstrap: &mut B,
        mut choices: UserChoices,
    ) -> Result<Self, B::Error> {
        // A single rank needs no address.
        choices.use_coordinator &= bootstrap.size() > 1;
        let (job, address) = bootstrap::find_rank_0(bootstrap, settings, choices)?;
        let no_mpi = Err("ringfuse's own MPI has not started it".to_owned());
        let mut rendezvous =
            RendezvousConfig::new(bootstrap.rank(), bootstrap.size(), address, no_mpi);
        rendezvous.run = Some(job);
        Ok(Self { rendezvous })
    }

    /// Blocks until all ranks are connected. The rank, the size and the address that `config` or the
    /// launcher give are ignored.
    pub fn connect(self, config: &Config) -> Result<Communicator> {
        let config = config.clone().rank(self.rendezvous.rank).size(self.rendezvous.size);
        let (settings, _) = Settings::of_process(&config)?;
        super::start::warn_if_meant_to_be_elastic(&settings);
        super::start::connect(self.rendezvous, &settings)
    }
}

/// The size of the job that this process's launcher has started, which is 1 without a launcher.
pub fn launcher_size() -> Result<usize> {
    let (settings, environment) = Settings::of_process(&Config::new())?;
    let placement = bootstrap::detect_launcher(&settings, &environment)?;
    Ok(placement.and_then(|placement| placement.size).unwrap_or(1))
}
