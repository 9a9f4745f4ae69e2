//! One origin of time for all members, so that the timeline can lay their spans side by side.

use std::time::{Duration, Instant, SystemTime};

use super::rendezvous::Rendezvous;
use crate::error::Result;
use crate::protocol::{Layout, MemberId};

const ROUND_TRIPS: usize = 4;

/// Returns once all members have called it.
///
/// The members of a host share its wall clock. Rank 0 asks the first member of each other host for
/// the time, and takes the answer of the quickest round trip to be from its middle.
pub(super) async fn origin(
    rendezvous: &Rendezvous,
    layout: &Layout,
    me: MemberId,
) -> Result<Instant> {
    let is_asked = |member: MemberId| member != 0 && layout.members()[member].host == member;
    // For each host, what its wall clock showed at the origin.
    let mut origins = Vec::new();
    if me == 0 {
        let start = wall_clock();
        origins.push((0, start));
        for host in (0..layout.members().len()).filter(|&member| is_asked(member)) {
            let mut quickest = (i64::MAX, 0);
            for _ in 0..ROUND_TRIPS {
                let asked = wall_clock();
                rendezvous.send(host, &());
                let theirs: i64 = rendezvous.receive(host).await?;
                let trip = wall_clock() - asked;
                quickest = quickest.min((trip, theirs.saturating_sub(asked + trip / 2 - start)));
            }
            origins.push((host, quickest.1));
        }
    } else if is_asked(me) {
        for _ in 0..ROUND_TRIPS {
            rendezvous.receive::<()>(0).await?;
            rendezvous.send(0, &wall_clock());
        }
    }
    let origins = rendezvous.allgather(origins, true).await?.swap_remove(0);
    let ours = origins.iter().find(|(host, _)| *host == layout.members()[me].host);
    let (now, wall) = (Instant::now(), wall_clock());
    let elapsed = ours.and_then(|(_, origin)| u64::try_from(wall.saturating_sub(*origin)).ok());
    Ok(now.checked_sub(Duration::from_nanos(elapsed.unwrap_or(0))).unwrap_or(now))
}

fn wall_clock() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64
}
