//! The traits by which a device backend plugs into the engine. The `cuda` feature implements them.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proto::{
    Batch, Checked, CommCommand, Descriptor, Key, LaunchMode, Layout, MemberId, NcclComm, Node,
    Policy, Rank, RankArgs,
};

use super::executor::Executor;
use super::inbox::Inbox;
use super::outbox::DeviceCopier;
use super::{DeviceLaunch, DeviceOperands, Operation};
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

    /// Takes note of an accepted call that is about to be submitted, and says how it will be launched.
    fn admit(&self, call: DeviceCall<'_>) -> LaunchMode;

    /// Says that this thread is about to wait for an operation's launch. If the operation may go ahead of its
    /// decision, this calls `announce` and then launches it.
    fn launch_ahead(&self, rank: Rank, launch: &DeviceLaunch, announce: &dyn Fn(&Key));

    /// No operation is launched ahead while the returned value lives.
    fn keep_from_launching_ahead(&self) -> Box<dyn Send>;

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

/// A call whose tensors are on a device.
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct DeviceCall<'a> {
    pub rank: Rank,
    pub descriptor: &'a Arc<Descriptor>,
    pub args: &'a RankArgs,
    pub operation: &'a Operation,
    /// Whether the caller of a ragged collective has said how many rows each rank sends to it.
    pub knows_rows: bool,
}

/// Carries out the decisions that concern devices, for all ranks of a member. Each such decision is a
/// *task*. The event loop calls these methods, so none but `fail` may block.
pub(crate) trait DeviceExecutor: DeviceCopier + Send {
    fn status(&self) -> DeviceStatus;

    /// Starts a batch, whose operations it takes from the ranks' `executors`.
    fn run(&mut self, batch: Batch, executors: &mut [Executor], now: Instant) -> Checked;

    fn handle_command(
        &mut self,
        comm: NcclComm,
        command: CommCommand,
        executors: &mut [Executor],
        inbox: &Inbox,
    ) -> Checked;

    /// Takes the operations of the member's ranks that a decision has failed with `cause`. If they have
    /// been launched ahead, this returns the error with which the whole job must fail.
    fn withdraw(&mut self, operations: &[DeviceLaunch], cause: &Error) -> Result<()>;

    /// Says whether a caller is spinning while it waits, so that every microsecond counts.
    fn set_urgent(&mut self, is_urgent: bool);

    /// Tells `node` what has happened on the devices, and returns whether anything has.
    fn progress(&mut self, node: &mut Node, now: Duration) -> Result<bool>;

    /// Lets no more operations be launched ahead. Returns whether the devices may be using the memory of an
    /// operation that no batch has taken: one that was launched ahead, or a send that is being copied.
    fn begin_to_fail(&mut self) -> bool;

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
    /// How many batches have been launched ahead, and have since been decided.
    pub decided_ahead: u64,
    /// Whether other members may still need this one, for a task or in an NCCL communicator.
    pub is_needed: bool,
}
