//! A group, as MPI and NCCL have them: ranks in any order, calls that match by their order, and a timeout.
//!
//! A group has two communicators that keep order, one for the host and one for GPUs. How this rank leaves
//! them depends on what its program has been told, since it must neither lose an error nor wait for a rank
//! that hangs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use ringfuse::erased;

use crate::call::{ADVICE, Calls, Handle, Order, Timeouts, Told, confirm};
use crate::communicator::{Communicator, new_process_set};
use crate::error::{ErrorKind, Failure, describe_error, exception};
use crate::job::{GRACE, Job};
use crate::waiting::{Deadline, duration};

/// The groups that have not been left, oldest first. The lock is taken only under the GIL.
static OPEN: Mutex<Vec<Py<Group>>> = Mutex::new(Vec::new());

#[pyclass(frozen, module = "ringfuse._native")]
pub struct Group {
    #[pyo3(get)]
    host: Py<Communicator>,
    gpus: Py<Communicator>,
    /// The job's number of each rank of the group.
    members: Vec<usize>,
    shared: Arc<Shared>,
    /// The group that has started a job ends it. It uses the job's own communicator for the host.
    job: Option<Py<Job>>,
    is_open: AtomicBool,
    collectives: AtomicU64,
}

/// What all groups of one job have in common.
struct Shared {
    comm: Arc<ringfuse::Communicator>,
    told: Arc<Told>,
    /// Whether the job's stall timeout limits the collectives, in place of each group's timeout.
    has_stall_timeout: bool,
}

#[pymethods]
impl Group {
    /// The group of all ranks of a job that has just been started, with `comm` as its communicator.
    #[staticmethod]
    fn of_job(
        py: Python<'_>,
        job: Py<Job>,
        comm: &Communicator,
        seconds: f64,
        has_stall_timeout: bool,
    ) -> PyResult<Py<Self>> {
        let shared = Shared { comm: comm.comm().clone(), told: Arc::default(), has_stall_timeout };
        Self::open(py, shared.into(), (0..comm.comm().size()).collect(), seconds, Some(job))
    }

    /// A group of some ranks of this one, in the given order. Only those ranks call this.
    fn subgroup(&self, py: Python<'_>, ranks: Vec<usize>, seconds: f64) -> PyResult<Py<Self>> {
        // A rank out of range stays so, and the library refuses it.
        let member = |rank: usize| self.members.get(rank).copied().unwrap_or(usize::MAX);
        Self::open(py, self.shared.clone(), ranks.into_iter().map(member).collect(), seconds, None)
    }

    /// Gives each later call so many seconds, after which its communicator fails.
    fn set_timeout(&self, seconds: f64) {
        let of_waits = Some(duration(seconds));
        let of_collectives = if self.shared.has_stall_timeout { None } else { of_waits };
        for calls in self.calls() {
            *calls.timeouts.lock() = Timeouts { of_waits, of_collectives };
        }
    }

    fn communicator(&self, py: Python<'_>, is_on_gpu: bool) -> PyResult<Py<Communicator>> {
        if !self.is_open.load(Relaxed) {
            let why = "the process group has been destroyed, or this process is a forked child";
            return Err(Failure::Library(ErrorKind::InvalidArgument, why.into()).exception(py));
        }
        Ok(if is_on_gpu { &self.gpus } else { &self.host }.clone_ref(py))
    }

    /// Gives the `communicator` for a collective, once the callbacks that come first have made their calls.
    fn begin_collective(
        &self,
        py: Python<'_>,
        is_on_gpu: bool,
        is_in_backward: bool,
    ) -> PyResult<Py<Communicator>> {
        let comm = self.communicator(py, is_on_gpu)?;
        let calls = &comm.get().calls;
        if !order(calls).turns.wait(py, is_in_backward, timeout(calls))? {
            self.abort(py)?;
            let why = format!("a call has timed out behind a callback. {ADVICE}");
            return Err(Failure::Library(ErrorKind::Stalled, why).exception(py));
        }
        self.collectives.fetch_add(1, Relaxed);
        Ok(comm)
    }

    /// How many collectives this rank has begun.
    #[getter]
    fn collectives(&self) -> u64 {
        self.collectives.load(Relaxed)
    }

    /// Waits for calls of this group. If `seconds` run out, they go on and the wait can be repeated.
    #[pyo3(signature = (handles, seconds = None))]
    fn wait(&self, py: Python<'_>, handles: Vec<Py<Handle>>, seconds: Option<f64>) -> PyResult<()> {
        erased::check_process(&self.shared.comm).map_err(exception)?;
        let told = &self.shared.told;
        let limit = seconds.map_or(Duration::MAX, duration);
        let deadline = seconds.map_or(Deadline::NEVER, |_| Deadline::after(limit));
        // No call may still be writing when the error of another is raised.
        for call in handles.iter().map(Py::get) {
            if !call.ends_with_earlier_by(py, deadline)? {
                let why =
                    format!("the {} has timed out after {} s", call.title(), limit.as_secs_f64());
                // A program may well look for a send or a receive in this way, and then go on.
                if call.is_collective() {
                    told.set_timeout(Some(why.clone()));
                }
                return Err(Failure::Library(ErrorKind::Mismatch, why).exception(py));
            }
        }
        for call in handles.iter().map(Py::get) {
            let result = call.wait(py);
            told.note(call.failure().as_deref());
            result?;
        }
        Ok(())
    }

    /// Finishes this rank's collectives and leaves. On rank 0 of a job, it then waits until the other
    /// ranks have left too. After an `error` or a timeout, it waits for nobody.
    fn shutdown(&self, py: Python<'_>, error: Option<Bound<'_, PyBaseException>>) -> PyResult<()> {
        let mut finished = Ok(());
        if self.is_open.load(Relaxed) && error.is_none() && self.shared.told.timeout().is_none() {
            finished = self.finish_calls(py);
        }
        let error = error.or_else(|| Some(finished.as_ref().err()?.value(py).clone()));
        let left = self.leave(py, error.as_ref().map(describe_error));
        finished.and(left)
    }

    /// Ends the group at once: its calls fail on all ranks, as does a job that it has started.
    fn abort(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(job) = &self.job
            && self.is_open.load(Relaxed)
        {
            job.get().abort("it has aborted its process group");
        }
        for calls in self.calls() {
            order(calls).abort(py);
        }
        self.leave(py, Some("the process group has been aborted".into()))
    }
}

impl Group {
    fn open(
        py: Python<'_>,
        shared: Arc<Shared>,
        members: Vec<usize>,
        seconds: f64,
        job: Option<Py<Job>>,
    ) -> PyResult<Py<Self>> {
        let new_set =
            || new_process_set(py, &shared.comm, members.clone(), Some(duration(seconds)));
        let host = if job.is_some() { shared.comm.clone() } else { new_set()? };
        let on_gpus = Order::new(&members, shared.told.clone(), None);
        let on_host = Order::new(&members, shared.told.clone(), Some(&on_gpus));
        let in_order =
            |comm, order| Py::new(py, Communicator { calls: Calls::new(comm, Some(order)) });
        let group = Self {
            host: in_order(host, on_host)?,
            gpus: in_order(new_set()?, on_gpus)?,
            members,
            shared,
            job,
            is_open: true.into(),
            collectives: 0.into(),
        };
        group.set_timeout(seconds);
        let group = Py::new(py, group)?;
        OPEN.lock().push(group.clone_ref(py));
        Ok(group)
    }

    fn calls(&self) -> [&Calls; 2] {
        [&self.host.get().calls, &self.gpus.get().calls]
    }

    fn finish_calls(&self, py: Python<'_>) -> PyResult<()> {
        for calls in self.calls() {
            order(calls).finish(py, timeout(calls))?;
        }
        if self.shared.told.knows_of_lost_ranks() { Ok(()) } else { confirm(py) }
    }

    /// The caller has a reference to the group, so dropping the one in `OPEN` does not free it.
    fn leave(&self, py: Python<'_>, error: Option<String>) -> PyResult<()> {
        if !self.is_open.swap(false, Relaxed) {
            return Ok(());
        }
        OPEN.lock().retain(|group| !std::ptr::eq(group.get(), self));
        let timeout = self.shared.told.timeout();
        let cause = error.as_deref().or(timeout.as_deref());
        let [host, gpus] = self.calls();
        erased::leave(&gpus.comm, cause);
        let Some(job) = self.job.as_ref().map(Py::get) else {
            erased::leave(&host.comm, cause);
            return Ok(());
        };
        if error.is_some() || timeout.is_none() {
            return job.leave_because(py, error.as_deref());
        }
        // The program has handled the timeout, but the rank that it waited for may hang.
        erased::leave(&host.comm, cause);
        job.close(py, Some(GRACE))
    }
}

fn order(calls: &Calls) -> &Order {
    calls.order.as_ref().expect("a group's communicators keep order")
}

fn timeout(calls: &Calls) -> Duration {
    calls.timeouts.lock().of_waits.unwrap_or(Duration::MAX)
}

/// The groups that have not been left, newest first.
#[pyfunction]
pub fn open_groups(py: Python<'_>) -> Vec<Py<Group>> {
    OPEN.lock().iter().rev().map(|group| group.clone_ref(py)).collect()
}

/// Python is exiting, perhaps after an error, so deferred calls get only a little longer.
pub fn limit_deferrals(py: Python<'_>) {
    for group in open_groups(py) {
        for calls in group.get().calls() {
            order(calls).limit_deferrals(py, GRACE);
        }
    }
}

/// Sees to it that a call which fails unnoticed makes the exit fail. It waits for no other rank.
pub fn check_at_exit(py: Python<'_>) -> PyResult<()> {
    for group in open_groups(py).iter().map(Py::get) {
        if group.shared.told.timeout().is_some() {
            group.leave(py, None)?;
        } else {
            group.calls().into_iter().try_for_each(|calls| order(calls).check_at_exit(py))?;
        }
    }
    Ok(())
}

/// A forked child has no part in its parent's groups.
pub fn forget_groups() {
    for group in std::mem::take(&mut *OPEN.lock()) {
        group.get().is_open.store(false, Relaxed);
        std::mem::forget(group);
    }
}
