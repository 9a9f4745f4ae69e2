//! Trains a character-level language model on any text file. A second run goes on from the
//! checkpoint of the first.
//!
//!     cargo run --release --features candle --example candle_transformer -- [TEXT [FOLDER [EPOCHS]]]
//!
//! By default, the text is the Apache licence, checkpoints go to the folder `checkpoints`, and each
//! run trains for 3 epochs.

mod model;

use std::collections::BTreeSet;
use std::error::Error;

use candle_core::{DType, Device};
use candle_nn::{VarBuilder, VarMap};
use indicatif::{ProgressBar, ProgressStyle};
use ringfuse::training::candle::{DistributedOptimizer, Resumable};
use ringfuse::training::{
    Checkpoint, Optimizer, Sampler, StoredCheckpoint, Strategy, finish_epoch,
};
use ringfuse::{Communicator, ReduceOp};

use self::model::{CONTEXT, Transformer};

const BATCH: usize = 8;
const MAX_BYTES: u64 = 1 << 30;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let text = match arguments.next() {
        Some(path) => read(&path).map_err(|why| format!("{path}: {why}"))?,
        None => include_str!("../../LICENSE-APACHE").to_owned(),
    };
    let folder = arguments.next().unwrap_or("checkpoints".to_owned());
    let epochs = arguments
        .next()
        .map_or(Ok(3), |text| text.parse().map_err(|_| "EPOCHS must be a whole number"))?;

    let alphabet: Vec<u32> =
        text.chars().map(u32::from).collect::<BTreeSet<_>>().into_iter().collect();
    let symbols: Vec<u32> =
        text.chars().map(|c| alphabet.partition_point(|&known| known < c.into()) as u32).collect();
    let windows: Vec<&[u32]> = symbols.windows(CONTEXT + 1).step_by(CONTEXT).collect();
    if windows.is_empty() {
        return Err(format!("the text needs more than {CONTEXT} characters").into());
    }
    ringfuse::launch(2, |comm| train(&comm, &alphabet, &windows, &folder, epochs)).map(drop)
}

fn read(path: &str) -> Result<String> {
    if std::fs::metadata(path)?.len() > MAX_BYTES {
        return Err("the limit is 1 GiB".into());
    }
    Ok(std::fs::read_to_string(path)?)
}

fn train(
    comm: &Communicator,
    alphabet: &[u32],
    windows: &[&[u32]],
    folder: &str,
    epochs: u64,
) -> Result<()> {
    let variables = VarMap::new();
    let model = Transformer::new(
        alphabet.len(),
        &VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu),
    )?;
    let mut optimizer = DistributedOptimizer::<Resumable>::new(
        comm,
        "model",
        &variables,
        Optimizer::adamw(3e-3),
        Strategy::new(),
    )?;
    let mut done = 0;
    if let Some(stored) = StoredCheckpoint::open(comm, folder)? {
        if stored.read::<u32>("alphabet")?.as_slice() != alphabet {
            return Err(format!(
                "{folder} is of a text with other characters. Give another folder"
            )
            .into());
        }
        optimizer.load(&stored)?;
        done = stored.read::<u64>("epochs")?.as_slice()[0];
    }

    for epoch in done + 1..=done + epochs {
        let shard: Vec<_> = Sampler::new(windows.len())
            .shard(comm, epoch)
            .into_iter()
            .map(|at| windows[at])
            .collect();
        let progress = if comm.rank() == 0 {
            ProgressBar::new(shard.len() as u64)
        } else {
            ProgressBar::hidden()
        };
        progress.set_style(ProgressStyle::with_template("{bar:40} {eta} {msg}")?);
        let mut total = [0.0];
        for batch in shard.chunks(BATCH) {
            let loss = model.loss(batch)?;
            optimizer.backward_step(comm, &loss)?;
            let loss = loss.to_scalar::<f32>()?;
            total[0] += loss * batch.len() as f32;
            progress.set_message(format!("loss {loss:.3}"));
            progress.inc(batch.len() as u64);
        }
        finish_epoch(comm, &mut [&mut optimizer])?;
        progress.finish_and_clear();

        // Saving also checks that all ranks have the same weights.
        let (epochs, mut checkpoint) = ([epoch], Checkpoint::new());
        optimizer.save(checkpoint.replicated("epochs", &epochs, &[]).replicated(
            "alphabet",
            alphabet,
            &[alphabet.len()],
        ))?;
        let path = checkpoint.save(comm, folder)?;
        comm.allreduce("loss", &mut total, ReduceOp::Sum)?;
        let loss = total[0] / windows.len() as f32;
        if comm.rank() == 0 {
            println!("epoch {epoch}: loss {loss:.3}, saved as {}", path.display());
        }
        if optimizer.steps() >= 30 && (loss.is_nan() || loss > (alphabet.len() as f32).ln() + 0.01)
        {
            return Err("the model does worse than guessing".into());
        }
    }
    Ok(())
}
