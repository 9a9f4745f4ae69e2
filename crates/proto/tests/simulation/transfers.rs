//! Sends and receives: how they match under random schedules, and how long they may wait.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;
use ringfuse_proto::{
    Decision, Descriptor, Envelope, ErrorKind, Key, Kind, LeaveCause, Name, NoRoom, Outcome, Rank,
    SetId,
};

use super::cluster::{Cluster, POLICY, State};
use super::{sum, tensor};

fn transfer(kind: Kind, name: Name) -> Arc<Descriptor> {
    let signature = tensor(SetId::WORLD, "", kind, &[1]).signature.clone();
    Arc::new(Descriptor { key: Key { set: SetId::WORLD, name }, signature })
}

pub fn send(from: Rank, to: Rank, tag: u64) -> Arc<Descriptor> {
    transfer(Kind::Send { to, tag }, Name::Send(Envelope { to, tag, from: Some(from) }))
}

pub fn receive(from: Option<Rank>, to: Rank, tag: u64) -> Arc<Descriptor> {
    transfer(Kind::Receive { from, tag }, Name::Receive(Envelope { to, tag, from }))
}

/// What became of a rank's requests, which are known by their places in its script.
#[derive(Default)]
struct Answers {
    /// For each peer, the sends in the order in which their data moves.
    sent: BTreeMap<Rank, Vec<usize>>,
    received: BTreeMap<Rank, Vec<usize>>,
    failed: Vec<usize>,
    unanswered: usize,
}

/// Applies the decisions as an engine does: each answers the oldest request of its key.
fn answers(rank: Rank, script: &[Arc<Descriptor>], decisions: &[Decision]) -> Answers {
    let mut open = HashMap::<Key, VecDeque<usize>>::new();
    for (place, descriptor) in script.iter().enumerate() {
        open.entry(descriptor.key.clone()).or_default().push_back(place);
    }
    let mut take = |key: &Key| open.get_mut(key).unwrap().pop_front().unwrap();
    let mut answers = Answers::default();
    for decision in decisions {
        match decision {
            Decision::Control { outcome: Outcome::SendQueued, .. } => {}
            Decision::Control { descriptor, outcome: Outcome::Failed(why), .. } => {
                assert!(matches!(why.kind, ErrorKind::PeerExited | ErrorKind::Joined), "{why:?}");
                answers.failed.push(take(&descriptor.key));
            }
            Decision::Control { descriptor, .. } => drop(take(&descriptor.key)),
            Decision::Run(batch) => {
                for item in &batch.items {
                    let place = take(&item.key_for(rank));
                    let moved = match script[place].key.name {
                        Name::Send(_) => &mut answers.sent,
                        Name::Receive(_) => &mut answers.received,
                        _ => continue,
                    };
                    moved.entry(batch.peer_of(rank)).or_default().push(place);
                }
            }
            Decision::NcclComm(..) => unreachable!("no tensor is on a device"),
        }
    }
    Answers { unanswered: open.values().map(VecDeque::len).sum(), ..answers }
}

#[test]
fn every_schedule_matches_transfers_in_order_and_leaves_none_that_could_match() {
    let mut matched = 0;
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let members: Vec<_> =
            (0..rng.usize(2..=4)).map(|_| (rng.usize(..3), rng.usize(1..=2))).collect();
        let mut cluster = Cluster::new(&members, POLICY, [1, 1 << 20][rng.usize(..2)], seed);
        let size = cluster.layout.size();
        let mut script = |rank| {
            let mut request = |_| {
                let (peer, tag) = (rng.usize(..size), rng.u64(..2));
                match rng.usize(..7) {
                    0..3 => send(rank, peer, tag),
                    3 | 4 => receive(Some(peer), rank, tag),
                    5 => receive(None, rank, tag),
                    _ => sum("x", 1),
                }
            };
            let mut script: Vec<_> = (0..20).map(&mut request).collect();
            script.extend(rng.bool().then(|| Descriptor::control(SetId::WORLD, Name::Join)));
            script
        };
        let scripts: Vec<_> = (0..size).map(&mut script).collect();
        let mut places = vec![0; size];
        while (0..size).any(|rank| places[rank] <= scripts[rank].len()) {
            let rank = rng.usize(..size);
            match scripts[rank].get(places[rank]) {
                Some(descriptor) => cluster.submit(rank, descriptor, &[]),
                None if places[rank] > scripts[rank].len() => {}
                None => cluster.nodes[cluster.layout.member_of(rank)].leave(
                    rank,
                    SetId::WORLD,
                    LeaveCause::Close,
                    cluster.now,
                ),
            }
            places[rank] += 1;
            (0..rng.usize(..8)).for_each(|_| cluster.step());
        }
        cluster.settle();

        let all: Vec<_> =
            (0..size).map(|it| answers(it, &scripts[it], &cluster.decided[it])).collect();
        assert!(all.iter().all(|answers| answers.unanswered == 0), "seed {seed}");
        let envelope = |rank: Rank, place: usize| match scripts[rank][place].key.name {
            Name::Send(envelope) | Name::Receive(envelope) => Some(envelope),
            _ => None,
        };
        for (from, to) in (0..size).flat_map(|from| (0..size).map(move |to| (from, to))) {
            let [sends, receives] = [all[from].sent.get(&to), all[to].received.get(&from)]
                .map(|places| places.cloned().unwrap_or_default());
            assert_eq!(sends.len(), receives.len(), "seed {seed}");
            matched += sends.len();
            for tag in 0..2 {
                let sent = Envelope { to, tag, from: Some(from) };
                let fits = |&place: &usize| {
                    envelope(to, place)
                        .is_some_and(|it| [sent, Envelope { from: None, ..sent }].contains(&it))
                };
                let is_sent = |&place: &usize| envelope(from, place) == Some(sent);
                let pairs = sends.iter().zip(&receives).filter(|(send, _)| is_sent(send));
                assert!(pairs.clone().all(|(_, receive)| fits(receive)), "seed {seed}");
                assert!(pairs.map(|(_, receive)| receive).is_sorted(), "seed {seed}");
                let is_missed =
                    all[from].failed.iter().any(is_sent) && all[to].failed.iter().any(fits);
                assert!(from == to || !is_missed, "seed {seed}");
            }
        }
    }
    assert!(matched > 4000, "{matched}");
}

#[test]
fn transfers_in_both_directions_share_a_batch_and_no_other_rank_hears_of_them() {
    let mut cluster = Cluster::of(4);
    [receive(Some(3), 2, 0), send(2, 3, 0)].iter().for_each(|it| cluster.submit(2, it, &[]));
    cluster.settle();
    [send(3, 2, 0), receive(None, 3, 0)].iter().for_each(|it| cluster.submit(3, it, &[]));
    cluster.settle();
    assert!(matches!(&cluster.decided[3][..], [Decision::Run(batch)] if batch.items.len() == 2));
    assert!(cluster.decided[..2].iter().all(Vec::is_empty));
}

#[test]
fn a_transfer_that_nobody_awaits_is_no_stall_but_is_reported_when_all_ranks_wait() {
    let mut cluster = Cluster::of(2);
    cluster.submit(0, &receive(Some(1), 0, 7), &[]);
    cluster.submit(1, &send(1, 0, 8), &[]);
    cluster.pass(POLICY.stall_timeout.as_secs() + 10);
    assert!(cluster.warnings.is_empty() && cluster.states == [State::Running, State::Running]);

    (0..2).for_each(|rank| cluster.nodes[rank].blocked(rank, cluster.now));
    cluster.settle();
    cluster.nodes[0].handle_tick(cluster.now);
    cluster.settle();
    cluster.nodes[0].leave(0, SetId::WORLD, LeaveCause::Close, cluster.now);
    cluster.settle();
    let [deadlock, loss] = &cluster.warnings[..] else { panic!("{:?}", cluster.warnings) };
    for phrase in [
        "rank 0 has waited 1810.0 s for rank 1 (node-0, pid 101) to submit a send with tag 7",
        "Rank 1 has waited 1810.0 s for rank 0 (node-0, pid 100) to submit a receive with tag 8",
    ] {
        assert!(deadlock.contains(phrase), "{deadlock}");
    }
    assert_eq!(
        loss,
        "rank 0 (node-0, pid 100) has exited with no receive for: send from rank 1 to rank 0 with tag 8"
    );
}

#[test]
fn a_send_with_no_room_is_refused_only_if_nothing_but_the_end_of_a_join_could_make_room() {
    let mut cluster = Cluster::of(4);
    let is_refused = |cluster: &mut Cluster, queued| {
        cluster.settle();
        let key = send(3, 1, 0).key.clone();
        cluster.nodes[3].report_no_room(NoRoom { rank: 3, key, position: 0, queued }.into());
        cluster.settle();
        let last = cluster.decided[3].last();
        matches!(last, Some(Decision::Control { outcome: Outcome::SendRefused { .. }, .. }))
    };
    [send(3, 2, 0), send(3, 1, 0)].iter().for_each(|it| cluster.submit(3, it, &[]));
    cluster.submit(1, &Descriptor::control(SetId::WORLD, Name::Join), &[]);
    assert!(!is_refused(&mut cluster, 2), "rank 2 may yet receive");
    cluster.submit(2, &receive(Some(3), 2, 0), &[]);
    assert!(!is_refused(&mut cluster, 2), "rank 3 has not heard of that receive");
    assert!(is_refused(&mut cluster, 1));
}
