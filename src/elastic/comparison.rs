//! Checks at a commit that the ranks have equal states, and says how they differ if they do not.

use proto::RankSet;

use super::digest::{Digest, Fields};
use crate::error::{Result, error};
use crate::{Communicator, ReduceOp};

/// Fails on all ranks unless they have the same digest. Ranks that have joined take no part.
pub(super) fn check_equal(comm: &Communicator, own: &Digest) -> Result<()> {
    // The maximum of the complements is the complement of the minimum, so one allreduce gives both.
    let mut bounds = [own.whole(), !own.whole()];
    comm.allreduce("ringfuse.digest of the state", &mut bounds, ReduceOp::Max)?;
    if bounds[0] == !bounds[1] {
        return Ok(());
    }
    let all = gather(comm, own)?;
    let (_, first_whole, first_fields) = &all[0];
    let ranks = |are_like_first: bool| -> RankSet {
        let alike = all.iter().filter(|(_, whole, _)| (whole == first_whole) == are_like_first);
        alike.map(|(rank, ..)| *rank).collect()
    };
    let mut pairs = all.iter().flat_map(|(.., fields)| first_fields.iter().zip(fields));
    let field = pairs.find(|(first, other)| first.0 == other.0 && first.1 != other.1);
    let field = field.map_or(String::new(), |((name, _), _)| format!(" in its field `{name}`"));
    Err(error!(
        Mismatch,
        "the state differs between {} and {}{field}, and a recovery would give all ranks the state of \
         one. Reduce a value such as a running loss before you store it, or keep it out of the state. \
         After a join, broadcast the state from last_rank",
        ranks(true),
        ranks(false)
    ))
}

/// Returns each rank that has not joined, with the digests of its state and of that state's fields.
fn gather(comm: &Communicator, own: &Digest) -> Result<Vec<(usize, u64, Fields)>> {
    let own = postcard::to_stdvec(&(comm.rank(), own.whole(), own.fields()))
        .expect("names and numbers can be serialized");
    let gathered = comm.allgather("ringfuse.digests of the fields", &own)?;
    let (mut all, mut rest) = (Vec::new(), gathered.as_slice());
    while let Ok((next, after)) = postcard::take_from_bytes(rest) {
        all.push(next);
        rest = after;
    }
    Ok(all)
}
