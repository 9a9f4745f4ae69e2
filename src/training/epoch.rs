//! Ending an epoch in which ranks have different numbers of batches.
//!
//! Each exchange of a model or a table starts with a *roll call*, in which the ranks that still have
//! batches announce it. So a rank that has run out can follow them, whatever their loop does.

use crate::error::error;
use crate::{Communicator, ReduceOp, Result};

/// Something that [`finish_epoch`] keeps in step: a [`Replica`](super::Replica), an
/// [`Embedding`](super::Embedding), or candle's distributed optimizer.
pub trait Participant: Follower {}

/// Seals [`Participant`].
pub trait Follower {
    fn name(&self) -> &str;
    /// Whether it holds gradients or local steps that the others have not had.
    fn has_leftovers(&self) -> bool;
    /// Takes part in an exchange, with nothing but its leftovers.
    fn follow(&mut self, comm: &Communicator, exchange: Exchange) -> Result<()>;
}

#[derive(Clone, Copy)]
pub enum Exchange {
    Step = 1,
    Lookup = 2,
}

/// Ends this rank's epoch, and returns when all ranks have.
///
/// Meanwhile `participants` take part in whatever the other ranks do with theirs. They hand in what
/// they have accumulated, then contribute nothing, serve their part of a table, and apply the same
/// updates. So all ranks end with the same weights, optimizer state and counters.
///
/// Collectives that the loop calls itself get no answer from a rank that is here. Call those after
/// the epoch.
pub fn finish_epoch(comm: &Communicator, participants: &mut [&mut dyn Participant]) -> Result<()> {
    for (index, name) in participants.iter().map(|participant| participant.name()).enumerate() {
        if participants[..index].iter().any(|other| other.name() == name) {
            return Err(error!(
                InvalidArgument,
                "finish_epoch: two participants are called {name:?}"
            ));
        }
    }
    loop {
        let leftovers = participants.iter().filter(|participant| participant.has_leftovers());
        let leftover = leftovers.map(|participant| code(participant.name(), Exchange::Step)).max();
        let Some(next) = roll_call(comm, None, leftover)? else { return Ok(()) };
        let found = participants.iter_mut().find_map(|participant| {
            let is_next = |exchange: &Exchange| code(participant.name(), *exchange) == next;
            [Exchange::Step, Exchange::Lookup].into_iter().find(is_next).zip(Some(participant))
        });
        let Some((exchange, participant)) = found else {
            return Err(error!(
                InvalidArgument,
                "finish_epoch: other ranks are using a model or a table that rank {} has not listed",
                comm.rank()
            ));
        };
        participant.follow(comm, exchange)?;
    }
}

/// What a rank that still has batches calls before an exchange.
pub(super) fn announce(comm: &Communicator, name: &str, exchange: Exchange) -> Result<()> {
    roll_call(comm, Some(code(name, exchange)), None).map(drop)
}

/// The exchange that comes next. Leftovers wait for as long as any rank has batches.
fn roll_call(
    comm: &Communicator,
    active: Option<u64>,
    leftover: Option<u64>,
) -> Result<Option<u64>> {
    let mut codes = [active, active.map(|code| !code), leftover].map(|code| code.unwrap_or(0));
    comm.allreduce("ringfuse.roll call", &mut codes, ReduceOp::Max)?;
    match codes {
        [0, _, leftover] => Ok((leftover != 0).then_some(leftover)),
        [greatest, least, _] if greatest == !least => Ok(Some(greatest)),
        _ => Err(error!(
            Mismatch,
            "ranks are at steps or lookups of different models or tables. All ranks that have batches \
             must make those calls in the same order"
        )),
    }
}

/// Never 0.
fn code(name: &str, exchange: Exchange) -> u64 {
    super::named::digest(name.as_bytes()) << 2 | exchange as u64
}
