//! What the engine returns for a tensor, if the operation does more than overwrite it.

use std::any::Any;

use bytemuck::allocation::cast_vec;
use bytemuck::{Pod, cast_slice_mut};
use proto::{DType, Shape};

use crate::sys::unfilled_vec;

/// The result for one tensor.
pub struct Output {
    /// The elements, or `None` if they are in an output that the caller supplied.
    pub storage: Option<Storage>,
    /// The number of rows, and then the shape of a row.
    pub shape: Shape,
    /// How many rows came from each rank of the communicator. Empty for a reducescatter or a receive.
    pub counts: Vec<usize>,
    /// For a receive, the rank of the communicator that sent the elements.
    pub source: Option<usize>,
}

/// Memory that the engine has allocated for a result. Host memory has the alignment of its elements,
/// so that it can become their `Vec` without a copy.
pub enum Storage {
    /// Host memory for elements of 1 byte.
    Width1(Vec<u8>),
    /// Host memory for elements of 2 bytes.
    Width2(Vec<u16>),
    /// Host memory for elements of 4 bytes.
    Width4(Vec<u32>),
    /// Host memory for elements of 8 bytes.
    Width8(Vec<u64>),
    /// Device memory, whose type only the device backend knows.
    Device(Box<dyn Any + Send>),
}

impl Storage {
    /// Host memory for `len` elements, all of which the caller must overwrite. `None` if there is not
    /// enough memory.
    pub fn unfilled(dtype: DType, len: usize) -> Option<Self> {
        match dtype.size() {
            1 => unfilled_vec(len).map(Self::Width1),
            2 => unfilled_vec(len).map(Self::Width2),
            4 => unfilled_vec(len).map(Self::Width4),
            _ => unfilled_vec(len).map(Self::Width8),
        }
    }

    /// The bytes of host memory. This panics for device memory.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Width1(words) => words,
            Self::Width2(words) => cast_slice_mut(words),
            Self::Width4(words) => cast_slice_mut(words),
            Self::Width8(words) => cast_slice_mut(words),
            Self::Device(_) => unreachable!("the host touches only its own memory"),
        }
    }

    pub(super) fn into_vec<T: Pod>(self) -> Vec<T> {
        match self {
            Self::Width1(words) => cast_vec(words),
            Self::Width2(words) => cast_vec(words),
            Self::Width4(words) => cast_vec(words),
            Self::Width8(words) => cast_vec(words),
            Self::Device(_) => unreachable!("a result lies where its input does"),
        }
    }
}
