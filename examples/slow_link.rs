//! Local SGD on two hosts that are joined at 100 Mbit/s, with and without `outer_overlap` and
//! `outer_8_bit`. The hosts are network namespaces, so this needs root and iproute2.
//!
//!     cargo run --release --example slow_link -- [PERIOD [STEPS]]
//!
//! The model predicts each character of the Apache licence from the three characters before it. The
//! program fails unless the final loss of each form is within 2% of the plain form's.

use std::process::Command;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringfuse::training::{Gradients, Optimizer, Replica, Strategy, finish_epoch};
use ringfuse::{Communicator, Config, Result, Shaped};
use support::hosts::Hosts;

const TEXT: &[u8] = include_bytes!("../LICENSE-APACHE");
const CONTEXT: usize = 3;
/// The text is ASCII.
const SYMBOLS: usize = 128;
const HIDDEN: usize = 768;
const BATCH: usize = 32;
const RATE: f64 = 0.003;

fn main() -> Result<()> {
    let mut numbers = std::env::args().skip(1).map(|it| it.parse().expect("a whole number"));
    let (period, steps) = (numbers.next().unwrap_or(200), numbers.next().unwrap_or(6000));
    let hosts = Hosts::new(2).expect("network namespaces can be made");
    for host in 0..2 {
        let limit = "qdisc add dev eth0 root tbf rate 100mbit burst 32kb latency 50ms".split(' ');
        let status = hosts.on(host, || Command::new("tc").args(limit).status());
        assert!(status.is_ok_and(|status| status.success()), "tc could not limit the link");
    }

    println!("form            seconds  computing  MB sent    loss");
    let (plain, mut plain_loss) = (Strategy::new().local_sgd(period), None);
    for (form, strategy) in [
        ("plain", plain),
        ("8 bits", plain.outer_8_bit()),
        ("overlap", plain.outer_overlap()),
        ("overlap, 8 bits", plain.outer_overlap().outer_8_bit()),
    ] {
        let before = hosts.bytes_sent(1);
        let runs = hosts.launch(Config::new(), &[0, 1], |comm| train(&comm, strategy, steps));
        let runs = runs.into_iter().collect::<Result<Vec<_>>>()?;
        let (seconds, loss) = (runs[0].total.as_secs_f64(), runs[0].loss);
        let percent =
            runs.iter().map(|run| 50.0 * run.computing.div_duration_f64(run.total)).sum::<f64>();
        let megabytes = (hosts.bytes_sent(1) - before) as f64 / 1e6;
        println!("{form:15} {seconds:7.1} {percent:9.1}% {megabytes:8.1} {loss:7.4}");
        assert!((loss / *plain_loss.get_or_insert(loss) - 1.0).abs() < 0.02);
    }
    Ok(())
}

struct Run {
    total: Duration,
    /// The processor time that the rank's thread spent on gradients and local steps.
    computing: Duration,
    loss: f32,
}

fn train(comm: &Communicator, strategy: Strategy, steps: u64) -> Result<Run> {
    let mut rng = Rng::with_seed(comm.rank() as u64);
    let mut matrix = |rows: usize| {
        Shaped::new((0..rows * HIDDEN).map(|_| 0.1 * (rng.f32() - 0.5)).collect(), [rows, HIDDEN])
    };
    let parameters = [("input", matrix(CONTEXT * SYMBOLS)), ("output", matrix(SYMBOLS))];
    let mut model = Replica::new(comm, "model", parameters, Optimizer::adamw(RATE), strategy)?;
    let windows: Vec<_> = TEXT.windows(CONTEXT + 1).collect();

    comm.barrier()?;
    let (start, mut computing) = (Instant::now(), Duration::ZERO);
    for step in 0..steps {
        let (before, outer_steps) = (thread_time(), model.steps());
        let batch: Vec<_> = (0..BATCH).map(|_| windows[rng.usize(..windows.len())]).collect();
        let gradients = gradients(&model, &batch);
        let before_step = thread_time();
        model.set_rate(RATE * (1.0 - step as f64 / steps as f64));
        model.step(comm, gradients)?;
        // A step that includes an outer step does not count as computing.
        computing +=
            if model.steps() == outer_steps { thread_time() } else { before_step } - before;
    }
    finish_epoch(comm, &mut [&mut model])?;
    let total = start.elapsed();
    let losses = windows.iter().map(|window| -predict(&model, window).1[target(window)].ln());
    Ok(Run { total, computing, loss: losses.sum::<f32>() / windows.len() as f32 })
}

/// Returns the hidden layer, and the probability of each symbol at the end of `window`.
fn predict(model: &Replica, window: &[u8]) -> (Vec<f32>, Vec<f32>) {
    let mut hidden = vec![0.0; HIDDEN];
    input_rows(window).for_each(|start| add(&mut hidden, 1.0, &model["input"][start..]));
    hidden.iter_mut().for_each(|value| *value = value.max(0.0));
    let logits: Vec<_> = model["output"].chunks(HIDDEN).map(|row| dot(row, &hidden)).collect();
    let greatest = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights: Vec<_> = logits.iter().map(|logit| (logit - greatest).exp()).collect();
    let sum: f32 = weights.iter().sum();
    (hidden, weights.iter().map(|weight| weight / sum).collect())
}

/// Returns the gradients of the mean cross-entropy.
fn gradients(model: &Replica, batch: &[&[u8]]) -> Gradients {
    let [mut input, mut output] = ["input", "output"].map(|name| vec![0.0; model[name].len()]);
    for window in batch {
        let ((hidden, mut errors), mut back) = (predict(model, window), vec![0.0; HIDDEN]);
        errors[target(window)] -= 1.0;
        let rows = model["output"].chunks(HIDDEN).zip(output.chunks_mut(HIDDEN));
        for ((row, gradient), error) in rows.zip(errors) {
            add(gradient, error / batch.len() as f32, &hidden);
            add(&mut back, error / batch.len() as f32, row);
        }
        back.iter_mut().zip(hidden).for_each(|(back, hidden)| *back *= f32::from(hidden > 0.0));
        input_rows(window).for_each(|start| add(&mut input[start..], 1.0, &back));
    }
    Gradients::new().dense("input", input).dense("output", output)
}

/// Returns where the row of each character of the context starts in the input matrix.
fn input_rows(window: &[u8]) -> impl Iterator<Item = usize> {
    (0..CONTEXT).map(|place| (place * SYMBOLS + usize::from(window[place])) * HIDDEN)
}

fn target(window: &[u8]) -> usize {
    window[CONTEXT].into()
}

fn add(sum: &mut [f32], factor: f32, more: &[f32]) {
    sum.iter_mut().zip(more).for_each(|(sum, more)| *sum += factor * more);
}

/// Keeps 16 sums, so that the compiler can use vector instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum()
}

/// The processor time that the calling thread has used.
fn thread_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
