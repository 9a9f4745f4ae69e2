//! The functions of PyTorch that the extension calls. They are looked up once, when a front first needs them.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

pub struct Torch {
    /// `Tensor` and `Parameter`.
    pub(super) plain_classes: [Py<PyAny>; 2],
    pub(super) to_dlpack: Py<PyAny>,
    pub(super) from_dlpack: Py<PyAny>,
    pub(super) empty_like: Py<PyAny>,
    pub(super) increment_version: Py<PyAny>,
    /// From 2.5 on, `increment_version` takes a list, and ignores inference tensors.
    pub(super) increments_lists: bool,
    /// Old releases lack this, or `Tensor._use_count`.
    pub(super) storage_use_count: Option<Py<PyAny>>,
    /// Each returns something true if a tracer or a mode may be active.
    mode_tests: [Py<PyAny>; 3],
    profiler: Py<PyAny>,
    set_eval_frame: Py<PyAny>,
    graph_task_id: Py<PyAny>,
}

impl Torch {
    #[inline]
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || Self::look_up(py))
    }

    fn look_up(py: Python<'_>) -> PyResult<Self> {
        let torch = py.import("torch")?.into_any();
        let find = |path: &str| {
            path.split('.').try_fold(torch.clone(), |it, name| it.getattr(name)).map(Bound::unbind)
        };
        Ok(Self {
            plain_classes: [find("Tensor")?, find("nn.Parameter")?],
            to_dlpack: find("_C._to_dlpack")?,
            from_dlpack: find("_C._from_dlpack")?,
            empty_like: find("empty_like")?,
            increment_version: find("_C._increment_version")?,
            increments_lists: torch.getattr("__version__")?.ge("2.5.0a0")?,
            storage_use_count: find("Tensor._use_count").and(find("_C._storage_Use_Count")).ok(),
            mode_tests: [
                find("_C._is_tracing")?,
                find("_C._len_torch_dispatch_stack")?,
                find("_C._is_torch_function_mode_enabled")?,
            ],
            profiler: find("autograd.profiler")?,
            set_eval_frame: find("_C._dynamo.eval_frame.set_eval_frame")?,
            graph_task_id: find("_C._current_graph_task_id")?,
        })
    }

    /// Whether operators run as they are, with no tracer or mode that could record or change them.
    pub fn is_eager(&self, py: Python<'_>) -> PyResult<bool> {
        for test in &self.mode_tests {
            if test.bind(py).call0()?.is_truthy()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn is_profiling(&self, py: Python<'_>) -> PyResult<bool> {
        self.profiler.bind(py).getattr(intern!(py, "_is_profiler_enabled"))?.is_truthy()
    }

    /// Autograd's number for the backward pass that this thread is in, or -1.
    pub fn graph_task(&self, py: Python<'_>) -> PyResult<i64> {
        self.graph_task_id.bind(py).call0()?.extract()
    }

    /// Keeps `torch.compile` from compiling the Python functions that `body` calls.
    pub fn outside_graphs<R>(
        &self,
        py: Python<'_>,
        body: impl FnOnce() -> PyResult<R>,
    ) -> PyResult<R> {
        let set_eval_frame = self.set_eval_frame.bind(py);
        let compiler = set_eval_frame.call1((py.None(),))?;
        let result = body();
        if !compiler.is_none() {
            set_eval_frame.call1((compiler,))?;
        }
        result
    }
}
