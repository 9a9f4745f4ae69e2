//! Jobs on a network: which addresses they use, connections that do not belong to them, and network
//! partitions. Each host is a network namespace.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use ringfuse::{Communicator, Config, ErrorKind, ReduceOp, Result, Transport};
use support::hosts::Hosts;
use support::{DEADLINE, assert_mentions, within_deadline};

use crate::{job, job_on_hosts};

fn sum(comm: &Communicator) -> Result<()> {
    let values = comm.allreduce_async("x", vec![1_u32; 100_000], ReduceOp::Sum).wait()?;
    assert_eq!(values, [comm.size() as u32; 100_000]);
    Ok(())
}

/// Starts `rank` on the host `placement[rank]`.
fn start(hosts: &Hosts, config: &Config, placement: &[usize], rank: usize) -> Result<Communicator> {
    hosts.on(placement[rank], || config.clone().size(placement.len()).rank(rank).init())
}

#[test]
fn ipv6_alone_is_enough_and_ranks_start_in_any_order() {
    let Some(hosts) = Hosts::new(2) else { return };
    hosts.use_ipv6_only();
    within_deadline(move || {
        for (address, placement) in [("[fd00::1]:29500", [0, 1, 1]), ("[::1]:29500", [0, 0, 0])] {
            let config = Config::new()
                .coordinator(address)
                .secret(support::SECRET)
                .transport(Transport::Tcp);
            let rank = &|rank: usize| {
                // The thread that waits for an operation dials the data links, so it must stay on
                // the rank's host.
                hosts.enter(placement[rank]);
                sum(&start(&hosts, &config, &placement, rank).unwrap()).unwrap();
            };
            std::thread::scope(|scope| {
                for (index, delay) in [(2, 0), (1, 50), (0, 50)] {
                    std::thread::sleep(Duration::from_millis(delay));
                    scope.spawn(move || rank(index));
                }
            });
        }
    });
}

#[test]
fn a_job_on_one_host_listens_on_no_external_interface() {
    let Some(hosts) = Hosts::new(1).map(Arc::new) else { return };
    hosts.enter(0);
    for (transport, expected) in [(Transport::Auto, 0), (Transport::Tcp, 3)] {
        let hosts = hosts.clone();
        job(Config::new().transport(transport), 3, move |comm| {
            sum(&comm)?;
            let listeners = hosts.listeners(0);
            assert!(
                listeners.len() == expected && listeners.iter().all(|(ip, _)| ip == "0100007F"),
                "{listeners:?}"
            );
            comm.barrier()
        });
    }
}

/// Opens connections that close at once, that send garbage, and that send nothing. Returns those
/// that send nothing, which are still open.
fn bad_connections(address: (&str, u16)) -> Vec<TcpStream> {
    let connect = || TcpStream::connect(address).unwrap();
    drop(connect());
    // The second message is as long as the first one of a handshake.
    for bytes in [&[0xff; 4][..], &[1; 129], b"GET / HTTP/1.1\r\n\r\n", &[0xff; 10_000]] {
        connect().write_all(bytes).unwrap();
    }
    (0..200).map(|_| connect()).collect()
}

#[test]
fn connections_without_the_secret_are_dropped_at_every_port_and_the_job_goes_on() {
    let Some(hosts) = Hosts::new(3) else { return };
    within_deadline(move || {
        let (config, placement) =
            (Config::new().coordinator("10.77.0.1:29500").secret(support::SECRET), [0, 1]);
        let (mut silent, comms) = std::thread::scope(|scope| {
            let first = scope.spawn(|| start(&hosts, &config, &placement, 0).unwrap());
            while hosts.listeners(0).is_empty() {}
            let silent = hosts.on(2, || bad_connections(("10.77.0.1", 29500)));
            // Rank 0 drops the oldest connection to make room, and has sent it nothing.
            let mut received = Vec::new();
            silent[0].set_read_timeout(Some(DEADLINE)).unwrap();
            assert_eq!((&silent[0]).read_to_end(&mut received).unwrap(), 0);
            let error = start(&hosts, &config.clone().secret("another job's secret"), &[0, 2], 1)
                .unwrap_err();
            assert_mentions(error, &["refused rank 1", "RINGFUSE_SECRET"]);
            let second = start(&hosts, &config, &placement, 1).unwrap();
            (silent, [first.join().unwrap(), second])
        });
        for (host, ip) in ["10.77.0.1", "10.77.0.2"].into_iter().enumerate() {
            let [(_, port)] = hosts.listeners(host)[..] else { panic!("a rank has one port") };
            silent.extend(hosts.on(2, || bad_connections((ip, port))));
        }
        // Rank 1 dials from the thread that waits for the sum, so that thread must be on its host.
        std::thread::scope(|scope| {
            for (host, comm) in comms.into_iter().enumerate() {
                let hosts = &hosts;
                scope.spawn(move || hosts.on(host, move || sum(&comm).unwrap()));
            }
        });
    });
}

/// Hosts 1 and 2 both still reach the coordinator, so only the data link between them can detect
/// the partition.
#[test]
fn a_partition_between_two_hosts_fails_all_ranks_with_both_names() {
    let Some(hosts) = Hosts::new(3).filter(Hosts::can_be_cut).map(Arc::new) else { return };
    for is_connected in [true, false] {
        let (network, ready) = (hosts.clone(), Barrier::new(3));
        let config = Config::new().peer_timeout(Duration::from_secs(2));
        let results = job_on_hosts(&hosts, config, vec![0, 1, 2], move |comm| {
            if is_connected {
                sum(&comm)?;
            }
            if ready.wait().is_leader() {
                network.cut(1, &[2]);
            }
            ready.wait();
            sum(&comm)
        });
        for error in results.into_iter().map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            assert_mentions(error, &["rank 1 (", "rank 2 (", "RINGFUSE_PEER_TIMEOUT"]);
        }
        hosts.heal();
    }
}

/// The heartbeats still pass, and a rank whose data is stuck in its kernel makes no further call on that link.
#[test]
fn lost_large_packets_fail_all_ranks_with_both_ends_and_a_hint_at_the_mtu() {
    let run = |(lossy, len): (usize, usize)| {
        let Some(hosts) = Hosts::new(3).filter(Hosts::can_be_cut).map(Arc::new) else { return };
        let network = hosts.clone();
        let config =
            Config::new().peer_timeout(Duration::from_secs(2)).stall_timeout(Duration::MAX);
        let results = job_on_hosts(&hosts, config, vec![0, 1, 2], move |comm| {
            (0..).try_for_each(|step| {
                if step == 3 && comm.rank() == lossy {
                    network.lose_large_packets(lossy);
                }
                comm.allreduce("x", &mut vec![1.0_f32; len], ReduceOp::Sum)
            })
        });
        for error in results.into_iter().map(Result::unwrap_err) {
            assert_eq!(
                (error.kind(), error.to_string().matches(", pid ").count()),
                (ErrorKind::PeerLost, 2),
                "{lossy} {len}: {error}"
            );
            assert_mentions(error, &[&format!("rank {lossy} ("), "MTU"]);
        }
    };
    let cases = [(0, 400_000), (1, 400_000), (2, 3000), (2, 300)];
    std::thread::scope(|scope| {
        cases.into_iter().for_each(|case| drop(scope.spawn(move || run(case))))
    });
}

/// The values of a small allreduce travel on the control link, and get stuck on their way to rank 1.
/// The cut keeps rank 1's error from arriving, so rank 0 must find the cause by itself.
#[test]
fn a_stuck_control_link_is_not_reported_as_a_crash() {
    let Some(hosts) = Hosts::new(2).filter(Hosts::can_be_cut).map(Arc::new) else { return };
    let (network, timeout) = (hosts.clone(), Duration::from_secs(2));
    let results =
        job_on_hosts(&hosts, Config::new().peer_timeout(timeout), vec![0, 1], move |comm| {
            std::thread::scope(|scope| {
                if comm.rank() == 1 {
                    network.lose_large_packets(1);
                    scope.spawn(|| {
                        std::thread::sleep(timeout * 2 / 3);
                        network.cut(1, &[0]);
                    });
                }
                (0..).try_for_each(|_| comm.allreduce("x", &mut [1.0_f32; 300], ReduceOp::Sum))
            })
        });
    for error in results.into_iter().map(Result::unwrap_err) {
        assert_mentions(error, &["rank 0 (", "rank 1 (", "RINGFUSE_PEER_TIMEOUT", "MTU"]);
    }
}

#[test]
fn without_a_peer_timeout_a_rank_that_is_cut_off_from_rank_0_ends_at_the_stall_timeout() {
    let Some(hosts) = Hosts::new(2).filter(Hosts::can_be_cut).map(Arc::new) else { return };
    let (network, ready) = (hosts.clone(), Barrier::new(2));
    let config = Config::new().peer_timeout(Duration::MAX).stall_timeout(Duration::from_secs(2));
    let results = job_on_hosts(&hosts, config, vec![0, 1], move |comm| {
        if ready.wait().is_leader() {
            network.cut(1, &[0]);
        }
        ready.wait();
        sum(&comm)
    });
    for (result, other) in results.into_iter().zip(["rank 1 (", "rank 0 ("]) {
        assert_mentions(result.unwrap_err(), &[other]);
    }
}

/// The table of all ranks is the first large message of a job.
#[test]
fn lost_large_packets_at_start_up_fail_all_ranks_with_a_hint_at_the_mtu() {
    let Some(hosts) = Hosts::new(2).filter(Hosts::can_be_cut).map(Arc::new) else { return };
    hosts.lose_large_packets(1);
    let config = Config::new().peer_timeout(Duration::from_secs(2));
    let placement = (0..16).map(|rank| rank.min(1)).collect();
    for error in
        job_on_hosts(&hosts, config, placement, |_| Ok(())).into_iter().map(Result::unwrap_err)
    {
        assert_eq!(error.kind(), ErrorKind::Startup, "{error}");
        assert_mentions(error, &["rank 0 (", "MTU"]);
    }
}

#[test]
fn without_a_peer_timeout_a_transfer_that_stands_still_ends_at_the_stall_timeout() {
    let Some(hosts) = Hosts::new(2).filter(Hosts::can_be_cut).map(Arc::new) else { return };
    let (network, ready) = (hosts.clone(), Barrier::new(2));
    let config = Config::new().peer_timeout(Duration::MAX).stall_timeout(Duration::from_secs(2));
    let results = job_on_hosts(&hosts, config, vec![0, 1], move |comm| {
        if ready.wait().is_leader() {
            network.lose_large_packets(1);
        }
        ready.wait();
        sum(&comm)
    });
    for error in results.into_iter().map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Stalled);
        assert_mentions(error, &["allreduce \"x\" has moved no data", "MTU"]);
    }
}
