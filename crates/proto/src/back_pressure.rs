//! Back-pressure: while the ranks of a batch have enough to do, the coordinator holds the batch back so
//! that more operations can be fused into it.
//!
//! The ranks of a batch advance together, so one member can speak for all of them. That is the member
//! of the first contributor, which *paces* the batch. Member 0 knows its own backlog. Any other member
//! reports how many of the batches that it paces it has run. It does so only while it waits for a
//! decision, so after a blocking call the report travels with the next request.

use foldhash::HashMap;

use crate::{Batch, Decision, Layout, MemberId};

/// A member with this many batches to run is *busy*.
const BATCHES_AHEAD: usize = 2;

/// What a member still has to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    /// The decisions that it has been given and has not carried out, in host memory and on devices.
    /// The two run independently, so all counts in this module come in such pairs.
    pub decisions: [usize; 2],
    /// Whether any request of its ranks has no decision yet.
    pub has_requests: bool,
}

/// The indices in a pair of counts.
const IN_HOST_MEMORY: usize = 0;
const ON_DEVICES: usize = 1;

/// The member that paces the batch, and the batch's index in a pair of counts.
fn pacer(layout: &Layout, batch: &Batch) -> (MemberId, usize) {
    let first = batch.contributors.nth(0).expect("a batch has contributors");
    let index = if batch.nccl_comm.is_some() { ON_DEVICES } else { IN_HOST_MEMORY };
    (layout.member_of(first), index)
}

/// What the coordinator knows about the backlogs of the members.
#[derive(Default)]
pub(crate) struct Backlogs {
    own: [usize; 2],
    /// For each other member, the batches that it paces and has not reported as run.
    unreported: HashMap<MemberId, [usize; 2]>,
    /// The pacers of the batches that have been sent since the last `update`. These batches do not
    /// count yet, so that all that is ready for a member that is not busy goes to it at once.
    sent: Vec<(MemberId, usize)>,
    has_news: bool,
}

impl Backlogs {
    /// Takes member 0's backlog. Returns whether some member may have stopped being busy.
    pub fn update(&mut self, own: [usize; 2]) -> bool {
        self.count_sent();
        let has_changed = self.own != own || self.has_news;
        self.own = own;
        self.has_news = false;
        has_changed
    }

    pub fn handle_report(&mut self, member: MemberId, ran: [usize; 2]) {
        self.count_sent();
        let unreported = self.unreported.entry(member).or_default();
        *unreported = [0, 1].map(|index| unreported[index].saturating_sub(ran[index]));
        self.has_news = true;
    }

    /// Whether the decision may be sent now. If so, it is noted as sent.
    pub fn admit(&mut self, layout: &Layout, decision: &Decision) -> bool {
        let Decision::Run(batch) = decision else { return true };
        let (member, index) = pacer(layout, batch);
        // On devices, holding a batch also holds the host that waits for its launch.
        let limit =
            if index == ON_DEVICES && batch.is_whole() { usize::MAX } else { BATCHES_AHEAD };
        if member == 0 {
            return self.own[index] < limit;
        }
        let is_busy = self.unreported.get(&member).is_some_and(|it| it[index] >= limit);
        if !is_busy {
            self.sent.push((member, index));
        }
        !is_busy
    }

    fn count_sent(&mut self) {
        while let Some((member, index)) = self.sent.pop() {
            self.unreported.entry(member).or_default()[index] += 1;
        }
    }
}

/// The batches that a member other than member 0 paces and has not reported as run.
#[derive(Default)]
pub(crate) struct Paced([usize; 2]);

impl Paced {
    /// Notes a decision that the engine of member `me` has taken.
    pub fn note(&mut self, layout: &Layout, me: MemberId, decision: &Decision) {
        if let Decision::Run(batch) = decision {
            let (member, index) = pacer(layout, batch);
            if member == me {
                self.0[index] += 1;
            }
        }
    }

    /// The report that is due, if any. A batch counts as run once the backlog is too short to hold it.
    pub fn take_report(&mut self, backlog: Backlog) -> Option<[usize; 2]> {
        let ran = [0, 1].map(|index| self.0[index].saturating_sub(backlog.decisions[index]));
        if !backlog.has_requests || ran == [0; 2] {
            return None;
        }
        self.0 = [0, 1].map(|index| self.0[index] - ran[index]);
        Some(ran)
    }
}
