use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};

use ringfuse::training::{Checkpoint, Commits, Strategy};
use rustix::process::{Signal, getpid, kill_process};

use crate::model::{RATE, adamw, distribute, share, train_alone, weights};
use crate::{DEADLINE, assert_close};

const STEPS: usize = 8;

/// Rank 1 dies between the fourth step and its commit. After five steps, the job waits until it has
/// three ranks again.
fn train() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    // The state is the number of ranks in each committed step.
    let (job, mut sizes) = (ringfuse::elastic::init()?, Vec::<usize>::new());
    let ours = job.run(&mut sizes, |attempt, sizes| {
        let (comm, mut commits) = (attempt.communicator(), Commits::new(attempt));
        let mut optimizer = distribute(comm, adamw(), Strategy::new().sharded())?;
        if let Some(restored) = commits.restore(sizes)? {
            optimizer.load(restored.checkpoint())?;
            println!("{} ranks go on from a {:?}", comm.size(), restored.origin());
        }
        while sizes.len() < STEPS {
            if (sizes.len(), comm.size()) == (5, 2) {
                println!("the job waits");
            } else {
                let batch = share(sizes.len(), comm.rank(), comm.size());
                optimizer.backward_step(comm, RATE, optimizer.module().loss(&batch))?;
                sizes.push(comm.size());
            }
            if (job.generation(), comm.rank(), sizes.len()) == (0, 1, 4) {
                kill_process(getpid(), Signal::KILL)?;
            }
            let mut checkpoint = Checkpoint::new();
            optimizer.save(&mut checkpoint)?;
            commits.commit(sizes, checkpoint)?;
        }
        Ok(weights(optimizer.module()))
    })?;
    assert_eq!(sizes, [3, 3, 3, 2, 2, 3, 3, 3]);
    assert_close(&ours, &train_alone(adamw(), (0..STEPS).map(|step| share(step, 0, 1))));
    Ok(())
}

/// The first attempt commits a sharded optimizer, and the second loads it into one that is not sharded.
fn load_without_sharding() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    ringfuse::elastic::init()?.run(&mut (), |attempt, state| {
        let (comm, mut commits) = (attempt.communicator(), Commits::new(attempt));
        if let Some(restored) = commits.restore(state)? {
            let loaded = distribute(comm, adamw(), Strategy::new())?.load(restored.checkpoint());
            crate::assert_mentions(loaded.unwrap_err(), &["was committed sharded"]);
            return Ok(());
        }
        let mut optimizer = distribute(comm, adamw(), Strategy::new().sharded())?;
        optimizer.backward_step(comm, RATE, optimizer.module().loss(&[comm.rank()]))?;
        let mut checkpoint = Checkpoint::new();
        optimizer.save(&mut checkpoint)?;
        commits.commit(state, checkpoint)?;
        comm.abort("the test needs a second attempt");
        comm.barrier()?;
        panic!("the barrier has passed after an abort")
    })
}

/// A process that runs the current test as one rank. Dropping this value kills the process.
struct Rank {
    child: Child,
    lines: Receiver<String>,
}

impl Rank {
    fn start(rank: usize, size: usize) -> Self {
        // The test harness names each test's thread after the test.
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&test, "--exact", "--nocapture"]).stdout(Stdio::piped());
        command.envs([("TEST_IS_RANK", "1"), ("RINGFUSE_MIN_RANKS", "2")]);
        command.env("RINGFUSE_JOB", format!("burn-elastic-{}-{size}", std::process::id()));
        command.env("RINGFUSE_SIZE", size.to_string());
        let mut child = command.env("RINGFUSE_RANK", rank.to_string()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        std::thread::spawn(move || output.lines().try_for_each(|line| sender.send(line.unwrap())));
        Self { child, lines }
    }

    /// Reads up to the next line that contains `phrase`.
    #[track_caller]
    fn expect(&self, phrase: &str) {
        loop {
            match self.lines.recv_timeout(DEADLINE) {
                Ok(line) if line.contains(phrase) => return,
                Ok(_) => {}
                Err(RecvTimeoutError::Timeout) => panic!("the job hangs before {phrase:?}"),
                Err(RecvTimeoutError::Disconnected) => panic!("the rank ended before {phrase:?}"),
            }
        }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

#[test]
fn a_sharded_job_that_loses_a_rank_and_gains_one_matches_one_process() {
    if std::env::var_os("TEST_IS_RANK").is_some() {
        return train().unwrap();
    }
    let mut ranks = [0, 1, 2].map(|rank| Rank::start(rank, 3));
    ranks[0].expect("2 ranks go on from a Copy");
    ranks[0].expect("the job waits");
    ranks[1] = Rank::start(1, 3);
    ranks[1].expect("3 ranks go on from a Commit");
    ranks.iter().for_each(|rank| rank.expect("test result: ok. 1 passed"));
}

#[test]
fn a_sharded_commit_is_refused_by_an_optimizer_that_would_lack_some_of_its_state() {
    if std::env::var_os("TEST_IS_RANK").is_some() {
        return load_without_sharding().unwrap();
    }
    let ranks = [0, 1].map(|rank| Rank::start(rank, 2));
    ranks.iter().for_each(|rank| rank.expect("test result: ok. 1 passed"));
}
