//! Gradients that have values for only some rows of a matrix.

use crate::error::error;
use crate::{Communicator, Result, Shaped};

/// Some rows of a matrix, each with its row number, called its id. If an id appears more than once,
/// its rows add up.
#[doc(alias("IndexedSlices", "sparse_coo_tensor"))]
#[derive(Clone, Debug, PartialEq)]
pub struct SparseRows {
    ids: Vec<u64>,
    values: Vec<f32>,
    width: usize,
}

impl SparseRows {
    /// Takes `width` values for each id, one row after the other. A rank with no rows passes two
    /// empty vectors. It is an error if `width` is 0, or if the lengths do not fit together.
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

    /// Returns the id of each row.
    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// Returns the rows, one after the other.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// Returns the number of values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Iterates over the ids, each with its row.
    pub fn iter(&self) -> impl Iterator<Item = (u64, &[f32])> {
        self.ids.iter().copied().zip(self.values.chunks(self.width))
    }

    /// Multiplies all values by `factor`.
    pub fn scale(&mut self, factor: f32) {
        self.values.iter_mut().for_each(|value| *value *= factor);
    }

    pub(super) fn empty(width: usize) -> Self {
        Self { ids: Vec::new(), values: Vec::new(), width }
    }

    pub(super) fn concat(mut self, other: Self) -> Self {
        self.ids.extend(other.ids);
        self.values.extend(other.values);
        self
    }

    /// Returns one row for each id, sorted by id. The rows of one id are added in their present
    /// order.
    pub(super) fn coalesced(&self) -> Self {
        let mut rows: Vec<_> = self.iter().collect();
        rows.sort_by_key(|(id, _)| *id);
        let mut coalesced = Self::empty(self.width);
        for same in rows.chunk_by(|a, b| a.0 == b.0) {
            let start = coalesced.values.len();
            coalesced.ids.push(same[0].0);
            coalesced.values.extend(same[0].1);
            same[1..].iter().for_each(|(_, row)| add(&mut coalesced.values[start..], row));
        }
        coalesced
    }
}

/// Sums the rows of all ranks. The result has one row for each id, sorted by id, and has the same
/// bits on all ranks.
///
/// Each rank first adds up its own rows of an id, in the order given. The sums of the ranks are
/// then added in rank order. A rank that has joined contributes no rows.
#[doc(alias("sparse_allreduce_async", "sparse_all_reduce"))]
pub fn sparse_allreduce(comm: &Communicator, name: &str, rows: &SparseRows) -> Result<SparseRows> {
    let SparseRows { ids, values, width } = rows.coalesced();
    let values = comm.allgather_async(name, Shaped::new(values, [ids.len(), width]));
    let ids = comm.allgather_async(&format!("ringfuse.ids of {name}"), ids);
    let (values, ids) = (values.wait()?.into_inner(), ids.wait()?.into_inner());
    Ok(SparseRows { ids, values, width }.coalesced())
}

pub(super) fn add(sum: &mut [f32], more: &[f32]) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}
