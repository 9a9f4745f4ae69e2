//! The library's rules of local SGD: its options, its periods and its types.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use ringfuse::training::Strategy;
use ringfuse::training::front::{self, DType, OuterTypes};

use super::members::Members;
use crate::waiting::wait;

/// The type of some weights.
#[pyclass(frozen, eq, hash, from_py_object, module = "ringfuse._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum FloatType {
    F16,
    Bf16,
    F32,
    F64,
}

impl FloatType {
    fn of(dtype: DType) -> Self {
        match dtype {
            DType::F16 => Self::F16,
            DType::Bf16 => Self::Bf16,
            DType::F32 => Self::F32,
            DType::F64 => Self::F64,
            _ => unreachable!("an outer step has only floats"),
        }
    }

    fn outer_types(self) -> OuterTypes {
        OuterTypes::of(match self {
            Self::F16 => DType::F16,
            Self::Bf16 => DType::Bf16,
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
        })
    }
}

#[pymethods]
impl FloatType {
    /// The type in which the outer step of such weights is computed.
    #[getter]
    fn arithmetic(&self) -> Self {
        Self::of(self.outer_types().arithmetic)
    }

    /// The type in which their changes travel, unless the program asks for a compression.
    #[getter]
    fn wire(&self) -> Self {
        Self::of(self.outer_types().wire)
    }
}

/// The options and the counters of one optimizer's outer loop.
#[pyclass(module = "ringfuse._native")]
pub struct Period {
    period: front::Period,
    #[pyo3(get)]
    outer_rate: f64,
    #[pyo3(get)]
    outer_momentum: f64,
    /// The outer steps that this rank has made.
    #[pyo3(get, set)]
    outer_steps: u64,
}

#[pymethods]
impl Period {
    #[new]
    fn new(length: Bound<'_, PyAny>, outer_rate: f64, outer_momentum: f64) -> PyResult<Self> {
        let length = length.extract().map_err(|_| {
            let why = format!("the period must be a whole number of at least 1, not {length:?}");
            PyValueError::new_err(why)
        })?;
        let strategy =
            Strategy::new().local_sgd(length).outer_rate(outer_rate).outer_momentum(outer_momentum);
        let period = front::Period::of(&strategy)
            .map_err(|why| PyValueError::new_err(why.to_string()))?
            .expect("the strategy is local SGD");
        Ok(Self { period, outer_rate, outer_momentum, outer_steps: 0 })
    }

    #[getter]
    fn local_steps(&self) -> u64 {
        self.period.local_steps
    }

    #[setter]
    fn set_local_steps(&mut self, steps: u64) {
        self.period.local_steps = steps;
    }

    /// Counts a local step, and returns whether that has ended the period.
    fn count_local_step(&mut self) -> bool {
        self.period.count_step();
        self.period.is_over()
    }

    /// Starts the next period.
    fn count_outer_step(&mut self) {
        self.period.restart();
        self.outer_steps += 1;
    }

    /// After a join, the first rank that has made all outer steps. `None` if no rank has missed one.
    fn newest_rank(this: Bound<'_, Self>, set: &Members) -> PyResult<Option<usize>> {
        let py = this.py();
        let own = vec![this.borrow().outer_steps];
        let all = wait(py, set.comm(py)?.allgather_async("ringfuse.outer steps", own))?;
        let steps = all.as_slice();
        let most = steps.iter().max();
        if steps.iter().min() == most {
            return Ok(None);
        }
        let newest = steps.iter().position(|count| Some(count) == most);
        let ranks = set.ranks(py)?;
        Ok(newest.map(|position| ranks[position]))
    }
}
