//! Cuts a burst into buckets. That depends on nothing but the calls, so all ranks cut alike.

use std::sync::Arc;

use super::{BucketOutline, Outline, PlanId};
use crate::descriptor::digest_of;
use crate::fusion::can_share;
use crate::{Bucket, Descriptor, Layout};

/// A bucket may be this many times as large as all buckets before it.
const GROWTH: usize = 4;
/// Bounds the message that spells a bucket out, which its size does not do for tiny tensors.
const MOST_CALLS: usize = 4096;

/// The limits on the bytes of a bucket. A tensor that is over a limit has a bucket to itself.
#[derive(Clone, Copy, Debug)]
pub struct BucketSizes {
    /// For the first and the last bucket.
    pub small: usize,
    pub large: usize,
}

impl BucketSizes {
    /// A small bucket moves in about the time that it takes to start a batch a few times.
    pub fn new(layout: &Layout, fusion_threshold: usize) -> Self {
        let is_on_one_host = layout.members().iter().all(|member| member.host == 0);
        let small = if is_on_one_host { 1 << 20 } else { 256 << 10 };
        Self { small: fusion_threshold.min(small), large: fusion_threshold }
    }

    /// The limit for a bucket that comes after `before` bytes of its burst, with `left` to go.
    ///
    /// Buckets grow from the start, so that transfers begin early. And a bucket takes at most half of what
    /// is left, so that its transfer can overlap with the computing of the rest.
    fn limit(self, before: usize, left: usize) -> usize {
        before.saturating_mul(GROWTH).min(left / 2).clamp(self.small, self.large)
    }
}

#[derive(Clone, PartialEq)]
pub(super) struct Call {
    pub descriptor: Arc<Descriptor>,
    pub device: Option<u16>,
}

pub(super) struct Plan {
    pub id: PlanId,
    /// Each bucket, with the slot after its last.
    pub buckets: Vec<(Arc<Descriptor>, usize)>,
}

impl Plan {
    /// `None` if no two calls would share a bucket.
    pub fn cut(calls: &[Call], sizes: BucketSizes) -> Option<Self> {
        let total = calls.iter().map(|call| call.descriptor.bytes()).fold(0, usize::saturating_add);
        let mut buckets = Vec::new();
        let mut end = 0;
        let mut before = 0_usize;
        while let Some(first) = calls.get(end) {
            let start = end;
            let limit = sizes.limit(before, total - before);
            let mut bytes = 0_usize;
            for call in calls[start..].iter().take(MOST_CALLS) {
                let more = bytes.saturating_add(call.descriptor.bytes());
                let fits = limit > 0
                    && more <= limit
                    && call.device == first.device
                    && can_share(&first.descriptor, &call.descriptor);
                if end > start && !fits {
                    break;
                }
                bytes = more;
                end += 1;
            }
            before = before.saturating_add(bytes);
            let bucket = Bucket::new(calls[start..end].iter().map(|it| it.descriptor.clone()))?;
            buckets.push((bucket, end));
        }
        let digest = digest_of(&Vec::from_iter(buckets.iter().map(|(bucket, _)| bucket.digest())));
        (buckets.len() < calls.len()).then(|| Self {
            id: PlanId { set: calls[0].descriptor.key.set, digest },
            buckets: buckets.into_iter().map(|(it, end)| (it.into_descriptor(), end)).collect(),
        })
    }

    pub fn outline(&self) -> Outline {
        let buckets = self.buckets.iter().filter_map(|(descriptor, _)| descriptor.bucket());
        let first =
            buckets.clone().next().expect("a plan has buckets").items()[0].descriptor.title();
        let outline =
            |it: &Bucket| BucketOutline { calls: it.items().len() as u32, bytes: it.bytes() };
        Outline { set: self.id.set, first, buckets: buckets.map(outline).collect() }
    }
}
