//! Starting a job: on one host, over loopback, and across network namespaces.

use std::sync::Arc;
use std::time::Duration;

use ringfuse::{Config, Error, ErrorKind, Result, Transport};
use support::hosts::Hosts;
use support::{assert_mentions, within_deadline};

use crate::{job, job_on_hosts};

/// Starts a rank for each config. Each rank allgathers the ranks' numbers and returns them.
fn start(configs: Vec<Config>) -> Vec<Result<Vec<u8>>> {
    within_deadline(move || {
        let rank = |config: Config| {
            let comm = config.init()?;
            Ok(comm.allgather("ranks", &[comm.rank() as u8])?.into_inner())
        };
        let threads: Vec<_> =
            configs.into_iter().map(|config| std::thread::spawn(move || rank(config))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn errors(configs: Vec<Config>) -> Vec<Error> {
    start(configs).into_iter().map(Result::unwrap_err).collect()
}

/// The config of a job on this host, with a name that no other process uses.
fn named(job: &str, size: usize) -> Config {
    Config::new().job(format!("{job} {}", std::process::id())).size(size)
}

#[test]
fn a_process_without_a_launcher_is_rank_0_of_1() {
    assert_eq!(start(vec![Config::new()]), [Ok(vec![0])]);
}

#[test]
fn two_jobs_in_one_process_do_not_mix() {
    job(Config::new(), 2, |outer| {
        let inner = ringfuse::launch(3, |inner| inner.allgather("x", &[outer.rank() as u8]))?;
        assert_eq!(inner[0].as_slice(), [outer.rank() as u8; 3]);
        assert_eq!(outer.allgather("x", &[outer.rank() as u8])?.as_slice(), [0, 1]);
        Ok(())
    });
}

#[test]
fn ranks_that_never_start_are_listed() {
    let config = named("missing", 5).start_timeout(Duration::from_secs(3));
    for error in errors(vec![config.clone().rank(0), config.rank(2)]) {
        assert_eq!(error.kind(), ErrorKind::Startup);
        assert_mentions(error, &["ranks 1, 3-4 of 5 did not start"]);
    }
    let alone = named("no coordinator", 2).rank(1).start_timeout(Duration::from_millis(50));
    assert_mentions(&errors(vec![alone])[0], &["rank 1 did not reach rank 0"]);
}

#[test]
fn settings_that_must_agree_are_compared() {
    let config = named("disagreement", 3).fusion_threshold(0);
    for error in errors(vec![
        config.clone().rank(0),
        config.clone().rank(1).fusion_threshold(64),
        config.rank(2),
    ]) {
        assert_eq!(error.kind(), ErrorKind::Config);
        assert_mentions(error, &["RINGFUSE_FUSION_THRESHOLD", "0 on ranks 0, 2 and 64 on rank 1"]);
    }
    for error in errors(vec![named("sizes", 2).rank(0), named("sizes", 3).rank(1)]) {
        assert_mentions(error, &["a job of 2 ranks but rank 1 in one of 3"]);
    }
}

#[test]
fn the_mpi_transport_needs_an_mpi_launcher() {
    let error = Config::new().transport(ringfuse::Transport::Mpi).init().unwrap_err();
    assert_mentions(error, &["RINGFUSE_TRANSPORT is mpi", "no MPI launcher"]);
}

#[test]
fn a_job_of_no_ranks_is_refused() {
    assert_mentions(
        ringfuse::launch(0, |_| Ok::<_, Error>(())).unwrap_err(),
        &["1 to 65536 ranks, not 0"],
    );
}

#[test]
fn a_coordinator_admits_only_ranks_with_its_secret() {
    let Some(hosts) = Hosts::new(1) else { return };
    hosts.enter(0);
    for address in ["127.0.0.1:29500", "localhost:29500", "[::1]:29500"] {
        for transport in [Transport::Auto, Transport::Tcp] {
            let config = Config::new()
                .size(3)
                .coordinator(address)
                .secret(support::SECRET)
                .transport(transport);
            let results = start((0..3).map(|rank| config.clone().rank(rank)).collect());
            assert_eq!(results, vec![Ok(vec![0, 1, 2]); 3]);
        }
    }
    let config =
        Config::new().size(2).coordinator("127.0.0.1:29500").start_timeout(Duration::from_secs(3));
    let errors = errors(vec![
        config.clone().rank(0).secret(support::SECRET),
        config.rank(1).secret("another job's secret"),
    ]);
    assert_mentions(&errors[0], &["rank 1 of 2 did not start"]);
    assert_mentions(&errors[1], &["refused rank 1", "RINGFUSE_SECRET"]);
}

#[test]
fn ranks_on_several_hosts_find_their_neighbours() {
    let Some(hosts) = Hosts::new(3).map(Arc::new) else { return };
    let local = |comm: ringfuse::Communicator| {
        comm.barrier().map(|()| (comm.local_rank(), comm.local_size()))
    };
    for config in
        [Config::new(), Config::new().transport(Transport::Tcp), Config::new().interface("eth0")]
    {
        let places = job_on_hosts(&hosts, config, vec![1, 0, 1, 2, 0, 1], local);
        assert_eq!(places, [(0, 3), (0, 2), (1, 3), (0, 1), (1, 2), (2, 3)].map(Ok));
    }
    for result in
        job_on_hosts(&hosts, Config::new().transport(Transport::Shm), vec![0, 0, 1], local)
    {
        assert_mentions(
            result.unwrap_err(),
            &["RINGFUSE_TRANSPORT is shm, but rank 2 is not on rank 0's host"],
        );
    }
    for result in job_on_hosts(&hosts, Config::new().interface("ib0"), vec![0, 1], local) {
        assert_mentions(result.unwrap_err(), &["RINGFUSE_INTERFACE=\"ib0\"", "eth0 (10.77.0."]);
    }
}
