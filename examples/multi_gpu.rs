//! Each process drives all of its GPUs from one thread, with a rank for each.
//!
//! ```sh
//! cargo build --release --example multi_gpu --features cuda,mpi
//! mpirun -np 6 --map-by node target/release/examples/multi_gpu
//! ```
//!
//! A process takes all the GPUs that it sees, or those whose numbers are given as arguments. As in real
//! training, each GPU submits its gradients in a different order, and some GPUs have more batches of
//! data than others.

use std::error::Error;

use ringfuse::cuda::cudarc::driver::CudaContext;
use ringfuse::{Communicator, ReduceOp, cuda};

const LAYERS: [(&str, usize); 3] = [("embedding", 2_000_000), ("weight", 50_000), ("bias", 200)];

fn batches(rank: usize) -> usize {
    5 + rank % 2
}

fn main() -> Result<(), Box<dyn Error>> {
    let named = std::env::args().skip(1).map(|device| device.parse());
    let mut devices = named.collect::<Result<Vec<usize>, _>>()?;
    if devices.is_empty() {
        devices.extend(0..cuda::device_count()?);
    }
    let comms = cuda::init(devices.iter().copied())?;
    let streams = devices.iter().map(|&device| CudaContext::new(device)?.new_stream());
    let streams = streams.collect::<Result<Vec<_>, _>>()?;
    let size = comms[0].size();

    // This thread serves several ranks, so it must submit for all of them before it waits for any.
    let mut joins = Vec::new();
    for batch in 0..=comms.iter().map(|comm| batches(comm.rank())).max().unwrap_or(0) {
        let mut pending = Vec::new();
        for (comm, stream) in comms.iter().zip(&streams) {
            if batch == batches(comm.rank()) {
                joins.push(comm.join_async());
            } else if batch < batches(comm.rank()) {
                for (name, len) in LAYERS.iter().cycle().skip(comm.rank()).take(LAYERS.len()) {
                    let gradient = stream.clone_htod(&vec![comm.rank() as f32; *len])?;
                    pending.push(comm.allreduce_async(name, gradient, ReduceOp::Sum));
                }
            }
        }

        let expected = (0..size).filter(|&rank| batch < batches(rank)).sum::<usize>() as f32;
        for pending in pending {
            // An optimizer's kernels would go on the gradient's stream here.
            let gradient = pending.wait_on_stream()?;
            if gradient.stream().clone_dtoh(&gradient)?.iter().any(|&sum| sum != expected) {
                return Err(format!("a sum of batch {batch} is not {expected}").into());
            }
        }
    }
    joins.into_iter().try_for_each(|join| join.wait().map(drop))?;

    if comms[0].rank() == 0 {
        println!("{size} ranks have the right sums");
    }
    Ok(comms.iter().try_for_each(Communicator::close)?)
}
