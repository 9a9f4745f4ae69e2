//! `ringfuse._native`, the extension module that gives Python the Rust library.
//!
//! The extension takes arrays through DLPack or as buffers. Only `torch` and `step` know PyTorch. The engine's
//! threads never wait for the GIL, so a busy interpreter cannot stop their heartbeats.

mod array;
mod call;
mod communicator;
mod error;
mod exit;
mod group;
mod job;
mod options;
mod rendezvous;
mod settings;
mod stacks;
mod step;
mod torch;
mod waiting;
mod warnings;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        array::Array,
        call::{
            Gathered, Handle, Round, Staged, Stream, confirm, confirm_readable, forget_unconfirmed,
            overlapping, set_round_owed, wait_until_written,
        },
        communicator::{Communicator, Joined},
        error::{ErrorKind, describe_error},
        exit::{close_at_exit, end_python, exit_if_a_call_has_failed, forget_parent},
        group::{Group, open_groups},
        job::{Job, RetryPolicy, close_left_jobs, open_jobs},
        options::{CallOptions, Parts, ReduceOp, ReduceOptions, WireType},
        rendezvous::{PreparedJob, launcher_size},
        settings::Settings,
        stacks::offer_stacks,
        step::{
            BackwardPass, FloatType, Gradient, GradientHook, IncomingGradientHook, Members,
            OptimizerState, Period, Verification, active_reducers, agree_on_sharded_step,
        },
        torch::{
            lend_all_plain, lend_plain, mark_overwritten, plain_allgather, plain_allreduce,
            plain_alltoall, plain_broadcast, plain_reducescatter, stage_plain, stream_for,
            unshare_gradient,
        },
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
