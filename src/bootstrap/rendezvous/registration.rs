//! What a process says about itself when it reaches the rendezvous.

use std::time::Duration;

use proto::Rank;
use serde::{Deserialize, Serialize};

use crate::bootstrap::RendezvousConfig;
use crate::sys;

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The first message from each end of a connection. Its format must never change, so that two
/// versions of ringfuse can tell that they differ.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Registration {
    pub version: String,
    /// See [`RendezvousConfig::run`].
    pub run: Option<String>,
    pub rank: Rank,
    pub size: usize,
    /// The sender as error messages name it: `rank 3 (node-b, pid 4711)`.
    pub who: String,
    /// How much longer the sender will wait for the job to start. Rank 0 gives up when the first
    /// rank would give up, so that every rank learns which ranks are missing.
    pub timeout: Duration,
}

impl Registration {
    pub fn new(
        &RendezvousConfig { rank, size, ref run, .. }: &RendezvousConfig,
        timeout: Duration,
    ) -> Self {
        let who = format!("rank {rank} ({}, pid {})", sys::hostname(), std::process::id());
        Self { version: VERSION.into(), run: run.clone(), rank, size, who, timeout }
    }
}
