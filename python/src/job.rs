//! Starts and leaves jobs. A process that exits without leaving its jobs leaves them too.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use ringfuse::{elastic, erased};

use crate::call::unawaited;
use crate::communicator::Communicator;
use crate::error::{ErrorKind, describe_error, exception, forget_lost_ranks, knows_of_end};
use crate::rendezvous::PreparedJob;
use crate::settings::Settings;
use crate::waiting::interruptibly;

/// The jobs that are open, in the order in which they were started. No Python object owns a job, because
/// the interpreter would drop it at exit. Dropping a job waits for the other ranks, which is right only if this rank has succeeded.
///
/// The lock is taken only under the GIL, and by the exit handler.
static OPEN: Mutex<BTreeMap<u64, OpenJob>> = Mutex::new(BTreeMap::new());
static NEXT_KEY: AtomicU64 = AtomicU64::new(1);
/// The keys of the jobs that this rank has left after an error, and that are still open.
static LEFT: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// How long a rank that has left after an error lets the others finish, if it cannot stay for good.
pub const GRACE: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct OpenJob {
    elastic: Option<Arc<elastic::Job>>,
    comm: Arc<ringfuse::Communicator>,
}

impl OpenJob {
    /// Returns the error of a send whose tensor is lost, unless the program leaves `after_error`. The job's
    /// own failure is dropped here, since every operation that it has affected has got it.
    fn close(self, after_error: bool) -> Option<ringfuse::Error> {
        drop(self.elastic);
        erased::close(&self.comm, knows_of_end()).filter(|_| !after_error)
    }
}

/// Holds the key in `OPEN` of the job that it has last started. `ringfuse.torch` has one of these, and
/// the backend of `torch.distributed` has others.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Job(AtomicU64);

impl Job {
    fn open_as_new(&self, open_job: OpenJob) -> Communicator {
        self.0.store(NEXT_KEY.fetch_add(1, Relaxed), Relaxed);
        self.open(open_job)
    }

    fn open(&self, open_job: OpenJob) -> Communicator {
        let comm = Communicator::new(open_job.comm.clone());
        forget_lost_ranks();
        let before = OPEN.lock().insert(self.0.load(Relaxed), open_job);
        drop(before);
        comm
    }

    /// After an error this waits for nobody, and the ranks that need this one are told the error. The job
    /// stays open, since they may still need this rank as their coordinator, and the exit status will tell
    /// whether to wait for them.
    pub fn leave_because(&self, py: Python<'_>, error: Option<&str>) -> PyResult<()> {
        let Some(error) = error else { return self.close(py, None) };
        let key = self.0.swap(0, Relaxed);
        let left = OPEN.lock().get_mut(&key).map(|it| (it.elastic.take(), it.comm.clone()));
        if let Some((elastic, comm)) = left {
            LEFT.lock().push(key);
            erased::leave(&comm, Some(error));
            py.detach(|| drop(elastic));
        }
        Ok(())
    }

    /// If the other ranks still need this one after the `limit`, the job fails. This raises the error of a
    /// lost send, unless there is a limit: the program then knows that something has failed.
    pub fn close(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<()> {
        let lost = self.close_and_check(py, limit, limit.is_some())?;
        lost.map_or(Ok(()), |error| Err(exception(error)))
    }

    fn close_and_check(
        &self,
        py: Python<'_>,
        limit: Option<Duration>,
        after_error: bool,
    ) -> PyResult<Option<ringfuse::Error>> {
        let Some(open_job) = OPEN.lock().remove(&self.0.load(Relaxed)) else { return Ok(None) };
        let comm = open_job.comm.clone();
        let close = move || {
            let comm = open_job.comm.clone();
            let (closing, closed) = channel::<()>();
            Ok(std::thread::scope(|scope| {
                if let Some(limit) = limit {
                    scope.spawn(move || {
                        if closed.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                            comm.abort("it has left after an error");
                        }
                    });
                }
                let lost = open_job.close(after_error);
                drop(closing);
                lost
            }))
        };
        let lost = interruptibly(py, close)
            .inspect_err(|_| comm.abort("it was interrupted while it shut down"))?;
        unawaited::end_job(&comm, after_error);
        Ok(lost)
    }

    fn elastic(&self) -> Option<Arc<elastic::Job>> {
        OPEN.lock().get(&self.0.load(Relaxed))?.elastic.clone()
    }
}

#[pymethods]
impl Job {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Without a `prepared` job, the launcher's variables say who the other ranks are.
    #[pyo3(signature = (settings, prepared = None))]
    fn start(
        &self,
        py: Python<'_>,
        settings: &Settings,
        prepared: Option<&PreparedJob>,
    ) -> PyResult<Communicator> {
        let config = settings.config();
        let prepared = prepared.map(PreparedJob::take).transpose()?;
        let open_job = interruptibly(py, move || {
            let comm = match prepared {
                Some(prepared) => prepared.connect(&config)?,
                None => config.init()?,
            };
            Ok(OpenJob { elastic: None, comm: comm.into() })
        })?;
        Ok(self.open_as_new(open_job))
    }

    fn start_elastic(&self, py: Python<'_>, settings: &Settings) -> PyResult<Communicator> {
        let config = settings.config();
        let open_job = interruptibly(py, move || {
            let job = config.init_elastic()?;
            Ok(OpenJob { comm: job.communicator().into(), elastic: Some(job.into()) })
        })?;
        Ok(self.open_as_new(open_job))
    }

    /// Leaves the job. On rank 0, which coordinates, it waits for all to leave, unless there is an `error`.
    fn leave(&self, py: Python<'_>, error: Option<Bound<'_, PyBaseException>>) -> PyResult<()> {
        self.leave_because(py, error.as_ref().map(describe_error).as_deref())
    }

    /// For a process whose exit status no exception can change any more.
    fn leave_at_exit(&self, py: Python<'_>) -> PyResult<()> {
        let after_error = LEFT.lock().contains(&self.0.load(Relaxed));
        let lost = self.close_and_check(py, None, after_error)?;
        lost.map_or(Ok(()), |error| erased::exit_with_error(&error.to_string()))
    }

    pub fn abort(&self, reason: &str) {
        if let Some(open_job) = OPEN.lock().get_mut(&self.0.load(Relaxed)) {
            open_job.elastic = None;
            open_job.comm.abort(reason);
        }
    }

    fn regroup(&self, py: Python<'_>) -> PyResult<Communicator> {
        let job = self.elastic().ok_or_else(|| PyValueError::new_err("the job is not elastic"))?;
        let regroup = move || {
            job.regroup()?;
            Ok(OpenJob { comm: job.communicator().into(), elastic: Some(job) })
        };
        interruptibly(py, regroup).map(|open_job| self.open(open_job))
    }

    /// `None` unless the job is elastic.
    fn generation(&self) -> Option<u64> {
        self.elastic().map(|job| job.generation())
    }

    fn is_founder(&self) -> bool {
        self.elastic().is_none_or(|job| job.is_founder())
    }

    fn has_newcomers(&self) -> bool {
        self.elastic().is_some_and(|job| job.has_newcomers())
    }

    fn set_work_done(&self, is_done: bool) {
        self.elastic().inspect(|job| job.set_work_done(is_done));
    }

    fn report_lost_state(&self) {
        self.elastic().inspect(|job| job.report_lost_state());
    }
}

/// Decides for one call of a function that `elastic.run` has decorated whether to make another attempt.
#[pyclass]
pub struct RetryPolicy(elastic::RetryPolicy);

#[pymethods]
impl RetryPolicy {
    #[new]
    fn new() -> Self {
        Self(elastic::RetryPolicy::default())
    }

    fn should_retry(
        &mut self,
        job: &Job,
        kind: Option<ErrorKind>,
        message: String,
        has_committed: bool,
    ) -> bool {
        let kind = kind.map(ringfuse::ErrorKind::from);
        job.elastic().is_some_and(|job| self.0.should_retry(&job, kind, message, has_committed))
    }
}

/// Comes before a new job starts.
#[pyfunction]
pub fn close_left_jobs(py: Python<'_>) -> PyResult<()> {
    unawaited::keep_errors_of_closed_jobs();
    let keys = std::mem::take(&mut *LEFT.lock());
    keys.into_iter().try_for_each(|key| Job(key.into()).close(py, Some(GRACE)))
}

/// The jobs that are open, oldest first.
#[pyfunction]
pub fn open_jobs() -> Vec<Job> {
    OPEN.lock().keys().map(|&key| Job(key.into())).collect()
}

/// Leaves all open jobs as the process exits. It waits for the other ranks only if it `has_succeeded`, and
/// then returns the error of a lost send.
pub fn leave_all(has_succeeded: bool) -> Option<ringfuse::Error> {
    let open = OPEN.try_lock().map(|mut open| std::mem::take(&mut *open));
    let mut first_error = None;
    for (key, open_job) in open.into_iter().flatten() {
        if has_succeeded {
            let (comm, after_error) = (open_job.comm.clone(), LEFT.lock().contains(&key));
            first_error = first_error.or(open_job.close(after_error));
            unawaited::end_job(&comm, after_error);
        } else {
            // Leaving an elastic job waits for nobody, and tells other hosts of the exit.
            drop(open_job.elastic);
            std::mem::forget(open_job.comm);
        }
    }
    first_error
}
