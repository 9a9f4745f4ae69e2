//! The traits by which a device backend plugs into the engine. The `cuda` feature implements them.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proto::{Batch, CommCommand, Layout, MemberId, NcclComm, Node, Policy};

use super::DeviceOperands;
use super::executor::Executor;
use super::inbox::Inbox;
use super::outbox::DeviceCopier;
use crate::buffer::{Location, Reclaimer, Regions};
use crate::error::{Error, Result};
use crate::transport::Notifier;

/// The part of a device backend that callers use, on their own threads.
pub(crate) trait DeviceBackend: Any + Send + Sync {
    /// Takes the memory of a call whose tensors are all on devices, or says why the call is refused.
    /// `result_bytes` has the size of each tensor's result if that is known already, and is otherwise
    /// empty. `served` is the rank's device, if the rank serves only one.
    fn accept(
        &self,
        tensors: &[&Regions],
        result_bytes: &[usize],
        served: Option<usize>,
    ) -> Result<Arc<dyn DeviceOperands>, String>;

    /// Who must free memory at this location, if a free at the wrong time could deadlock.
    fn reclaimer(&self, location: &Location) -> Option<Arc<dyn Reclaimer>>;

    /// Makes the executor of member `me`. It must use `notifier` whenever it has news for the engine.
    fn executor(
        self: Arc<Self>,
        layout: Arc<Layout>,
        me: MemberId,
        policy: Policy,
        notifier: Notifier,
    ) -> Box<dyn DeviceExecutor>;
}

/// Carries out the decisions that concern devices, for all ranks of a member. Each such decision is a
/// *task*. The event loop calls these methods, so none but `fail` may block.
pub(crate) trait DeviceExecutor: DeviceCopier + Send {
    fn status(&self) -> DeviceStatus;

    /// Starts a batch, whose operations it takes from the ranks' `executors`.
    fn run(&mut self, batch: Batch, executors: &mut [Executor], now: Instant);

    fn handle_command(
        &mut self,
        comm: NcclComm,
        command: CommCommand,
        executors: &mut [Executor],
        inbox: &Inbox,
    );

    /// Tells `node` what has happened on the devices, and returns whether anything has.
    fn progress(&mut self, node: &mut Node, now: Duration) -> Result<bool>;

    /// Stops all work on the devices, and then ends every operation with `cause`.
    fn fail(&mut self, inbox: &Inbox, cause: &Error);
}

/// What the event loop needs to know about the tasks of a [`DeviceExecutor`].
#[derive(Clone, Copy, Default)]
pub(crate) struct DeviceStatus {
    /// How many tasks have not ended.
    pub backlog: usize,
    /// How many tasks there have been.
    pub started: u64,
    /// How many of the earliest tasks have all ended.
    pub ended: u64,
    /// Whether a task may still be copying the tensor of a send.
    pub is_copying: bool,
    /// Whether other members may still need this one, for a task or in an NCCL communicator.
    pub is_needed: bool,
}
