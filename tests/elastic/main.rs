//! Elastic jobs of real processes. The test binary is its own rank program.

#![expect(clippy::redundant_closure, reason = "the type of a closure names its test")]

mod hosts;
mod launcher;
mod recovery;
mod soak;
mod toolkit;
#[cfg(feature = "candle")]
mod toolkit_candle;
mod training_job;
