//! A job that is still open at exit must be closed before CUDA's exit handlers run.

use ringfuse::ReduceOp;
use support::model::Memory;
use support::skip::skip;

use crate::harness::{Gpu, Job};

#[test]
fn a_job_under_mpi_is_closed_before_cuda_shuts_down() {
    let job = Job::new(|| {
        // MPI starts first, so its exit handler would run after that of CUDA.
        let comm = ringfuse::init()?;
        comm.allreduce("x", &mut Gpu::new(comm.rank()).store(&[1]), ReduceOp::Sum)?;
        std::process::exit(0)
    });
    let Some(job) = job.on_double() else { return };
    if std::process::Command::new("mpirun.openmpi").arg("--version").output().is_err() {
        return skip("it needs mpirun.openmpi");
    }
    let mpirun = "mpirun.openmpi --allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo -np 2";
    let job = job
        .variable("RINGFUSE_RANK", "")
        .variable("RINGFUSE_SIZE", "")
        .variable("RINGFUSE_JOB", "");
    job.through(&mpirun.split(' ').collect::<Vec<_>>()).run_ok(1);
}
