//! The names that one communicator has in use, and the descriptors that they last had.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use crate::protocol::{Descriptor, Key, Name, SetId, Signature};

/// Above this many bytes of descriptors, those of names that are not in use are forgotten.
const CACHE_BYTES: usize = 4 << 20;

pub(crate) struct Names {
    set: SetId,
    entries: HashMap<Arc<str>, Arc<Entry>>,
    weight: usize,
    sweep_at: usize,
}

struct Entry {
    descriptor: Arc<Descriptor>,
    held: AtomicBool,
}

/// Keeps a name from being submitted again.
pub(crate) struct Hold(Arc<Entry>);

impl Hold {
    pub fn descriptor(&self) -> &Arc<Descriptor> {
        &self.0.descriptor
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.held.store(false, Relaxed);
    }
}

impl Names {
    pub fn new(set: SetId) -> Self {
        Self { set, entries: HashMap::default(), weight: 0, sweep_at: CACHE_BYTES }
    }

    /// `None` if the name is held. A repeated call reuses its descriptor and allocates nothing.
    pub fn hold(&mut self, name: &str, signature: Signature) -> Option<Hold> {
        let name = match self.entries.get_key_value(name) {
            Some((_, entry)) if entry.held.load(Relaxed) => return None,
            Some((_, entry)) if entry.descriptor.signature == signature => {
                entry.held.store(true, Relaxed);
                return Some(Hold(entry.clone()));
            }
            Some((name, entry)) => {
                self.weight -= entry.descriptor.weight();
                name.clone()
            }
            None => Arc::from(name),
        };
        let key = Key { set: self.set, name: Name::Tensor(name.clone().into()) };
        let entry = Arc::new(Entry {
            descriptor: Arc::new(Descriptor { key, signature }),
            held: true.into(),
        });
        self.weight += entry.descriptor.weight();
        self.entries.insert(name, entry.clone());
        if self.weight > self.sweep_at {
            self.entries.retain(|_, entry| entry.held.load(Relaxed));
            self.weight = self.entries.values().map(|entry| entry.descriptor.weight()).sum();
            self.sweep_at = CACHE_BYTES.max(2 * self.weight);
        }
        Some(Hold(entry))
    }
}
