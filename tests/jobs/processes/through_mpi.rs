//! The `mpi` feature: initialising and finalising MPI, and MPI as a transport.

use std::process::Command;

use mpi::Threading;
use mpi::traits::{Communicator, CommunicatorCollectives};
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;
use ringfuse::{Config, Transport};
use support::assert_mentions;
use support::hosts::Hosts;
use support::model::programs;

use super::mpirun::{mpich, open_mpi};
use super::program::{assert_summed, finish, rank_program, summing_rank};
use crate::results;

fn is_open_mpi() -> bool {
    mpi::environment::library_version().unwrap().contains("Open MPI")
}

/// The launcher of the MPI that these tests were built for.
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
        assert_summed(&finish(mpirun.args(&program)), 3);
    }
}

#[test]
fn mpi_that_the_program_has_initialised_is_not_finalised() {
    let program = rank_program(|| {
        let universe = mpi::initialize().unwrap();
        summing_rank()?;
        let mut ranks = [0; 3];
        universe.world().all_gather_into(&universe.world().rank(), &mut ranks[..]);
        assert_eq!(ranks, [0, 1, 2]);
        Ok(())
    });
    if let Some(mut mpirun) = own_mpirun(3) {
        assert_summed(&finish(mpirun.args(&program)), 3);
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

#[test]
fn mpi_carries_every_operation() {
    let program = rank_program(|| {
        let config = Config::new().transport(Transport::Mpi);
        let comm = config.init()?;
        assert_eq!(comm.transport_to((comm.rank() + 1) % 5), Some(Transport::Mpi));
        results::extreme_half_averages(&comm)?;
        results::large_mixed_tensors(&comm)?;
        let over_tcp = Config::new().transport(Transport::Tcp).init()?;
        assert!(
            results::order_dependent_sums(&comm, 0)?
                == results::order_dependent_sums(&over_tcp, 1)?
        );
        let mut cases = TestRunner::deterministic();
        for _ in 0..30 {
            let program = programs(5..=5).new_tree(&mut cases).unwrap().current();
            program.run_on_host(&config.clone().fusion_threshold(program.threshold).init()?)?;
        }
        summing_rank()
    });
    if let Some(mut mpirun) = own_mpirun(5) {
        assert_summed(&finish(mpirun.args(&program)), 5);
    }
}

/// After its broadcast, rank 0 has nothing more to send or receive through MPI.
#[test]
fn a_send_that_mpi_has_only_buffered_arrives_while_its_rank_is_idle() {
    let program = rank_program(|| {
        let comm = Config::new().transport(Transport::Mpi).init()?;
        let mut values = [comm.rank() as u32 + 7; 100];
        comm.broadcast("values", &mut values, 0)?;
        assert_eq!(values, [7; 100]);
        comm.barrier()
    });
    let Some(mut mpirun) = own_mpirun(2) else { return };
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("buffering_mpi.so");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/processes/buffering_mpi.c");
    let mut mpicc = Command::new(if is_open_mpi() { "mpicc.openmpi" } else { "mpicc.mpich" });
    assert!(
        mpicc.args(["-shared", "-fPIC", source, "-o"]).arg(&library).status().unwrap().success()
    );
    let preload = format!("LD_PRELOAD={}", library.display());
    let outcome = finish(mpirun.args(["env", &preload]).args(&program));
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    assert_mentions(outcome.stderr, &["a send is held"]);
}

#[test]
#[ignore = "needs 5 GiB of memory; scripts/test --large runs it"]
fn mpi_carries_tensors_beyond_two_gibibytes() {
    let program = rank_program(|| {
        results::beyond_two_gibibytes(&Config::new().transport(Transport::Mpi).init()?)?;
        summing_rank()
    });
    if let Some(mut mpirun) = own_mpirun(2) {
        assert_summed(&finish(mpirun.args(&program).arg("--ignored")), 2);
    }
}

/// Each rank moves to its host after MPI has started, so that MPI's own traffic stays local.
#[test]
fn several_hosts_need_no_settings_and_use_mpi_only_at_thread_multiple() {
    let program = rank_program(|| {
        let (threading, expected) = match std::env::var("THREADS").unwrap() == "multiple" {
            true => (Threading::Multiple, Transport::Mpi),
            false => (Threading::Single, Transport::Tcp),
        };
        let (universe, _) = mpi::initialize_with_threading(threading).unwrap();
        let namespace = std::env::var(format!("HOST_{}", universe.world().rank() % 2)).unwrap();
        let namespace = std::fs::File::open(namespace).unwrap();
        rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&namespace), None)
            .unwrap();
        let comm = ringfuse::init()?;
        assert_eq!(comm.transport_to(comm.rank() ^ 1), Some(expected));
        assert_eq!(
            (comm.local_size(), comm.transport_to(comm.rank() ^ 2)),
            (2, Some(Transport::Shm))
        );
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
    mpirun.args(&program);
    for threads in ["single", "multiple"] {
        assert_summed(&finish(mpirun.env("THREADS", threads)), 4);
    }
}
