//! The launcher's key-value store as a [`Bootstrap`], so that a job on several hosts needs no
//! settings and no MPI.
//!
//! mpirun and srun offer such a store to MPI libraries, through [`pmi`] or [`pmix`]. If the
//! program's own MPI library has connected to the store already, [`program_mpi`] carries the bytes.

mod failure;
mod libraries;
mod pmi;
mod pmix;
mod program_mpi;
mod round;

use std::os::fd::RawFd;

use proto::Rank;

pub(super) use self::failure::Failure;
use self::round::{Round, from_hex, to_hex};
use super::address::RendezvousAddress;
use super::find_rank_0::{Bootstrap, UserChoices, find_rank_0};
use super::wait::Deadline;
use crate::config::Settings;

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

    /// Returns rank 0's address. All ranks must call this together.
    pub(super) fn address(
        self,
        rank: Rank,
        size: usize,
        settings: &Settings,
    ) -> Result<RendezvousAddress, Failure> {
        let deadline = Deadline::after(settings.start_timeout);
        let choices = UserChoices::default();
        let (_job, address) = match (program_mpi::find(rank, size, deadline), self) {
            (Ok(Some(mut mpi)), _) => find_rank_0(&mut mpi, settings, choices)?,
            (Err(why), Self::Pmi(_)) => return Err(Failure::Unusable(why)),
            // Unlike PMI, PMIx counts its users, so it can be shared with an MPI library.
            (Ok(None), _) | (Err(_), Self::Pmix) => {
                let mut bootstrap = StoreBootstrap { store: self, rank, size, deadline };
                find_rank_0(&mut bootstrap, settings, choices)?
            }
        };
        Ok(address)
    }
}

struct StoreBootstrap {
    store: Store,
    rank: Rank,
    size: usize,
    deadline: Deadline,
}

impl StoreBootstrap {
    /// Returns the values that this rank reads, each of which has `length` bytes.
    fn run(&self, round: Round, length: usize) -> Result<Vec<u8>, Failure> {
        let values = match self.store {
            Store::Pmi(socket) => pmi::run(socket, round, self.deadline)?,
            Store::Pmix => pmix::run(round, self.deadline)?,
        };
        let mut bytes = Vec::new();
        for value in values {
            bytes.extend(from_hex(&value, length)?);
        }
        Ok(bytes)
    }
}

impl Bootstrap for StoreBootstrap {
    type Error = Failure;

    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<u8>, Failure> {
        let sources = if self.rank == 0 { 0..self.size } else { 0..0 };
        self.run(Round { rank: self.rank, value: Some(to_hex(own)), sources }, own.len())
    }

    fn broadcast(&mut self, own: &[u8]) -> Result<Vec<u8>, Failure> {
        let value = (self.rank == 0).then(|| to_hex(own));
        self.run(Round { rank: self.rank, value, sources: 0..1 }, own.len())
    }
}
