//! Streams of a tensor's bytes. They let the toolkit read and write a tensor of any framework without
//! a copy of the whole.

use crate::{Element, Result};

/// Takes a tensor's bytes in row-major order, in one piece or in several. Each piece consists of whole,
/// aligned elements.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

/// Passes a tensor's bytes to a sink.
pub type Source<'a> = Box<dyn Fn(Sink<'_>) -> Result<()> + 'a>;

/// Tensors are copied in pieces of at most this size, so that saving and loading need little memory.
pub const PIECE_BYTES: usize = 4 << 20;

/// Makes a source of values that lie in host memory.
pub fn source<'a, T: Element>(values: impl AsRef<[T]> + 'a) -> Source<'a> {
    Box::new(move |sink| sink(bytemuck::cast_slice(values.as_ref())))
}

/// Collects the elements that `source` gives.
pub fn to_vec<T: Element>(source: &Source<'_>) -> Result<Vec<T>> {
    let mut values = Vec::new();
    source(&mut |piece| {
        values.extend_from_slice(elements(piece));
        Ok(())
    })?;
    Ok(values)
}

/// Overwrites `values` with the elements that `source` gives, which must be as many.
pub fn fill<T: Element>(values: &mut [T], source: &Source<'_>) -> Result<()> {
    let mut rest: &mut [u8] = bytemuck::cast_slice_mut(values);
    source(&mut |piece| {
        rest.split_off_mut(..piece.len()).expect("the sizes agree").copy_from_slice(piece);
        Ok(())
    })
}

/// Returns the elements of one piece. An empty piece need not be aligned.
pub(super) fn elements<T: Element>(piece: &[u8]) -> &[T] {
    if piece.is_empty() { &[] } else { bytemuck::cast_slice(piece) }
}
