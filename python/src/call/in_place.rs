//! An asynchronous call on one array in host memory, for a caller within the extension that always waits
//! for it. It needs no [`Handle`], which would cost a small gradient more than its reduction does.

use pyo3::prelude::*;
use ringfuse::Pending;
use ringfuse::erased::{self, Call, Output};

use super::Handle;
use super::request::refusal_or_failure;
use crate::array::Array;
use crate::error::exception;
use crate::waiting::wait_for_end;

/// `None` once the wait has ended. The engine may drop the array on a thread of its own, so it is a `Py`.
pub struct InPlace(Option<Pending<Vec<Output>, Py<Array>>>);

impl InPlace {
    /// The array must be plain. `None` if it is in use by another call, and then no round has been taken.
    pub fn start(
        py: Python<'_>,
        comm: &ringfuse::Communicator,
        call: Call<'_>,
        array: Array,
    ) -> PyResult<Option<Self>> {
        if Handle::is_claimed(&array) {
            return Ok(None);
        }
        // SAFETY: the engine gets the array as the owner of the call's memory.
        let tensor = unsafe { array.raw(None, true, false) }.expect("the array is plain");
        let pending = erased::submit(comm, call, [tensor].into(), Py::new(py, array)?, false);
        Ok(Some(Self(Some(pending.map_err(|why| refusal_or_failure(why).exception(py))?))))
    }

    /// A wait that a signal's handler has interrupted can be repeated.
    pub fn wait(&mut self, py: Python<'_>) -> PyResult<()> {
        self.0.iter().try_for_each(|pending| wait_for_end(py, pending))?;
        self.0.take().map_or(Ok(()), |pending| pending.wait().map(drop).map_err(exception))
    }
}
