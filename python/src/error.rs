//! Turns the library's errors into the exceptions of `ringfuse/_errors.py`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::{PyBaseException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pyo3::import_exception!(ringfuse._errors, HorovodInternalError);
pyo3::import_exception!(ringfuse._errors, RefusedError);

macro_rules! error_kinds {
    ($($kind:ident),+) => {
        /// The library's [`ErrorKind`](ringfuse::ErrorKind), which an exception carries.
        #[pyclass(frozen, eq, hash, from_py_object, module = "ringfuse._native")]
        #[derive(Clone, Copy, Debug, PartialEq, Hash)]
        pub enum ErrorKind {
            $($kind),+
        }

        impl From<ringfuse::ErrorKind> for ErrorKind {
            fn from(kind: ringfuse::ErrorKind) -> Self {
                match kind {
                    $(ringfuse::ErrorKind::$kind => Self::$kind,)+
                    _ => Self::System,
                }
            }
        }

        impl From<ErrorKind> for ringfuse::ErrorKind {
            fn from(kind: ErrorKind) -> Self {
                match kind {
                    $(ErrorKind::$kind => Self::$kind),+
                }
            }
        }
    };
}

error_kinds!(
    InvalidArgument,
    Mismatch,
    Joined,
    PeerExited,
    Closed,
    Config,
    Startup,
    PeerLost,
    Stalled,
    System,
    Device,
    Checkpoint,
    Superseded
);

#[pymethods]
impl ErrorKind {
    /// `ringfuse.run` pickles a rank's exception, and its kind with it.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let getattr = py.import("builtins")?.getattr("getattr")?;
        (getattr, (py.get_type::<Self>(), format!("{self:?}"))).into_pyobject(py)
    }
}

static KNOWS_OF_LOST_RANKS: AtomicBool = AtomicBool::new(false);
static KNOWS_OF_END: AtomicBool = AtomicBool::new(false);

/// Whether the program has had an exception for a rank or a job that has ended, since it last started a
/// job. It then expects its other collectives to have failed too.
pub fn knows_of_lost_ranks() -> bool {
    KNOWS_OF_LOST_RANKS.load(Relaxed)
}

/// Whether that exception has been for more than one rank's exit, which fails no send to another rank.
pub fn knows_of_end() -> bool {
    KNOWS_OF_END.load(Relaxed)
}

pub fn forget_lost_ranks() {
    KNOWS_OF_LOST_RANKS.store(false, Relaxed);
    KNOWS_OF_END.store(false, Relaxed);
}

/// Why a call has failed. Each wait for the call makes an exception of it.
pub enum Failure {
    Library(ErrorKind, String),
    /// This rank's own arguments have been refused.
    Refused(String),
    /// The caller's own code has raised this.
    Python(PyErr),
}

impl Failure {
    /// An exception that the program is about to get.
    pub fn exception(&self, py: Python<'_>) -> PyErr {
        use ErrorKind::*;
        if self.is_about_ranks() && !matches!(self, Self::Library(Joined | Config | Checkpoint, _))
        {
            KNOWS_OF_LOST_RANKS.store(true, Relaxed);
            KNOWS_OF_END.fetch_or(!matches!(self, Self::Library(PeerExited, _)), Relaxed);
        }
        self.unseen_exception(py)
    }

    /// An exception that the program may never hear of, such as one for PyTorch's flight recorder.
    pub fn unseen_exception(&self, py: Python<'_>) -> PyErr {
        match self {
            Self::Library(ErrorKind::Config, message) => PyValueError::new_err(message.clone()),
            Self::Library(kind, message) => {
                let exception = HorovodInternalError::new_err(message.clone());
                exception.value(py).setattr("_kind", *kind).err().unwrap_or(exception)
            }
            Self::Refused(message) => RefusedError::new_err(message.clone()),
            Self::Python(error) => error.clone_ref(py),
        }
    }

    pub fn message(&self, py: Python<'_>) -> String {
        match self {
            Self::Library(_, message) | Self::Refused(message) => message.clone(),
            Self::Python(error) => describe_error(error.value(py)),
        }
    }

    /// Whether the call has failed through no fault of its own, because a rank or the job has ended.
    pub fn is_about_ranks(&self) -> bool {
        use ErrorKind::*;
        matches!(self, Self::Library(kind, _) if !matches!(kind, InvalidArgument | Mismatch))
    }
}

impl From<ringfuse::Error> for Failure {
    fn from(error: ringfuse::Error) -> Self {
        Self::Library(error.kind().into(), error.to_string())
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

/// The error type for the library's traits that Python objects implement: what such an object has raised,
/// or the library's own error as an exception.
pub struct Raised(pub PyErr);

impl From<ringfuse::Error> for Raised {
    fn from(error: ringfuse::Error) -> Self {
        Self(exception(error))
    }
}

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}

pub fn exception(error: ringfuse::Error) -> PyErr {
    Python::attach(|py| Failure::from(error).exception(py))
}

/// The exception as the other ranks are told of it, such as `KeyError: 'weight'`.
#[pyfunction]
pub fn describe_error(error: &Bound<'_, PyBaseException>) -> String {
    let class = error.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    match error.str().map(|text| text.to_string_lossy().into_owned()) {
        Ok(text) if !text.is_empty() => format!("{class}: {text}"),
        _ => class,
    }
}
