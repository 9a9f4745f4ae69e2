//! Commits of an elastic job that include models and tables.

use std::path::PathBuf;
use std::rc::Rc;

use proto::RankSet;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::snapshot::{Recovery, Snapshot};
use super::{Checkpoint, StoredCheckpoint, claim};
use crate::Result;
use crate::elastic::{Attempt, deserialize};
use crate::error::error;
use crate::telemetry::warn;

/// The tensor of a checkpoint that holds the job's state.
const STATE: &str = "ringfuse.state";

/// Commits the tensors of a [`Checkpoint`] together with the state of an [elastic](crate::elastic) job.
///
/// Make the models and tables anew in each attempt, and load into them what
/// [`restore`](Self::restore) returns. Their shares and parts are then divided among the attempt's ranks.
///
/// ```
/// use ringfuse::Shaped;
/// use ringfuse::training::{Checkpoint, Commits, Gradients, Optimizer, Replica, Strategy};
///
/// let (job, mut steps) = (ringfuse::elastic::init()?, 0);
/// let model = job.run(&mut steps, |attempt, steps| {
///     let (comm, mut commits) = (attempt.communicator(), Commits::new(attempt));
///     let parameters = [("w", Shaped::new(vec![0.0; 10], [10]))];
///     let mut model = Replica::new(comm, "model", parameters, Optimizer::adamw(0.1), Strategy::new().sharded())?;
///     if let Some(restored) = commits.restore(steps)? {
///         model.load(restored.checkpoint())?;
///     }
///     while *steps < 5 {
///         model.step(comm, Gradients::new().dense("w", vec![1.0; 10]))?;
///         *steps += 1;
///         let mut checkpoint = Checkpoint::new();
///         model.save(&mut checkpoint)?;
///         commits.commit(steps, checkpoint)?;
///     }
///     Ok(model)
/// })?;
/// assert_eq!(model.steps(), 5);
/// # Ok::<_, Box<dyn std::error::Error + Send + Sync>>(())
/// ```
#[derive(Debug)]
#[must_use]
#[doc(alias = "TorchState")]
pub struct Commits<'a> {
    attempt: &'a Attempt<'a>,
    folder: Option<PathBuf>,
    has_restored: bool,
}

/// The tensors from which an attempt goes on.
#[derive(Debug)]
pub struct Restored {
    checkpoint: StoredCheckpoint,
    origin: Origin,
}

/// Where the tensors from which an attempt goes on have come from. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The newest commit. No lost rank had tensors of its own.
    Commit,
    /// The newest commit. What only the lost ranks had has come from copies on other ranks.
    Copy,
    /// The newest checkpoint in the folder, because the job has not committed yet, or because a rank's
    /// tensors were lost together with their copy. Any later steps are undone, also in the job's state.
    Checkpoint,
}

impl<'a> Commits<'a> {
    /// Prepares the commits of one attempt. It does not communicate.
    pub fn new(attempt: &'a Attempt<'_>) -> Self {
        attempt.require_attachments();
        Self { attempt, folder: None, has_restored: false }
    }

    /// Sets the folder to which [`save`](Self::save) writes, and on which [`restore`](Self::restore)
    /// falls back. All ranks must see it.
    pub fn folder(self, folder: impl Into<PathBuf>) -> Self {
        Self { folder: Some(folder.into()), ..self }
    }

    /// Returns the tensors that belong to `state`, or `None` if the job starts from the beginning. All
    /// ranks must call this before their first commit, with the state that the body was given.
    ///
    /// The tensors are those of the newest commit. If the job has not committed yet, or if a part of the
    /// commit is lost, they are those of the newest checkpoint in the folder, and `state` is set back to
    /// that checkpoint too. If a part is lost and there is no checkpoint, the call fails. It also fails
    /// if an earlier [`Job::run`](crate::elastic::Job::run) has committed tensors, which ended with that run.
    ///
    /// Rank 0 gives a warning if tensors come from a copy, or if the job goes back to a checkpoint.
    pub fn restore<S: DeserializeOwned>(&mut self, state: &mut S) -> Result<Option<Restored>> {
        if let Some(folder) = &self.folder {
            claim::renew(self.attempt.communicator(), folder)?;
        }
        let restored = match self.attempt.attachment::<Snapshot>() {
            None if self.attempt.has_dropped_attachments() => {
                return Err(error!(
                    InvalidArgument,
                    "an earlier Job::run has committed tensors, and this run would start without them. \
                     Put all epochs and stages of the training into one run"
                ));
            }
            None => self.open(state)?,
            Some(held) => {
                Some(match Snapshot::recover(self.attempt.communicator(), held.as_deref())? {
                    Recovery::Complete(snapshot, copied) => self.go_on(snapshot, &copied)?,
                    Recovery::Incomplete(lost) => self.fall_back(state, &lost)?,
                })
            }
        };
        self.has_restored = true;
        Ok(restored)
    }

    /// Like [`Attempt::commit`], but also keeps the tensors of `checkpoint` in memory. What only one rank
    /// has is also copied to a rank on another host, or to the next rank if there is only one host.
    ///
    /// All ranks must call this, and none may have joined. The body must pass on any error, because
    /// newcomers are admitted here too.
    pub fn commit<S: Serialize>(&self, state: &S, checkpoint: Checkpoint<'_>) -> Result<()> {
        let snapshot = self.snapshot(&checkpoint)?;
        self.record(self.attempt.encode(state)?, snapshot)
    }

    /// Makes a [`commit`](Self::commit), and also writes it, with `state`, as a new checkpoint into the
    /// [`folder`](Self::folder).
    pub fn save<S: Serialize>(&self, state: &S, checkpoint: Checkpoint<'_>) -> Result<()> {
        let Some(folder) = &self.folder else {
            return Err(error!(
                InvalidArgument,
                "Commits::save needs a folder. Set one with Commits::folder"
            ));
        };
        let snapshot = self.snapshot(&checkpoint)?;
        let (comm, state) = (self.attempt.communicator(), self.attempt.encode(state)?);
        let mut checkpoint = checkpoint;
        // It is no replicated tensor, because equal states may differ in their bytes, as hash maps do.
        if comm.rank() == 0 {
            checkpoint.part(STATE, &state, &[state.len()]);
        }
        // The files come before the commit. If a rank is lost meanwhile, the job repeats the step and its save.
        checkpoint.save(comm, folder)?;
        drop(checkpoint);
        self.record(state, snapshot)
    }

    fn record(&self, state: Vec<u8>, snapshot: Snapshot) -> Result<()> {
        self.attempt.admit(self.attempt.record(Some(state), Some(Rc::new(snapshot)))?)
    }

    fn snapshot(&self, checkpoint: &Checkpoint<'_>) -> Result<Snapshot> {
        if !self.has_restored {
            return Err(error!(
                InvalidArgument,
                "call Commits::restore before the first commit of each attempt. Otherwise the models would \
                 start again after a lost rank"
            ));
        }
        Snapshot::take(self.attempt.communicator(), checkpoint)
    }

    fn go_on(&self, snapshot: Snapshot, copied: &RankSet) -> Result<Restored> {
        let checkpoint = snapshot.stored();
        // The new snapshot has new copies, so the job survives another loss before its next commit.
        self.attempt.record(None, Some(Rc::new(snapshot)))?;
        if copied.is_empty() {
            return Ok(Restored { checkpoint, origin: Origin::Commit });
        }
        self.warn(&format!(
            "the job goes on from its last commit, with a copy of what only the lost {copied} held"
        ));
        Ok(Restored { checkpoint, origin: Origin::Copy })
    }

    fn fall_back<S: DeserializeOwned>(&self, state: &mut S, lost: &RankSet) -> Result<Restored> {
        let cause = match lost.is_empty() {
            true => "no rank has the tensors of the last commit".to_owned(),
            false => format!("what only the lost {lost} held is gone, and so is its copy"),
        };
        let Some(restored) = self.open(state)? else {
            return Err(error!(
                Checkpoint,
                "the job cannot go on: {cause}, and there is no checkpoint. Write checkpoints with Commits::save"
            ));
        };
        self.warn(&format!(
            "the job goes back to {}: {cause}",
            restored.checkpoint.path().display()
        ));
        Ok(restored)
    }

    /// Opens the newest checkpoint in the folder, if there is one, and takes `state` from it.
    fn open<S: DeserializeOwned>(&self, state: &mut S) -> Result<Option<Restored>> {
        let open = |folder| StoredCheckpoint::open(self.attempt.communicator(), folder);
        let Some(checkpoint) = self.folder.as_ref().map_or(Ok(None), open)? else {
            return Ok(None);
        };
        let path = checkpoint.path().display();
        if checkpoint.shape(STATE).is_none() {
            return Err(error!(
                Checkpoint,
                "{path} has no state of a job, because Commits::save did not write it"
            ));
        }
        let stored = deserialize(checkpoint.read(STATE)?.as_slice());
        *state = stored.map_err(|why| error!(Checkpoint, "{path}: {why}"))?;
        Ok(Some(Restored { checkpoint, origin: Origin::Checkpoint }))
    }

    fn warn(&self, text: &str) {
        if self.attempt.communicator().rank() == 0 {
            warn(text);
        }
    }
}

impl Restored {
    /// Returns the tensors, for the `load` of each model and table.
    ///
    /// If they come from a commit, this rank has only its own shares of a sharded optimizer and its own
    /// parts of a table. It has all other tensors in full.
    pub fn checkpoint(&self) -> &StoredCheckpoint {
        &self.checkpoint
    }

    /// Returns where the tensors have come from.
    pub fn origin(&self) -> Origin {
        self.origin
    }
}
