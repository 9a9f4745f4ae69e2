//! Sets up the rendezvous through MPI. MPI tells each process its rank, and carries rank 0's
//! address and a new secret to the other ranks. So a job on several hosts needs no settings.

use std::os::unix::net::UnixListener;

use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::lifecycle::with_mpi;
use super::transport::MpiWorld;
use crate::bootstrap::launcher::{Launcher, Placement};
use crate::bootstrap::{RendezvousAddress, RendezvousConfig, check_rank, network};
use crate::config::Settings;
use crate::error::{Result, error};
use crate::sys::{self, unix};

/// Returns the name and version of the MPI library that this program was built for.
pub(crate) fn library() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    let name = version.lines().next().unwrap_or_default().split(',').next().unwrap_or_default();
    name.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Returns this process's rendezvous config. The inner error says why MPI cannot start this
/// process, and the caller then starts it without MPI.
pub(crate) fn rendezvous(
    placement: Option<&Placement>,
    settings: &Settings,
) -> Result<Result<RendezvousConfig, String>> {
    use Launcher::{Hydra, OpenMpi, Pmi, Slurm};
    let offers_mpi = |launcher| matches!(launcher, OpenMpi | Hydra | Slurm { pmi: true } | Pmi);
    let Some(&Placement { launcher, rank, size, .. }) =
        placement.filter(|placement| offers_mpi(placement.launcher))
    else {
        return Ok(Err("its launcher offers no MPI".to_owned()));
    };
    let library = library();
    let other_launcher = if library.contains("Open MPI") { Hydra } else { OpenMpi };
    Ok(if settings.coordinator.is_some() && size.is_some() {
        Err("RINGFUSE_COORDINATOR is set".to_owned())
    } else if launcher == other_launcher {
        // Under the launcher of another MPI, every process would silently become rank 0 of 1.
        Err(format!("this program was built for another MPI ({library})"))
    } else if mpi::environment::is_finalized() {
        Err("the program has already finalised MPI".to_owned())
    } else {
        let interface = settings.interface.clone();
        Ok(with_mpi(move || exchange_address(rank, size, interface, &library))?)
    })
}

/// Chooses where rank 0 listens, and tells all ranks. All ranks must call this together. The
/// expected rank and size are those that the launcher's variables give.
fn exchange_address(
    expected_rank: usize,
    expected_size: Option<usize>,
    interface: Option<String>,
    library: &str,
) -> Result<RendezvousConfig> {
    let world = SimpleCommunicator::world().duplicate();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    if rank != expected_rank || expected_size.is_some_and(|expected| expected != size) {
        return Err(error!(
            Startup,
            "MPI says that this process is rank {rank} of {size}, and its launcher says otherwise. \
             Start it with the launcher of the MPI that it was built for ({library})"
        ));
    }
    check_rank(rank, size)?;

    // Rank 0 binds a Unix socket. If every rank can connect to it, the job is on one host and opens
    // no network port.
    let probe_address = |job: &str| unix::address(&format!("host probe of {job}"));
    let mut probe = None;
    let (job, secret) = broadcast(&world, || {
        let job = format!("mpi {:x}", u128::from_le_bytes(sys::random()?));
        probe = Some(UnixListener::bind_addr(&probe_address(&job))?);
        Ok((job, sys::random::<32>()?))
    })?;
    let (is_local, mut are_all_local) =
        (u8::from(unix::connect(&probe_address(&job)).is_ok()), 0_u8);
    world.all_reduce_into(&is_local, &mut are_all_local, SystemOperation::min());
    drop(probe);

    let address = if are_all_local == 1 {
        RendezvousAddress::Host { job }
    } else {
        let mut listener = None;
        let addresses = broadcast(&world, || {
            let (socket, addresses) = network::listen_on_all(interface.as_deref())?;
            listener = Some(socket);
            Ok(addresses.iter().map(ToString::to_string).collect())
        })?;
        RendezvousAddress::Network { addresses, listener, secret: secret.into() }
    };
    let config = RendezvousConfig::new(rank, size, address, MpiWorld::transport(world));
    Ok(RendezvousConfig { may_be_pinned: true, ..config })
}

/// Runs `make` on rank 0, and returns its value or its error on all ranks.
fn broadcast<T: Serialize + DeserializeOwned>(
    world: &SimpleCommunicator,
    make: impl FnOnce() -> Result<T, Box<dyn std::error::Error>>,
) -> Result<T> {
    let made = (world.rank() == 0).then(|| make().map_err(|why| why.to_string()));
    let encode = |made| postcard::to_stdvec(&made).expect("a Vec takes any message");
    let mut bytes = made.map(encode).unwrap_or_default();
    let mut length = bytes.len() as u64;
    world.process_at_rank(0).broadcast_into(&mut length);
    bytes.resize(length as usize, 0);
    world.process_at_rank(0).broadcast_into(&mut bytes[..]);
    let made = postcard::from_bytes(&bytes).unwrap_or_else(|why| Err(why.to_string()));
    made.map_err(|why: String| error!(Startup, "rank 0 cannot set up the rendezvous: {why}"))
}
