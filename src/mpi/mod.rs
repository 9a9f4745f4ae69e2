//! The `mpi` feature: MPI starts the job, and can carry its data between hosts.

mod lifecycle;
mod rendezvous;
mod transport;

pub(crate) use self::lifecycle::before_finalize;
#[cfg(feature = "cuda")]
pub(crate) use self::lifecycle::finalize_first_at_exit;
pub(crate) use self::rendezvous::{library, rendezvous};
