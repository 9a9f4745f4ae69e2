//! Real processes as ranks, under real launchers. The test binary is its own rank program.

mod bench;
mod mpirun;
mod program;
mod run;
mod shared;
#[cfg(feature = "mpi")]
mod through_mpi;
