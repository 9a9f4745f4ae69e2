//! The training toolkit, against one process and against arithmetic done by hand.

#[cfg(feature = "candle")]
mod candle;
mod checkpoints;
mod embeddings;
mod steps;
#[path = "../support/mod.rs"]
mod support;

use ringfuse::Communicator;

/// Each rank's result.
fn job<T: Send + 'static, E: From<ringfuse::Error> + Send + std::fmt::Debug + 'static>(
    ranks: usize,
    body: impl Fn(&Communicator) -> Result<T, E> + Send + Sync + 'static,
) -> Vec<T> {
    support::within_deadline(move || ringfuse::launch(ranks, |comm| body(&comm))).unwrap()
}

/// All ranks must have the same bits, which this returns.
#[track_caller]
fn unanimous<T: PartialEq + std::fmt::Debug>(mut results: Vec<T>) -> T {
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results.swap_remove(0)
}

#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32]) {
    let is_close = ours.len() == expected.len()
        && ours.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-5);
    assert!(is_close, "{ours:?}\nis not\n{expected:?}");
}

/// The samples that `rank` of `size` has of a batch of 12.
fn share(step: usize, rank: usize, size: usize) -> Vec<usize> {
    (12 * step..12 * (step + 1)).skip(rank).step_by(size).collect()
}

/// A number in -1..1 that depends on nothing but its arguments.
fn noise(sample: usize, index: usize) -> f32 {
    2.0 * fastrand::Rng::with_seed((sample * 1000 + index) as u64).f32() - 1.0
}
