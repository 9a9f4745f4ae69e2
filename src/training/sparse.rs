//! Gradients that touch only some rows of a matrix.

use crate::error::error;
use crate::{Communicator, Result, Shaped};

/// Rows of equal width, each with an id. An id may come more than once, and then its rows add up.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseRows {
    ids: Vec<u64>,
    values: Vec<f32>,
    width: usize,
}

impl SparseRows {
    /// `values` has `width` for each id. A rank with no rows gives two empty vectors.
    pub fn new(ids: Vec<u64>, values: Vec<f32>, width: usize) -> Result<Self> {
        if width == 0 || ids.len().checked_mul(width) != Some(values.len()) {
            let (rows, len) = (ids.len(), values.len());
            return Err(error!(
                InvalidArgument,
                "{len} values are not {rows} rows of width {width}"
            ));
        }
        Ok(Self { ids, values, width })
    }

    /// One for each row.
    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// The rows, one after the other.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Each id with its row.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &[f32])> {
        self.ids.iter().copied().zip(self.values.chunks(self.width))
    }

    /// Multiplies all values.
    pub fn scale(&mut self, factor: f32) {
        self.values.iter_mut().for_each(|value| *value *= factor);
    }

    pub(super) fn append(&mut self, mut other: Self) {
        self.ids.append(&mut other.ids);
        self.values.append(&mut other.values);
    }

    /// One row for each id, in rising order. Rows are added in the order in which they stand.
    pub(super) fn merged(&self) -> Self {
        let mut rows: Vec<_> = self.iter().collect();
        rows.sort_by_key(|(id, _)| *id);
        let mut merged = Self { ids: Vec::new(), values: Vec::new(), width: self.width };
        for same in rows.chunk_by(|a, b| a.0 == b.0) {
            let start = merged.values.len();
            merged.ids.push(same[0].0);
            merged.values.extend(same[0].1);
            same[1..].iter().for_each(|(_, row)| add(&mut merged.values[start..], row));
        }
        merged
    }
}

/// The sum of all ranks' rows: one for each id, in rising order, with the same bits on all ranks.
///
/// Each rank first adds its own rows of an id, in their order, and the ranks' sums are added in rank
/// order. A rank that has joined has no rows.
pub fn sparse_allreduce(comm: &Communicator, name: &str, rows: &SparseRows) -> Result<SparseRows> {
    let SparseRows { ids, values, width } = rows.merged();
    let values = comm.allgather_async(name, Shaped::new(values, [ids.len(), width]));
    let ids = comm.allgather_async(&format!("ringfuse.ids of {name}"), ids);
    Ok(SparseRows { values: values.wait()?.into_inner(), ids: ids.wait()?.into_inner(), width }
        .merged())
}

pub(super) fn add(sum: &mut [f32], more: &[f32]) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}
