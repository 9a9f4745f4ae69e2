//! Ends an epoch in which the ranks have different numbers of batches.
//!
//! A rank that has run out of batches does not join, because that would also stop it on the process sets
//! made from the communicator, which other threads may be using. It stays in the status rounds of the
//! [step's state machine](super::step), and so learns which step comes next.

use super::status_round::say;
use super::step::{Announcement, StepKind, StepName, Waiting};
use crate::error::error;
use crate::{Communicator, Result};

/// A model or a table that [`finish_epoch`] can keep equal on all ranks: a
/// [`Replica`](super::Replica), an [`Embedding`](super::Embedding), or the
/// `DistributedOptimizer` of a framework. Other types cannot implement this trait.
#[doc(alias = "Joinable")]
pub trait Participant: Sealed {}

/// What [`finish_epoch`] needs from a [`Participant`].
pub trait Sealed {
    /// The name that tells it apart from other models and tables.
    fn name(&self) -> &str;
    /// Whether it holds gradients or local steps that the other ranks have not seen.
    fn has_unsent_work(&self) -> bool {
        false
    }
    /// Takes part in a step or a lookup, and contributes nothing but its unsent work.
    fn take_part(&mut self, comm: &Communicator, kind: StepKind) -> Result<()>;
}

/// Ends this rank's epoch, and returns when all ranks have ended theirs.
///
/// List every model and table that the loop uses in `participants`. While this rank waits, they
/// take part in the steps and lookups of the ranks that still have batches. A model first
/// contributes the gradients that it has accumulated, and after that nothing. A table goes on
/// serving this rank's rows. Both apply every update, so all ranks end with the same weights,
/// optimizer state and counters.
///
/// A rank in `finish_epoch` does not take part in collectives that the loop calls directly, such as
/// an allreduce of the loss. Call those after the epoch.
#[doc(alias("Join", "uneven_inputs"))]
pub fn finish_epoch(comm: &Communicator, participants: &mut [&mut dyn Participant]) -> Result<()> {
    for (index, name) in participants.iter().map(|participant| participant.name()).enumerate() {
        if participants[..index].iter().any(|other| other.name() == name) {
            return Err(error!(
                InvalidArgument,
                "finish_epoch: two participants are named {name:?}"
            ));
        }
    }
    loop {
        let unsent = participants.iter().filter(|participant| participant.has_unsent_work());
        let unsent = unsent.map(|it| StepName::new(it.name(), StepKind::Update)).max();
        let waiting = Waiting { unsent };
        let Some(next) = waiting.next_step(&say(comm, &waiting.statement())?)? else {
            return Ok(());
        };
        let named = participants.iter_mut().find(|it| StepName::new(it.name(), next.kind) == next);
        let Some(participant) = named else {
            return Err(error!(
                InvalidArgument,
                "finish_epoch: other ranks are using a model or a table that rank {} has not listed",
                comm.rank()
            ));
        };
        participant.take_part(comm, next.kind)?;
    }
}

/// Tells the ranks in [`finish_epoch`] which step or lookup of a table this rank starts next.
pub(super) fn announce(comm: &Communicator, table: &str, kind: StepKind) -> Result<()> {
    let announcement = Announcement(StepName::new(table, kind));
    announcement.check(&say(comm, &announcement.statement())?)
}
