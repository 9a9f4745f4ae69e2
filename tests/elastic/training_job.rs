//! What the tests share: a training loop that counts the samples of every committed step, and a way
//! to start a job of processes that run it.

use std::path::Path;
use std::time::Duration;

use ringfuse::training::Sampler;
use ringfuse::{ReduceOp, Result};
use serde::{Deserialize, Serialize};
use support::hosts::Hosts;
use support::program::Running;
use tempfile::TempDir;

pub const SAMPLES: usize = 100;

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub steps: u64,
    pub epoch: u64,
    pub done: usize,
    /// How often each sample has been in a step of this epoch.
    seen: Vec<u32>,
    weights: Vec<f32>,
}

impl State {
    pub fn new() -> Self {
        Self { seen: vec![0; SAMPLES], weights: vec![1.0; 20_000], ..Self::default() }
    }

    pub fn step(
        &mut self,
        comm: &ringfuse::Communicator,
        batch: &[usize],
        done: usize,
    ) -> Result<()> {
        let mut seen = vec![0; SAMPLES];
        batch.iter().for_each(|&sample| seen[sample] += 1);
        let seen = comm.allreduce_async("seen", seen, ReduceOp::Sum);
        // The weights are reduced in place, so a failure leaves them corrupt until a commit is restored.
        let own = batch.iter().sum::<usize>() as f32;
        self.weights.iter_mut().for_each(|weight| *weight = *weight * 0.9 + own);
        comm.allreduce("weights", &mut self.weights, ReduceOp::Average)?;
        self.seen.iter_mut().zip(seen.wait()?).for_each(|(count, more)| *count += more);
        (self.steps, self.done) = (self.steps + 1, done);
        Ok(())
    }

    pub fn end_epoch(&mut self) {
        assert_eq!(self.seen, [1; SAMPLES], "epoch {}", self.epoch);
        assert!(self.weights.iter().all(|&weight| (weight - self.weights[0]).abs() < 0.1));
        (self.epoch, self.done, self.seen) = (self.epoch + 1, 0, vec![0; SAMPLES]);
    }
}

/// Turns the boxed error of `Job::run` back into ringfuse's, for the rank program to print.
pub fn unbox(failure: Box<dyn std::error::Error + Send + Sync>) -> ringfuse::Error {
    *failure.downcast().unwrap()
}

/// Trains until the end of the epoch in which the file `TEST_STOP` appears.
pub fn train() -> Result<()> {
    let (job, mut state) = (ringfuse::elastic::init()?, State::new());
    let stop = std::env::var("TEST_STOP").unwrap();
    let ran = job.run(&mut state, |attempt, state| {
        let comm = attempt.communicator();
        println!("rank {} of {} goes on from step {}", comm.rank(), comm.size(), state.steps);
        loop {
            for (batch, done) in Sampler::new(SAMPLES).batches(comm, state.epoch, state.done, 3) {
                state.step(comm, &batch, done).inspect_err(|why| println!("interrupted: {why}"))?;
                attempt.commit(state).inspect_err(|why| println!("interrupted: {why}"))?;
                if comm.rank() == 1 && state.steps % 10 == 0 {
                    println!("committed step {}", state.steps);
                }
                std::thread::sleep(Duration::from_micros(500));
            }
            state.end_epoch();
            let mut stops = [u8::from(Path::new(&stop).exists())];
            comm.allreduce("stop", &mut stops, ReduceOp::Max)?;
            if stops == [1] {
                return Ok(());
            }
        }
    });
    ran.map_err(unbox)?;
    let weights = blake3::hash(bytemuck::cast_slice(&state.weights));
    println!("ends with {weights} after {} steps", state.steps);
    Ok(())
}

/// The number at the end of a line.
pub fn step_in(line: &str) -> u64 {
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

pub struct Job<'a> {
    program: &'a [String],
    pub settings: Vec<(&'static str, String)>,
    /// The hosts, and the index of each rank's host.
    hosts: Option<(&'a Hosts, Vec<usize>)>,
    size: usize,
    folder: TempDir,
}

impl<'a> Job<'a> {
    pub fn new(program: &'a [String], size: usize, min_ranks: usize) -> Self {
        let folder = TempDir::new().unwrap();
        let settings = vec![
            ("RINGFUSE_JOB", folder.path().display().to_string()),
            ("RINGFUSE_MIN_RANKS", min_ranks.to_string()),
            ("TEST_STOP", folder.path().join("stop").display().to_string()),
        ];
        Self { program, settings, hosts: None, size, folder }
    }

    pub fn set(mut self, variable: &'static str, value: &str) -> Self {
        self.settings.push((variable, value.to_owned()));
        self
    }

    /// Puts rank `i` on host `placement[i]`, and gives each host a seed address. Rank 0 must be on
    /// host 0.
    pub fn on(self, hosts: &'a Hosts, placement: &[usize]) -> Self {
        let last = placement.iter().max().unwrap();
        let seeds: Vec<_> = (0..=*last).map(|host| format!("10.77.0.{}:29500", host + 1)).collect();
        Self { hosts: Some((hosts, placement.into())), ..self }
            .set("RINGFUSE_COORDINATOR", &seeds.join(", "))
            .set("RINGFUSE_SECRET", support::SECRET)
    }

    pub fn start(&self, rank: usize) -> Running {
        let settings: Vec<_> =
            self.settings.iter().map(|(name, value)| (*name, &value[..])).collect();
        let start = || Running::rank(self.program, rank, self.size, &settings);
        match &self.hosts {
            Some((hosts, placement)) => hosts.on(placement[rank], start),
            None => start(),
        }
    }

    /// Starts all ranks, and returns once all of them are training.
    pub fn start_all(&self) -> Vec<Running> {
        let mut ranks: Vec<_> = (0..self.size).map(|rank| self.start(rank)).collect();
        ranks.iter_mut().for_each(|rank| drop(rank.expect("goes on from step 0")));
        ranks
    }

    pub fn stop(&self) {
        std::fs::write(self.folder.path().join("stop"), "").unwrap();
    }

    /// Stops the training, and checks that these ranks exit successfully with the same weights.
    #[track_caller]
    pub fn finish(&self, ranks: &mut [Running]) {
        self.stop();
        let ends: Vec<_> = ranks.iter_mut().map(|rank| rank.expect("ends with")).collect();
        assert!(ends.iter().all(|end| *end == ends[0]), "{ends:?}");
        ranks.iter_mut().for_each(|rank| assert_eq!(rank.finish(), Some(0), "{}", rank.output()));
    }
}
