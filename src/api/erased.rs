//! The entry into the engine for fronts whose tensors have no Rust type, such as the Python package.
//!
//! This module serves the fronts that are released together with this crate. It is not stable.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use proto::{DType, Kind, Parts, Shape};
use proto::{LeaveCause, Name, Signature, limits};

pub use super::call::Call;
pub use super::pending::Progress;
use super::pending::{CallGuards, IfDropped};
pub use super::prepared_job::{PreparedJob, StoreGroup, launcher_size};
use super::{Communicator, Pending, UNNAMED};
pub use crate::bootstrap::{Bootstrap, KeyValueStore};
pub use crate::buffer::{Location, Output, RawTensor, RawTensors, Storage, overlapping};
use crate::buffer::{Owned, Shared};
pub use crate::collective::row_share;
pub use crate::engine::Charge;
use crate::engine::{Recycled, Reply};
use crate::error::{Error, Result};
pub use crate::sys::SharedBlock;
pub use crate::sys::exit::exit_with_error;
pub use crate::telemetry::Stacks;

/// Starts a call on any tensors, which may differ in their element types. `owner` is dropped once the
/// operation has ended and its handle is gone, so it can keep the tensors' memory alive.
///
/// | Kind | Each tensor | The handle ends in |
/// |---|---|---|
/// | Allreduce | Works in place, or has an output | Nothing |
/// | Broadcast | Works in place | Nothing |
/// | Reduce | Works in place on the root, and is only read elsewhere | Nothing |
/// | Allgather, reducescatter, alltoall | May have an output. An allgather's input may lie within it, on a device as this rank's [`row_share`] | An [`Output`] for each tensor |
/// | Gather | May have an output, which only the root uses | The same on the root, and nothing elsewhere |
/// | Scatter | Takes this rank's part. On the root it is [`with_input`](RawTensor::with_input) | Nothing |
/// | Send | Is only read | Nothing |
/// | Receive | Takes the elements | One `Output`, with its `source` |
///
/// An error from this function is this rank's own refusal of the call, or says that
/// the rank cannot submit anything. The other ranks have then been told all that they need, so do not
/// call [`Communicator::refuse`] as well.
///
/// Set `will_wait` if the caller is going to wait for the handle at once. The background thread is
/// then not woken, which saves some microseconds. If the caller does not wait after all, the operation
/// starts at the engine's next tick.
///
/// A front cannot tell whether its program has kept a handle, and a call that matches by order has no name
/// to hold the next one back. So each such call counts as dropped, and the front must [`wait_for_room`].
pub fn submit<O: Send + 'static>(
    comm: &Communicator,
    call: Call<'_>,
    tensors: RawTensors<'static>,
    owner: O,
    will_wait: bool,
) -> Result<Pending<Vec<Output>, O>> {
    let completion = Recycled::new(Owned::new(owner));
    // SAFETY: the tensors are borrowed forever, or came from `RawTensor::new`, whose contract lasts
    // until the end of the call.
    let guards = unsafe { comm.submit(&call, tensors, completion.share(), will_wait) }?;
    let is_unnamed = call.name == UNNAMED || call.kind.is_transfer();
    Ok(handle_of(comm, completion, guards, is_unnamed, will_wait))
}

/// Starts a barrier. One that `is_unnamed` counts as the communicator's next unnamed call, so that a rank
/// which makes another call in its place causes a mismatch. `owner` and `will_wait` are as in [`submit`].
pub fn barrier<O: Send + 'static>(
    comm: &Communicator,
    is_unnamed: bool,
    owner: O,
    will_wait: bool,
) -> Result<Pending<Vec<Output>, O>> {
    let completion = Recycled::new(Owned::new(owner));
    let name = if is_unnamed { Name::Unnamed } else { Name::Barrier };
    let guards = comm.submit_barrier(name, completion.share(), will_wait)?;
    Ok(handle_of(comm, completion, guards, is_unnamed, will_wait))
}

fn handle_of<O>(
    comm: &Communicator,
    completion: Recycled<Owned<O>>,
    guards: CallGuards,
    is_unnamed: bool,
    will_wait: bool,
) -> Pending<Vec<Output>, O> {
    let driver = &comm.engine().driver;
    if !will_wait {
        driver.notify();
        if is_unnamed {
            driver.detach(comm.state().rank, &completion, 0, false);
        }
    }
    let finish = |reply: Reply, _, _| reply.into_outputs();
    Pending::new(completion, driver.clone(), Ok(guards), IfDropped::of(comm.state().rank), finish)
}

/// Counts a call that a front holds back, as [`submit`] counts one that is in flight.
pub fn charge(comm: &Communicator) -> Option<Charge> {
    comm.engine().driver.charge(comm.state().rank, 0)
}

/// Whether the operations with dropped handles are within the limits that [`Pending`] gives.
pub fn has_room(comm: &Communicator) -> bool {
    comm.engine().driver.has_room(comm.state().rank)
}

/// Blocks until there [is room](has_room), or for at most `timeout`.
pub fn wait_for_room(comm: &Communicator, timeout: Duration) {
    comm.engine().driver.wait_for_room(comm.state().rank, Instant::now().checked_add(timeout));
}

/// Closes the job's communicator, and returns only the error of a send that has returned. If the program
/// `knows_of_end`, it expects its operations to share the job's failure, so that is not returned either.
pub fn close(comm: &Communicator, knows_of_end: bool) -> Option<Error> {
    let _ = comm.close();
    check_process(comm).ok()?;
    let unreported = comm.engine().driver.unreported();
    unreported.dismiss();
    unreported.error_unless(knows_of_end)
}

/// Whether the two communicators belong to one job.
pub fn is_same_job(a: &Communicator, b: &Communicator) -> bool {
    std::ptr::eq(a.engine(), b.engine())
}

/// Does for any call what [`Communicator::refuse`] does for a collective. A refused send makes its
/// receive fail, and a refused receive drops the tensor that it would have taken.
pub fn refuse(comm: &Communicator, call: Call<'_>, reason: &str) -> Result<()> {
    comm.engine().driver.check_process()?;
    let [name, reason] =
        [call.name, reason].map(|it| &it[..it.floor_char_boundary(limits::NAME_BYTES)]);
    comm.refuse_call(&Call { name, ..call }, &format!("{call}: {reason}"))
}

/// Blocks until the operation has been launched. An operation on the host is waited for in full.
///
/// The results are undefined if the operation fails afterwards, which [`progress_to_end`] will tell.
///
/// # Safety
///
/// Only streams that wait for the operation's `cuda::LocalEnd` may use or free its memory.
pub unsafe fn wait_for_launch<T, B>(pending: Pending<T, B>) -> Result<T> {
    pending.wait_for_launch(false)
}

/// Leaves the communicator as [`Communicator::close`] does, but waits for nobody. Operations that need
/// this rank then fail with a message that gives the `error`, if there is one.
pub fn leave(comm: &Communicator, error: Option<&str>) {
    let error = error.map(|it| it[..it.floor_char_boundary(limits::NAME_BYTES)].into());
    let cause = error.map_or(LeaveCause::Close, LeaveCause::Error);
    comm.engine().driver.leave_because(comm.state(), cause);
}

/// Fails in a forked child, where another thread may have left any lock of a front held.
pub fn check_process(comm: &Communicator) -> Result<()> {
    comm.engine().driver.check_process()
}

/// The memory of a [shared buffer](Communicator::shared_buffer). A tensor in any part of it may be given
/// the location [`Location::Shared`].
pub fn shared_block(comm: &Communicator, bytes: usize) -> Result<Arc<SharedBlock>> {
    comm.shared_buffer::<u8>(bytes).map(Shared::into_block)
}

/// Says that the program wants a result, so that the calls which this rank holds for a plan start.
///
/// A front calls this whenever its program waits, polls or asks for a callback, whether or not the call has
/// ended. Of the functions here, only those that block do it by themselves.
pub fn end_bursts(comm: &Communicator) {
    comm.engine().driver.end_bursts(comm.state().rank);
}

/// Whether the operation has ended.
pub fn has_ended<T, B>(pending: &Pending<T, B>) -> bool {
    pending.has_ended()
}

/// Whether the operation has ended without an error.
pub fn has_succeeded<T, B>(pending: &Pending<T, B>) -> bool {
    pending.has_succeeded()
}

/// Takes the result of an operation. It waits only if the operation has not [ended](has_ended).
pub fn take_result<T, B>(mut pending: Pending<T, B>) -> Result<T> {
    if pending.has_ended() {
        pending.take_ended().map_err(|(error, _)| error)
    } else {
        pending.wait()
    }
}

/// Something to wait on for the operation's end.
pub fn progress_to_end<T, B: Send + 'static>(pending: &Pending<T, B>) -> Progress {
    pending.progress_to_end()
}

/// Something to wait on for the operation's launch, if its tensors are on a device.
pub fn progress_to_launch<T, B: Send + 'static>(pending: &Pending<T, B>) -> Option<Progress> {
    pending.progress_to_launch()
}

/// Makes the other ranks' next barrier fail, as [`Communicator::refuse`] does for a call on tensors.
pub fn refuse_barrier(comm: &Communicator, reason: &str) -> Result<()> {
    check_process(comm)?;
    let reason = format!("barrier: {}", &reason[..reason.floor_char_boundary(limits::NAME_BYTES)]);
    let name = comm.0.names.lock().look_up(Name::Barrier, Signature::Refused(reason.into()));
    comm.send_refusal(&name)
}

/// The size of the job that this process's launcher has started, which is 1 without a launcher, and
/// the start timeout. A front needs these to find its ranks in another way.
pub fn launcher_size_and_start_timeout() -> Result<(usize, Duration)> {
    let (settings, environment) = crate::config::Settings::of_process(&crate::Config::new())?;
    let placement = crate::bootstrap::detect_launcher(&settings, &environment)?;
    Ok((placement.and_then(|it| it.size).unwrap_or(1), settings.start_timeout))
}
