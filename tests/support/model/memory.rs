//! Where a random program keeps its tensors, so that one model serves the host and the GPU.

use ringfuse::{BufferMut, Pending, Result, Shaped};

use super::Value;

/// A kind of memory. `store` copies values into a new buffer there, and `load` copies them back.
pub trait Memory: 'static {
    /// A buffer of this kind of memory.
    type Of<T: Value>: BufferMut<Element = T, Owned = Self::Of<T>> + Send + 'static;

    fn store<T: Value>(&self, values: &[T]) -> Self::Of<T>;

    fn load<T: Value>(buffer: &Self::Of<T>) -> Vec<T>;

    /// Returns as soon as the result may be used in this memory.
    fn wait_for_launch<T, B>(pending: Pending<T, B>) -> Result<T> {
        pending.wait()
    }

    fn store_all<T: Value>(&self, tensors: &[Shaped<Vec<T>>]) -> Vec<Shaped<Self::Of<T>>> {
        tensors
            .iter()
            .map(|tensor| Shaped::new(self.store(tensor.as_slice()), tensor.shape()))
            .collect()
    }

    fn load_all<T: Value>(tensors: Vec<Shaped<Self::Of<T>>>) -> Vec<Shaped<Vec<T>>> {
        tensors
            .iter()
            .map(|tensor| Shaped::new(Self::load(tensor.get_ref()), tensor.shape()))
            .collect()
    }
}

/// Ordinary heap memory.
pub struct Host;

impl Memory for Host {
    type Of<T: Value> = Vec<T>;

    fn store<T: Value>(&self, values: &[T]) -> Vec<T> {
        values.to_vec()
    }

    fn load<T: Value>(buffer: &Vec<T>) -> Vec<T> {
        buffer.clone()
    }
}
