//! The queue of decisions that the coordinator has not sent yet. While decisions wait here, operations
//! that become ready are *fused*: added to a waiting batch instead of starting a new one.
//!
//! Only decisions that have a rank in common must keep their order. So process sets with no rank in
//! common neither wait for each other nor keep each other from fusing.

use std::collections::VecDeque;
use std::mem::discriminant;

use foldhash::HashSet;

use crate::{Batch, Decision, Descriptor, Key, RankSet, Signature};

/// How many decisions of its own ranks an operation may overtake to reach a batch that it fits.
const LOOK_BACK: usize = 8;
/// How many decisions of any ranks are examined for that.
const SEARCHED: usize = 1024;
/// Bounds the control message of a batch, which the fusion threshold does not do for empty tensors.
const MESSAGE_BYTES: usize = 4 << 20;

pub(crate) struct Fusion {
    threshold: usize,
    queue: VecDeque<Queued>,
    /// How many decisions at the front of the queue are being held back, and all their ranks.
    held: usize,
    held_ranks: RankSet,
}

struct Queued {
    decision: Decision,
    message_bytes: usize,
    /// The keys of the batch's first `indexed` items. They are added only when an operation tries to
    /// overtake the batch.
    keys: HashSet<Key>,
    indexed: usize,
}

impl Fusion {
    pub fn new(threshold: usize) -> Self {
        Self { threshold, queue: VecDeque::new(), held: 0, held_ranks: RankSet::default() }
    }

    /// Queues a decision that is not a batch. No later operation of its ranks overtakes it.
    pub fn push(&mut self, decision: Decision) {
        self.push_sized(decision, 0);
    }

    /// Queues the batch of one ready operation, or adds the operation to an earlier batch. A batch that
    /// [is whole](Batch::is_whole) overtakes nothing, and nothing overtakes it.
    pub fn fuse(&mut self, mut new: Batch) {
        let item = &new.items.0[0];
        let message_bytes = item.footprint();
        let look_back = if self.threshold == 0 || new.is_whole() { 0 } else { LOOK_BACK };
        let ranks = new.nccl_comm.as_ref().map_or(&new.contributors, |comm| &comm.ranks);
        let earlier = self.queue.iter_mut().rev().take(SEARCHED);
        for queued in earlier.filter(|it| it.decision.ranks().intersects(ranks)).take(look_back) {
            let Decision::Run(batch) = &mut queued.decision else { break };
            if batch.is_whole() {
                break;
            }
            if batch.contributors == new.contributors
                && batch.nccl_comm == new.nccl_comm
                && can_share(&batch.items[0].descriptor, &item.descriptor)
            {
                if batch.bytes.saturating_add(new.bytes) > self.threshold
                    || queued.message_bytes + message_bytes > MESSAGE_BYTES
                {
                    break;
                }
                batch.bytes += new.bytes;
                queued.message_bytes += message_bytes;
                batch.items.0.extend(new.items.0.pop());
                return;
            }
            // An operation must not overtake an earlier one of the same key, because ranks match the
            // decisions on a key to their requests in order. The key of a transfer is only that of its
            // receive, so a transfer overtakes nothing.
            if item.receiver().is_some() {
                break;
            }
            queued.keys.extend(
                batch.items[queued.indexed..].iter().map(|item| item.descriptor.key.clone()),
            );
            queued.indexed = batch.items.len();
            if queued.keys.contains(&item.descriptor.key) {
                break;
            }
        }
        self.push_sized(Decision::Run(new), message_bytes);
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Takes the first decision that `admit` accepts, and that has no rank in common with a decision
    /// before it. The decisions before it are held back until [`reconsider`](Self::reconsider).
    pub fn pop(&mut self, mut admit: impl FnMut(&Decision) -> bool) -> Option<Decision> {
        loop {
            let decision = &self.queue.get(self.held)?.decision;
            if !self.held_ranks.intersects(decision.ranks()) && admit(decision) {
                return self.queue.remove(self.held).map(|queued| queued.decision);
            }
            self.held_ranks.add(decision.ranks());
            self.held += 1;
        }
    }

    pub fn reconsider(&mut self) {
        if self.held > 0 {
            (self.held, self.held_ranks) = Default::default();
        }
    }

    fn push_sized(&mut self, decision: Decision, message_bytes: usize) {
        self.queue.push_back(Queued {
            decision,
            message_bytes,
            keys: HashSet::default(),
            indexed: 0,
        });
    }
}

/// Whether two operations can be in one batch. Their tensors may always differ in type. On the host
/// they may also differ in their reduction, but on GPUs one NCCL call reduces many tensors.
pub(crate) fn can_share(a: &Descriptor, b: &Descriptor) -> bool {
    let (Signature::Tensors { kind: a_kind, .. }, Signature::Tensors { kind: b_kind, .. }) =
        (&a.signature, &b.signature)
    else {
        return false;
    };
    a.key.set == b.key.set
        && a.is_on_device() == b.is_on_device()
        && discriminant(a_kind) == discriminant(b_kind)
        && a_kind.root() == b_kind.root()
        && (!a.is_on_device() || a_kind.options() == b_kind.options())
}
