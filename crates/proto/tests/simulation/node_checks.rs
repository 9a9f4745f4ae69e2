//! What must hold for any messages that decode. The fuzzer and a seeded test both call this.
//!
//! A random job uses every kind of message, and some of its messages are damaged or replayed on their way.
//! No node may panic, and each decision that a node hands to its engine must be well formed.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ringfuse_proto::{
    CommCommand, CommEvent, DType, Decision, Descriptor, Envelope, Failure, Key, Kind, LeaveCause,
    Message, Name, NoRoom, Overdue, Policy, Purpose, Rank, RankSet, ReduceOp, SetId, Signature,
    TensorMeta, Trace,
};

use crate::cluster::{Cluster, POLICY, State};

/// Runs the job of this seed, and returns why its members have failed. With a `damage` seed, some
/// messages are changed.
pub fn job(seed: u64, damage: Option<u64>) -> Vec<Failure> {
    let rng = &mut Rng::with_seed(seed);
    let members: Vec<_> =
        (0..rng.usize(2..=5)).map(|_| (rng.usize(..3), rng.usize(1..=2))).collect();
    let [stall_warning, stall_timeout] = [2, 9].map(Duration::from_secs);
    let policy = Policy { stall_warning, stall_timeout, ..POLICY };
    let mut cluster = Cluster::new(&members, policy, 1 << 20, seed);
    cluster.tamper = damage.map(|seed| Box::new(tamper(Rng::with_seed(seed))) as _);

    let size = cluster.layout.size();
    let all = RankSet::range(0..size);
    let creation = Descriptor::control(SetId::WORLD, Name::Set(all.clone()));
    all.iter().for_each(|rank| cluster.submit(rank, &creation, &[]));
    cluster.settle();
    let mut active = all;
    for _ in 0..25 {
        // All ranks draw the same action, and a few leave it out.
        let action = rng.fork();
        for rank in active.clone().iter() {
            if rng.u8(..12) > 0 && cluster.states[cluster.layout.member_of(rank)] == State::Running
            {
                act(&mut cluster, rank, &mut action.clone());
            }
            if rng.u8(..100) == 0 {
                cluster.end_bursts(rank);
                cluster.planners.retain(|(owner, _), _| *owner != rank);
                let node = &mut cluster.nodes[cluster.layout.member_of(rank)];
                node.leave(rank, SetId::WORLD, LeaveCause::Error("a".into()), cluster.now);
                active = active.difference(&RankSet::single(rank));
            }
            (0..rng.usize(..8)).for_each(|_| cluster.step());
        }
        cluster.pass(u64::from(rng.u8(..5) == 0));
    }
    let failure = |state| if let State::Ended(Err(cause)) = state { Some(cause) } else { None };
    cluster.states.into_iter().filter_map(failure).collect()
}

/// Damage often ends a job. So each job has it in one sort of message, or the first sorts would get it all.
fn tamper(mut rng: Rng) -> impl FnMut(Message) -> Message {
    let (target, mut earlier) = (rng.u8(..8), Vec::new());
    move |message| {
        let (sort, rarity) = match &message {
            Message::Heartbeat => return message,
            Message::Request(request) if !request.earlier.is_empty() => (0, 4),
            Message::Request(request) if !request.args.is_empty() => (1, 8),
            Message::Request(_) => (2, 20),
            Message::Decision(Decision::Run(_)) => (3, 4),
            Message::Decision(_) => (4, 8),
            Message::Query(_) | Message::Answer(..) => (5, 4),
            Message::Vote(_) | Message::Verdict(_) => (6, 2),
            _ => (7, 4),
        };
        earlier.push(message.clone());
        if sort != target || rng.u8(..rarity) > 0 {
            message
        } else if rng.u8(..8) == 0 {
            earlier[rng.usize(..earlier.len())].clone()
        } else {
            damage::message(message, &mut rng)
        }
    }
}

fn act(cluster: &mut Cluster, rank: Rank, rng: &mut Rng) {
    let (size, now) = (cluster.layout.size(), cluster.now);
    let member = cluster.layout.member_of(rank);
    let (set, root, on_device) = (SetId(rng.u64(..2)), rng.usize(..size), rng.u8(..4) == 0);
    let call = |name, kind| {
        let tensors = [TensorMeta::new(DType::F32, &[2])].into();
        let signature = Signature::Tensors { kind, tensors, on_device };
        Arc::new(Descriptor { key: Key { set, name }, signature })
    };
    let named = |name: &str, kind| call(Name::Tensor(Arc::<str>::from(name).into()), kind);
    let (options, to) = (ReduceOp::Sum.into(), (rank + root) % size);
    let send =
        call(Name::Send(Envelope { to, tag: 0, from: Some(rank) }), Kind::Send { to, tag: 0 });
    let sum = call(Name::Unnamed, Kind::Allreduce(options));
    match rng.u8(..16) {
        0 => cluster.submit(rank, &sum, &[]),
        1 => cluster.submit(rank, &named("a", Kind::Reducescatter(options)), &[]),
        2 => cluster.submit(rank, &named("b", Kind::Broadcast { root }), &[]),
        3 => cluster.submit(rank, &named("c", Kind::Gather { root }), &[rank]),
        4 => cluster.submit(rank, &named("d", Kind::Alltoall), &vec![rank % 2; size]),
        5 | 6 => {
            let from = rng.bool().then_some((rank + size - root) % size);
            let name = Name::Receive(Envelope { to: rank, tag: 0, from });
            cluster.submit(rank, &send, &[]);
            cluster.submit(rank, &call(name, Kind::Receive { from, tag: 0 }), &[]);
        }
        7 => cluster.submit(rank, &Descriptor::control(set, Name::Barrier), &[]),
        8 if rank <= root => cluster.submit(rank, &Descriptor::control(set, Name::Join), &[]),
        8 => cluster.submit(rank, &Descriptor::control(set, Name::Recall), &[]),
        9..12 => {
            for _ in 0..3 {
                let calls = ["e", "f"].map(|name| named(name, Kind::Allreduce(options)));
                calls.iter().for_each(|call| cluster.submit_async(rank, call));
                cluster.end_bursts(rank);
            }
        }
        12 => {
            let (key, node) = (send.key.clone(), &mut cluster.nodes[member]);
            node.blocked(rank, now);
            node.awaits(rank, key.clone(), now);
            node.report_no_room(NoRoom { rank, key, position: 0, queued: 1 }.into());
        }
        13 => {
            let (key, title, timeout) = (sum.key.clone(), sum.title(), Duration::from_secs(1));
            let overdue = Overdue { rank, key, title, timeout, is_stuck: false };
            cluster.nodes[member].report_overdue(overdue.into(), now);
        }
        14 => {
            let node = &mut cluster.nodes[member];
            node.ask(RankSet::single(root), Purpose::Status { wants_stacks: false });
            node.record(rng.bool());
            let (bytes, operations) = (None, Vec::new());
            let [decided, started, ended] = [1, 2, 3];
            node.trace(Trace {
                rank,
                bytes,
                is_planned: false,
                decided,
                started,
                ended,
                operations,
            });
        }
        _ => {
            for decision in &cluster.decided[rank] {
                if let Decision::NcclComm(comm, CommCommand::Create(_)) = decision {
                    let event = CommEvent::BatchDone { batch: 1, ranks: RankSet::single(rank) };
                    cluster.nodes[member].report_comm_event(comm.clone(), event);
                }
            }
        }
    }
}
