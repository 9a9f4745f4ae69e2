//! What the releases offer to their users, so that a program written against one keeps working.
//!
//! Adding to the product never fails these tests. If one fails, restore what it names, and do not
//! edit the listing. The Python package has the same guard in `tests/python/test_release.py`.

mod api;
#[cfg(feature = "cli")]
mod command;
#[cfg(feature = "cli")]
mod variables;
