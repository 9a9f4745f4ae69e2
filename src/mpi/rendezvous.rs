//! Sets up the rendezvous through MPI. MPI tells each process its rank, and carries rank 0's
//! address and public key to the other ranks. So a job on several hosts needs no settings.

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Root};
use proto::Rank;

use super::lifecycle::with_mpi;
use super::transport::MpiWorld;
use crate::bootstrap::launcher::{Launcher, Placement};
use crate::bootstrap::{
    Bootstrap, MpiStart, RendezvousConfig, UserChoices, check_rank, find_rank_0,
};
use crate::config::Settings;
use crate::error::{Error, Result, error};

/// Returns the name and version of the MPI library that this program was built for.
pub(crate) fn library() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    let name = version.lines().next().unwrap_or_default().split(',').next().unwrap_or_default();
    name.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Makes this process's rendezvous config, if MPI can start this process.
pub(crate) fn rendezvous(placement: Option<&Placement>, settings: &Settings) -> Result<MpiStart> {
    use Launcher::{Hydra, OpenMpi, Pmi, Slurm};
    let offers_mpi = |launcher| matches!(launcher, OpenMpi | Hydra | Slurm { pmi: true } | Pmi);
    let Some(&Placement { launcher, rank, size, .. }) =
        placement.filter(|placement| offers_mpi(placement.launcher))
    else {
        return Ok(MpiStart::Unavailable("its launcher offers no MPI".to_owned()));
    };
    let library = library();
    let other_launcher = if library.contains("Open MPI") { Hydra } else { OpenMpi };
    Ok(if settings.coordinator.is_some() && size.is_some() {
        MpiStart::Unavailable("RINGFUSE_COORDINATOR is set".to_owned())
    } else if launcher == other_launcher {
        // Under the launcher of another MPI, every process would silently become rank 0 of 1.
        MpiStart::Unavailable(format!("this program was built for another MPI ({library})"))
    } else if mpi::environment::is_finalized() {
        MpiStart::Unavailable("the program has already finalised MPI".to_owned())
    } else {
        let settings = settings.clone();
        MpiStart::Started(with_mpi(move || start(rank, size, &settings, &library))?)
    })
}

/// All ranks must call this together. The expected rank and size are those that the launcher's
/// variables give.
fn start(
    expected_rank: usize,
    expected_size: Option<usize>,
    settings: &Settings,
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
    let (_job, address) = find_rank_0(&mut MpiBootstrap(&world), settings, UserChoices::default())?;
    let config = RendezvousConfig::new(rank, size, address, MpiWorld::transport(world));
    Ok(RendezvousConfig { may_be_pinned: true, ..config })
}

struct MpiBootstrap<'a>(&'a SimpleCommunicator);

impl Bootstrap for MpiBootstrap<'_> {
    type Error = Error;

    fn rank(&self) -> Rank {
        self.0.rank() as Rank
    }

    fn size(&self) -> usize {
        self.0.size() as usize
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let root = self.0.process_at_rank(0);
        if self.rank() != 0 {
            root.gather_into(own);
            return Ok(Vec::new());
        }
        let mut all = vec![0; own.len() * self.size()];
        root.gather_into_root(own, &mut all[..]);
        Ok(all)
    }

    fn broadcast(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = own.to_vec();
        self.0.process_at_rank(0).broadcast_into(&mut bytes[..]);
        Ok(bytes)
    }
}
