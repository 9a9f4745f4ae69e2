use super::Shaped;

/// Rows from all ranks, concatenated in rank order: the result of allgather and alltoall.
#[derive(Clone, Debug, PartialEq)]
pub struct Gathered<O> {
    rows: Shaped<O>,
    counts: Vec<usize>,
}

impl<O> Gathered<O> {
    pub(crate) fn new(rows: Shaped<O>, counts: Vec<usize>) -> Self {
        Self { rows, counts }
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

    /// Drops the counts and the shape.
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
