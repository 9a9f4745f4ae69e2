//! Errors as the exceptions that Horovod's users catch.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use ringfuse::{Error, ErrorKind};

pyo3::create_exception!(
    ringfuse.torch,
    HorovodInternalError,
    PyRuntimeError,
    "An operation has failed: ranks disagree, a rank is lost, or the job has been shut down."
);

/// The attributes tell the elastic loop whether to recover.
pub fn raise(py: Python<'_>, error: Error) -> PyErr {
    if error.kind() == ErrorKind::Config {
        return PyValueError::new_err(error.to_string());
    }
    let exception = HorovodInternalError::new_err(error.to_string());
    let value = exception.value(py);
    (value.setattr("_is_about_members", error.is_about_members()))
        .and_then(|()| value.setattr("_is_closed", error.kind() == ErrorKind::Closed))
        .err()
        .unwrap_or(exception)
}
