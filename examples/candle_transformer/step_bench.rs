//! A benchmark of this example's training step, on 2 ranks with one thread each. It compares the
//! distributed step with the same step without communication. The two alternate, in runs of 5
//! steps.
//!
//!     cargo bench --features candle --bench candle_step

mod model;

use std::time::Instant;

use candle_core::{DType, Device, Result};
use candle_nn::{Optimizer as _, VarBuilder, VarMap};
use ringfuse::training::candle::{DistributedOptimizer, Resumable};
use ringfuse::training::{Optimizer, Strategy};

fn main() -> Result<()> {
    let comm = ringfuse::init()?;
    // Started by cargo, this process is alone. It starts itself again as a job of two ranks.
    if comm.size() == 1 {
        let mut job = std::process::Command::new(env!("CARGO_BIN_EXE_ringfuse"));
        job.args(["run", "-n", "2"]).arg(std::env::current_exe()?).env("RAYON_NUM_THREADS", "1");
        std::process::exit(job.status()?.code().unwrap_or(1));
    }
    let (variables, rule) = (VarMap::new(), Optimizer::adamw(1e-3));
    let model = model::Transformer::new(
        80,
        &VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu),
    )?;
    let mut together =
        DistributedOptimizer::<Resumable>::new(&comm, "model", &variables, rule, Strategy::new())?;
    let mut alone = Resumable::new(variables.all_vars(), rule)?;
    let text: Vec<u32> = (0..8 * (model::CONTEXT + 1)).map(|_| fastrand::u32(..80)).collect();
    let batch: Vec<_> = text.chunks(model::CONTEXT + 1).collect();

    let mut seconds = [Vec::new(), Vec::new()];
    for run in 0..60 {
        comm.barrier()?;
        let start = Instant::now();
        for _ in 0..5 {
            let loss = model.loss(&batch)?;
            if run % 2 == 0 {
                alone.backward_step(&loss)
            } else {
                together.backward_step(&comm, &loss)
            }?;
        }
        seconds[run % 2].push(start.elapsed().as_secs_f64() / 5.0);
    }
    let [alone, together] = seconds.map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2] * 1e3
    });
    println!(
        "alone {alone:.1} ms, together {together:.1} ms: {:.3} times as long",
        together / alone
    );
    Ok(())
}
