//! A *bucket* is a batch of a [plan](crate::Planner): consecutive calls that a rank requests as one.
//!
//! The request of a bucket means exactly the requests of its calls, in their order. So the coordinator may
//! *split* it into those, and does so whenever anything is unusual. Joins, mismatches and stalls thus have
//! only the one implementation for single calls, and no result depends on whether a call was in a bucket.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smallvec::SmallVec;

use super::{Bucket, digest_of};
use crate::fusion::can_share;
use crate::{Descriptor, Digest, Item, Key, Kind, Name, SetId, Signature, TensorMeta, validate};

/// A call on a link. Unlike a descriptor it cannot hold a bucket, so decoding never recurses.
type Call = (Key, Kind, SmallVec<[TensorMeta; 1]>, bool);

impl Bucket {
    /// Whether a bucket can hold such a call: a collective on tensors whose shapes are the same on all ranks.
    pub(crate) fn can_hold(call: &Descriptor) -> bool {
        matches!(call.key.name, Name::Tensor(_) | Name::Unnamed)
            && matches!(call.signature, Signature::Tensors { kind, .. } if !kind.is_ragged() && !kind.is_transfer())
    }

    /// `None` unless there are calls, and they can all be in one batch.
    pub(crate) fn new(calls: impl IntoIterator<Item = Arc<Descriptor>>) -> Option<Self> {
        let items: Box<[Item]> = calls.into_iter().map(|call| Item::new(call, 0)).collect();
        let first = &items.first()?.descriptor;
        let mut bytes = 0_usize;
        for item in &items {
            if !(Self::can_hold(&item.descriptor) && can_share(first, &item.descriptor)) {
                return None;
            }
            bytes = bytes.saturating_add(validate::size(item).ok()?);
        }
        let calls = Vec::from_iter(items.iter().map(|item| &*item.descriptor));
        let footprint = items.iter().map(|it| size_of::<Item>() + it.descriptor.footprint()).sum();
        Some(Self { digest: digest_of(&calls), items, bytes, footprint, names: OnceLock::new() })
    }

    pub(crate) fn into_descriptor(self) -> Arc<Descriptor> {
        let key = Key { set: self.set(), name: Name::Bucket };
        Arc::new(Descriptor { key, signature: Signature::Bucket(self.into()) })
    }

    /// The calls, as the operations of a batch. Their `last` is not set.
    pub fn items(&self) -> &[Item] {
        &self.items
    }

    pub fn has_call_named(&self, name: &Name) -> bool {
        let names = || self.items.iter().map(|item| item.descriptor.key.name.clone()).collect();
        self.names.get_or_init(names).contains(name)
    }

    pub(crate) fn set(&self) -> SetId {
        self.items[0].descriptor.key.set
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn footprint(&self) -> usize {
        self.footprint
    }

    pub(crate) fn digest(&self) -> &Digest {
        &self.digest
    }
}

impl PartialEq for Bucket {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Serialize for Bucket {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.items.iter().map(|item| {
            let (kind, tensors) = item.signature();
            (&item.descriptor.key, kind, tensors, item.descriptor.is_on_device())
        }))
    }
}

impl<'de> Deserialize<'de> for Bucket {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let descriptor = |(key, kind, tensors, on_device): Call| {
            Arc::new(Descriptor { key, signature: Signature::Tensors { kind, tensors, on_device } })
        };
        let calls = Vec::deserialize(deserializer)?.into_iter().map(descriptor);
        Self::new(calls).ok_or_else(|| de::Error::custom("the calls do not make a bucket"))
    }
}
