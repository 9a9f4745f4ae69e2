//! A data set that is divided among the ranks anew in each epoch.
//!
//! A loader of burn can only be cut into contiguous slices, and shuffles within each slice. So items move
//! between ranks only if they are dealt below the loader, in its data set.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use burn::data::dataset::{Dataset, DatasetError};
use ringfuse::Communicator;
use ringfuse::training::Sampler;

/// This rank's part of a data set. In each epoch of [`training_strategy`](crate::training_strategy), all
/// items are shuffled and dealt to the ranks, as by a [`Sampler`]. This type needs the `train` feature.
///
/// Build the training loader from a clone, which shares the items and their order.
#[doc(alias = "DistributedSampler")]
pub struct DistributedDataset<I> {
    items: Arc<dyn Dataset<I>>,
    pub(crate) order: Arc<Order>,
}

impl<I> DistributedDataset<I> {
    /// All ranks must give the same items and the same seed. It does not communicate.
    pub fn new(comm: &Communicator, items: impl Dataset<I> + 'static, seed: u64) -> Self {
        let order = Order { len: items.len(), seed, own: RwLock::default() };
        order.set_epoch(comm, 1);
        Self { items: Arc::new(items), order: Arc::new(order) }
    }
}

impl<I> Dataset<I> for DistributedDataset<I> {
    fn get(&self, index: usize) -> Result<I, DatasetError> {
        self.items.get(self.order.with_own(|own| own[index]))
    }

    fn get_many(&self, indexes: Vec<usize>) -> Result<Vec<I>, DatasetError> {
        self.items.get_many(self.order.with_own(|own| indexes.iter().map(|&at| own[at]).collect()))
    }

    fn len(&self) -> usize {
        self.order.with_own(<[_]>::len)
    }
}

impl<I> Clone for DistributedDataset<I> {
    fn clone(&self) -> Self {
        Self { items: self.items.clone(), order: self.order.clone() }
    }
}

impl<I> fmt::Debug for DistributedDataset<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedDataset").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Which items this rank has in the present epoch.
pub struct Order {
    /// The number of items of all ranks.
    pub len: usize,
    pub seed: u64,
    /// It has the same length in every epoch.
    own: RwLock<Vec<usize>>,
}

impl Order {
    pub fn set_epoch(&self, comm: &Communicator, epoch: usize) {
        let own = Sampler::new(self.len).seed(self.seed).shard(comm, epoch as u64);
        *self.own.write().unwrap_or_else(PoisonError::into_inner) = own;
    }

    pub fn with_own<T>(&self, read: impl FnOnce(&[usize]) -> T) -> T {
        read(&self.own.read().unwrap_or_else(PoisonError::into_inner))
    }
}
