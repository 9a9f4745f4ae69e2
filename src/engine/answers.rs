//! Checks that a decision fits the operation that it answers, before any of its memory is touched.
//!
//! The node has checked the decision by itself. But only this rank knows what it has asked for.

use std::sync::Arc;

use proto::{Batch, Checked, Descriptor, Item, Kind, Outcome, Rank, Signature};

use super::RankInSet;
use super::open_operations::OpenOperation;
use crate::buffer::Regions;

pub(super) const NO_REQUEST: &str = "a decision answers no request";
const OTHER_CALL: &str = "a decision does not fit the call that it answers";

impl OpenOperation {
    /// Checks the item of `batch` that answers this operation of `rank`.
    #[inline]
    pub(super) fn check_item(&self, item: &Item, batch: &Batch, rank: Rank) -> Checked {
        let (ours, theirs) = (&self.descriptor, &item.descriptor);
        let fits = match &ours.signature {
            // The item has the descriptor of the receive, whose shape may differ.
            Signature::Tensors { kind: Kind::Send { .. }, on_device, .. } => {
                (ours.bytes(), *on_device) == (theirs.bytes(), theirs.is_on_device())
            }
            signature => {
                (Arc::ptr_eq(ours, theirs) || *signature == theirs.signature)
                    && self.operation.rank_in_set == RankInSet::of(rank, &batch.set)
                    && (item.shared_offsets.is_empty() || self.operation.is_exposed())
                    && (item.rows.is_empty() || self.fits_rows(item, batch, rank))
            }
        };
        fits.then_some(()).ok_or(OTHER_CALL)
    }

    /// Whether this rank sends the rows that it has, and receives no more than its outputs hold.
    fn fits_rows(&self, item: &Item, batch: &Batch, rank: Rank) -> bool {
        let (kind, metas) = item.signature();
        let (position, size) = (batch.set.position(rank), batch.set.len());
        let rows_each = item.rows.len() / batch.contributors.len();
        let own = &item.rows[batch.contributors.position(rank) * rows_each..][..rows_each];
        self.operation.tensors.iter().enumerate().all(|(index, Regions { input, output })| {
            let bytes = |rows: usize| rows.saturating_mul(metas[index].bytes());
            let sent = if *kind == Kind::Alltoall { own.iter().sum() } else { own[index] };
            let received = || item.rows_to(position, size, index).sum();
            let output = output.as_ref().filter(|_| kind.has_result_on(position));
            bytes(sent) == input.len() && output.is_none_or(|it| bytes(received()) <= it.len())
        })
    }

    /// Checks an outcome for `descriptor` that moves no data.
    pub(super) fn check_outcome(&self, descriptor: &Descriptor, outcome: &Outcome) -> Checked {
        let fits = match *outcome {
            Outcome::BarrierPassed => self.descriptor.signature == descriptor.signature,
            Outcome::Joined { last: rank } | Outcome::Recalled { by: rank } => {
                rank < self.operation.rank_in_set.size as usize
            }
            _ => true,
        };
        fits.then_some(()).ok_or(OTHER_CALL)
    }
}
