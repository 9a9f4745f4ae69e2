//! Turns the library's errors into the exceptions of `ringfuse/_errors.py`.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfuse::{Error, ErrorKind};

pyo3::import_exception!(ringfuse._errors, HorovodInternalError);
pyo3::import_exception!(ringfuse._errors, RefusedError);

/// The exception keeps the name of the error's kind, from which the elastic loop decides what to do.
pub fn exception(error: Error) -> PyErr {
    if error.kind() == ErrorKind::Config {
        return PyValueError::new_err(error.to_string());
    }
    let exception = HorovodInternalError::new_err(error.to_string());
    let kind = format!("{:?}", error.kind());
    Python::attach(|py| exception.value(py).setattr("_kind", kind)).err().unwrap_or(exception)
}

/// The kind that has this name, as far as an elastic job tells kinds apart.
pub fn kind_named(name: &str) -> ErrorKind {
    use ErrorKind::*;
    let known = [PeerLost, PeerExited, Superseded];
    known.into_iter().find(|kind| format!("{kind:?}") == name).unwrap_or(InvalidArgument)
}
