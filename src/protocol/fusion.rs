//! Decisions that have not been sent yet. While they wait here, ready operations fuse into batches.

use std::collections::VecDeque;
use std::mem::discriminant;

use foldhash::HashSet;
use smallvec::smallvec;

use super::{Batch, Clique, Decision, Item, Key, Kind, RankSet};

/// How many decisions an operation may overtake to reach a batch that it fits.
const LOOK_BACK: usize = 8;
/// Bounds a batch's frame, also when its tensors are empty.
const MESSAGE_BYTES: usize = 4 << 20;

pub(super) struct Fusion {
    threshold: usize,
    queue: VecDeque<Queued>,
}

struct Queued {
    decision: Decision,
    message_bytes: usize,
    /// The keys of the first `indexed` items. Filled only when something tries to overtake.
    keys: HashSet<Key>,
    indexed: usize,
}

impl Fusion {
    pub fn new(threshold: usize) -> Self {
        Self { threshold, queue: VecDeque::new() }
    }

    /// Queues a decision that nothing fuses with or overtakes.
    pub fn push(&mut self, decision: Decision) {
        self.push_sized(decision, 0);
    }

    /// Queues a ready operation that moves `bytes`.
    pub fn fuse(
        &mut self,
        set: &RankSet,
        contributors: RankSet,
        clique: Option<Clique>,
        item: Item,
        bytes: usize,
    ) {
        let message_bytes = item.descriptor.weight() + 8 * item.extents.len();
        let reach = if self.threshold == 0 { 0 } else { LOOK_BACK };
        for queued in self.queue.iter_mut().rev().take(reach) {
            let Decision::Run(batch) = &mut queued.decision else { break };
            if batch.contributors == contributors
                && batch.clique == clique
                && can_share(&batch.items[0], &item, clique.is_some())
            {
                if batch.bytes.saturating_add(bytes) > self.threshold
                    || queued.message_bytes + message_bytes > MESSAGE_BYTES
                {
                    break;
                }
                batch.bytes += bytes;
                queued.message_bytes += message_bytes;
                batch.items.push(item);
                return;
            }
            // Ranks match decisions to their requests by key and in order.
            queued.keys.extend(
                batch.items[queued.indexed..].iter().map(|item| item.descriptor.key.clone()),
            );
            queued.indexed = batch.items.len();
            if queued.keys.contains(&item.descriptor.key) {
                break;
            }
        }
        let batch = Batch { set: set.clone(), contributors, clique, items: smallvec![item], bytes };
        self.push_sized(Decision::Run(Box::new(batch)), message_bytes);
    }

    pub fn front(&self) -> Option<&Decision> {
        self.queue.front().map(|queued| &queued.decision)
    }

    pub fn pop(&mut self) -> Option<Decision> {
        self.queue.pop_front().map(|queued| queued.decision)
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

/// A host batch is a gather list, so its tensors may differ in type and in reduction. On devices
/// one call reduces them all.
fn can_share(a: &Item, b: &Item, on_device: bool) -> bool {
    let ((a_kind, a_dtype, _), (b_kind, b_dtype, _)) = (a.signature(), b.signature());
    a.descriptor.key.set == b.descriptor.key.set
        && match a_kind {
            Kind::Allreduce(_) | Kind::Reducescatter(_) if on_device => {
                (a_kind, a_dtype) == (b_kind, b_dtype)
            }
            Kind::Broadcast { .. } => a_kind == b_kind,
            _ => discriminant(a_kind) == discriminant(b_kind),
        }
}
