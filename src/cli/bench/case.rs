//! What one row of a benchmark times.

use std::time::Duration;

use clap::ValueEnum;

use super::value::Type;
use super::workload::Workload;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Collective {
    Allreduce,
    Allgather,
    Reducescatter,
    Broadcast,
    Alltoall,
}

impl Collective {
    /// What turns algorithm bandwidth into bus bandwidth, as nccl-tests defines it.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Allreduce => 2.0 * others,
            Self::Allgather | Self::Reducescatter | Self::Alltoall => others,
            Self::Broadcast => 1.0,
        }
    }

    /// As in nccl-tests, a size is that of the larger of input and result, cut to whole shares.
    pub fn whole_length(self, length: usize, ranks: usize) -> usize {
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
    /// Shared buffers
    Shared,
    /// One GPU for each rank
    Cuda,
}

/// The word for it on the command line.
pub fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub workload: &'a Workload,
    pub collective: Collective,
    pub element: Type,
    pub device: Device,
    pub is_grouped: bool,
    /// Spent before each tensor is submitted.
    pub compute: Duration,
}
