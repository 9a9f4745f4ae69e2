//! Real processes as ranks, under real launchers. The test binary is its own rank program.

mod bench;
mod mpirun;
mod program;
mod run;
#[cfg(feature = "mpi")]
mod through_mpi;
