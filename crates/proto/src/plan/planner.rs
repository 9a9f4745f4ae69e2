//! Learns the plans of one rank on one process set, and holds calls while it follows one.
//!
//! Bursts are told apart by their first calls. A call in a known burst is only compared with the next slot,
//! so it neither allocates nor hashes.

use std::sync::Arc;

use foldhash::HashMap;

use super::cut::{BucketSizes, Call, Plan};
use super::{Verdict, Vote};
use crate::{Bucket, Descriptor, Rank, RankArgs, Request};

/// A burst must come this many times in a row before its rank votes for a plan.
const RUNS_TO_LEARN: u32 = 2;
/// A plan that ends after fewer runs has not paid for itself, and the next one takes twice as long to learn.
const RUNS_TO_PAY: u32 = 16;
const MOST_RUNS_TO_LEARN: u32 = 256;
/// A burst ends at this [footprint](Descriptor::footprint), which is that of some thousand tensors.
const BURST_BYTES: usize = 2 << 20;
/// The footprint of all bursts that a planner remembers.
const KNOWN_BYTES: usize = 3 * BURST_BYTES;

/// What a planner sends. A `T` is whatever the rank keeps of a call until its decision.
pub enum Outgoing<T> {
    Call(Request, T),
    Bucket(Request, Vec<T>),
    Vote(Vote),
}

/// The latest burst that has begun with a certain call.
struct Known {
    calls: Vec<Call>,
    footprint: usize,
    /// How often in a row it has come since it was new, or since its plan has ended.
    runs: u32,
    runs_to_learn: u32,
    /// The plan for which this rank has voted.
    plan: Option<Plan>,
    is_in_force: bool,
}

enum Burst {
    None,
    /// So far it equals the first `slot` calls of `known[index]`. `bucket` is the one that is being filled,
    /// if the burst follows the plan.
    Known {
        index: usize,
        slot: usize,
        bucket: Option<usize>,
    },
    /// Its calls are in `new_calls`.
    New {
        footprint: usize,
    },
}

pub struct Planner<T> {
    rank: Rank,
    sizes: BucketSizes,
    known: Vec<Known>,
    by_first_call: HashMap<Arc<Descriptor>, usize>,
    footprint: usize,
    burst: Burst,
    new_calls: Vec<Call>,
    /// The calls of the bucket that is being filled.
    held: Vec<T>,
    /// Whether the first of those was already held at the latest tick.
    has_held_over_tick: bool,
}

impl<T> Planner<T> {
    pub fn new(rank: Rank, sizes: BucketSizes) -> Self {
        Self {
            rank,
            sizes,
            known: Vec::new(),
            by_first_call: HashMap::default(),
            footprint: 0,
            burst: Burst::None,
            new_calls: Vec::new(),
            held: Vec::new(),
            has_held_over_tick: false,
        }
    }

    /// Whether such a call can be in a burst. Before any other call, the rank must end its bursts.
    pub fn takes(descriptor: &Descriptor, args: &RankArgs) -> bool {
        Bucket::can_hold(descriptor) && args.is_only_device()
    }

    pub fn is_in_burst(&self) -> bool {
        !matches!(self.burst, Burst::None)
    }

    /// Adds an asynchronous call that the planner [takes](Self::takes), whose tensors are on `device`.
    #[inline]
    pub fn add(
        &mut self,
        descriptor: &Arc<Descriptor>,
        device: Option<u16>,
        kept: T,
        send: &mut impl FnMut(Outgoing<T>),
    ) {
        if let Burst::None = self.burst {
            self.begin_burst(descriptor);
        }
        if let Burst::Known { index, slot, .. } = self.burst {
            let next = self.known[index].calls.get(slot);
            if !next.is_some_and(|it| it.descriptor == *descriptor && it.device == device) {
                self.depart(send);
            }
        }
        match &mut self.burst {
            Burst::Known { slot, bucket: Some(_), .. } => {
                *slot += 1;
                return self.hold(kept, device, send);
            }
            Burst::Known { slot, .. } => *slot += 1,
            Burst::New { footprint } => {
                *footprint += descriptor.footprint();
                self.new_calls.push(Call { descriptor: descriptor.clone(), device });
            }
            Burst::None => unreachable!("a burst has begun"),
        }
        send(Outgoing::Call(request(self.rank, descriptor, device), kept));
        if self.is_burst_full() {
            self.end_burst(send);
        }
    }

    /// Must be called before the rank waits for anything, and before a call that no planner takes.
    pub fn end_burst(&mut self, send: &mut impl FnMut(Outgoing<T>)) {
        if matches!(self.burst, Burst::Known { index, slot, .. } if slot < self.known[index].calls.len())
        {
            self.depart(send);
        }
        match std::mem::replace(&mut self.burst, Burst::None) {
            Burst::None => {}
            Burst::Known { index, .. } => self.count_run(index, send),
            Burst::New { footprint } => self.remember(footprint, send),
        }
    }

    /// Ends a burst that has held a call for a whole tick. So a call makes progress even if its rank never waits.
    pub fn handle_tick(&mut self, send: &mut impl FnMut(Outgoing<T>)) {
        if std::mem::replace(&mut self.has_held_over_tick, true) && !self.held.is_empty() {
            self.end_burst(send);
        }
    }

    pub fn handle_verdict(&mut self, verdict: &Verdict, send: &mut impl FnMut(Outgoing<T>)) {
        let has_plan = |it: &Known| it.plan.as_ref().is_some_and(|plan| plan.id == verdict.plan);
        let Some(found) = self.known.iter().position(has_plan) else { return };
        if verdict.is_in_force {
            self.known[found].is_in_force = true;
            return;
        }
        if matches!(self.burst, Burst::Known { index, .. } if index == found) {
            self.release(send);
        }
        // The rank may have voted anew since the plan ended, so it takes that vote back too.
        self.known[found].drop_plan(self.rank, send);
    }

    /// The calls that are held, for when the job has failed.
    pub fn into_held(self) -> Vec<T> {
        self.held
    }

    fn is_burst_full(&self) -> bool {
        match self.burst {
            Burst::Known { index, slot, .. } => {
                slot == self.known[index].calls.len() && self.known[index].footprint >= BURST_BYTES
            }
            Burst::New { footprint } => footprint >= BURST_BYTES,
            Burst::None => false,
        }
    }

    fn begin_burst(&mut self, first: &Arc<Descriptor>) {
        self.burst = match self.by_first_call.get(first) {
            Some(&index) => {
                Burst::Known { index, slot: 0, bucket: self.known[index].is_in_force.then_some(0) }
            }
            None => Burst::New { footprint: 0 },
        };
    }

    /// Holds the call that has just filled a slot, and sends its bucket if that is whole.
    #[inline]
    fn hold(&mut self, kept: T, device: Option<u16>, send: &mut impl FnMut(Outgoing<T>)) {
        let Burst::Known { index, slot, bucket: Some(bucket) } = &mut self.burst else {
            unreachable!("the burst follows a plan")
        };
        let known = &mut self.known[*index];
        let buckets = &known.plan.as_ref().expect("a plan is in force").buckets;
        let (descriptor, end) = &buckets[*bucket];
        if self.held.is_empty() {
            self.held.reserve_exact(*end + 1 - *slot);
            self.has_held_over_tick = false;
        }
        self.held.push(kept);
        if *slot < *end {
            return;
        }
        let request = request(self.rank, descriptor, device);
        send(Outgoing::Bucket(request, std::mem::take(&mut self.held)));
        *bucket += 1;
        if *bucket == buckets.len() {
            // Nothing is held now, so whatever follows is a burst of its own, and leaves the plan in force.
            known.runs = known.runs.saturating_add(1);
            self.burst = Burst::None;
        }
    }

    /// Sends the calls that are held as single requests, and holds no more in this burst.
    fn release(&mut self, send: &mut impl FnMut(Outgoing<T>)) {
        let Burst::Known { index, slot, bucket } = &mut self.burst else { return };
        *bucket = None;
        let calls = &self.known[*index].calls[*slot - self.held.len()..];
        for (Call { descriptor, device }, kept) in calls.iter().zip(self.held.drain(..)) {
            send(Outgoing::Call(request(self.rank, descriptor, *device), kept));
        }
    }

    /// Goes on with a burst that has turned out to differ from the known one.
    #[cold]
    fn depart(&mut self, send: &mut impl FnMut(Outgoing<T>)) {
        self.release(send);
        let Burst::Known { index, slot, .. } = self.burst else { return };
        let known = &mut self.known[index];
        known.drop_plan(self.rank, send);
        self.new_calls.extend_from_slice(&known.calls[..slot]);
        let footprint = self.new_calls.iter().map(|call| call.descriptor.footprint()).sum();
        self.burst = Burst::New { footprint };
    }

    fn count_run(&mut self, index: usize, send: &mut impl FnMut(Outgoing<T>)) {
        let known = &mut self.known[index];
        known.runs = known.runs.saturating_add(1);
        if known.runs == known.runs_to_learn && known.plan.is_none() {
            known.plan = Plan::cut(&known.calls, self.sizes);
            if let Some(plan) = &known.plan {
                let outline = Some(plan.outline());
                send(Outgoing::Vote(Vote { rank: self.rank, plan: plan.id, outline }));
            }
        }
    }

    /// Makes the new burst the known one for its first call.
    fn remember(&mut self, footprint: usize, send: &mut impl FnMut(Outgoing<T>)) {
        if self.new_calls.len() < 2 {
            return self.new_calls.clear();
        }
        if self.footprint + footprint > KNOWN_BYTES {
            self.make_room(send);
        }
        let calls = std::mem::take(&mut self.new_calls);
        let first = calls[0].descriptor.clone();
        let (plan, runs_to_learn) = (None, RUNS_TO_LEARN);
        let new = Known { calls, footprint, runs: 1, runs_to_learn, plan, is_in_force: false };
        self.footprint += footprint;
        let index = *self.by_first_call.entry(first).or_insert(self.known.len());
        match self.known.get_mut(index) {
            Some(old) => {
                self.footprint -= old.footprint;
                *old = Known { runs_to_learn: old.runs_to_learn, ..new };
            }
            None => self.known.push(new),
        }
    }

    /// Forgets the bursts whose plans are not in force, and the others too if that is not enough.
    fn make_room(&mut self, send: &mut impl FnMut(Outgoing<T>)) {
        let in_force = self.known.iter().filter(|it| it.is_in_force).map(|it| it.footprint);
        let keeps_plans = in_force.sum::<usize>() <= KNOWN_BYTES - BURST_BYTES;
        for mut known in self.known.extract_if(.., |it| !(keeps_plans && it.is_in_force)) {
            self.footprint -= known.footprint;
            known.drop_plan(self.rank, send);
        }
        let firsts = self.known.iter().map(|known| known.calls[0].descriptor.clone());
        self.by_first_call = firsts.zip(0..).collect();
    }
}

impl Known {
    /// Takes the rank's vote back, if it has given one, and begins to count the runs anew.
    fn drop_plan<T>(&mut self, rank: Rank, send: &mut impl FnMut(Outgoing<T>)) {
        if let Some(plan) = self.plan.take() {
            send(Outgoing::Vote(Vote { rank, plan: plan.id, outline: None }));
            let has_paid = self.is_in_force && self.runs >= self.runs_to_learn + RUNS_TO_PAY;
            let longer = MOST_RUNS_TO_LEARN.min(2 * self.runs_to_learn);
            self.runs_to_learn = if has_paid { RUNS_TO_LEARN } else { longer };
        }
        self.runs = 0;
        self.is_in_force = false;
    }
}

fn request(rank: Rank, descriptor: &Arc<Descriptor>, device: Option<u16>) -> Request {
    Request::new(rank, descriptor.clone(), RankArgs { device, ..RankArgs::default() })
}
