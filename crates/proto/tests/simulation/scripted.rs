//! Behaviour that depends on time, or on what is ready together.

use ringfuse_proto::{
    CommEvent, Decision, Descriptor, Kind, LeaveCause, Name, RankSet, SetId, Signature,
};

use super::cluster::{Cluster, POLICY, State};
use super::{sum, tensor};

/// The names in each batch that rank 0 has been given.
fn batches(cluster: &Cluster) -> Vec<String> {
    batches_of(cluster, 0)
}

pub fn batches_of(cluster: &Cluster, rank: usize) -> Vec<String> {
    let name =
        |name: &Name| if let Name::Tensor(name) = name { name.to_string() } else { unreachable!() };
    let names = |decision: &Decision| match decision {
        Decision::Run(batch) => {
            batch.items.iter().map(|item| name(&item.descriptor.key.name)).collect()
        }
        Decision::Control { descriptor, .. } => descriptor.to_string(),
        Decision::NcclComm(nccl_comm, command) => format!("{command:?} {}", nccl_comm.ranks),
    };
    cluster.decided[rank].iter().map(names).collect()
}

#[test]
fn what_is_ready_together_fuses_up_to_the_threshold() {
    let mut cluster = Cluster::of(1);
    for (name, bytes) in [("a", 400), ("b", 600), ("c", 1), ("d", 5000), ("e", 1), ("f", 0)] {
        cluster.submit(0, &sum(name, bytes), &[]);
    }
    cluster.settle();
    assert_eq!(batches(&cluster), ["ab", "c", "d", "ef"]);
}

#[test]
fn interleaved_kinds_fuse_but_nothing_overtakes_its_own_name_or_a_barrier() {
    let mut cluster = Cluster::of(1);
    let spread = |name| tensor(SetId::WORLD, name, Kind::Broadcast { root: 0 }, &[1]);
    let barrier = Descriptor::control(SetId::WORLD, Name::Barrier);
    for descriptor in
        [sum("a", 1), spread("b"), sum("c", 1), spread("d"), sum("d", 1), barrier, sum("e", 1)]
    {
        cluster.submit(0, &descriptor, &[]);
    }
    cluster.settle();
    assert_eq!(batches(&cluster), ["ac", "bd", "d", "barrier", "e"]);
}

#[test]
fn batches_fill_up_while_the_coordinator_is_busy() {
    let mut cluster = Cluster::of(1);
    for (name, backlog) in [("a", 1), ("b", 2), ("c", 2), ("d", 1)] {
        cluster.submit(0, &sum(name, 1), &[]);
        cluster.run(0, backlog);
    }
    assert_eq!(batches(&cluster), ["a", "bcd"]);
}

#[test]
fn a_host_sends_one_request_for_all_its_ranks_and_the_last_is_named() {
    // 70 hosts of 3 ranks, so that the leaders have two levels.
    let members: Vec<_> = (0..210).map(|member| (member / 3, 1)).collect();
    let mut cluster = Cluster::new(&members, POLICY, 1 << 20, 0);
    for (step, late) in [200, 4, 0, 101].into_iter().enumerate() {
        let before = cluster.requests_to_coordinator;
        for rank in (0..210).filter(|&rank| rank != late).chain([late]) {
            cluster.submit(rank, &sum("x", 1), &[]);
            if rank % 50 == 0 || rank >= 208 {
                cluster.settle();
            }
        }
        cluster.settle();
        assert_eq!(cluster.requests_to_coordinator - before, 2 + 32);
        for decided in &cluster.decided {
            assert!(
                matches!(&decided[step..], [Decision::Run(batch)] if batch.items[0].last == late)
            );
        }
    }
}

#[test]
fn a_name_is_sent_once() {
    let mut cluster = Cluster::of(2);
    let descriptor = sum(&"a long name ".repeat(50), 1);
    let [first, second] = [(); 2].map(|()| {
        (0..2).for_each(|rank| cluster.submit(rank, &descriptor, &[]));
        cluster.settle();
        std::mem::take(&mut cluster.bytes_sent)
    });
    assert!(first > 1200 && second <= 32, "{first} and {second} bytes");
}

#[test]
fn a_name_that_changes_its_operation_is_right_with_a_table_of_two() {
    let mut cluster =
        Cluster::new(&[(0, 1), (1, 1), (1, 1)], POLICY, 2 * sum("x", 1).footprint(), 0);
    let [spread, gather] = [Kind::Broadcast { root: 1 }, Kind::Allgather]
        .map(|kind| tensor(SetId::WORLD, "x", kind, &[1]));
    let steps = [
        sum("x", 1),
        sum("x", 1),
        sum("y", 1),
        sum("x", 1),
        spread,
        sum("z", 1),
        gather.clone(),
        sum("y", 1),
        gather,
    ];
    for (step, descriptor) in steps.iter().enumerate() {
        let rows = |rank| {
            if step >= 6 && step % 2 == 0 { vec![if rank == 2 { step } else { 1 }] } else { vec![] }
        };
        (0..3).for_each(|rank| cluster.submit(rank, descriptor, &rows(rank)));
        cluster.settle();
        for decided in &cluster.decided {
            let Decision::Run(batch) = &decided[step] else { panic!("step {step} failed") };
            assert_eq!(batch.items[0].descriptor, *descriptor);
            assert_eq!(batch.items[0].rows[..], (0..3).flat_map(rows).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_rank_that_submits_twice_never_counts_for_another() {
    let mut cluster = Cluster::of(2);
    (0..2).for_each(|_| cluster.submit(1, &sum("g", 1), &[]));
    cluster.settle();
    assert!(cluster.decided.iter().all(Vec::is_empty));
}

#[test]
fn an_nccl_comm_is_created_once_serves_while_ranks_join_and_is_destroyed_when_one_leaves() {
    let mut cluster = Cluster::of(3);
    let on_device = |name| {
        let mut descriptor = std::sync::Arc::into_inner(sum(name, 1)).unwrap();
        if let Signature::Tensors { on_device, .. } = &mut descriptor.signature {
            *on_device = true;
        }
        std::sync::Arc::new(descriptor)
    };
    let join = Descriptor::control(SetId::WORLD, Name::Join);
    for requests in [["a"; 3].map(on_device), [join.clone(), on_device("b"), on_device("b")]] {
        (0..3).for_each(|rank| cluster.submit(rank, &requests[rank], &[]));
        cluster.settle();
    }
    (1..3).for_each(|rank| cluster.submit(rank, &join, &[]));
    cluster.settle();
    cluster.nodes[2].leave(2, SetId::WORLD, LeaveCause::Close, cluster.now);
    cluster.settle();
    let Some(Decision::NcclComm(comm, _)) = cluster.decided[0].last().cloned() else { panic!() };
    for rank in 0..3 {
        assert_eq!(
            batches(&cluster),
            ["Create([0, 0, 0]) ranks 0-2", "a", "b", "join", "Retire ranks 0-2"]
        );
        cluster.nodes[rank]
            .report_comm_event(comm.clone(), CommEvent::Retired(RankSet::single(rank)));
        cluster.settle();
    }
    assert_eq!(batches(&cluster)[5..], ["Destroy ranks 0-2"]);
}

#[test]
fn a_link_that_closes_after_a_silence_is_reported_with_that_silence() {
    let stopped = "after 5.0 s of silence: the process has crashed, or was stopped or starved";
    for (member, seconds, ending) in [
        (1, 5, stopped),
        (2, 5, "loses large packets (check the MTU)"),
        (2, 0, "call join() on every rank after its last one"),
    ] {
        let mut cluster = Cluster::of(3);
        cluster.pass(2);
        cluster.states[member] = State::Frozen;
        cluster.pass(seconds);
        cluster.kill(member);
        cluster.settle();
        let State::Ended(Err(cause)) = &cluster.states[0] else { panic!("rank 0 has not failed") };
        assert!(cause.message.ends_with(ending), "{}", cause.message);
    }
}
