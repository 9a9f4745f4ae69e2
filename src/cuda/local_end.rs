//! Lets a front order its own streams behind an operation, and find out whether the host can have read the
//! results yet. Like [`crate::erased`], this is not stable.

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::device::{ContextGuard, Event, IgnoreCaptures, Stream, cuda_error};
use super::stream_sync::StreamSync;
use crate::{Pending, Result};

/// The end of an operation's kernels on this rank's GPU. Streams that wait for the operation go on
/// from there, before it is known whether the operation has succeeded.
///
/// It says nothing before the operation has been launched, or has ended.
#[derive(Clone)]
pub struct LocalEnd {
    operation: Arc<StreamSync>,
    /// Follows the kernels that the front has added to the operation.
    postponed: Option<Arc<Event>>,
}

impl LocalEnd {
    /// `None` for an operation on the host.
    pub fn of<T, B>(pending: &Pending<T, B>) -> Option<Self> {
        let operands: Arc<dyn Any + Send + Sync> = pending.device_operands()?.clone();
        Some(Self { operation: operands.downcast().ok()?, postponed: None })
    }

    /// Whether the operation is part of a CUDA graph. Its kernels then run at each replay.
    pub fn is_captured(&self) -> bool {
        self.operation.is_captured
    }

    /// Until this is true, nothing that is ordered behind the operation has run. It never blocks.
    pub fn is_reached(&self) -> bool {
        let (_context, _mode) = (ContextGuard::new(), IgnoreCaptures::new());
        self.is_captured()
            || self.operation.end_of_batch().is_none_or(|end| end.is_done().unwrap_or(true))
    }

    /// Makes whatever is queued on `stream` from now on wait. During the operation's capture, the stream
    /// thereby becomes part of that capture.
    pub fn order(&self, stream: &Arc<CudaStream>) -> Result<()> {
        let _context = ContextGuard::new();
        // After its capture, the end of a captured operation means nothing.
        if self.operation.has_capture_ended()? {
            return Ok(());
        }
        let end = self.postponed.clone().or_else(|| self.operation.end_of_batch());
        end.map_or(Ok(()), |end| Stream(stream.clone()).wait(&end))
    }

    /// Makes later calls of [`order`](Self::order) also wait for what is on `stream` now, such as a copy of
    /// the result. That stream must have been ordered.
    pub fn postpone(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        let _context = ContextGuard::new();
        self.postponed = Some(Stream(stream.clone()).record_event()?.into());
        Ok(())
    }
}

/// Makes whatever is queued on `later` from now on wait for what is on `earlier` now.
pub fn order_streams(earlier: &Arc<CudaStream>, later: &Arc<CudaStream>) -> Result<()> {
    let _context = ContextGuard::new();
    Stream(later.clone()).wait(&Stream(earlier.clone()).record_event()?)
}

/// Blocks until the stream is idle, unless it is capturing a graph.
pub fn wait_for_stream(stream: &Arc<CudaStream>) -> Result<()> {
    let (_context, _mode) = (ContextGuard::new(), IgnoreCaptures::new());
    if Stream(stream.clone()).is_capturing()? {
        Ok(())
    } else {
        stream.synchronize().map_err(cuda_error)
    }
}
