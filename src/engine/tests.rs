//! Real engines under a coordinator whose messages decode but are nonsense.
//!
//! Member 0 is only a node and its links. Ranks 1 and 2 make every kind of call on a process set of their
//! own, so their data really moves. One message to them is damaged. They may fail, but must not panic.

use std::sync::Arc;
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use fastrand::Rng;
use proto::{Backlog, Batch, Decision, Layout, LeaveCause, Message, Node, Policy, SetId};
use support::within_deadline;

use super::control_link::{ControlLink, Incoming};
use crate::api::start_engine;
use crate::bootstrap::{RendezvousConfig, connect};
use crate::config::{Config, Settings};
use crate::{Communicator, ReduceOp, Result};

/// Damage may make the ranks wait for each other. So the coordinator goes away so long after it.
const TIME_AFTER_DAMAGE: Duration = Duration::from_millis(15);
const SCENES: u64 = 12;
/// The scene whose calls repeat, so that its last batches are buckets.
const PLANNED: u64 = 9;

trait Tamper: FnMut(&Message, &Layout) -> Option<Message> {}
impl<F: FnMut(&Message, &Layout) -> Option<Message>> Tamper for F {}

/// One of the [`SCENES`]: a few calls of one kind.
fn play(scene: u64, world: &Communicator) -> Result<()> {
    let comm = world.process_set([1, 2])?;
    let (rank, sum) = (comm.rank(), ReduceOp::Sum);
    let (mut values, mut output) = ([1.0_f32; 4], [0.0_f32; 8]);
    let mut shared = comm.shared_buffer::<f32>(4)?;
    match scene {
        0 => comm.allreduce("a", &mut values, sum)?,
        1 => drop(comm.reducescatter_into("a", &values, &mut output[..2], sum)?),
        2 => drop(comm.allgather_into("a", &values[rank..], &mut output)?),
        3 => drop(comm.alltoall_into("a", &values, &mut output, Some(&[1, 3]))?),
        4 => drop(comm.gather_into("a", &values[rank..], &mut output, 1)?),
        5 => {
            comm.scatter("a", &output, &mut values, 1)?;
            comm.reduce("a", &mut values, sum, 0)?;
        }
        6 => comm.allreduce("a", &mut shared, sum)?,
        7 => {
            comm.allgather("a", &shared)?;
            comm.broadcast("a", &mut shared, 1)?;
        }
        8 => {
            for peer in [1 - rank, rank] {
                comm.send(&values, peer, 0)?;
                comm.receive(&mut values, peer, 0)?;
            }
        }
        PLANNED => {
            for _ in 0..5 {
                let calls = ["a", "b"].map(|name| comm.allreduce_async(name, values, sum));
                calls.into_iter().try_for_each(|call| call.wait().map(drop))?;
            }
        }
        10 => comm.barrier()?,
        _ => {
            if rank == 0 {
                comm.allgather("a", &values)?;
            }
            assert!(comm.join()?.last_rank() < 2);
        }
    }
    Ok(())
}

/// Coordinates until the `ranks` have ended. `tamper` sees the messages until it replaces one.
fn coordinate(
    rendezvous: RendezvousConfig,
    settings: &Settings,
    ranks: &[ScopedJoinHandle<'_, Result<()>>],
    mut tamper: impl Tamper,
) {
    let mut connections = connect(rendezvous, 1, settings).unwrap();
    connections.control.sort_by_key(|(member, _)| *member);
    let mut links: Vec<_> =
        connections.control.drain(..).map(|it| ControlLink::new(it.1)).collect();
    let &Settings { fusion_threshold, peer_timeout, stall_warning, stall_timeout, .. } = settings;
    let policy =
        Policy { fusion_threshold, peer_timeout, stall_warning, stall_timeout, is_elastic: false };
    let (mut node, now) = (Node::new(connections.layout.clone(), 0, policy), Duration::ZERO);
    node.record(true);
    node.leave(0, SetId::WORLD, LeaveCause::Close, now);
    let mut damaged_at = None;
    while !ranks.iter().all(ScopedJoinHandle::is_finished)
        && damaged_at.is_none_or(|at: Instant| at.elapsed() < TIME_AFTER_DAMAGE)
    {
        for (index, link) in links.iter_mut().enumerate() {
            link.receive(|incoming| {
                if let Incoming::Message(message) = incoming {
                    node.handle_message(index, message, now);
                }
            });
        }
        node.flush(Backlog::default());
        while let Some(transmit) = node.poll_transmit() {
            let mut message = transmit.message;
            if damaged_at.is_none()
                && let Some(damaged) = tamper(&message, &connections.layout)
            {
                message = damaged;
                damaged_at = Some(Instant::now());
            }
            links[transmit.link].enqueue(message, true);
        }
        links.iter_mut().for_each(ControlLink::flush);
        std::thread::yield_now();
    }
}

/// Returns the errors of the two ranks.
fn job(scene: u64, tamper: impl Tamper) -> Vec<String> {
    let (settings, _) = &Settings::of_process(&Config::new()).unwrap();
    let mut all = RendezvousConfig::of_threads(3, &Arc::default()).unwrap();
    let run_rank = |rendezvous| {
        let engine = start_engine(rendezvous, settings, Vec::new())?;
        let comm = Communicator::of_job(engine.clone(), engine.ranks.start);
        play(scene, &comm).and(comm.close())
    };
    std::thread::scope(|scope| {
        let ranks: Vec<_> = all.drain(1..).map(|it| scope.spawn(move || run_rank(it))).collect();
        coordinate(all.remove(0), settings, &ranks, tamper);
        ranks.into_iter().filter_map(|rank| Some(rank.join().unwrap().err()?.to_string())).collect()
    })
}

/// Damages a random message, most often a batch. The simulation covers what a node refuses by itself, so
/// this makes only messages that get past the node.
fn at_random(mut rng: Rng) -> impl Tamper {
    move |message: &Message, layout: &Layout| {
        let chance = if matches!(message, Message::Decision(Decision::Run(_))) { 2 } else { 10 };
        if rng.u8(..chance) > 0 {
            return None;
        }
        let mut damaged = std::iter::repeat_with(|| damage::message(message.clone(), &mut rng));
        damaged.find(|it| it != message && it.check(layout).is_ok())
    }
}

fn mention(errors: &[String], phrase: &str) -> bool {
    errors.iter().any(|error| error.contains(phrase))
}

#[test]
fn every_scene_ends_well_without_damage() {
    for scene in 0..SCENES {
        let errors = within_deadline(move || job(scene, |_: &Message, _: &Layout| None));
        assert_eq!(errors, [""; 0], "scene {scene}");
    }
}

#[test]
fn a_decision_that_does_not_fit_its_call_is_refused() {
    let mut refused = 0;
    for seed in damage::seeds(12 * SCENES) {
        let errors = within_deadline(move || job(seed % SCENES, at_random(Rng::with_seed(seed))));
        assert!(!mention(&errors, "panicked"), "seed {seed}: {errors:?}");
        refused += usize::from(mention(&errors, "sent a bad message"));
    }
    assert!(refused > 0);
}

#[test]
fn ranks_that_are_given_different_batches_fail_without_a_panic() {
    let shorten = |message: &Message, _: &Layout| match message {
        Message::Decision(Decision::Run(batch)) if batch.items.len() == 2 => {
            let first = Batch { launch: batch.launch, ..batch.ahead(&batch.items[0]) };
            Some(Message::Decision(Decision::Run(first)))
        }
        _ => None,
    };
    let errors = within_deadline(move || job(PLANNED, shorten));
    assert!(errors.len() == 2 && !mention(&errors, "panicked"), "{errors:?}");
}
