//! The small classes in which Python gives a call everything but its arrays.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ringfuse::erased::{self, Shape};
use ringfuse::{Divisor, UNNAMED};

use crate::call::Stream;

#[pyclass(frozen, eq, hash, from_py_object, module = "ringfuse._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum ReduceOp {
    Sum,
    /// Divides by the number of ranks.
    Average,
    /// Divides by the number of ranks that have not joined.
    ActiveAverage,
    Min,
    Max,
    Product,
    BitAnd,
    BitOr,
    BitXor,
    Adasum,
}

/// The type in which floats travel.
#[pyclass(frozen, eq, hash, from_py_object, module = "ringfuse._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum WireType {
    F16,
    Bf16,
}

#[pyclass(frozen, module = "ringfuse._native")]
pub struct ReduceOptions(pub ringfuse::ReduceOptions);

#[pymethods]
impl ReduceOptions {
    #[new]
    #[pyo3(signature = (op, prescale = 1.0, postscale = 1.0, wire_type = None))]
    fn new(op: ReduceOp, prescale: f64, postscale: f64, wire_type: Option<WireType>) -> Self {
        use ringfuse::{Compression, ReduceOp as Op};
        let divisor = if op == ReduceOp::ActiveAverage { Divisor::Active } else { Divisor::Size };
        let op = match op {
            ReduceOp::Sum => Op::Sum,
            ReduceOp::Average | ReduceOp::ActiveAverage => Op::Average,
            ReduceOp::Min => Op::Min,
            ReduceOp::Max => Op::Max,
            ReduceOp::Product => Op::Product,
            ReduceOp::BitAnd => Op::BitAnd,
            ReduceOp::BitOr => Op::BitOr,
            ReduceOp::BitXor => Op::BitXor,
            ReduceOp::Adasum => Op::Adasum,
        };
        let compression = match wire_type {
            None => Compression::None,
            Some(WireType::F16) => Compression::F16,
            Some(WireType::Bf16) => Compression::Bf16,
        };
        let options = ringfuse::ReduceOptions::new(op).divisor(divisor).compression(compression);
        Self(options.prescale(prescale).postscale(postscale))
    }
}

/// The shapes that this rank sends in a gather or an alltoall, and those that it expects of each rank.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct Parts(pub erased::Parts);

#[pymethods]
impl Parts {
    #[new]
    fn new(sent: Vec<Vec<usize>>, expected: Vec<Vec<usize>>) -> Self {
        let shapes = |shapes: Vec<Vec<usize>>| shapes.into_iter().map(Shape::from).collect();
        Self(erased::Parts { sent: shapes(sent), expected: shapes(expected) })
    }
}

/// What every operation takes.
#[pyclass(frozen, module = "ringfuse._native")]
#[derive(Default)]
pub struct CallOptions {
    /// Calls match by name, or by their order if they have none.
    name: Option<PyBackedStr>,
    /// Says that the caller waits at once, which is faster for small calls. On a GPU it then waits until the
    /// end, unless its communicator keeps order.
    pub will_wait: bool,
    /// For arrays on a GPU.
    #[pyo3(get)]
    pub stream: Option<Py<Stream>>,
    /// What the handle's `wait` returns, unless the call makes a result of its own.
    pub result: Option<Py<PyAny>>,
    /// How the errors of a communicator that keeps order refer to a collective.
    title: Option<PyBackedStr>,
}

#[pymethods]
impl CallOptions {
    #[new]
    #[pyo3(signature = (name = None, will_wait = false, stream = None, result = None, title = None))]
    fn new(
        name: Option<PyBackedStr>,
        will_wait: bool,
        stream: Option<Py<Stream>>,
        result: Option<Py<PyAny>>,
        title: Option<PyBackedStr>,
    ) -> Self {
        Self { name, will_wait, stream, result, title }
    }
}

impl CallOptions {
    pub fn untitled(
        name: Option<PyBackedStr>,
        will_wait: bool,
        stream: Option<Py<Stream>>,
        result: Option<Py<PyAny>>,
    ) -> Self {
        Self { name, will_wait, stream, result, title: None }
    }

    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(UNNAMED)
    }

    pub fn title(&self) -> &str {
        self.title.as_deref().unwrap_or("call")
    }
}
