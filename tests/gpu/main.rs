//! The GPU path, with processes as ranks. It runs on the double of `tests/double`, or with
//! `TEST_GPU=real` on this machine's GPUs.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod bad_input;
mod controls;
mod failures;
mod kernels;
#[path = "../model/mod.rs"]
mod model;
mod random_programs;
mod resources;
mod results;
mod rig;
mod scenarios;
#[path = "../support/mod.rs"]
mod support;
