//! Starting and leaving a job, also when the process exits without a word.

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfuse::{Config, elastic};

use crate::communicator::Communicator;
use crate::error::raise;
use crate::handle::interruptibly;

/// The job that is open. The interpreter must not be the one to drop it: that waits for the other
/// ranks, which is right only if this one has succeeded. It is locked only under the GIL, and at exit.
static OPEN: Mutex<Option<Membership>> = Mutex::new(None);

#[derive(Clone)]
struct Membership {
    elastic: Option<Arc<elastic::Job>>,
    comm: Arc<ringfuse::Communicator>,
}

impl Membership {
    /// A failure has been raised by every operation that it affected.
    fn close(self) {
        drop(self.elastic);
        let _ = self.comm.close();
    }
}

/// The optional keys are [`Config`]'s methods.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    is_elastic: bool,
    #[pyo3(default)]
    rank: Option<usize>,
    #[pyo3(default)]
    size: Option<usize>,
    #[pyo3(default)]
    job: Option<String>,
    #[pyo3(default)]
    coordinator: Option<String>,
    #[pyo3(default)]
    secret: Option<String>,
    #[pyo3(default)]
    timeline: Option<PathBuf>,
    #[pyo3(default)]
    fusion_threshold: Option<usize>,
    #[pyo3(default)]
    stall_warning: Option<f64>,
    #[pyo3(default)]
    stall_timeout: Option<f64>,
}

impl Settings {
    fn config(self) -> Config {
        fn set<T>(config: Config, value: Option<T>, method: fn(Config, T) -> Config) -> Config {
            value.into_iter().fold(config, method)
        }
        let time = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let config = set(Config::new(), self.rank, Config::rank);
        let config = set(config, self.size, Config::size);
        let config = set(config, self.job, Config::job);
        let config = set(config, self.coordinator, Config::coordinator);
        let config = set(config, self.secret, Config::secret);
        let config = set(config, self.timeline, Config::timeline);
        let config = set(config, self.fusion_threshold, Config::fusion_threshold);
        let config = set(config, self.stall_warning.map(time), Config::stall_warning);
        set(config, self.stall_timeout.map(time), Config::stall_timeout)
    }
}

/// The process's one job.
#[pyclass(frozen)]
pub struct Job;

#[pymethods]
impl Job {
    #[staticmethod]
    fn start(py: Python<'_>, settings: Settings) -> PyResult<Communicator> {
        let (is_elastic, config) = (settings.is_elastic, settings.config());
        let membership = interruptibly(py, move || {
            if !is_elastic {
                return Ok(Membership { elastic: None, comm: config.init()?.into() });
            }
            let job = config.init_elastic()?;
            Ok(Membership { comm: job.communicator().into(), elastic: Some(job.into()) })
        })?;
        close_at_exit();
        Ok(open(membership))
    }

    #[staticmethod]
    fn close(py: Python<'_>) -> PyResult<()> {
        let Some(membership) = OPEN.lock().take() else { return Ok(()) };
        let comm = membership.comm.clone();
        let close = move || {
            membership.close();
            Ok(())
        };
        interruptibly(py, close)
            .inspect_err(|_| comm.abort("it was interrupted while it shut down"))
    }

    #[staticmethod]
    fn abort(reason: &str) {
        if let Some(membership) = &mut *OPEN.lock() {
            membership.elastic = None;
            membership.comm.abort(reason);
        }
    }

    #[staticmethod]
    fn regroup(py: Python<'_>) -> PyResult<Communicator> {
        let job = elastic_job().ok_or_else(|| PyValueError::new_err("the job is not elastic"))?;
        let regroup = move || {
            job.regroup()?;
            Ok(Membership { comm: job.communicator().into(), elastic: Some(job) })
        };
        interruptibly(py, regroup).map(open)
    }

    /// `None` unless the job is elastic.
    #[staticmethod]
    fn generation() -> Option<u64> {
        elastic_job().map(|job| job.generation())
    }

    #[staticmethod]
    fn is_founder() -> bool {
        elastic_job().is_none_or(|job| job.is_founder())
    }

    #[staticmethod]
    fn has_newcomers() -> bool {
        elastic_job().is_some_and(|job| job.has_newcomers())
    }

    #[staticmethod]
    fn set_work_done(is_done: bool) {
        elastic_job().inspect(|job| job.set_work_done(is_done));
    }
}

fn open(membership: Membership) -> Communicator {
    Communicator(OPEN.lock().insert(membership).comm.clone())
}

fn elastic_job() -> Option<Arc<elastic::Job>> {
    OPEN.lock().as_ref()?.elastic.clone()
}

/// Python's own exit handlers are not told the status.
fn close_at_exit() {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn close(status: c_int, _: *mut c_void) {
        match OPEN.try_lock().and_then(|mut open| open.take()) {
            Some(membership) if status == 0 => membership.close(),
            // Leaving an elastic job waits for nobody, and proves to other hosts that this rank has gone.
            Some(Membership { elastic, comm }) => {
                drop(elastic);
                std::mem::forget(comm);
            }
            None => {}
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler has the declared type, and Python never unloads an extension.
    REGISTERED.call_once(|| unsafe {
        on_exit(close, std::ptr::null_mut());
    });
}

#[pyclass(frozen)]
pub struct Invitation(ringfuse::Invitation);

#[pymethods]
impl Invitation {
    #[new]
    fn new(py: Python<'_>, interface: Option<String>) -> PyResult<Self> {
        let config = interface.into_iter().fold(Config::new(), Config::interface);
        config.invite().map(Self).map_err(|why| raise(py, why))
    }

    fn coordinator(&self) -> &str {
        self.0.coordinator()
    }

    fn secret(&self) -> &str {
        self.0.secret()
    }
}
