//! An asynchronous call on one array, for a caller within the extension that always waits for it. It needs no
//! [`Handle`], which would cost a small gradient more than its reduction does.

use pyo3::prelude::*;
use ringfuse::Pending;
use ringfuse::erased::{self, Call, Output};

use super::handle::Handle;
use super::request::refusal_or_failure;
use super::stream::Stream;
use super::unconfirmed;
use crate::array::Array;
use crate::error::exception;
use crate::waiting::{Deadline, wait_for_end, wait_until};

pub struct InPlace {
    /// `None` once the wait has ended. The engine may drop the array on a thread of its own, so it is a `Py`.
    pending: Option<Pending<Vec<Output>, Py<Array>>>,
    on_gpu: Option<(Py<Stream>, Py<Array>)>,
}

impl InPlace {
    /// The array must be plain, and on the device of the `stream`. `None` if it is in use by another call, and
    /// then no round has been taken.
    pub fn start(
        py: Python<'_>,
        comm: &ringfuse::Communicator,
        call: Call<'_>,
        array: Array,
        stream: Option<Py<Stream>>,
    ) -> PyResult<Option<Self>> {
        if Handle::is_claimed(&array) {
            return Ok(None);
        }
        let gpu = stream.as_ref().map(|stream| Stream::location(stream.bind(py)));
        // SAFETY: the engine gets the array as the owner of the call's memory.
        let tensor = unsafe { array.raw(gpu.as_ref(), true, false) }.expect("the array is plain");
        let array = Py::new(py, array)?;
        let on_gpu = stream.map(|stream| (stream, array.clone_ref(py)));
        let pending = erased::submit(comm, call, [tensor].into(), array, false);
        let pending = Some(pending.map_err(|why| refusal_or_failure(why).exception(py))?);
        Ok(Some(Self { pending, on_gpu }))
    }

    /// On a GPU it blocks only until the launch, and makes the current stream wait. A wait that a signal's
    /// handler has interrupted can be repeated.
    pub fn wait(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some((stream, array)) = &self.on_gpu else {
            self.pending.iter().try_for_each(|pending| wait_for_end(py, pending))?;
            return self.pending.take().map_or(Ok(()), |it| it.wait().map(drop).map_err(exception));
        };
        if let Some(launch) = self.pending.as_ref().and_then(erased::progress_to_launch) {
            wait_until(py, Deadline::NEVER, || launch.is_done(), |time| launch.wait(time))?;
        }
        let Some(pending) = self.pending.take() else { return Ok(()) };
        unconfirmed::take(stream.bind(py), pending).map_err(|why| why.exception(py))?;
        Stream::hand_over(stream.bind(py), array.get().owner.iter())
    }
}
