//! Real processes as ranks, under real launchers. The test binary is its own rank program.

mod bench;
mod deaths;
mod doctor;
mod forks;
mod mpirun;
mod program;
mod run;
mod shared;
mod soak;
mod stalls;
#[cfg(feature = "mpi")]
mod through_mpi;
