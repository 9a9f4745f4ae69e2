//! Cargo silently leaves out the tests of a feature that is off. Each test here stands for those of
//! one feature, so that `cargo test` lists them as ignored.
#![allow(clippy::assertions_on_constants, reason = "the constant depends on the features")]

#[test]
#[cfg_attr(not(feature = "candle"), ignore = "they need --features candle")]
fn the_tests_of_candle_are_built() {
    assert!(cfg!(feature = "candle"));
}

#[test]
#[cfg_attr(not(feature = "cli"), ignore = "they need --features cli")]
fn the_tests_of_the_command_and_of_processes_are_built() {
    assert!(cfg!(feature = "cli"));
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "they need --features cuda")]
fn the_tests_of_gpus_are_built() {
    assert!(cfg!(feature = "cuda"));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "they need --features mpi")]
fn the_tests_of_mpi_are_built() {
    assert!(cfg!(feature = "mpi"));
}
