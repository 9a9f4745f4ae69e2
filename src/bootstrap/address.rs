//! Where rank 0 waits for the other ranks.

use std::os::fd::OwnedFd;

use link::Credential;

use super::network;
use crate::config::Settings;
use crate::error::{Result, error};

/// The scope of a secret in a job that is not elastic.
pub(super) const RENDEZVOUS_SCOPE: &[u8] = b"rendezvous";

pub(crate) enum RendezvousAddress {
    /// A Unix socket that is named after the job. All ranks are on this host.
    Host { job: String },
    /// A TCP port. Each connection to it must pass the handshake with `credential`.
    Network {
        /// Texts of the form `host:port`, of which at least one leads to rank 0.
        addresses: Vec<String>,
        /// Rank 0's listener, if rank 0 had to open it early in order to learn its port.
        listener: Option<OwnedFd>,
        credential: Credential,
    },
}

impl RendezvousAddress {
    /// The address that the user has chosen. `list` has the form of `RINGFUSE_COORDINATOR`.
    pub fn of_coordinator(list: &str, settings: &Settings) -> Result<Self> {
        let credential = Credential::of_secret(&secret(settings)?, RENDEZVOUS_SCOPE);
        let addresses = network::split_coordinator(list)?;
        Ok(Self::Network { addresses, listener: None, credential })
    }
}

/// Returns the secret, which every job with a coordinator address must have.
pub(crate) fn secret(settings: &Settings) -> Result<Vec<u8>> {
    settings.secret.as_ref().map(|secret| secret.0.clone().into()).ok_or_else(|| {
        error!(
            Config,
            "RINGFUSE_COORDINATOR is set but RINGFUSE_SECRET is not. Set it to the same long \
             random text on every rank, so that no other process can connect to the job"
        )
    })
}
