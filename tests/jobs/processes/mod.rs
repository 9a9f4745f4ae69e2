//! Jobs whose ranks are real processes, under real launchers. Each rank is this test binary,
//! started again so that it runs the closure that the test has passed to `rank_program`.

mod bench;
mod deaths;
mod doctor;
mod forks;
mod mpirun;
mod output;
mod program;
mod remote_shell;
mod restarts;
mod run;
mod shared_buffers;
mod soak;
mod stalls;
mod status;
#[cfg(feature = "mpi")]
mod through_mpi;
