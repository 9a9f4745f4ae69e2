//! Agrees on one moment as the start of the job, so that the timeline can show the spans of all
//! members on one time axis even if the clocks of their hosts differ. That also measures how long a
//! round trip between hosts takes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use proto::{Layout, MemberId};

use super::rendezvous::Rendezvous;
use crate::error::Result;

const ROUND_TRIPS: usize = 4;
/// A start that lies further back, or in the future, comes from a clock that has jumped or from a bad
/// message. It is ignored, which only shifts the timeline.
const OLDEST_START: Duration = Duration::from_hours(24);

/// Returns the start of the job on this process's clock, and the longest round trip from rank 0 to another
/// host, once all members have called it. This is the last allgather of the rendezvous.
///
/// The members of a host share its wall clock. Rank 0 asks the leader of each other host for the
/// time, several times. It keeps the answer of the quickest round trip, and assumes that the leader
/// read its clock halfway through that round trip.
pub(super) async fn job_start(
    rendezvous: &Rendezvous<'_>,
    layout: &Layout,
    me: MemberId,
) -> Result<(Instant, Duration)> {
    let is_asked = |member: MemberId| member != 0 && layout.members()[member].host == member;
    // For each host, what its wall clock showed at the start of the job.
    let mut starts = BTreeMap::new();
    let mut longest_trip = 0;
    if me == 0 {
        let start = wall_clock();
        starts.insert(0, start);
        for host in (0..layout.members().len()).filter(|&member| is_asked(member)) {
            let mut quickest = (i64::MAX, 0);
            for _ in 0..ROUND_TRIPS {
                let asked = wall_clock();
                rendezvous.send(host, &());
                let theirs: i64 = rendezvous.receive(host).await?;
                let trip = wall_clock() - asked;
                quickest = quickest.min((trip, theirs.saturating_sub(asked + trip / 2 - start)));
            }
            starts.insert(host, quickest.1);
            longest_trip = longest_trip.max(quickest.0);
        }
    } else if is_asked(me) {
        for _ in 0..ROUND_TRIPS {
            rendezvous.receive::<()>(0).await?;
            rendezvous.send(0, &wall_clock());
        }
    }
    let (starts, longest_trip) =
        rendezvous.allgather((starts, longest_trip), true).await?.swap_remove(0);
    let now = Instant::now();
    let wall = wall_clock();
    let start = starts.get(&layout.members()[me].host).unwrap_or(&wall);
    let elapsed = Duration::from_nanos(wall.saturating_sub(*start).try_into().unwrap_or(0));
    let start = now.checked_sub(elapsed).filter(|_| elapsed <= OLDEST_START).unwrap_or(now);
    Ok((start, Duration::from_nanos(longest_trip.unsigned_abs())))
}

/// Nanoseconds since the Unix epoch.
fn wall_clock() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64
}
