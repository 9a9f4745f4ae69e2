//! Tests of `ringfuse::training`. They compare several ranks with one process, and with values that
//! the tests compute step by step.

#[cfg(feature = "candle")]
mod candle;
mod checkpoints;
mod embeddings;
mod folders;
mod local_sgd;
mod local_sgd_types;
mod sharded;
mod simulation;
mod steps;
mod verification;

use ringfuse::Communicator;

/// Runs `body` on so many ranks, with a deadline, and returns each rank's result.
fn job<T: Send + 'static, E: From<ringfuse::Error> + Send + std::fmt::Debug + 'static>(
    ranks: usize,
    body: impl Fn(&Communicator) -> Result<T, E> + Send + Sync + 'static,
) -> Vec<T> {
    support::within_deadline(move || ringfuse::launch(ranks, |comm| body(&comm))).unwrap()
}

/// Asserts that all ranks have the same result, and returns that result.
#[track_caller]
fn same_on_all_ranks<T: PartialEq + std::fmt::Debug>(mut results: Vec<T>) -> T {
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results.swap_remove(0)
}

#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32]) {
    let is_close = ours.len() == expected.len()
        && ours.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-5);
    assert!(is_close, "{ours:?}\nis not\n{expected:?}");
}

/// Each step has a batch of 12 samples. Returns those that `rank` gets in a job of `size` ranks.
fn share(step: usize, rank: usize, size: usize) -> Vec<usize> {
    (12 * step..12 * (step + 1)).skip(rank).step_by(size).collect()
}

/// A number in -1..1 that depends on nothing but its arguments.
fn noise(sample: usize, index: usize) -> f32 {
    2.0 * fastrand::Rng::with_seed((sample * 1000 + index) as u64).f32() - 1.0
}
