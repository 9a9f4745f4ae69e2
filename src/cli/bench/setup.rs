//! The options that both benchmarks take.

use std::path::PathBuf;

use super::case::Device;
use super::measure::SAMPLES;
use crate::cli::run::MAX_RANKS;
use crate::{Config, Transport};

#[derive(clap::Args)]
pub struct Setup {
    /// How many ranks to start [default: the launcher's ranks under mpirun and the like, else 2]
    #[arg(short = 'n', long, alias = "np", value_parser = clap::value_parser!(u16).range(1..=MAX_RANKS))]
    pub ranks: Option<u16>,
    /// Where the tensors are stored
    #[arg(long, ignore_case = true, default_value = "host")]
    pub device: Device,
    /// Write the results to this file as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Plot the results in this file as SVG
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// Act as one of the ranks that `ringfuse bench` has started
    #[arg(long, hide = true)]
    pub as_rank: bool,
}

impl Setup {
    /// How many samples one case takes. On a GPU, a case is timed again with bare NCCL calls.
    pub fn samples(&self) -> usize {
        if self.device == Device::Cuda { 2 * SAMPLES } else { SAMPLES }
    }
}

/// The settings for a benchmark's job. `None` leaves the transport to `RINGFUSE_TRANSPORT`.
pub fn config(transport: Option<Transport>) -> Config {
    match transport {
        Some(transport) => Config::new().transport(transport),
        None => Config::new(),
    }
}
