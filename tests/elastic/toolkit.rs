//! The training toolkit in an elastic job: a model with a sharded AdamW, and an embedding table.
//!
//! The job records the samples of each step in its state. At its end, one process makes the same steps
//! without sharding, and must get the same weights.

use std::path::Path;

use ringfuse::training::*;
use ringfuse::{Communicator, ReduceOp, Result, Shaped};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use support::assert_mentions;
use support::hosts::Hosts;
use support::program::{Running, rank_program};

use crate::training_job::{Job, unbox};

const SAMPLES: usize = 100;
const KEYS: u64 = 23;
const WIDTH: usize = 5;

#[derive(Default, Serialize, Deserialize)]
struct State {
    done: usize,
    /// The number of ranks in each step, and their samples.
    steps: Vec<(usize, Vec<usize>)>,
}

/// Predicts a sample's target as the bias plus the product of the weights and the sample's row.
struct Model {
    dense: Replica,
    table: Embedding,
}

impl Model {
    fn new(comm: &Communicator, strategy: Strategy) -> Result<Self> {
        let weights = Shaped::new(vec![0.5, -0.4, 0.3, -0.2, 0.1], [WIDTH]);
        let parameters = [("weights", weights), ("bias", Shaped::new(vec![0.0], [1]))];
        let dense = Replica::new(comm, "dense", parameters, Optimizer::adamw(0.05), strategy)?;
        let options = EmbeddingOptions::new(WIDTH, Optimizer::adamw(0.05)).parts(7).admit_after(2);
        Ok(Self { dense, table: Embedding::new(comm, "table", options)? })
    }

    fn step(&mut self, comm: &Communicator, samples: &[usize], factor: f32) -> Result<()> {
        let keys: Vec<_> = samples.iter().map(|&sample| sample as u64 % KEYS).collect();
        let (rows, weights) = (self.table.lookup(comm, &keys)?, &self.dense["weights"]);
        let (mut dense, mut sparse) = (Gradients::new(), Vec::new());
        for (row, &sample) in rows.chunks(WIDTH).zip(samples) {
            let product: f32 = row.iter().zip(weights).map(|(a, b)| a * b).sum();
            let error = factor * (self.dense["bias"][0] + product - 2.0 - (sample as f32).sin());
            dense = dense.dense("weights", row.iter().map(|it| it * error).collect());
            dense = dense.dense("bias", vec![error]);
            sparse.extend(weights.iter().map(|it| it * error));
        }
        self.dense.step(comm, dense)?;
        self.table.step(comm, &keys, &sparse)
    }

    fn checkpoint(&self) -> Result<Checkpoint<'_>> {
        let mut checkpoint = Checkpoint::new();
        self.table.save(&mut checkpoint);
        self.dense.save(&mut checkpoint).map(|()| checkpoint)
    }

    fn values(&mut self, comm: &Communicator) -> Result<Vec<f32>> {
        let mut values = self.table.peek(comm, &Vec::from_iter(0..KEYS))?;
        values.extend(self.dense.parameters().flat_map(|(_, values)| values));
        Ok(values)
    }
}

/// Trains for one epoch.
///
/// - Step 2 is saved into `TEST_FOLDER`, if that is set.
/// - The ranks that `TEST_DIE` lists, such as `1/3` for rank 1 of 3, die between step 5 and its commit.
/// - After step 7 the job commits over and over, until the file `TEST_STOP` appears.
fn train() -> Result<()> {
    let (job, mut state) = (ringfuse::elastic::init()?, State::default());
    let [folder, doomed, stop] = ["TEST_FOLDER", "TEST_DIE", "TEST_STOP"]
        .map(|name| std::env::var(name).unwrap_or_default());
    let ran = job.run(&mut state, |attempt, state| {
        let (comm, mut commits) = (attempt.communicator(), Commits::new(attempt));
        let (rank, size) = (comm.rank(), comm.size());
        if !folder.is_empty() {
            commits = commits.folder(&folder);
        }
        let mut model = Model::new(comm, Strategy::new().sharded())?;
        if let Some(restored) = commits.restore(state)? {
            model.dense.load(restored.checkpoint())?;
            model.table.load(restored.checkpoint())?;
            println!(
                "size {size} goes on from step {} of a {:?}",
                state.steps.len(),
                restored.origin()
            );
        }
        for (batch, done) in Sampler::new(SAMPLES).batches(comm, 0, state.done, 2) {
            if state.steps.len() == 7 {
                println!("size {size} waits");
                let mut stops = [0];
                while stops == [0] {
                    commits.commit(state, model.checkpoint()?)?;
                    stops = [u8::from(Path::new(&stop).exists())];
                    comm.allreduce("stop", &mut stops, ReduceOp::Max)?;
                }
            }
            let stepped =
                model.step(comm, &batch, 1.0).and_then(|()| comm.allgather("samples", &batch));
            if state.steps.len() == 4 && doomed.contains(&format!("{rank}/{size}")) {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            state.steps.push((size, stepped?.into_inner()));
            state.done = done;
            match state.steps.len() {
                2 if !folder.is_empty() => commits.save(state, model.checkpoint()?)?,
                _ => commits.commit(state, model.checkpoint()?)?,
            }
        }
        Ok(model.values(comm)?)
    });
    println!("ends with {}", serde_json::json!([ran.map_err(unbox)?, state.steps]));
    Ok(())
}

/// Lets the job finish, and compares it with one process. Returns the number of ranks in each step.
fn finish_and_compare(job: &Job<'_>, ranks: &mut [Running]) -> Vec<usize> {
    job.finish(ranks);
    let output = ranks[0].output();
    let end = output.lines().find_map(|line| line.strip_prefix("ends with ")).unwrap();
    let (ours, steps): (Vec<f32>, Vec<(usize, Vec<usize>)>) = serde_json::from_str(end).unwrap();
    let mut used: Vec<_> = steps.iter().flat_map(|(_, samples)| samples).copied().collect();
    used.sort_unstable();
    assert!(used.into_iter().eq(0..SAMPLES), "{steps:?}");

    let comm = &ringfuse::init().unwrap();
    let mut model = Model::new(comm, Strategy::new()).unwrap();
    for (size, samples) in &steps {
        model.step(comm, samples, 1.0 / *size as f32).unwrap();
    }
    let expected = model.values(comm).unwrap();
    assert_eq!(ours.len(), expected.len());
    assert!(
        ours.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5),
        "{ours:?}\n{expected:?}"
    );
    steps.into_iter().map(|(size, _)| size).collect()
}

fn start(job: &Job<'_>, size: usize) -> Vec<Running> {
    (0..size).map(|rank| job.start(rank)).collect()
}

#[test]
fn a_job_that_loses_a_rank_and_gains_one_ends_as_a_model_of_its_committed_steps() {
    let program = rank_program(|| train());
    let job = Job::new(&program, 3, 2).set("TEST_DIE", "1/3");
    let mut ranks = start(&job, 3);
    ranks[0].expect(
        "the job goes on from its last commit, with a copy of what only the lost rank 1 held",
    );
    ranks[0].expect("size 2 goes on from step 4 of a Copy");
    ranks[0].expect("size 2 waits");
    ranks[1] = job.start(1);
    ranks[1].expect("size 3 goes on from step 7 of a Commit");
    assert_eq!(finish_and_compare(&job, &mut ranks)[..9], [3, 3, 3, 3, 2, 2, 2, 3, 3]);
}

#[test]
fn a_second_loss_before_the_next_commit_is_survived_too() {
    let program = rank_program(|| train());
    let job = Job::new(&program, 3, 1).set("TEST_DIE", "1/3 0/2");
    let mut ranks = start(&job, 3);
    ranks[2].expect("size 1 goes on from step 4 of a Copy");
    assert_eq!(finish_and_compare(&job, &mut ranks[2..])[3..5], [3, 1]);
}

#[test]
fn kills_at_any_moment_of_a_commit_lose_nothing() {
    let program = rank_program(|| train());
    let job = Job::new(&program, 3, 3);
    let mut ranks = start(&job, 3);
    ranks[0].expect("waits");
    for killed in [0, 1, 2, 1, 0, 2] {
        ranks[killed].signal(Signal::KILL);
        ranks[killed].finish();
        ranks[killed] = job.start(killed);
        ranks[killed].expect("size 3 goes on from step 7 of a Copy");
    }
    finish_and_compare(&job, &mut ranks);
}

#[test]
fn the_tensors_of_a_lost_host_come_from_other_hosts() {
    let program = rank_program(|| train());
    let Some(hosts) = Hosts::new(3) else { return };
    let job = Job::new(&program, 5, 3).on(&hosts, &[0, 0, 1, 1, 2]).set("TEST_DIE", "0/5 1/5");
    let mut ranks = start(&job, 5);
    ranks[2].expect("only the lost ranks 0-1 held");
    ranks[2].expect("size 3 goes on from step 4 of a Copy");
    finish_and_compare(&job, &mut ranks[2..]);
}

#[test]
fn a_job_that_loses_a_rank_with_its_copy_goes_back_to_the_checkpoint_as_a_new_job_does() {
    let program = rank_program(|| train());
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path().to_str().unwrap();
    let job = Job::new(&program, 4, 2).set("TEST_DIE", "1/4 2/4").set("TEST_FOLDER", folder);
    let mut ranks = start(&job, 4);
    ranks.swap(1, 3);
    let warning = ranks[0].expect("the job goes back to");
    assert_mentions(warning, &["checkpoint-000001", "only the lost rank 1 held is gone"]);
    ranks[0].expect("size 2 goes on from step 2 of a Checkpoint");
    assert_eq!(finish_and_compare(&job, &mut ranks[..2])[..3], [4, 4, 2]);

    let job = Job::new(&program, 3, 3).set("TEST_FOLDER", folder);
    assert_eq!(finish_and_compare(&job, &mut start(&job, 3))[..3], [4, 4, 3]);
}

#[test]
fn without_a_copy_or_a_checkpoint_the_job_fails_and_names_the_rank() {
    let program = rank_program(|| train());
    let job = Job::new(&program, 3, 1).set("TEST_DIE", "1/3 2/3");
    let mut ranks = start(&job, 3);
    assert_mentions(
        ranks[0].expect("error: "),
        &["only the lost rank 1 held is gone", "no checkpoint"],
    );
    assert_eq!(ranks[0].finish(), Some(1));
}

#[test]
fn a_commit_that_could_not_be_restored_is_refused_and_a_lost_ranks_part_comes_back() {
    let program = rank_program(|| {
        let ran = ringfuse::elastic::init()?.run(&mut (), |attempt, state| {
            let (comm, mut commits) = (attempt.communicator(), Commits::new(attempt));
            assert_mentions(attempt.commit(state).unwrap_err(), &["Use Commits::commit"]);
            assert_mentions(
                commits.commit(state, Checkpoint::new()).unwrap_err(),
                &["Commits::restore"],
            );
            if let Some(restored) = commits.restore(state)? {
                assert_eq!(restored.checkpoint().read::<usize>("part 1")?.as_slice(), [1]);
                return Ok(());
            }
            assert_mentions(
                commits.save(state, Checkpoint::new()).unwrap_err(),
                &["needs a folder"],
            );
            let own = [comm.rank()];
            let commit = |name: String, is_replicated: bool| {
                let mut checkpoint = Checkpoint::new();
                match is_replicated {
                    true => checkpoint.replicated(name, &own, &[1]),
                    false => checkpoint.part(name, &own, &[1]),
                };
                commits.commit(&(), checkpoint)
            };
            assert_mentions(commit("x".into(), true).unwrap_err(), &["differs between ranks"]);
            assert_mentions(commit("x".into(), false).unwrap_err(), &["ranks 0 and 1 both have"]);
            let error = commits.commit(&own, Checkpoint::new()).unwrap_err();
            assert_mentions(error, &["the state differs between rank 0 and rank 1"]);
            let alone = ringfuse::Config::new().rank(0).size(1).init()?;
            let foreign = Model::new(&alone, Strategy::new().sharded())?;
            let error = commits.commit(&(), foreign.checkpoint()?).unwrap_err();
            assert_mentions(error, &["not made on the attempt's communicator"]);
            commit(format!("part {}", comm.rank()), false)?;
            if comm.rank() == 1 {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            Ok(comm.barrier()?)
        });
        ran.map_err(unbox)
    });
    let job = Job::new(&program, 2, 1);
    let mut ranks = start(&job, 2);
    assert_eq!(ranks[0].finish(), Some(0), "{}", ranks[0].output());
    assert_mentions(ranks[0].output(), &["a copy of what only the lost rank 1 held"]);
}

#[test]
fn the_folder_stays_with_the_job_when_rank_0_is_killed_or_frozen() {
    let program = rank_program(|| train());
    for signal in [Signal::KILL, Signal::STOP] {
        let folder = tempfile::tempdir().unwrap();
        let job = Job::new(&program, 3, 2).set("TEST_FOLDER", folder.path().to_str().unwrap());
        let job = job.set("RINGFUSE_PEER_TIMEOUT", "2s");
        let mut ranks = start(&job, 3);
        ranks[1].expect("size 3 waits");
        ranks[0].signal(signal);
        ranks[1].expect("size 2 waits");
        let save = || Checkpoint::new().save(&ringfuse::init().unwrap(), &folder);
        assert_mentions(save().unwrap_err(), &[&format!("pid {}", ranks[1].pid())]);
        job.finish(&mut ranks[1..]);
        assert!(save().unwrap().ends_with("checkpoint-000002"), "a dropped rank has no claim");
    }
}

#[test]
fn commits_keep_the_inner_optimizers_of_local_sgd_while_the_job_shrinks_and_grows() {
    /// Returns the weight after a step that only the ranks with a gradient take, each with its momentum.
    fn step(comm: &Communicator, model: &mut Replica, gradient: Option<f32>) -> Result<f32> {
        if let Some(gradient) = gradient {
            model.step(comm, Gradients::new().dense("w", vec![gradient]))?;
        }
        finish_epoch(comm, &mut [model])?;
        Ok(model["w"][0])
    }
    let program = rank_program(|| {
        let job = ringfuse::elastic::init()?;
        let ran = job.run(&mut (), |attempt, state| {
            let (comm, mut commits) = (attempt.communicator(), Commits::new(attempt));
            let (parameters, sgd) = ([("w", Shaped::new(vec![0.0], [1]))], Optimizer::sgd(1.0));
            let strategy = Strategy::new().local_sgd(1);
            let mut model = Replica::new(comm, "model", parameters, sgd.momentum(0.5), strategy)?;
            if let Some(restored) = commits.restore(state)? {
                model.load(restored.checkpoint())?;
                let mut momenta = Vec::new();
                for rank in 0..comm.size() {
                    let (before, zero) = (model["w"][0], (rank == comm.rank()).then_some(0.0));
                    momenta.push(2.0 * (before - step(comm, &mut model, zero)?));
                }
                println!("the momenta are {momenta:?}");
            } else {
                step(comm, &mut model, Some([2.0, 4.0][comm.rank()]))?;
                let mut checkpoint = Checkpoint::new();
                model.save(&mut checkpoint)?;
                commits.commit(state, checkpoint)?;
                println!("committed");
            }
            // Newcomers are admitted without another commit.
            while !job.has_newcomers() {
                comm.barrier()?;
            }
            comm.abort("there are newcomers");
            Ok(comm.barrier()?)
        });
        ran.map_err(unbox)
    });
    let job = Job::new(&program, 2, 1);
    let mut ranks = start(&job, 2);
    ranks[0].expect("committed");
    ranks[1].signal(Signal::KILL);
    ranks[0].expect("the momenta are [2.0]");
    ranks[1] = job.start(1);
    ranks[0].expect("the momenta are [2.0, 4.0]");
    ranks.push(job.start(2));
    ranks[0].expect("the momenta are [2.0, 4.0, 2.0]");
    ranks[2].signal(Signal::KILL);
    ranks[0].expect("the momenta are [2.0, 4.0]");
}

#[test]
fn a_checkpoint_without_the_state_of_a_job_is_refused() {
    let program = rank_program(|| {
        let ran = ringfuse::elastic::init()?.run(&mut (), |attempt, state| {
            let folder = tempfile::tempdir()?;
            Checkpoint::new().save(attempt.communicator(), &folder)?;
            Ok(Commits::new(attempt).folder(folder.path()).restore(state).map(drop)?)
        });
        ran.map_err(unbox)
    });
    let mut rank = Job::new(&program, 1, 1).start(0);
    assert_mentions(rank.expect("error: "), &["checkpoint-000001 has no state of a job"]);
}

#[test]
fn a_save_that_fails_is_not_committed_and_a_second_run_is_refused() {
    let program = rank_program(|| {
        let (job, mut attempts) = (ringfuse::elastic::init()?, 0);
        let ran = job.run(&mut 0, |attempt, step| {
            let (comm, mut commits) =
                (attempt.communicator(), Commits::new(attempt).folder("/proc/no folder"));
            commits.restore(step)?;
            attempts += 1;
            if attempts == 1 {
                commits.commit(&1, Checkpoint::new())?;
                commits.save(&2, Checkpoint::new()).unwrap_err();
                comm.abort("a test");
                comm.barrier()?;
            }
            Ok(*step)
        });
        assert_eq!(ran.map_err(unbox)?, 1);
        job.run(&mut (), |_, ()| Ok(())).map_err(unbox)?;
        job.run(&mut 0, |attempt, step| Ok(Commits::new(attempt).restore(step).map(drop)?))
            .map_err(unbox)
    });
    let mut rank = Job::new(&program, 1, 1).start(0);
    assert_mentions(rank.expect("error: "), &["an earlier Job::run has committed tensors"]);
}
