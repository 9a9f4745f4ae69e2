//! Commits, and the loop that returns to the newest one.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Job;
use crate::error::{Error, ErrorKind, Result, error};
use crate::{Communicator, ReduceOp};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// One run of the body of [`Job::run`], within one generation.
pub struct Attempt<'a> {
    job: &'a Job,
    comm: Communicator,
    commit: &'a RefCell<Commit>,
    is_growing: Cell<bool>,
}

/// Later commits have higher numbers, in the order of these fields.
struct Commit {
    /// [`NO_STATE`], [`INITIAL`], or else [`SYNCED`] plus the generation that made it.
    era: u64,
    count: u64,
    bytes: Vec<u8>,
}

const NO_STATE: u64 = 0;
const INITIAL: u64 = 1;
const SYNCED: u64 = 2;

impl Job {
    /// Runs `body` until it has returned `Ok` on all ranks.
    ///
    /// Before each attempt, `state` becomes the newest [commit](Attempt::commit) that any rank holds,
    /// or at first the state of rank 0. So it must hold all that the loop needs to go on, such as
    /// the weights and the place in the epoch.
    ///
    /// There is another attempt, in a new generation, when `body` passes on an error which says that
    /// a rank was lost or that others have come. Any other error, such as a mismatch between ranks,
    /// is returned, and this process leaves the job. A rank whose `body` has returned counts as
    /// joined.
    pub fn run<S: Serialize + DeserializeOwned, T>(
        &self,
        state: &mut S,
        mut body: impl FnMut(&Attempt<'_>, &mut S) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.set_work_done(false);
        let era = if self.is_founder() || self.has_run.load(Relaxed) { INITIAL } else { NO_STATE };
        let commit = &RefCell::new(Commit { era, count: 0, bytes: store(state)? });
        let (mut result, mut last_cause) = (None, None);
        loop {
            let attempt =
                Attempt { job: self, comm: self.communicator(), commit, is_growing: false.into() };

            let outcome = attempt.sync(state).map_err(Failure::from).and_then(|()| {
                // Until here an earlier result counts: a rank that has finished never syncs again.
                result = None;
                result = Some(body(&attempt, state)?);
                Ok(attempt.comm.join()?)
            });
            let is_done = match outcome {
                Ok(_) => true,
                Err(failure) if !attempt.is_ended_by(&*failure, &mut last_cause) => {
                    self.agent.stop();
                    attempt.comm.leave();
                    return Err(failure);
                }
                Err(_) => match self.regroup() {
                    Ok(()) => false,
                    Err(cause) if cause.kind() == ErrorKind::Closed && result.is_some() => true,
                    Err(cause) => return Err(cause.into()),
                },
            };
            if let Some(result) = result.take_if(|_| is_done) {
                self.has_run.store(true, Relaxed);
                self.set_work_done(true);
                return Ok(result);
            }
        }
    }
}

impl Attempt<'_> {
    /// That of this attempt's generation. Its rank and size may differ from those of the last.
    pub fn communicator(&self) -> &Communicator {
        &self.comm
    }

    /// Keeps a copy of `state`, the value that the body was given, in memory. All ranks that have not
    /// joined call this at the same point, with equal states. Once it has returned `Ok` on one of
    /// them, all hold the commit.
    ///
    /// This is also where newcomers are admitted: it then fails, after it has committed, with an
    /// error that the body must pass on.
    pub fn commit<S: Serialize>(&self, state: &S) -> Result<()> {
        // It also vouches for operations on GPUs that were waited for only on their streams.
        self.comm.barrier()?;
        let mut commit = self.commit.borrow_mut();
        (commit.bytes, commit.count) = (store(state)?, commit.count + 1);
        // A rank that was joined has missed commits, and catches up in the count here.
        let mut news = [commit.count, self.job.has_newcomers().into()];
        self.comm.allreduce("ringfuse.commit", &mut news, ReduceOp::Max)?;
        commit.count = news[0];
        if news[1] == 0 {
            return Ok(());
        }
        self.is_growing.set(true);
        Err(error!(Superseded, "the job takes in new ranks at this commit"))
    }

    /// Two errors about members are the program's own, and would come for ever: one from a process
    /// set of an earlier generation, and a rank's closing of a set that others still need.
    fn is_ended_by(
        &self,
        failure: &(dyn std::error::Error + 'static),
        last: &mut Option<Error>,
    ) -> bool {
        let mut causes = std::iter::successors(Some(failure), |failure| failure.source());
        let Some(cause) = causes.find_map(|cause| cause.downcast_ref::<Error>()) else {
            return false;
        };
        let is_new = last.replace(cause.clone()).as_ref() != Some(cause);
        match cause.kind() {
            ErrorKind::PeerExited => is_new,
            _ => {
                cause.is_about_members()
                    && (self.is_growing.get() || self.comm.engine().driver.failure().is_some())
            }
        }
    }

    fn sync<S: DeserializeOwned>(&self, state: &mut S) -> Result<()> {
        let mut commit = self.commit.borrow_mut();
        let own = [commit.era, commit.count, commit.bytes.len() as u64];
        let all = self.comm.allgather("ringfuse.commits", &own)?;
        let ranks = all.as_slice().as_chunks().0.iter().enumerate();
        let (root, &[era, _, len]) =
            ranks.rev().max_by_key(|(_, [era, count, _])| (era, count)).expect("there is a rank");
        if era == NO_STATE {
            return Err(error!(Startup, "every rank that held the job's state has been lost"));
        }
        if root == self.comm.rank() {
            // A broadcast only reads the root's buffer, also when it fails.
            self.comm.broadcast("ringfuse.state", &mut commit.bytes, root)?;
        } else {
            commit.bytes =
                self.comm.broadcast_async("ringfuse.state", vec![0; len as usize], root).wait()?;
        }
        (commit.era, commit.count) = (SYNCED + self.job.generation(), 0);
        *state = postcard::from_bytes(&commit.bytes).map_err(|why| {
            error!(InvalidArgument, "the commit is not of the job's state: {why}")
        })?;
        Ok(())
    }
}

impl fmt::Debug for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt").field("comm", &self.comm).finish_non_exhaustive()
    }
}

fn store<S: Serialize>(state: &S) -> Result<Vec<u8>> {
    postcard::to_stdvec(state)
        .map_err(|why| error!(InvalidArgument, "the state cannot be stored: {why}"))
}
