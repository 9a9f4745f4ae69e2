//! Commits, and the retry loop that restores the newest commit in each new generation.
//!
//! A commit may have an *attachment*: a value that differs between the ranks, and that this module keeps
//! but does not send. The training toolkit attaches each rank's tensors.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Job;
use super::comparison::check_equal;
use super::digest::Digest;
use super::retry::RetryPolicy;
use crate::error::{Error, ErrorKind, Result, error};
use crate::{Communicator, ReduceOp};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// One call of the body that was given to [`Job::run`]. An attempt lies within one generation.
#[doc(alias = "State", alias = "ObjectState")]
pub struct Attempt<'a> {
    job: &'a Job,
    comm: Communicator,
    commit: &'a RefCell<Commit>,
    /// Whether a commit has ended this attempt so that newcomers can be admitted.
    is_growing: Cell<bool>,
    has_committed: Cell<bool>,
    /// Whether a commit without an attachment is a mistake.
    needs_attachments: Cell<bool>,
}

/// A stored state. Of two commits, the newer has the higher `origin`, or else the higher `count`.
struct Commit {
    /// [`NO_STATE`], [`INITIAL`], or [`SYNCED`] plus the number of the generation that made it.
    origin: u64,
    /// How many commits that generation has made.
    count: u64,
    bytes: Vec<u8>,
    /// Zeros if the commit has no attachment. Otherwise the `origin` of the generation that made the
    /// attachment, and how many attachments the job had made with that one.
    attachment: [u64; 2],
    /// This rank's attachments, by those numbers. While a commit is under way, it is open which commit
    /// a recovery would choose. So the previous attachment stays until all ranks hold the new commit.
    attachments: BTreeMap<[u64; 2], Rc<dyn Any>>,
}

/// The process is a newcomer, whose own initial state must not be used.
const NO_STATE: u64 = 0;
/// The state is the one that was passed to [`Job::run`].
const INITIAL: u64 = 1;
const SYNCED: u64 = 2;

impl Job {
    /// Calls `body` until it has returned `Ok` on all ranks. Each call is an [`Attempt`].
    ///
    /// Before each attempt, `state` is set to the newest [commit](Attempt::commit) that any rank
    /// holds. Before the first commit, that is the state of rank 0. So `state` must hold all that the
    /// loop needs to go on, such as the weights and the position in the epoch.
    ///
    /// If `body` passes on an error which says that a rank was lost or that newcomers have arrived,
    /// there is another attempt in a new generation. Any other error, such as a mismatch between
    /// ranks, is returned, and this process leaves the job. So is the error of the tenth attempt in a
    /// row that has failed with no commit and no change of members.
    ///
    /// A rank whose `body` has returned counts as [joined](Communicator::join) while the others finish.
    ///
    /// A newcomer runs the program from the top. It fails if the job has meanwhile gone on to a call of
    /// `run` at another place in the program.
    #[doc(alias = "retry", alias = "recover")]
    #[track_caller]
    pub fn run<S: Serialize + DeserializeOwned, T>(
        &self,
        state: &mut S,
        mut body: impl FnMut(&Attempt<'_>, &mut S) -> Result<T, BoxError>,
    ) -> Result<T, BoxError> {
        self.set_work_done(false);
        let caller = Digest::of(&Location::caller().to_string())?.whole();
        let origin =
            if self.is_founder() || self.has_run.load(Relaxed) { INITIAL } else { NO_STATE };
        let commit = &RefCell::new(Commit {
            origin,
            count: 0,
            bytes: serialize(state)?,
            attachment: [0; 2],
            attachments: BTreeMap::new(),
        });
        let mut result = None;
        let mut policy = RetryPolicy::default();
        loop {
            let comm = self.communicator();
            let attempt = Attempt {
                job: self,
                comm,
                commit,
                is_growing: Cell::new(false),
                has_committed: Cell::new(false),
                needs_attachments: Cell::new(false),
            };
            let outcome = attempt.sync(state, caller).map_err(BoxError::from).and_then(|()| {
                // Until a sync succeeds, an earlier attempt's result may still be the final one. A rank
                // that has finished never syncs again, so a successful sync shows that none has.
                result = None;
                result = Some(body(&attempt, state)?);
                Ok(attempt.comm.join()?)
            });
            let is_done = match outcome {
                Ok(_) => true,
                Err(failure) if !attempt.should_retry(&failure, &mut policy) => {
                    self.membership.stop();
                    attempt.comm.leave();
                    return Err(failure);
                }
                Err(_) => match self.regroup() {
                    Ok(()) => false,
                    Err(cause) if cause.kind() == ErrorKind::Closed && result.is_some() => true,
                    Err(cause) => return Err(cause.into()),
                },
            };
            if is_done && let Some(result) = result.take() {
                self.has_run.store(true, Relaxed);
                self.had_attachments.fetch_or(commit.borrow().attachment != [0; 2], Relaxed);
                self.set_work_done(true);
                return Ok(result);
            }
        }
    }
}

impl Attempt<'_> {
    /// The communicator of this attempt's generation. Its rank and size may differ from those in
    /// the previous attempt.
    pub fn communicator(&self) -> &Communicator {
        &self.comm
    }

    /// Keeps a copy of `state` in memory. Pass the value that the body was given.
    ///
    /// All ranks that have not joined must call this at the same point, with equal states. If the states
    /// differ, it fails on all of them and names the field. The order within maps and hash sets does not
    /// count. Once it has returned `Ok` on one rank, all hold the commit.
    ///
    /// Newcomers are admitted here too. If any are waiting, this method commits and then returns an
    /// error, which the body must pass on.
    #[doc(alias = "save", alias = "snapshot", alias = "HostsUpdatedInterrupt")]
    pub fn commit<S: Serialize>(&self, state: &S) -> Result<()> {
        if self.needs_attachments.get() || self.commit.borrow().attachment != [0; 2] {
            return Err(error!(
                InvalidArgument,
                "this job commits tensors, and a state without them could not be restored. Use Commits::commit"
            ));
        }
        self.admit(self.record(Some(self.encode(state)?), None)?)
    }

    /// Returns the bytes of `state` for a commit. It fails unless the ranks have equal states, because a
    /// recovery gives all ranks the state of one.
    pub(crate) fn encode<S: Serialize>(&self, state: &S) -> Result<Vec<u8>> {
        let bytes = serialize(state)?;
        check_equal(&self.comm, &Digest::of(state)?)?;
        Ok(bytes)
    }

    /// Makes [`commit`](Self::commit) fail for the rest of this attempt.
    pub(crate) fn require_attachments(&self) {
        self.needs_attachments.set(true);
    }

    /// Whether an earlier call of [`Job::run`] has ended with an attachment. It is the same on all ranks.
    pub(crate) fn has_dropped_attachments(&self) -> bool {
        self.job.had_attachments.load(Relaxed)
    }

    /// Returns `None` if the newest commit has no attachment, which is the same on all ranks. Otherwise
    /// it returns this rank's attachment, which a newcomer lacks.
    pub(crate) fn attachment<T: Any>(&self) -> Option<Option<Rc<T>>> {
        let Commit { attachment, attachments, .. } = &*self.commit.borrow();
        (*attachment != [0; 2]).then(|| attachments.get(attachment)?.clone().downcast().ok())
    }

    /// Makes a commit, and returns whether newcomers are waiting. If `state` is `None`, the commit keeps
    /// the previous state, and does not count as progress. No rank may have joined if there is an
    /// attachment.
    pub(crate) fn record(
        &self,
        state: Option<Vec<u8>>,
        attachment: Option<Rc<dyn Any>>,
    ) -> Result<bool> {
        let mut commit = self.commit.borrow_mut();
        let is_progress = state.is_some();
        let id =
            if attachment.is_some() { [commit.origin, commit.attachment[1] + 1] } else { [0; 2] };
        commit.attachments.extend(attachment.map(|attachment| (id, attachment)));
        // The barrier succeeds only if all earlier operations have. That includes operations on GPUs
        // that were waited for only on their streams. It also shows that all ranks have the attachment.
        self.comm.barrier()?;
        commit.count += 1;
        commit.attachment = id;
        if let Some(state) = state {
            commit.bytes = state;
        }
        // A rank that was joined has missed commits. Taking the maximum brings its count up to date.
        let mut agreed = [commit.count, self.job.has_newcomers().into()];
        self.comm.allreduce("ringfuse.commit", &mut agreed, ReduceOp::Max)?;
        commit.count = agreed[0];
        commit.attachments.retain(|other, _| *other == id);
        self.has_committed.update(|has_committed| has_committed || is_progress);
        Ok(agreed[1] != 0)
    }

    /// If there are newcomers, returns the error that ends this attempt so that they are admitted.
    pub(crate) fn admit(&self, has_newcomers: bool) -> Result<()> {
        if !has_newcomers {
            return Ok(());
        }
        self.is_growing.set(true);
        Err(error!(Superseded, "the job admits new ranks at this commit"))
    }

    fn should_retry(&self, failure: &BoxError, policy: &mut RetryPolicy) -> bool {
        let failure: &dyn std::error::Error = &**failure;
        let mut causes = std::iter::successors(Some(failure), |failure| failure.source());
        causes.find_map(|cause| cause.downcast_ref::<Error>()).is_some_and(|cause| {
            let is_wanted = self.is_growing.get() && cause.is_about_members();
            let kind = (!is_wanted).then(|| cause.kind());
            policy.should_retry(self.job, kind, cause.to_string(), self.has_committed.get())
        })
    }

    /// Sets `state`, on all ranks, to the newest commit that any of them holds. `caller` stands for the
    /// place from which `run` was called.
    fn sync<S: DeserializeOwned>(&self, state: &mut S, caller: u64) -> Result<()> {
        let mut commit = self.commit.borrow_mut();
        let [made_in, made_at] = commit.attachment;
        let (len, has_dropped) = (commit.bytes.len() as u64, self.has_dropped_attachments().into());
        let own = [commit.origin, commit.count, len, made_in, made_at, has_dropped, caller];
        let all = self.comm.allgather("ringfuse.commits", &own)?;
        let ranks = all.as_slice().as_chunks::<7>().0.iter().enumerate();
        // In reverse, so that the lowest rank wins among those with the newest commit.
        let newest = ranks.rev().max_by_key(|(_, [origin, count, ..])| (origin, count));
        let (root, &[origin, _, len, made_in, made_at, has_dropped, roots_caller]) =
            newest.expect("there is a rank");
        if origin == NO_STATE {
            self.job.report_lost_state();
            return Err(error!(Startup, "every rank that held the job's state has been lost"));
        } else if commit.origin == NO_STATE && caller != roots_caller {
            return Err(error!(
                Mismatch,
                "this newcomer has reached the program's first call of Job::run, but the job is in \
                 another. Put all stages of the training into one run, and the stage into the state"
            ));
        }
        self.job.had_attachments.fetch_or(has_dropped != 0, Relaxed);
        if root == self.comm.rank() {
            // A broadcast only reads the root's buffer, even if it fails. The other ranks receive into
            // a new buffer, so that a failure leaves their commit intact.
            self.comm.broadcast("ringfuse.state", &mut commit.bytes, root)?;
        } else {
            commit.bytes =
                self.comm.broadcast_async("ringfuse.state", vec![0; len as usize], root).wait()?;
        }
        commit.origin = SYNCED + self.job.generation();
        commit.count = 0;
        commit.attachment = [made_in, made_at];
        *state = deserialize(&commit.bytes)?;
        Ok(())
    }
}

impl fmt::Debug for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempt").field("comm", &self.comm).finish_non_exhaustive()
    }
}

fn serialize<S: Serialize>(state: &S) -> Result<Vec<u8>> {
    postcard::to_stdvec(state)
        .map_err(|why| error!(InvalidArgument, "the state cannot be stored: {why}"))
}

pub(crate) fn deserialize<S: DeserializeOwned>(bytes: &[u8]) -> Result<S> {
    postcard::from_bytes(bytes)
        .map_err(|why| error!(InvalidArgument, "the commit does not have the state's type: {why}"))
}
