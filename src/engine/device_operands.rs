//! The device memory of one operation, as callers and the engine see it.

use std::any::Any;
use std::sync::Arc;

use super::Completion;
use crate::buffer::Output;
use crate::error::Result;

/// Done when an operation has been queued on its device, or has ended without getting there.
pub(crate) type DeviceLaunch = Arc<Completion<Arc<dyn DeviceOperands>>>;

/// Made by [`DeviceBackend::accept`](super::DeviceBackend::accept). The caller's thread calls these
/// methods, because they concern the caller's streams.
pub(crate) trait DeviceOperands: Any + Send + Sync {
    /// The number of the device on its host.
    fn device(&self) -> usize;

    /// The size of the first tensor. For the copy of a send, it is 0 unless the copy has been made.
    fn input_bytes(&self) -> usize;

    /// Returns a guard that restores this thread's current device when it is dropped. Hold the guard
    /// while the operation's buffers may be dropped, since freeing them changes the current device.
    fn keep_context(&self) -> Box<dyn Any>;

    /// Takes the results of an operation that has been launched. `None` if the caller must instead wait
    /// on the host until the operation has ended.
    fn take_launched(&self) -> Option<Vec<Output>>;

    /// Makes the caller's streams wait for the results, unless those are known to be there.
    fn order_after_launch(&self) -> Result<()>;

    /// Makes the caller's streams wait for any kernels that a failed operation has left on the device.
    fn order_after_failure(&self);

    /// Says that the operation has ended. Unlike the other methods, the engine calls this.
    fn note_end(&self);
}
