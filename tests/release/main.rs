//! The flags and variables that the releases offer, so that job scripts keep working.
//!
//! Adding to the product never fails these tests. If one fails, restore what it names, and do not
//! edit the listing. The manual's examples guard the Rust API in the same way.

#![cfg(feature = "cli")]

mod command;
mod variables;
