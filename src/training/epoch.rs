//! Ends an epoch in which the ranks have different numbers of batches.
//!
//! An *exchange* is the communication for one step of a model, or for one step or lookup of an
//! embedding table. Before each exchange, the ranks that still have batches *announce* it in a
//! small allreduce. A rank that has run out of batches takes part in that allreduce too. So it
//! learns which exchange comes next, and can take part in it, whatever the loop of the other ranks
//! does.

use super::agreement::digest;
use crate::error::error;
use crate::{Communicator, ReduceOp, Result};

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
    /// Takes part in an exchange, and contributes nothing but its unsent work.
    fn take_part(&mut self, comm: &Communicator, exchange: Exchange) -> Result<()>;
}

/// A kind of exchange.
#[derive(Clone, Copy)]
pub enum Exchange {
    /// A step of a model or of a table.
    Step = 1,
    /// A lookup in a table.
    Lookup = 2,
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
        let unsent = unsent.map(|participant| id(participant.name(), Exchange::Step)).max();
        let Some(next) = next_exchange(comm, 0, unsent.unwrap_or(0))? else { return Ok(()) };
        let exchange = if next & 1 == 1 { Exchange::Step } else { Exchange::Lookup };
        let Some(participant) = participants.iter_mut().find(|it| id(it.name(), exchange) == next)
        else {
            return Err(error!(
                InvalidArgument,
                "finish_epoch: other ranks are using a model or a table that rank {} has not listed",
                comm.rank()
            ));
        };
        participant.take_part(comm, exchange)?;
    }
}

/// Tells the ranks in [`finish_epoch`] which exchange this rank, which still has batches, starts
/// next.
pub(super) fn announce(comm: &Communicator, name: &str, exchange: Exchange) -> Result<()> {
    next_exchange(comm, id(name, exchange), 0).map(drop)
}

/// Agrees with the other ranks on the id of the next exchange. `None` means that the epoch is over.
///
/// `announced` is the exchange that this rank announces. `unsent` is an exchange that this rank
/// needs for its unsent work, and it is chosen only if no rank announces one. Each is 0 if there is
/// none.
fn next_exchange(comm: &Communicator, announced: u64, unsent: u64) -> Result<Option<u64>> {
    // The maximum of the complements is the complement of the least id that was announced.
    let mut ids = [announced, if announced == 0 { 0 } else { !announced }, unsent];
    comm.allreduce("ringfuse.next step or lookup", &mut ids, ReduceOp::Max)?;
    match ids {
        [0, _, unsent] => Ok((unsent != 0).then_some(unsent)),
        [greatest, not_least, _] if greatest == !not_least => Ok(Some(greatest)),
        _ => Err(error!(
            Mismatch,
            "ranks are at steps or lookups of different models or tables. All ranks that have batches \
             must make those calls in the same order"
        )),
    }
}

/// Identifies an exchange of the participant `name`. The two lowest bits hold the kind of exchange,
/// so an id is never 0.
fn id(name: &str, exchange: Exchange) -> u64 {
    digest(name.as_bytes()) << 2 | exchange as u64
}
