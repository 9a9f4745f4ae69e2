//! Rounds, and the refusal of one.
//!
//! A round is the n-th call of all ranks under one name, and all unnamed calls share one name. If a failed
//! call took no round, this rank's next call would be reduced with the call that the other ranks are still
//! waiting in, and all would get a wrong number. So a call that fails on this rank refuses its round, and
//! the other ranks get an error.

use std::cell::Cell;

use pyo3::prelude::*;
use ringfuse::UNNAMED;
use ringfuse::erased::{self, Call, Kind};

thread_local! {
    static IS_OWED: Cell<bool> = const { Cell::new(false) };
}

/// Sets whether this thread is in a call that has yet to take its round, and returns the old value.
///
/// A front sets the flag before its own code can fail, and each operation clears it as it takes over. That
/// is one step here. In Python, a `KeyboardInterrupt` could come between the two.
#[pyfunction]
pub fn set_round_owed(is_owed: bool) -> bool {
    IS_OWED.replace(is_owed)
}

/// What a call matches on the other ranks.
#[derive(Clone)]
pub enum Match {
    Name(String),
    Barrier,
    /// A send or a receive.
    Transfer(Kind),
}

impl Match {
    /// The caller has an error of its own to raise, so an error here is dropped. It would mean that the
    /// job is over, or that the name is in use and the call therefore has no round.
    pub fn refuse(&self, comm: &ringfuse::Communicator, reason: &str) {
        let _ = match self {
            Self::Name(name) => comm.refuse(name, reason),
            Self::Barrier => erased::refuse_barrier(comm, reason),
            Self::Transfer(kind) => erased::refuse(comm, Call::new(UNNAMED, *kind), reason),
        };
    }
}

/// The round that a call would have taken.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct Round(pub Match);

#[pymethods]
impl Round {
    #[staticmethod]
    fn named(name: Option<&str>) -> Self {
        Self(Match::Name(name.unwrap_or(UNNAMED).into()))
    }

    #[staticmethod]
    fn barrier() -> Self {
        Self(Match::Barrier)
    }

    #[staticmethod]
    fn send(to: usize, tag: u64) -> Self {
        Self(Match::Transfer(Kind::Send { to, tag }))
    }

    #[staticmethod]
    fn receive(source: Option<usize>, tag: u64) -> Self {
        Self(Match::Transfer(Kind::Receive { from: source, tag }))
    }
}
