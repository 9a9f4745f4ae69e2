//! The links between hosts: what the network can see of them, and what it can do to them.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use ringfuse::{Communicator, Config, ErrorKind, ReduceOp, Result};
use support::assert_mentions;
use support::faults::{Faults, FaultyHosts};
use support::hosts::Hosts;
use support::wire::Packet;

use crate::job_on_hosts;

/// Checks each result of a few operations, of which the small ones travel on the control links.
fn exchange(comm: &Communicator, step: u32) -> Result<()> {
    let (rank, size) = (comm.rank() as u32, comm.size() as u32);
    let value = |rank: u32, index: u32| (rank + step).wrapping_add(index).wrapping_mul(0x9e37_79b1);
    for len in [3, 2000, 100_000] {
        let own = (0..len).map(|index| value(rank, index)).collect::<Vec<_>>();
        let sum = |index| (0..size).map(|rank| value(rank, index)).fold(0, u32::wrapping_add);
        let sums = comm.allreduce_async("sum", own, ReduceOp::Sum).wait()?;
        assert!(sums.into_iter().eq((0..len).map(sum)), "step {step} has a wrong sum");
    }
    let all = comm.allgather("all", &vec![value(rank, 0); 5000][..])?;
    assert!(all.as_slice().iter().copied().eq((0..size * 5000).map(|at| value(at / 5000, 0))));
    Ok(())
}

#[test]
fn a_capture_shows_tensors_and_their_names_only_with_encryption_off() {
    const NAME: &str = "the name of a private tensor";
    const VALUES: [&[u8; 16]; 2] = [b"small and secret", b"large and secret"];
    let capture = Arc::new(Mutex::new(Vec::<u8>::new()));
    let copy = capture.clone();
    let record = move |packet: &mut Packet| {
        copy.lock().unwrap().extend(packet.payload());
        true
    };
    let Some(hosts) = Hosts::on_wire(2, Duration::ZERO, record).map(Arc::new) else { return };
    for (config, is_visible) in [(Config::new(), false), (Config::new().encryption(false), true)] {
        let results = job_on_hosts(&hosts, config, vec![0, 1], |comm| {
            comm.allreduce(NAME, &mut VALUES[0].to_vec()[..], ReduceOp::Max)?;
            comm.allreduce(NAME, &mut VALUES[1].repeat(20_000)[..], ReduceOp::Max)
        });
        assert_eq!(results, [Ok(()), Ok(())]);
        let capture = std::mem::take(&mut *capture.lock().unwrap());
        assert!(capture.len() > 2 * 320_000);
        let has = |text: &[u8]| capture.windows(text.len()).any(|window| window == text);
        assert_eq!([NAME.as_bytes(), VALUES[0], VALUES[1]].map(has), [is_visible; 3]);
        assert!(!has(b"RINGFUSE_"), "the rendezvous is always encrypted");
    }
}

#[test]
fn ranks_must_agree_on_encryption() {
    let Some(hosts) = Hosts::new(2) else { return };
    support::within_deadline(move || {
        let config = Config::new().size(2).coordinator("10.77.0.1:29500").secret(support::SECRET);
        let start = |rank| config.clone().rank(rank).encryption(rank == 0).init().unwrap_err();
        std::thread::scope(|scope| {
            for rank in 0..2 {
                let (hosts, start) = (&hosts, &start);
                scope.spawn(move || {
                    let error = hosts.on(rank, || start(rank));
                    assert_mentions(error, &["RINGFUSE_ENCRYPTION", "off on rank 1"]);
                });
            }
        });
    });
}

/// The jobs are short, so that many faults hit a rendezvous, a link's first use or the end of a job.
#[test]
fn flipped_bits_resets_and_outages_give_no_wrong_number_and_lose_no_job() {
    const NETWORKS: usize = 10;
    let faults = Faults { flips: 1000 / NETWORKS, resets: 200 / NETWORKS, outages: 50 / NETWORKS };
    let first_seed = fastrand::u64(..1 << 32);
    let run = |index: usize| {
        let seed = first_seed + index as u64;
        // With this delay, a link has several connections.
        let delay = Duration::from_millis(if index.is_multiple_of(4) { 5 } else { 0 });
        let Some(network) = FaultyHosts::new(3, delay, faults, seed) else { return };
        let config = Config::new().encryption(index > 1);
        while !network.have_all_happened() {
            let placement = [&[0, 1][..], &[0, 1, 2], &[0, 1, 1, 2]][index % 3].to_vec();
            let body = |comm| (0..3).try_for_each(|step| exchange(&comm, step)).and(comm.close());
            for result in job_on_hosts(&network.hosts, config.clone(), placement, body) {
                result.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            }
        }
    };
    std::thread::scope(|scope| {
        (0..NETWORKS).for_each(|index| drop(scope.spawn(move || run(index))))
    });
}

/// The kernel would next repeat its packets after 6.2 s, which is beyond the timeout.
#[test]
fn an_outage_that_is_just_shorter_than_the_peer_timeout_is_survived() {
    let timeout = Duration::from_secs(4);
    let run = |steps_before: u32| {
        let Some(hosts) = Hosts::new(3).filter(Hosts::can_be_cut).map(Arc::new) else { return };
        let (network, ready) = (hosts.clone(), Barrier::new(3));
        let config = Config::new().peer_timeout(timeout);
        let results = job_on_hosts(&hosts, config, vec![0, 1, 2], move |comm| {
            (0..steps_before % 2).try_for_each(|step| exchange(&comm, step))?;
            std::thread::scope(|scope| {
                if ready.wait().is_leader() {
                    // Without rank 0, only a data link is cut.
                    network.cut(1, if steps_before < 2 { &[0, 2] } else { &[2] });
                    scope.spawn(|| {
                        std::thread::sleep(timeout * 9 / 10);
                        network.heal();
                    });
                }
                ready.wait();
                exchange(&comm, 1)
            })
        });
        assert_eq!(results, [Ok(()), Ok(()), Ok(())]);
    };
    std::thread::scope(|scope| (0..4).for_each(|case| drop(scope.spawn(move || run(case)))));
}

#[test]
fn a_link_that_stays_down_is_not_reported_as_a_crash() {
    let is_down = Arc::new(AtomicBool::new(false));
    let seen = is_down.clone();
    let Some(hosts) = Hosts::on_wire(2, Duration::ZERO, move |_| !seen.load(Relaxed)).map(Arc::new)
    else {
        return;
    };
    let config = Config::new().peer_timeout(Duration::from_secs(2));
    let results = job_on_hosts(&hosts, config, vec![0, 1], move |comm| {
        (0..).try_for_each(|step| {
            is_down.fetch_or(step == 2, Relaxed);
            exchange(&comm, step)
        })
    });
    for (rank, error) in results.into_iter().map(Result::unwrap_err).enumerate() {
        assert_eq!(error.kind(), ErrorKind::PeerLost);
        assert!(error.to_string().starts_with(&format!("rank {} (", 1 - rank)), "{error}");
        assert_mentions(error, &[&format!("has been unreachable from rank {rank} (")]);
    }
}

/// The root has nothing left to wait for, but its last bytes are lost on their first way.
#[test]
fn a_rank_stays_until_its_last_data_has_arrived() {
    let mut flips = 0;
    let damage = move |packet: &mut Packet| {
        if packet.payload().len() > 5000 && flips < 5 {
            packet.flip(8 * 4000);
            flips += 1;
        }
        true
    };
    let Some(hosts) = Hosts::on_wire(3, Duration::ZERO, damage).map(Arc::new) else { return };
    let results = job_on_hosts(&hosts, Config::new(), vec![0, 1, 2], |comm| {
        let mut values = vec![comm.rank() as u8; 20_000];
        comm.broadcast("last", &mut values[..], 2)?;
        comm.close().map(|()| values == [2; 20_000])
    });
    assert_eq!(results, [Ok(true), Ok(true), Ok(true)]);
}

/// The sender has nothing to wait for, and the receiver does not dial.
#[test]
fn a_send_whose_link_is_refused_fails_the_job() {
    let Some(hosts) = Hosts::new(3).filter(Hosts::can_be_cut).map(Arc::new) else { return };
    hosts.reject(1, 2);
    let results = job_on_hosts(&hosts, Config::new(), vec![0, 1, 2], |comm| {
        match comm.rank() {
            1 => _ = comm.receive(&mut vec![0_u8; 100_000][..], 2, 0)?,
            2 => comm.send(&vec![0_u8; 100_000][..], 1, 0)?,
            _ => {}
        }
        comm.close()
    });
    for error in results.into_iter().map(Result::unwrap_err) {
        assert_mentions(error, &["rank 1 (", "a firewall refuses rank 2 (", "10.77.0.2:"]);
    }
}

#[test]
fn a_long_link_spreads_its_data_over_several_connections() {
    let connections = Arc::new(Mutex::new(HashSet::new()));
    let seen = connections.clone();
    let note = move |packet: &mut Packet| {
        if packet.hosts() == [1, 0] && packet.payload().len() > 5000 {
            seen.lock().unwrap().insert(packet.ports());
        }
        true
    };
    let Some(hosts) = Hosts::on_wire(2, Duration::from_millis(10), note).map(Arc::new) else {
        return;
    };
    let results = job_on_hosts(&hosts, Config::new(), vec![0, 1], move |comm| {
        let mut is_spread = [0];
        while is_spread == [0] {
            exchange(&comm, 0)?;
            is_spread[0] = u8::from(connections.lock().unwrap().len() >= 3);
            comm.allreduce("spread", &mut is_spread, ReduceOp::Max)?;
        }
        Ok(())
    });
    assert_eq!(results, [Ok(()), Ok(())]);
}

/// Both ends dial at the same moment, and each gets the other's connection before its own.
#[test]
fn a_long_link_whose_ends_are_reset_together_comes_back() {
    let is_armed = Arc::new(AtomicBool::new(false));
    let armed = is_armed.clone();
    let reset = move |packet: &mut Packet| {
        if !packet.payload().is_empty() && armed.swap(false, Relaxed) {
            packet.reset_both_ends();
        }
        true
    };
    let Some(hosts) = Hosts::on_wire(2, Duration::from_millis(40), reset).map(Arc::new) else {
        return;
    };
    let config = Config::new().peer_timeout(Duration::from_secs(4));
    let results = job_on_hosts(&hosts, config, vec![0, 1], move |comm| {
        for _ in 0..3 {
            comm.barrier()?;
            is_armed.fetch_or(comm.rank() == 1, Relaxed);
            comm.barrier()?;
        }
        Ok(())
    });
    assert_eq!(results, [Ok(()), Ok(())]);
}
