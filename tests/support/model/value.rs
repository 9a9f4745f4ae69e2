//! The model's arithmetic. It follows the documentation and shares no code with the kernels, so
//! that the two cannot have the same mistake.

use std::fmt::Debug;

use ringfuse::{Element, ReduceOp, bf16, f16};

#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    pub op: ReduceOp,
    pub prescale: f64,
    pub postscale: f64,
}

/// An element type whose reductions the model can check.
pub trait Value: Element + Debug + PartialEq {
    fn from_random(bits: u64) -> Self;

    /// Whether `self` is the reduction of `values`. An average divides by `divisor`, and may be
    /// less exact if the values were compressed to 16 bits.
    fn is_reduction(
        self,
        values: &[Self],
        arithmetic: Arithmetic,
        divisor: usize,
        is_compressed: bool,
    ) -> bool;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Value for $type {
            fn from_random(bits: u64) -> Self {
                bits as Self
            }

            fn is_reduction(self, values: &[Self], arithmetic: Arithmetic, divisor: usize, _: bool) -> bool {
                let scale = |value: Self, factor: f64| if factor == 1.0 { value } else { (value as f64 * factor) as Self };
                let values = values.iter().map(|&value| scale(value, arithmetic.prescale));
                let reduced = match arithmetic.op {
                    ReduceOp::Sum => values.reduce(Self::wrapping_add),
                    ReduceOp::Product => values.reduce(Self::wrapping_mul),
                    ReduceOp::Min => values.min(),
                    ReduceOp::Max => values.max(),
                    ReduceOp::BitAnd => values.reduce(|a, b| a & b),
                    ReduceOp::BitOr => values.reduce(|a, b| a | b),
                    ReduceOp::BitXor => values.reduce(|a, b| a ^ b),
                    _ => Some((values.map(i128::from).sum::<i128>() / divisor as i128) as Self),
                };
                self == scale(reduced.unwrap(), arithmetic.postscale)
            }
        }
    )+};
}

integers!(i8, i16, i32, i64, u8, u16, u32, u64);

macro_rules! floats {
    ($($type:ty: $from:expr),+) => {$(
        impl Value for $type {
            /// The sums and products of these few values are exact, in any order and in any type.
            fn from_random(bits: u64) -> Self {
                $from([-2.0, -1.0, 0.5, 1.0, 2.0][bits as usize % 5])
            }

            fn is_reduction(self, values: &[Self], arithmetic: Arithmetic, divisor: usize, is_compressed: bool) -> bool {
                let values = values.iter().map(|&value| f64::from(value) * arithmetic.prescale);
                let (reduced, tolerance) = match arithmetic.op {
                    ReduceOp::Sum => (values.sum(), 0.0),
                    ReduceOp::Product => (values.product(), 0.0),
                    ReduceOp::Min => (values.fold(f64::MAX, f64::min), 0.0),
                    ReduceOp::Max => (values.fold(f64::MIN, f64::max), 0.0),
                    _ => (values.sum::<f64>() / divisor as f64, if is_compressed || size_of::<Self>() == 2 { 0.04 } else { 1e-6 }),
                };
                (f64::from(self) - reduced * arithmetic.postscale).abs() <= tolerance
            }
        }
    )+};
}

floats!(f16: f16::from_f32, bf16: bf16::from_f32, f32: f32::from, f64: f64::from);
