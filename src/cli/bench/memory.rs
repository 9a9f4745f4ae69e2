//! The places where a benchmark's tensors can lie.

use std::borrow::Cow;

use crate::{Buffer, BufferMut, Communicator, Shared};

use super::case::Collective;
use super::value::Value;
use crate::cli::Failure;

/// Runs one step without ringfuse.
pub type Bare<'a, B> = Box<dyn FnMut(&mut [B]) -> Result<(), Failure> + 'a>;

pub trait Memory<T: Value> {
    type Buffer: BufferMut<Element = T> + Send + 'static;

    fn allocate(&self, comm: &Communicator, len: usize) -> Result<Self::Buffer, Failure>;
    /// Repeats `pattern`, and returns when that is done.
    fn fill(&self, buffer: &mut Self::Buffer, pattern: &[T]) -> Result<(), Failure>;
    fn read<'a>(&self, buffer: &'a Self::Buffer) -> Result<Cow<'a, [T]>, Failure>;
    fn read_result(&self, result: <Self::Buffer as Buffer>::Owned) -> Result<Vec<T>, Failure>;

    /// The same work by the library that ringfuse calls, if there is one. All ranks call this.
    fn bare(
        &self,
        _: &Communicator,
        _: Collective,
        _: &[Self::Buffer],
    ) -> Result<Option<Bare<'_, Self::Buffer>>, Failure> {
        Ok(None)
    }
}

/// Host memory, which this function allocates.
pub struct Host<B>(pub fn(&Communicator, usize) -> Result<B, Failure>);

impl<T: Value> Host<Vec<T>> {
    pub const HEAP: Self = Self(|_, len| Ok(vec![T::of(0); len]));
}

impl<T: Value> Host<Shared<T>> {
    pub const SHARED: Self = Self(|comm, len| Ok(comm.shared_buffer(len)?));
}

impl<T: Value, B> Memory<T> for Host<B>
where
    B: BufferMut<Element = T, Owned = Vec<T>> + std::ops::DerefMut<Target = [T]> + Send + 'static,
{
    type Buffer = B;

    fn allocate(&self, comm: &Communicator, len: usize) -> Result<B, Failure> {
        self.0(comm, len)
    }

    fn fill(&self, buffer: &mut B, pattern: &[T]) -> Result<(), Failure> {
        for part in buffer.chunks_mut(pattern.len()) {
            part.copy_from_slice(&pattern[..part.len()]);
        }
        Ok(())
    }

    fn read<'a>(&self, buffer: &'a B) -> Result<Cow<'a, [T]>, Failure> {
        Ok(Cow::Borrowed(buffer))
    }

    fn read_result(&self, result: Vec<T>) -> Result<Vec<T>, Failure> {
        Ok(result)
    }
}
