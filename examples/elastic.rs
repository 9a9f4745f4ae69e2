//! Trains on the digits in an elastic job. Rank 0 kills itself in epoch 10, the others go on, and its
//! replacement is admitted. The model ends up as accurate as that of the `train` example.
//!
//! The example can start and restart its own ranks, or leave that to `ringfuse run`:
//!
//!     cargo run --release --example elastic
//!     ringfuse run -n 4 --min-ranks 2 --max-restarts 1 -- target/release/examples/elastic

mod digits;

use std::process::Command;

use fastrand::Rng;
use ringfuse::ReduceOp;
use ringfuse::elastic::Attempt;
use ringfuse::training::Sampler;
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use self::digits::{BATCH, Digit, Network};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const RANKS: usize = 4;
const EPOCHS: u64 = 30;
const LEARNING_RATE: f32 = 0.05;

/// All that a rank needs to go on from a commit.
#[derive(Serialize, Deserialize)]
struct State {
    network: Network,
    velocities: Vec<Vec<f32>>,
    epoch: u64,
    /// How many samples of this epoch the ranks have trained on, all together.
    done: usize,
}

fn main() -> Result<()> {
    if std::env::var_os("RINGFUSE_MIN_RANKS").is_none() {
        return schedule();
    }
    let (training, held_out) = digits::load();
    let job = ringfuse::elastic::init()?;
    let network = Network::new(&mut Rng::with_seed(0));
    let mut state = State { velocities: network.zeros(), network, epoch: 0, done: 0 };
    job.run(&mut state, |attempt, state| train(attempt, state, &training, job.generation() == 0))?;

    if job.communicator().rank() == 0 {
        let accuracy = state.network.accuracy(&held_out);
        println!("test accuracy {accuracy:.3}");
        assert!(accuracy >= 0.95);
    }
    Ok(())
}

/// One attempt. It runs again from the newest commit whenever a rank is lost or admitted.
fn train(
    attempt: &Attempt<'_>,
    state: &mut State,
    digits: &[Digit],
    may_crash: bool,
) -> Result<()> {
    let comm = attempt.communicator();
    if comm.rank() == 0 {
        println!("{} ranks go on from sample {} of epoch {}", comm.size(), state.done, state.epoch);
    }
    while state.epoch < EPOCHS {
        let rate = LEARNING_RATE * (1.0 - state.epoch as f32 / EPOCHS as f32);
        for (samples, done) in
            Sampler::new(digits.len()).batches(comm, state.epoch, state.done, BATCH)
        {
            if may_crash && comm.rank() == 0 && state.epoch == 10 && done > 500 {
                kill_process(getpid(), Signal::KILL)?;
            }
            let batch: Vec<_> = samples.iter().map(|&sample| &digits[sample]).collect();
            let mut pending = Vec::new();
            state.network.backward(&batch, |layer, gradient| {
                let name = format!("layer {layer}");
                pending.push((layer, comm.allreduce_async(&name, gradient, ReduceOp::Average)));
            });
            for (layer, gradient) in pending {
                state.network.update(layer, &mut state.velocities[layer], &gradient.wait()?, rate);
            }
            state.done = done;
            attempt.commit(state)?;
        }
        (state.epoch, state.done) = (state.epoch + 1, 0);
    }
    Ok(())
}

/// Does what a launcher or a cluster's scheduler would: starts the ranks, and restarts one that fails.
fn schedule() -> Result<()> {
    let supervise = |rank: usize| -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env("RINGFUSE_JOB", format!("digits {}", std::process::id()));
        command.env("RINGFUSE_RANK", rank.to_string()).env("RINGFUSE_SIZE", RANKS.to_string());
        command.env("RINGFUSE_MIN_RANKS", "2");
        let has_succeeded = command.status()?.success() || command.status()?.success();
        if has_succeeded { Ok(()) } else { Err(format!("rank {rank} has failed twice").into()) }
    };
    std::thread::scope(|scope| {
        let ranks: Vec<_> = (0..RANKS).map(|rank| scope.spawn(move || supervise(rank))).collect();
        ranks.into_iter().try_for_each(|rank| rank.join().expect("it does not panic"))
    })
}
