//! What only a build with MPI does.

use std::process::Command;

use mpi::traits::{Communicator, CommunicatorCollectives};

use super::mpirun::{mpich, open_mpi};
use super::program::{finish, rank_program, summing_rank};
use crate::support::assert_mentions;
use crate::support::hosts::Hosts;

fn is_open_mpi() -> bool {
    mpi::environment::library_version().unwrap().contains("Open MPI")
}

fn own_mpirun(ranks: usize) -> Option<Command> {
    if is_open_mpi() { open_mpi(ranks) } else { mpich(ranks) }
}

#[test]
fn mpi_is_initialised_once_and_finalised_at_exit() {
    // Open MPI fails a job in which a rank exits without finalising.
    let program = rank_program(|| {
        summing_rank()?;
        assert!(mpi::environment::is_initialized());
        summing_rank()
    });
    if let Some(mut mpirun) = own_mpirun(3) {
        finish(mpirun.args(&program)).assert_summed(3);
    }
}

#[test]
fn an_mpi_that_the_program_owns_stays_the_programs() {
    let program = rank_program(|| {
        let universe = mpi::initialize().unwrap();
        summing_rank()?;
        let mut ranks = [0; 3];
        universe.world().all_gather_into(&universe.world().rank(), &mut ranks[..]);
        assert_eq!(ranks, [0, 1, 2]);
        Ok(())
    });
    if let Some(mut mpirun) = own_mpirun(3) {
        finish(mpirun.args(&program)).assert_summed(3);
    }
}

#[test]
fn a_rank_that_exits_with_its_communicator_open_does_not_leave_the_others_waiting() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        if comm.rank() == 1 {
            std::process::exit(0);
        }
        comm.barrier()
    });
    if let Some(mut mpirun) = own_mpirun(2) {
        assert_mentions(finish(mpirun.args(&program)).stderr, &["barrier cannot finish: rank 1 ("]);
    }
}

/// Each rank moves to its host after MPI has started, so that MPI's own traffic stays local.
#[test]
fn several_hosts_need_no_settings() {
    let program = rank_program(|| {
        let universe = mpi::initialize().unwrap();
        let namespace = std::env::var(format!("HOST_{}", universe.world().rank() % 2)).unwrap();
        let namespace = std::fs::File::open(namespace).unwrap();
        rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&namespace), None)
            .unwrap();
        assert_eq!(ringfuse::init()?.local_size(), 2);
        summing_rank()
    });
    let (Some(hosts), Some(mut mpirun)) = (Hosts::new(2), own_mpirun(4)) else { return };
    let namespace = |host| {
        hosts.enter(host);
        std::fs::File::open("/proc/thread-self/ns/net").unwrap()
    };
    let namespaces =
        std::thread::scope(|scope| scope.spawn(|| [0, 1].map(namespace)).join().unwrap());
    for (host, namespace) in namespaces.iter().enumerate() {
        let number = std::os::fd::AsRawFd::as_raw_fd(namespace);
        mpirun.env(format!("HOST_{host}"), format!("/proc/{}/fd/{number}", std::process::id()));
    }
    finish(mpirun.args(&program)).assert_summed(4);
}
