//! Stands in for the `device` module in a build without the `cuda` feature.

use candle_core::{Result, Tensor, bail};

use super::tensors::Call;
use crate::Communicator;
use crate::training::stepper::Reducing;

pub(super) fn start(_: &Communicator, name: &str, _: Tensor, _: Call) -> Result<Reducing<Tensor>> {
    bail!("{name:?} is on a GPU, and this build of ringfuse lacks the `cuda` feature")
}
