//! Starting a job on several hosts through whatever already connects its processes.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use crate::bootstrap::network::{self, Route};
use crate::config::{Config, Settings};
use crate::error::{Result, error};
use crate::sys;

/// A free port on this host and a new secret, with which ranks on several hosts can find rank 0.
///
/// Rank 0 makes the invitation with [`Config::invite`], and sends its two texts to the other ranks by any
/// means. All ranks then pass the texts to [`Config::coordinator`] and [`Config::secret`]. The port stays
/// reserved while this value lives.
#[doc(alias = "UniqueId", alias = "ncclUniqueId")]
pub struct Invitation {
    coordinator: String,
    secret: String,
    _port: OwnedFd,
}

impl Config {
    /// Makes an invitation to all of this host's addresses, or only to those of the [interface](Self::interface).
    pub fn invite(&self) -> Result<Invitation> {
        let failed = |why| error!(Startup, "cannot make an invitation: {why}");
        let addresses = network::addresses(Settings::of_process(self)?.0.interface.as_deref())?;
        let at = |port| addresses.iter().map(move |&ip| SocketAddr::new(ip, port).to_string());
        let route = Route::of_coordinator(&at(0).next().expect("there is an address"));
        let (socket, port) = route.reserve().map_err(failed)?;
        let secret = blake3::Hash::from_bytes(sys::random().map_err(failed)?).to_string();
        Ok(Invitation {
            coordinator: at(port).collect::<Vec<_>>().join(","),
            secret,
            _port: socket,
        })
    }
}

impl Invitation {
    /// This host's addresses, with the port. Each other host must be able to reach at least one of them.
    pub fn coordinator(&self) -> &str {
        &self.coordinator
    }

    /// The secret. Anyone who has it can join the job, so send it only over a private channel.
    pub fn secret(&self) -> &str {
        &self.secret
    }
}

impl fmt::Debug for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Invitation").field("coordinator", &self.coordinator).finish_non_exhaustive()
    }
}
