//! The names that one communicator has in use. It also remembers the descriptor that each name last
//! had, so that a repeated call allocates nothing.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use proto::{Descriptor, Key, Name, SetId, Signature};

use super::call::UNNAMED;

/// When the descriptors take more bytes than this, those whose names are not in use are forgotten.
const CACHE_BYTES: usize = 4 << 20;

pub(crate) struct Names {
    set: SetId,
    entries: HashMap<Arc<str>, Arc<Entry>>,
    footprint: usize,
    sweep_at: usize,
}

struct Entry {
    descriptor: Arc<Descriptor>,
    digest: OnceLock<[u8; 16]>,
    is_in_use: AtomicBool,
}

/// While this exists, its name cannot be submitted again.
pub(crate) struct NameGuard(Arc<Entry>);

impl NameGuard {
    pub fn descriptor(&self) -> &Arc<Descriptor> {
        &self.0.descriptor
    }

    pub fn digest(&self) -> [u8; 16] {
        *self.0.digest.get_or_init(|| self.0.descriptor.digest())
    }
}

impl Drop for NameGuard {
    fn drop(&mut self) {
        self.0.is_in_use.store(false, Relaxed);
    }
}

impl Names {
    pub fn new(set: SetId) -> Self {
        Self { set, entries: HashMap::default(), footprint: 0, sweep_at: CACHE_BYTES }
    }

    /// Marks a name as in use. `None` if it is in use already, which [`UNNAMED`] never is.
    pub fn reserve(&mut self, name: &str, signature: Signature) -> Option<NameGuard> {
        let name = match self.entries.get_key_value(name) {
            Some((_, entry)) if name != UNNAMED && entry.is_in_use.load(Relaxed) => return None,
            Some((_, entry)) if entry.descriptor.signature == signature => {
                entry.is_in_use.store(true, Relaxed);
                return Some(NameGuard(entry.clone()));
            }
            Some((name, entry)) => {
                self.footprint -= entry.descriptor.footprint();
                name.clone()
            }
            None => Arc::from(name),
        };
        let wire_name =
            if &*name == UNNAMED { Name::Unnamed } else { Name::Tensor(name.clone().into()) };
        let key = Key { set: self.set, name: wire_name };
        let entry = Arc::new(Entry {
            descriptor: Arc::new(Descriptor { key, signature }),
            digest: OnceLock::new(),
            is_in_use: true.into(),
        });
        self.footprint += entry.descriptor.footprint();
        self.entries.insert(name, entry.clone());
        if self.footprint > self.sweep_at {
            self.entries.retain(|_, entry| entry.is_in_use.load(Relaxed));
            self.footprint = self.entries.values().map(|entry| entry.descriptor.footprint()).sum();
            self.sweep_at = CACHE_BYTES.max(2 * self.footprint);
        }
        Some(NameGuard(entry))
    }
}
