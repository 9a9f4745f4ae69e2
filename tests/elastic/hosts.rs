//! Elastic jobs on several hosts, which are network namespaces. A process cannot prove the death of
//! a process on another host: it only notices that the other has gone silent.

use std::time::Duration;

use rustix::process::Signal;
use support::assert_mentions;
use support::faults::{Faults, FaultyHosts};
use support::hosts::Hosts;
use support::program::rank_program;

use crate::training_job::{Job, step_in, train};

#[test]
fn neither_half_of_a_partition_goes_on() {
    let program = rank_program(|| train());
    let Some(hosts) = Hosts::new(2).filter(Hosts::can_be_cut) else { return };
    let job = Job::new(&program, 4, 1).on(&hosts, &[0, 0, 1, 1]);
    let job = job.set("RINGFUSE_PEER_TIMEOUT", "2s").set("RINGFUSE_START_TIMEOUT", "6s");
    let mut ranks = job.start_all();
    hosts.cut(0, &[1]);
    for rank in &mut ranks {
        assert_mentions(rank.expect("error: "), &["has 2 ranks and needs 3, a majority of the 4"]);
        assert_eq!(rank.output().matches("goes on from").count(), 1);
    }
}

#[test]
fn the_majority_goes_on_without_the_coordinator_which_learns_so_when_the_network_heals() {
    let program = rank_program(|| train());
    let Some(hosts) = Hosts::new(3).filter(Hosts::can_be_cut) else { return };
    let job = Job::new(&program, 4, 1).on(&hosts, &[0, 1, 1, 2]).set("RINGFUSE_PEER_TIMEOUT", "2s");
    let mut ranks = job.start_all();
    hosts.cut(0, &[1, 2]);
    ranks[1].expect("rank 0 of 3 goes on");
    hosts.heal();
    assert_mentions(ranks[0].expect("error: "), &["has gone on without this process"]);
    job.finish(&mut ranks[1..]);
}

#[test]
fn a_restarted_coordinator_finds_the_job_at_another_address_and_a_wrong_secret_is_refused() {
    let program = rank_program(|| train());
    let Some(hosts) = Hosts::new(3) else { return };
    let mut job = Job::new(&program, 3, 2).on(&hosts, &[0, 1, 2]);
    let mut ranks = job.start_all();
    let committed = step_in(&ranks[1].expect("committed step"));
    ranks[0].signal(Signal::KILL);
    ranks[1].expect("rank 0 of 2 goes on");
    ranks[0] = job.start(0);
    assert!(step_in(&ranks[0].expect("rank 0 of 3 goes on")) >= committed);
    job = job.set("RINGFUSE_SECRET", "another job's secret");
    assert_mentions(job.start(1).expect("error: "), &["RINGFUSE_SECRET"]);
    job.finish(&mut ranks);
}

#[test]
fn a_restarted_founder_that_cannot_reach_the_newcomer_starts_no_second_job() {
    let program = rank_program(|| train());
    let Some(hosts) = Hosts::new(2).filter(Hosts::can_be_cut) else { return };
    let mut job = Job::new(&program, 1, 1).on(&hosts, &[0, 1, 1]);
    let mut ranks = job.start_all();
    for rank in [1, 2] {
        ranks.push(job.start(rank));
        ranks[rank].expect("goes on from step");
    }
    ranks[0].signal(Signal::KILL);
    ranks[2].expect("rank 1 of 2 goes on");
    hosts.cut(0, &[1]);
    job = job.set("RINGFUSE_START_TIMEOUT", "5s");
    assert_mentions(job.start(0).expect("error: "), &["no new job can start", "10.77.0.2:29500"]);
    job.finish(&mut ranks[1..]);
}

#[test]
fn newcomers_carry_a_job_on_alone_only_if_one_of_them_gets_a_seed_address() {
    let program = rank_program(|| train());
    for host in [0, 1] {
        let Some(hosts) = Hosts::new(2) else { return };
        let job = Job::new(&program, 1, 1).on(&hosts, &[0, host, host]);
        let mut job = job.set("RINGFUSE_COORDINATOR", "10.77.0.1:29500");
        let mut ranks = job.start_all();
        if host == 1 {
            job = job.set("RINGFUSE_START_TIMEOUT", "6s");
        }
        for rank in [1, 2] {
            ranks.push(job.start(rank));
            ranks[rank].expect("goes on from step");
        }
        ranks[0].signal(Signal::KILL);
        if host == 0 {
            ranks[2].expect("rank 1 of 2 goes on");
            job.finish(&mut ranks[1..]);
        } else {
            assert_mentions(ranks[1].expect("error: "), &["has lost all of its initial ranks"]);
        }
    }
}

/// The faults hit the founding of the job, the admission of a newcomer and the vote after a death.
#[test]
fn faults_of_the_network_cost_no_member_and_do_not_hide_a_death() {
    let program = rank_program(|| train());
    let faults = Faults { flips: 300, resets: 60, outages: 4 };
    let Some(network) = FaultyHosts::new(3, Duration::ZERO, faults, fastrand::u64(..)) else {
        return;
    };
    let job = Job::new(&program, 3, 2).on(&network.hosts, &[0, 1, 2]);
    let mut ranks = job.start_all();
    let mut restarts = 0;
    while !network.have_all_happened() {
        ranks[2].signal(Signal::KILL);
        ranks[2] = job.start(2);
        ranks[2].expect("rank 2 of 3 goes on");
        ranks[1].expect("rank 1 of 3 goes on");
        restarts += 1;
    }
    job.finish(&mut ranks);
    assert_eq!(ranks[0].output().matches("of 3 goes on").count(), 1 + restarts);
}
