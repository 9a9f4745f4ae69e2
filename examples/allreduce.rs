//! Sums a vector over all ranks. Started alone, it runs four ranks as threads. Under a launcher,
//! each process is one rank:
//!
//!     cargo run --example allreduce
//!     ringfuse run -n 2 -- target/debug/examples/allreduce

use ringfuse::ReduceOp;

fn main() -> ringfuse::Result<()> {
    ringfuse::launch(4, |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let mut values = vec![rank as f32, 1.0, 10.0];

        // Every rank makes the same call under the same name, and gets the same result.
        comm.allreduce("values", &mut values, ReduceOp::Sum)?;

        println!("rank {rank} of {size} has {values:?}");
        comm.close()
    })?;
    Ok(())
}
