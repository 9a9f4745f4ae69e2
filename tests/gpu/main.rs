//! Tests of the GPU code, in which ranks are real processes. By default they run on the test double of
//! CUDA and NCCL in `tests/double`. With `TEST_GPU=real` they run on this machine's GPUs.
//!
//! `TEST_NCCL_VERSION=22501` makes the double behave as NCCL 2.25.1, and likewise for other releases.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

mod ahead;
mod bad_input;
mod caught_mistakes;
#[cfg(feature = "cli")]
mod doctor;
#[cfg(feature = "mpi")]
mod exit;
mod failures;
mod graphs;
mod harness;
mod kernels;
mod mixed_types;
mod nccl_releases;
mod random_programs;
mod resources;
mod result_memory;
mod results;
mod scenarios;
mod supplied_outputs;
mod transfers;
