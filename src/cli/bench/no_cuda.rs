//! Stands in for the `cuda` module in a build without that feature.

use super::measure::{Measurement, Task};
use crate::cli::Failure;

pub trait DeviceValue {}

impl<T> DeviceValue for T {}

#[expect(clippy::extra_unused_type_parameters)]
pub fn run<T>(_: Task<'_>) -> Result<Measurement, Failure> {
    Err("this build of ringfuse lacks the `cuda` feature".into())
}
