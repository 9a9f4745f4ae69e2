//! The names that one communicator has in use, and the descriptors of its recent calls. A repeated call
//! finds its descriptor with one hash, and allocates nothing.

use std::borrow::Borrow;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use proto::{Descriptor, Digest, Key, Name, SetId, Signature};

use super::habit::{Habit, Latest};

/// When the descriptors take more bytes than this, those whose names are not in use are forgotten.
const CACHE_BYTES: usize = 4 << 20;

pub(crate) struct Names<S = foldhash::fast::RandomState> {
    set: SetId,
    /// The latest call of each name.
    named: HashMap<Arc<str>, Arc<Entry>, S>,
    /// The calls that match by their order, whatever their shapes.
    unnamed: HashSet<ByDescriptor, S>,
    latest: Arc<Latest>,
    footprint: usize,
    sweep_at: usize,
}

struct Entry {
    descriptor: Arc<Descriptor>,
    digest: OnceLock<Digest>,
    is_in_use: AtomicBool,
    habit: Habit,
}

/// The descriptor of a call. While this exists, the call's name cannot be submitted again, if it has one.
pub(crate) struct NameGuard(Arc<Entry>);

impl NameGuard {
    #[inline]
    fn new(entry: Arc<Entry>) -> Self {
        entry.is_in_use.store(true, Relaxed);
        entry.habit.begin_call();
        Self(entry)
    }

    pub fn descriptor(&self) -> &Arc<Descriptor> {
        &self.0.descriptor
    }

    pub fn digest(&self) -> Digest {
        *self.0.digest.get_or_init(|| self.0.descriptor.digest())
    }

    pub fn habit(&self) -> &Habit {
        &self.0.habit
    }
}

impl Drop for NameGuard {
    #[inline]
    fn drop(&mut self) {
        self.0.habit.end_call();
        self.0.is_in_use.store(false, Relaxed);
    }
}

impl<S: BuildHasher + Default> Names<S> {
    pub fn new(set: SetId) -> Self {
        let (named, unnamed, latest) = Default::default();
        Self { set, named, unnamed, latest, footprint: 0, sweep_at: CACHE_BYTES }
    }

    /// Marks a caller's name as in use. `None` if it is in use already. The `signature` is made only if the
    /// name's latest one is not `is_same`.
    #[inline]
    pub fn reserve(
        &mut self,
        name: &str,
        is_same: impl FnOnce(&Signature) -> bool,
        signature: impl FnOnce() -> Signature,
    ) -> Option<NameGuard> {
        match self.named.get(name) {
            Some(entry) if entry.is_in_use.load(Relaxed) => None,
            Some(entry) if is_same(&entry.descriptor.signature) => {
                Some(NameGuard::new(entry.clone()))
            }
            _ => Some(self.add_named(name, signature())),
        }
    }

    /// For a call that has no name of the caller's. Any number of those may be in flight.
    #[inline]
    pub fn look_up(&mut self, name: Name, signature: Signature) -> NameGuard {
        let descriptor = Descriptor { key: Key { set: self.set, name }, signature };
        if let Some(ByDescriptor(entry)) = self.unnamed.get(&descriptor) {
            return NameGuard::new(entry.clone());
        }
        let entry = self.new_entry(descriptor);
        self.unnamed.insert(ByDescriptor(entry.clone()));
        self.sweep_around(entry)
    }

    fn add_named(&mut self, name: &str, signature: Signature) -> NameGuard {
        let name = Arc::<str>::from(name);
        let key = Key { set: self.set, name: Name::Tensor(name.clone().into()) };
        let entry = self.new_entry(Descriptor { key, signature });
        if let Some(replaced) = self.named.insert(name, entry.clone()) {
            self.footprint -= replaced.descriptor.footprint();
        }
        self.sweep_around(entry)
    }

    fn new_entry(&mut self, descriptor: Descriptor) -> Arc<Entry> {
        self.footprint += descriptor.footprint();
        let descriptor = Arc::new(descriptor);
        let habit = Habit::new(self.latest.clone());
        Arc::new(Entry { descriptor, digest: OnceLock::new(), is_in_use: true.into(), habit })
    }

    /// Keeps the cache within its limit, after `entry` has been added.
    fn sweep_around(&mut self, entry: Arc<Entry>) -> NameGuard {
        if self.footprint > self.sweep_at {
            self.unnamed.clear();
            self.named.retain(|_, entry| entry.is_in_use.load(Relaxed));
            self.footprint = self.named.values().map(|entry| entry.descriptor.footprint()).sum();
            self.sweep_at = CACHE_BYTES.max(2 * self.footprint);
        }
        NameGuard::new(entry)
    }
}

struct ByDescriptor(Arc<Entry>);

impl Borrow<Descriptor> for ByDescriptor {
    fn borrow(&self) -> &Descriptor {
        &self.0.descriptor
    }
}

impl Hash for ByDescriptor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.descriptor.hash(state);
    }
}

impl PartialEq for ByDescriptor {
    fn eq(&self, other: &Self) -> bool {
        self.0.descriptor == other.0.descriptor
    }
}

impl Eq for ByDescriptor {}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::hash::DefaultHasher;

    use proto::{DType, Kind, TensorMeta};

    use super::*;

    thread_local! {
        static HASHES: Cell<usize> = const { Cell::new(0) };
    }

    #[derive(Default)]
    struct Counting;

    impl BuildHasher for Counting {
        type Hasher = DefaultHasher;

        fn build_hasher(&self) -> DefaultHasher {
            HASHES.set(HASHES.get() + 1);
            DefaultHasher::new()
        }
    }

    #[test]
    fn a_repeated_call_finds_its_descriptor_with_one_hash() {
        let mut names = Names::<Counting>::new(SetId::WORLD);
        let mut step = || {
            let calls = (0..100).flat_map(|length| {
                let tensors = [TensorMeta::new(DType::F32, &[length])].into();
                let kind = Kind::Broadcast { root: 0 };
                let signature = Signature::Tensors { kind, tensors, on_device: false };
                let name = length.to_string();
                let named =
                    names.reserve(&name, |it| *it == signature, || signature.clone()).unwrap();
                [named, names.look_up(Name::Unnamed, signature)]
            });
            Vec::from_iter(calls.map(|guard| Arc::as_ptr(guard.descriptor())))
        };
        let first = step();
        HASHES.set(0);
        assert_eq!((step(), HASHES.get()), (first, 200));
    }
}
