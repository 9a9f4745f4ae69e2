//! The two types in which the toolkit computes on the host.

use std::ops::{Add, Mul, Sub};

use crate::Element;

/// f32 or f64.
pub(super) trait Float:
    Element + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Into<f64>
{
    /// Rounds `value` to this type.
    fn of(value: f64) -> Self;
}

impl Float for f32 {
    fn of(value: f64) -> Self {
        value as Self
    }
}

impl Float for f64 {
    fn of(value: f64) -> Self {
        value
    }
}
