//! A case: the combination of collective, device and workload that one row of a benchmark times.

use std::time::Duration;

use clap::ValueEnum;

use super::workload::Workload;
use crate::Communicator;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Collective {
    Allreduce,
    Allgather,
    Reducescatter,
    Broadcast,
    Alltoall,
}

impl Collective {
    /// Bus bandwidth divided by algorithm bandwidth, as nccl-tests defines the two.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Allreduce => 2.0 * others,
            Self::Allgather | Self::Reducescatter | Self::Alltoall => others,
            Self::Broadcast => 1.0,
        }
    }

    /// Rounds `length` down so that it divides among the ranks, if the collective divides it. As in
    /// nccl-tests, `length` counts the elements of the input or of the result, whichever is larger.
    pub fn divisible_length(self, length: usize, ranks: usize) -> usize {
        match self {
            Self::Allreduce | Self::Broadcast => length,
            _ => length / ranks * ranks,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Device {
    /// Ordinary heap memory
    Host,
    /// Buffers in memory that the ranks of a host share
    Shared,
    /// One GPU for each rank. Plain NCCL calls on the same buffers are timed too
    Cuda,
}

/// How the value is spelt on the command line.
pub fn name_of(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub comm: &'a Communicator,
    pub workload: &'a Workload,
    pub collective: Collective,
    pub device: Device,
    /// Whether a step submits its tensors as one group.
    pub is_grouped: bool,
    /// Whether a collective with a new result writes that into a buffer that was made beforehand.
    pub has_outputs: bool,
    /// How long a rank computes before it submits each tensor.
    pub compute: Duration,
    /// Advances after each sample.
    pub progress: &'a indicatif::ProgressBar,
}
