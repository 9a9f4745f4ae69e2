//! The kinds of memory that a benchmark's tensors can be in. `cuda.rs` adds the memory of a GPU.

use std::borrow::Cow;
use std::ops::DerefMut;

use super::case::Case;
use crate::cli::error::Result;
use crate::{Buffer, BufferMut, Element};

/// A function that runs one step on these tensors without ringfuse, if there is a way to do that.
pub type BareStep<'a, B> = Option<Box<dyn FnMut(&mut [B]) -> Result<()> + 'a>>;

pub trait Memory<T: Element> {
    type Buffer: BufferMut<Element = T> + Send + 'static;

    fn allocate(&self, len: usize) -> Result<Self::Buffer>;
    /// Fills the buffer with repeats of `pattern`, and returns only when that is done.
    fn fill(&self, buffer: &mut Self::Buffer, pattern: &[T]) -> Result<()>;
    fn read<'a>(&self, buffer: &'a Self::Buffer) -> Result<Cow<'a, [T]>>;
    fn read_result(&self, result: <Self::Buffer as Buffer>::Owned) -> Result<Vec<T>>;

    /// The same step, done directly by the library that ringfuse calls. All ranks call this.
    fn bare_step(&self, _: Case<'_>, _: &[Self::Buffer]) -> Result<BareStep<'_, Self::Buffer>> {
        Ok(None)
    }
}

/// Host memory. The function allocates a buffer of the given length.
pub struct Host<'a, B>(pub &'a dyn Fn(usize) -> Result<B>);

impl<T: Element, B> Memory<T> for Host<'_, B>
where
    B: BufferMut<Element = T, Owned = Vec<T>> + DerefMut<Target = [T]> + Send + 'static,
{
    type Buffer = B;

    fn allocate(&self, len: usize) -> Result<B> {
        self.0(len)
    }

    fn fill(&self, buffer: &mut B, pattern: &[T]) -> Result<()> {
        buffer.chunks_mut(pattern.len()).for_each(|it| it.copy_from_slice(&pattern[..it.len()]));
        Ok(())
    }

    fn read<'a>(&self, buffer: &'a B) -> Result<Cow<'a, [T]>> {
        Ok(Cow::Borrowed(buffer))
    }

    fn read_result(&self, result: Vec<T>) -> Result<Vec<T>> {
        Ok(result)
    }
}
