//! The whole way of a call, from an entry of the communicator to its result.
//!
//! An entry makes a [`Request`] of its `operands`. `start` looks in the `claims` for earlier calls on the
//! same memory, and submits the request when those have ended. The caller gets a [`Handle`], whose `waits`
//! take the result. The `completer` does the same for calls that nobody waits for.

mod claims;
mod completer;
mod handle;
mod in_place;
mod numbering;
mod operands;
mod order;
mod request;
mod round;
mod start;
mod stream;
mod thread_clock;
mod told;
mod turns;
pub mod unawaited;
mod unconfirmed;
mod waits;

use pyo3::prelude::*;
use pyo3::types::PyList;

pub use self::completer::stop_completer;
pub use self::handle::Handle;
pub use self::in_place::InPlace;
pub use self::operands::{Operands, Role, Staged, overlapping};
pub use self::order::Order;
pub use self::request::{Finish, Gathered, Operation, Request};
pub use self::round::{Round, set_round_owed};
pub use self::start::{Calls, Timeouts};
pub use self::stream::{Stream, stop_allocators};
pub use self::told::Told;
pub use self::turns::ADVICE;
pub use self::unconfirmed::{confirm, confirm_readable, forget_unconfirmed};

/// Waits for the calls in flight that write to these arrays.
#[pyfunction]
pub fn wait_until_written(arrays: &Bound<'_, PyList>) -> PyResult<()> {
    let mut operands = Operands::default();
    operands.add(arrays, Role::Input)?;
    start::wait_until_free(arrays.py(), &operands)
}

/// For a forked child, which has neither its parent's calls nor its threads.
pub fn forget_calls() {
    handle::forget_claims();
    completer::forget();
    forget_unconfirmed();
}
