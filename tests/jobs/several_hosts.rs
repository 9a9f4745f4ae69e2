//! Collectives on several hosts: their results, and how many bytes they send between the hosts.

use std::sync::Arc;

use ringfuse::{Config, ReduceOp, Result};
use support::hosts::Hosts;

use crate::job_on_hosts;
use crate::results::{
    assert_reproducible, extreme_half_averages, large_mixed_tensors, order_dependent_sums,
};

/// Each list gives the host of each rank.
const PLACEMENTS: [&[usize]; 3] = [&[0, 1, 0], &[0, 0, 1, 1, 1, 2, 2], &[2, 1, 0, 3, 1]];

#[test]
fn large_and_extreme_tensors_are_right_on_uneven_hosts() {
    let Some(hosts) = Hosts::new(4).map(Arc::new) else { return };
    for placement in PLACEMENTS {
        let results = job_on_hosts(&hosts, Config::new(), placement.into(), |comm| {
            extreme_half_averages(&comm).and_then(|()| large_mixed_tensors(&comm))
        });
        results.into_iter().for_each(Result::unwrap);
    }
}

#[test]
fn bits_do_not_depend_on_timing_or_fusion() {
    let Some(hosts) = Hosts::new(4).map(Arc::new) else { return };
    for placement in PLACEMENTS {
        assert_reproducible(8, |config, run| {
            let sums = job_on_hosts(&hosts, config, placement.into(), move |comm| {
                order_dependent_sums(&comm, run)
            });
            sums.into_iter().map(Result::unwrap).collect()
        });
    }
}

#[test]
fn each_host_sends_at_most_5_percent_more_than_a_ring_of_hosts_needs() {
    const BYTES: usize = 16 << 20;
    // In a ring of 4 hosts, each host sends 3/4 of the bytes once to gather, and twice to
    // allreduce.
    for (is_gather, least) in [(false, 1.5), (true, 0.75)] {
        let Some(hosts) = Hosts::new(4).map(Arc::new) else { return };
        let placement = vec![0, 0, 1, 1, 2, 2, 3, 3];
        let results = job_on_hosts(&hosts, Config::new(), placement, move |comm| match is_gather {
            true => comm.allgather("x", &vec![1_u8; BYTES / 8]).map(drop),
            false => comm.allreduce("x", &mut vec![1_u8; BYTES], ReduceOp::Sum),
        });
        results.into_iter().for_each(Result::unwrap);
        for host in 0..4 {
            let ratio = hosts.bytes_sent(host) as f64 / (least * BYTES as f64);
            assert!((1.0..1.05).contains(&ratio), "host {host} sent {ratio} times the least");
        }
    }
}

/// With TCP forced, each rank is the leader of a host of its own. The control tree needs two levels
/// for 40 leaders.
#[test]
fn leaders_relay_for_other_leaders() {
    crate::job(Config::new().transport(ringfuse::Transport::Tcp), 40, |comm| {
        for step in 0..comm.rank() % 3 + 1 {
            let active = (0..40).filter(|rank| rank % 3 >= step).count() as u32;
            assert_eq!(comm.allreduce_async("x", [1_u32], ReduceOp::Sum).wait()?, [active]);
        }
        comm.join()?;
        assert!(comm.allgather("x", &[comm.rank() as u8])?.into_inner().into_iter().eq(0..40));
        Ok(())
    });
}

#[test]
fn an_invitation_leads_the_other_hosts_to_rank_0() {
    let Some(hosts) = Hosts::new(2) else { return };
    let invitation = hosts.on(0, || Config::new().invite()).unwrap();
    let config =
        Config::new().size(3).coordinator(invitation.coordinator()).secret(invitation.secret());
    let rank = move |rank: usize| {
        hosts.enter(rank % 2);
        let comm = config.clone().rank(rank).start_timeout(support::DEADLINE).init().unwrap();
        assert_eq!([0, 1, 2, 3].map(|rank| comm.host_of(rank)), [Some(0), Some(1), Some(0), None]);
    };
    support::within_deadline(move || {
        let rank = &rank;
        std::thread::scope(|scope| (0..3).for_each(|index| drop(scope.spawn(move || rank(index)))));
    });
}
