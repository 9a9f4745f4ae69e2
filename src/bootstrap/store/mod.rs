//! Passes rank 0's address and a new secret to all ranks through the launcher's key-value store, so
//! that a job on several hosts needs no settings and no MPI.
//!
//! mpirun and srun offer such a store to MPI libraries, through [`pmi`] or [`pmix`]. If the
//! program's own MPI library has connected to the store already, [`program_mpi`] sends the message.

mod libraries;
mod message;
mod pmi;
mod pmix;
mod program_mpi;

use std::os::fd::{OwnedFd, RawFd};

use proto::Rank;

pub(super) use self::message::Contact;
use self::message::{Failure, MAX_ADDRESSES, MESSAGE_BYTES, decode, encode};
use super::network;
use super::wait::Deadline;
use crate::config::Settings;
use crate::error::{Result, error};
use crate::sys;

/// How a launcher offers its key-value store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Store {
    /// PMI, on the inherited socket with this number.
    Pmi(RawFd),
    Pmix,
}

impl Store {
    /// Asks the store for the job's size. Only PMIx launchers leave that out of the environment.
    pub(super) fn job_size(self) -> Result<usize, String> {
        match self {
            Self::Pmi(_) => Err("PMI_SIZE is not set".to_owned()),
            Self::Pmix => pmix::job_size(),
        }
    }

    /// Opens rank 0's listener, and returns the same contact on all ranks. All ranks must call this
    /// together. The inner error says why the store cannot be used.
    pub(super) fn exchange(
        self,
        rank: Rank,
        size: usize,
        settings: &Settings,
    ) -> Result<Result<(Contact, Option<OwnedFd>), String>> {
        let mut listener = None;
        let mut message = [0; MESSAGE_BYTES];
        if rank == 0 {
            let mut listen = || {
                let (socket, mut addresses) =
                    network::listen_on_all(settings.interface.as_deref())?;
                listener = Some(socket);
                addresses.truncate(MAX_ADDRESSES);
                let failed = |why| error!(System, "cannot make a secret: {why}");
                Ok(Contact { addresses, secret: sys::random().map_err(failed)? })
            };
            // Rank 0 sends its error too, so that the other ranks do not wait for it.
            message = encode(listen());
        }
        let deadline = Deadline::after(settings.start_timeout);
        let received = match (program_mpi::find(rank, size), self) {
            (Ok(Some(mpi)), _) => mpi.broadcast(message, deadline),
            (Err(why), Self::Pmi(_)) => Err(Failure::Unusable(why)),
            (Ok(None), Self::Pmi(socket)) => pmi::broadcast(socket, rank, message, deadline),
            // Unlike PMI, PMIx counts its users, so it can be shared with an MPI library.
            (_, Self::Pmix) => pmix::broadcast(rank, message, deadline),
        };
        match received {
            Ok(message) => Ok(Ok((decode(&message)?, listener))),
            Err(Failure::Unusable(why)) => Ok(Err(why)),
            Err(Failure::TimedOut) => Err(error!(
                Startup,
                "rank {rank} has waited for RINGFUSE_START_TIMEOUT, and not all {size} ranks have \
                 started. The launcher does not say which are missing, so look at their output"
            )),
        }
    }
}
