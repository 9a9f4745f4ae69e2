//! Lets Python objects serve as the library's [`Bootstrap`] and [`KeyValueStore`], through which the
//! ranks of a new job find rank 0.
//!
//! The objects are called on the caller's own thread, because MPI may allow no other.

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use ringfuse::Config;
use ringfuse::erased::{self, Bootstrap, KeyValueStore, StoreGroup};

use crate::error::{Raised, exception};
use crate::waiting::duration;

/// A job whose ranks know where rank 0 is. `Job.start` connects them.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct PreparedJob {
    job: Mutex<Option<erased::PreparedJob>>,
    /// A store's server may live in this object, and slower ranks may still be reading from it.
    _carrier: Py<PyAny>,
}

#[pymethods]
impl PreparedJob {
    /// `bootstrap` has the methods `gather` and `broadcast`, which take and give bytes.
    #[staticmethod]
    fn through(bootstrap: Bound<'_, PyAny>, rank: usize, size: usize) -> PyResult<Self> {
        let mut adapter = PythonBootstrap { object: &bootstrap, rank, size };
        let job = erased::PreparedJob::through(&Config::new(), &mut adapter)?;
        Ok(Self { job: Mutex::new(Some(job)), _carrier: bootstrap.unbind() })
    }

    /// `store` has the methods `set` and `get`. The other parameters are those of [`StoreGroup`].
    #[staticmethod]
    #[pyo3(signature = (store, rank, size, has_all_ranks = true, seconds = None))]
    fn through_store(
        py: Python<'_>,
        store: Py<PyAny>,
        rank: usize,
        size: usize,
        has_all_ranks: bool,
        seconds: Option<f64>,
    ) -> PyResult<Self> {
        let group = StoreGroup { rank, size, has_all_ranks, timeout: seconds.map(duration) };
        let adapter = PythonStore(&store);
        let job =
            py.detach(|| erased::PreparedJob::through_store(&Config::new(), &adapter, group))?;
        Ok(Self { job: Mutex::new(Some(job)), _carrier: store })
    }
}

impl PreparedJob {
    pub fn take(&self) -> PyResult<erased::PreparedJob> {
        self.job.lock().take().ok_or_else(|| PyValueError::new_err("the job has already started"))
    }
}

/// How many ranks the launcher has started.
#[pyfunction]
pub fn launcher_size() -> PyResult<usize> {
    erased::launcher_size().map_err(exception)
}

struct PythonBootstrap<'a, 'py> {
    object: &'a Bound<'py, PyAny>,
    rank: usize,
    size: usize,
}

impl PythonBootstrap<'_, '_> {
    fn call(&self, method: &str, own: &[u8]) -> PyResult<Vec<u8>> {
        self.object.call_method1(method, (PyBytes::new(self.object.py(), own),))?.extract()
    }
}

impl Bootstrap for PythonBootstrap<'_, '_> {
    type Error = Raised;

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<u8>, Raised> {
        self.call("gather", own).map_err(Raised)
    }

    fn broadcast(&mut self, own: &[u8]) -> Result<Vec<u8>, Raised> {
        self.call("broadcast", own).map_err(Raised)
    }
}

/// It takes the GIL only for each call, so other threads run while the library waits between calls.
struct PythonStore<'a>(&'a Py<PyAny>);

impl KeyValueStore for PythonStore<'_> {
    type Error = Raised;

    fn set(&self, key: &str, value: &[u8]) -> Result<(), Raised> {
        Python::attach(|py| {
            self.0.call_method1(py, "set", (key, PyBytes::new(py, value))).map_err(Raised)?;
            Ok(())
        })
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Raised> {
        let get = |py: Python<'_>| {
            // The library waits by calling this again and again, so Ctrl-C ends the wait here.
            py.check_signals()?;
            self.0.bind(py).call_method1("get", (key,))?.extract()
        };
        Python::attach(get).map_err(Raised)
    }
}
