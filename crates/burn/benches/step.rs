//! Times a training step on 2 ranks with one thread each, and compares it with the same step
//! without communication. The forms alternate, in runs of 5 steps.
//!
//!     cargo bench --bench step

use std::process::Command;
use std::time::Instant;

use burn::module::Module;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::tensor::{Device, Distribution, Int, Tensor};
use ringfuse::ReduceOp;
use ringfuse::training::Strategy;
use ringfuse_burn::DistributedOptimizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const VOCABULARY: usize = 80;
const WIDTH: usize = 128;
/// The sequences in one rank's batch, and the tokens in each.
const BATCH: [usize; 2] = [8, 64];
const RATE: f64 = 1e-3;
/// The form with a barrier shows how much of the cost is waiting for the slower rank.
const FORMS: [&str; 4] = ["no communication", "only a barrier", "distributed", "sharded"];
const RUNS: usize = 21;
const STEPS: usize = 5;

#[derive(Module, Debug)]
struct Transformer {
    embedding: Embedding,
    encoder: TransformerEncoder,
    output: Linear,
}

impl Transformer {
    fn new(device: &Device) -> Self {
        let encoder = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 4, 2).with_dropout(0.0);
        Self {
            embedding: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            encoder: encoder.init(device),
            output: LinearConfig::new(WIDTH, VOCABULARY).init(device),
        }
    }

    fn gradients(&self, [tokens, targets]: [Tensor<2, Int>; 2]) -> GradientsParams {
        let loss = CrossEntropyLossConfig::new().init(&tokens.device());
        let input = TransformerEncoderInput::new(self.embedding.forward(tokens));
        let scores = self.output.forward(self.encoder.forward(input));
        let loss = loss.forward(scores.flatten(0, 1), targets.flatten(0, 1));
        GradientsParams::from_grads(loss.backward(), self)
    }
}

fn main() -> Result<()> {
    let comm = ringfuse::init()?;
    if comm.size() == 1 {
        return start_two_ranks();
    }
    let device = Device::flex().autodiff();
    let (model, adamw) = (|| Transformer::new(&device), || AdamWConfig::new().init());
    let (mut alone, mut optimizer) = (model(), adamw());
    let mut plain = DistributedOptimizer::new(&comm, "plain", model(), adamw(), Strategy::new())?;
    let strategy = Strategy::new().sharded();
    let mut sharded = DistributedOptimizer::new(&comm, "sharded", model(), adamw(), strategy)?;
    let tokens = Distribution::Uniform(0.0, VOCABULARY as f64);

    let mut seconds = FORMS.map(|_| Vec::new());
    for run in 0..RUNS * FORMS.len() {
        let form = run % FORMS.len();
        comm.barrier()?;
        let start = Instant::now();
        for _ in 0..STEPS {
            let batch = [(); 2].map(|()| Tensor::random(BATCH, tokens, &device));
            if form < 2 {
                let gradients = alone.gradients(batch);
                if form == 1 {
                    comm.barrier()?;
                }
                alone = optimizer.step(RATE, alone, gradients);
            } else {
                let together = if form == 2 { &mut plain } else { &mut sharded };
                together.step(&comm, RATE, together.module().gradients(batch))?;
            }
        }
        seconds[form].push(start.elapsed().as_secs_f64() / STEPS as f64);
    }

    let mut medians = seconds.map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        seconds[RUNS / 2]
    });
    comm.allreduce("medians", &mut medians, ReduceOp::Average)?;
    if comm.rank() == 0 {
        println!("{} ranks, {} weights", comm.size(), alone.num_params());
        for (form, median) in FORMS.iter().zip(medians) {
            println!(
                "{form:>16}: {:6.1} ms, {:.3} times as long",
                median * 1e3,
                median / medians[0]
            );
        }
    }
    Ok(())
}

/// Started by cargo, this process is alone. It starts itself again as a job of two ranks.
fn start_two_ranks() -> Result<()> {
    let start = |rank: &str| {
        Command::new(std::env::current_exe()?)
            .envs([("RINGFUSE_RANK", rank), ("RINGFUSE_SIZE", "2"), ("RAYON_NUM_THREADS", "1")])
            .env("RINGFUSE_JOB", format!("burn-step-{}", std::process::id()))
            .spawn()
    };
    let statuses = [start("0")?, start("1")?].map(|mut rank| rank.wait());
    for status in statuses {
        if !status?.success() {
            return Err("a rank has failed".into());
        }
    }
    Ok(())
}
