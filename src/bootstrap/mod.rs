//! Starts a job: each process learns its rank, finds the other ranks and makes its links to them.
//!
//! 1. [`launcher`] reads the variables that mpirun, srun or torchrun has set, for a
//!    [`RendezvousConfig`]. That holds this rank's number and the address of rank 0. If the variables
//!    give no address, [`find_rank_0()`] passes one through a [`Bootstrap`]: the launcher's [`store`], MPI,
//!    or a [`key_value`] store of the program.
//! 2. In the [`rendezvous`], every rank connects to rank 0, which passes messages between them.
//! 3. [`connect()`] uses the rendezvous to learn where each member runs, and makes the links.
//!
//! Ranks that are threads of one process start in the same way as ranks that are processes.

mod address;
mod clock_sync;
mod connect;
mod find_rank_0;
pub(crate) mod framed;
mod key_value;
pub(crate) mod launcher;
pub(crate) mod listen;
mod member_info;
pub(crate) mod network;
mod rendezvous;
pub(crate) mod rendezvous_config;
mod shared_memory;
mod store;
pub(crate) mod wait;

pub(crate) use address::{RendezvousAddress, secret};
pub(crate) use connect::{Connections, connect};
pub use find_rank_0::Bootstrap;
pub(crate) use find_rank_0::{UserChoices, fail_together, find_rank_0};
pub(crate) use key_value::KeyValueBootstrap;
pub use key_value::KeyValueStore;
pub(crate) use launcher::detect as detect_launcher;
pub(crate) use rendezvous_config::{MpiStart, RankKind, RendezvousConfig, check_rank};
pub(crate) use wait::{Deadline, block_on};

/// Describes what start-up would find on this host, as topics and findings for `ringfuse doctor`.
#[cfg(feature = "cli")]
pub(crate) fn describe_host(
    settings: &crate::config::Settings,
    environment: &crate::config::Environment,
) -> Vec<(&'static str, String)> {
    let hostname = crate::sys::hostname();
    let cpus = crate::sys::cpus::allowed().len();
    let launcher = match launcher::detect(settings, environment) {
        Ok(Some(found)) => format!("{}; this is rank {}", found.launcher, found.rank),
        Ok(None) => "none".to_owned(),
        Err(why) => why.to_string(),
    };
    let sharing = shared_memory::check_available();
    let interfaces = network::interfaces();
    vec![
        ("host", format!("{hostname}, with {cpus} processors for this process")),
        ("launcher", launcher),
        ("shared memory", sharing.map_or_else(|why| format!("no: {why}"), |()| "yes".into())),
        ("interfaces", interfaces.map_or_else(|why| why.to_string(), |all| network::list(&all))),
    ]
}

#[cfg(test)]
mod tests;
