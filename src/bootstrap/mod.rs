//! Starts a job: each process learns its rank, finds the other ranks and makes its links to them.
//!
//! 1. [`launcher`] reads the variables that mpirun, srun or torchrun has set. Those variables and
//!    the launcher's key-value [`store`], or else MPI, give a [`RendezvousConfig`]. It holds this
//!    rank's number and the address of rank 0.
//! 2. In the [`rendezvous`], every rank connects to rank 0, which passes messages between them.
//! 3. [`connect()`] uses the rendezvous to learn where each member runs, and makes the links.
//!
//! Ranks that are threads of one process start in the same way as ranks that are processes.

mod clock_sync;
mod connect;
pub(crate) mod framed;
pub(crate) mod launcher;
pub(crate) mod listen;
mod member_info;
pub(crate) mod network;
mod rendezvous;
pub(crate) mod rendezvous_config;
mod shared_memory;
mod store;
pub(crate) mod wait;

pub(crate) use connect::{Connections, HeldSockets, connect};
pub(crate) use launcher::detect as detect_launcher;
pub(crate) use rendezvous_config::{
    RankKind, RendezvousAddress, RendezvousConfig, check_rank, secret,
};
pub(crate) use wait::{Deadline, block_on};

/// Describes what start-up would find on this host, as topics and findings for `ringfuse doctor`.
#[cfg(feature = "cli")]
pub(crate) fn describe_host(
    settings: &crate::config::Settings,
    environment: &crate::config::Environment,
) -> Vec<(&'static str, String)> {
    let (hostname, cpus) = (crate::sys::hostname(), crate::sys::cpus::allowed().len());
    let launcher = match launcher::detect(settings, environment) {
        Ok(Some(found)) => format!("{}; this is rank {}", found.launcher, found.rank),
        Ok(None) => "none".to_owned(),
        Err(why) => why.to_string(),
    };
    let (sharing, interfaces) = (shared_memory::check_available(), network::interfaces());
    vec![
        ("host", format!("{hostname}, with {cpus} processors for this process")),
        ("launcher", launcher),
        ("shared memory", sharing.map_or_else(|why| format!("no: {why}"), |()| "yes".into())),
        ("interfaces", interfaces.map_or_else(|why| why.to_string(), |all| network::list(&all))),
    ]
}

#[cfg(test)]
mod tests;
