//! The result of gather, allgather and alltoall.

use std::ops::Deref;

use super::{Buffer, Output, Shaped};

/// Rows from all ranks, concatenated in rank order: the result of gather, allgather and alltoall.
///
/// It dereferences to its container, so it can be indexed and iterated like a `Vec`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gathered<O> {
    rows: Shaped<O>,
    counts: Vec<usize>,
}

impl<O> Gathered<O> {
    /// The result that the engine has allocated for `input`.
    pub(crate) fn of_result<I: Buffer<Owned = O> + ?Sized>(
        (mut output, input): (Output, &I),
    ) -> Self {
        Self {
            counts: std::mem::take(&mut output.counts),
            rows: Shaped::of_result((output, input)),
        }
    }

    /// How many rows came from each rank. A joined rank has 0.
    pub fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// The total number of rows, then the dimensions of a row.
    pub fn shape(&self) -> &[usize] {
        self.rows.shape()
    }

    /// The container of the elements.
    pub fn get_ref(&self) -> &O {
        self.rows.get_ref()
    }

    /// The container of the elements, without the counts and the shape.
    pub fn into_inner(self) -> O {
        self.rows.into_inner()
    }
}

impl<T> Gathered<Vec<T>> {
    /// The elements in row-major order.
    pub fn as_slice(&self) -> &[T] {
        self.rows.as_slice()
    }
}

impl<O> Deref for Gathered<O> {
    type Target = O;

    fn deref(&self) -> &O {
        &self.rows
    }
}
