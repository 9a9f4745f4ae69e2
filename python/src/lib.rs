//! `ringfuse._native`: the public Rust API for Python. It knows addresses and shapes, and nothing of
//! PyTorch. No thread but the caller's ever takes the GIL.

mod communicator;
mod dlpack;
mod error;
mod handle;
mod job;
mod memory;
mod warnings;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        communicator::Communicator,
        error::HorovodInternalError,
        handle::Handle,
        job::{Invitation, Job},
        warnings::Warnings,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run_command(py: Python<'_>, command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| ringfuse::cli::main(command, arguments))
    }

    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<u64> {
        text.parse::<bytesize::ByteSize>().map(|size| size.as_u64()).map_err(PyValueError::new_err)
    }
}
