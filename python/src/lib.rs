//! `ringfuse._native`, the extension module that gives Python the Rust library.
//!
//! The extension knows addresses, shapes and element types, and nothing about PyTorch. The engine's
//! threads never wait for the GIL, so a busy interpreter cannot stop their heartbeats.

mod allocator;
mod communicator;
mod dlpack;
mod error;
mod event;
mod exit;
mod handle;
mod job;
mod memory_claims;
mod shared;
mod stacks;
mod tasks;
mod tensors;
mod unconfirmed;
mod warnings;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        allocator::stop_allocators,
        communicator::{Communicator, set_round_owed},
        event::Event,
        exit::{check_at_exit, close_at_exit, exit_if_a_call_has_failed, fail_at_exit},
        handle::Handle,
        job::{Invitation, Job, RetryPolicy, launcher_size_and_start_timeout, open_jobs},
        memory_claims::MemoryClaims,
        stacks::offer_stacks,
        tasks::TaskQueue,
        tensors::overlapping,
        unconfirmed::{confirm, forget_unconfirmed},
        warnings::Warnings,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `ringfuse` command. `command` is how the command can start itself again.
    #[pyfunction]
    fn run_command(py: Python<'_>, command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| ringfuse::cli::main(command, arguments))
    }

    /// Reads a size such as "64 MB" in the same way as the library's own variables.
    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<u64> {
        text.parse::<bytesize::ByteSize>().map(|size| size.as_u64()).map_err(PyValueError::new_err)
    }
}
