//! Lets a front find out whether the host can have read an operation's results yet. Like
//! [`crate::erased`], this is not stable.

use std::any::Any;
use std::sync::Weak;

use super::device::{ContextGuard, Event};
use super::stream_sync::StreamSync;
use crate::Pending;

/// The end of an operation's kernels on this rank's GPU. Streams that wait for the operation go on
/// from there, before it is known whether the operation has succeeded.
#[derive(Clone)]
pub struct LocalEnd(Weak<Event>);

impl LocalEnd {
    /// The operation must have been launched, or have ended.
    pub fn of<T, B>(pending: &Pending<T, B>) -> Self {
        let operands = pending.device_operands().map(|it| it as &dyn Any);
        let operands = operands.and_then(<dyn Any>::downcast_ref::<StreamSync>);
        Self(operands.map(StreamSync::end_of_batch).unwrap_or_default())
    }

    /// Until this is true, nothing that is ordered behind the operation has run. It never blocks.
    pub fn is_reached(&self) -> bool {
        let _context = ContextGuard::new();
        // The NCCL thread keeps the event for as long as the batch is in flight.
        self.0.upgrade().is_none_or(|end| end.is_done().unwrap_or(true))
    }
}
