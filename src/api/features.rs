//! Plugs the optional features into a rank as it starts.
//!
//! The folders `mpi` and `cuda` lie above the API, and implement traits of the layers below it. This
//! is the only file below them that names them.

use std::sync::Arc;

use crate::bootstrap::RendezvousConfig;
use crate::config::{Environment, Settings};
use crate::engine::Engine;
use crate::error::Result;

/// The rendezvous that this process's launcher implies, or `None` if no launcher started it.
pub(super) fn launcher_rendezvous(
    settings: &Settings,
    environment: &Environment,
) -> Result<Option<RendezvousConfig>> {
    let through_mpi = cfg_select! {
        feature = "mpi" => { crate::mpi::rendezvous }
        _ => {
            |_: Option<&_>, _: &_| {
                let why = "this build of ringfuse lacks the `mpi` feature".to_owned();
                Ok(crate::bootstrap::MpiStart::Unavailable(why))
            }
        }
    };
    RendezvousConfig::of_launcher(settings, environment, through_mpi)
}

/// Starts an engine with a rank for each of `devices`, or with one rank if `devices` is empty.
/// Blocks until all ranks of the job have started.
pub(crate) fn start_engine(
    rendezvous: RendezvousConfig,
    settings: &Settings,
    devices: Vec<usize>,
) -> Result<Arc<Engine>> {
    let device_backend = cfg_select! {
        feature = "cuda" => { Some(Arc::new(crate::cuda::Backend::new(settings, &rendezvous)) as _) }
        _ => { None }
    };
    let started = Engine::start(rendezvous, settings, devices, device_backend).map(Arc::new);
    // Finalising MPI waits for all ranks, so no rank may still be waiting for this engine then.
    #[cfg(feature = "mpi")]
    match &started {
        Ok(engine) => crate::mpi::before_finalize(engine.closer()),
        Err(_) => crate::mpi::before_finalize(|| false),
    }
    started
}
