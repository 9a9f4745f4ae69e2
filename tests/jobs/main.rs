//! Whole jobs, through the public API. Ranks are threads, except under `processes`.

mod adasum;
mod bad_input;
mod buffers;
mod detached;
mod erased;
mod failures;
mod handles;
mod join;
mod key_value_stores;
mod links;
mod network;
mod outputs;
mod plans;
mod process_sets;
#[cfg(feature = "cli")]
mod processes;
mod random_programs;
mod results;
mod rooted;
mod several_hosts;
mod shared_buffers;
mod small_calls;
mod starting;
mod telemetry;
mod transfers;
mod unnamed;
mod waits;

use ringfuse::{Communicator, Config, Result, Transport};

const TRANSPORTS: [Transport; 2] = [Transport::Shm, Transport::Tcp];

/// Each rank's result.
fn job<T: Send + 'static>(
    config: Config,
    ranks: usize,
    body: impl Fn(Communicator) -> Result<T> + Send + Sync + 'static,
) -> Vec<T> {
    support::within_deadline(move || config.launch(ranks, body)).unwrap()
}

fn on_each_transport(
    ranks: usize,
    body: impl Fn(Communicator) -> Result<()> + Clone + Send + Sync + 'static,
) {
    for transport in TRANSPORTS {
        job(Config::new().transport(transport), ranks, body.clone());
    }
}

/// A job whose rank `r` runs on the host `placement[r]`.
fn job_on_hosts<T: Send + 'static>(
    hosts: &std::sync::Arc<support::hosts::Hosts>,
    config: Config,
    placement: Vec<usize>,
    body: impl Fn(Communicator) -> Result<T> + Send + Sync + 'static,
) -> Vec<Result<T>> {
    let hosts = hosts.clone();
    support::within_deadline(move || hosts.launch(config, &placement, body))
}
