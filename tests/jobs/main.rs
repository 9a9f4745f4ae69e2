//! Whole jobs, through the public API. Ranks are threads, except under `processes`.

mod bad_input;
mod failures;
mod handles;
mod join;
#[path = "../model/mod.rs"]
mod model;
mod process_sets;
#[cfg(feature = "cli")]
mod processes;
mod random_programs;
mod results;
mod starting;
#[path = "../support/mod.rs"]
mod support;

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
    let coordinator = format!("10.77.0.{}:29500", placement[0] + 1);
    let config = config.size(placement.len()).coordinator(coordinator).secret("a test's secret");
    support::within_deadline(move || {
        let rank = |rank: usize| {
            hosts.enter(placement[rank]);
            config.clone().rank(rank).launch(1, &body).map(|mut results| results.remove(0))
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..placement.len()).map(|index| scope.spawn(move || rank(index))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    })
}
