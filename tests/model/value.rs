//! The model's arithmetic, written from the documentation and not from the kernels.

use std::fmt::Debug;

use ringfuse::{Element, ReduceOp, bf16, f16};

#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    pub op: ReduceOp,
    pub prescale: f64,
    pub postscale: f64,
}

#[cfg(feature = "cuda")]
use ringfuse::cuda::cudarc::driver::DeviceRepr as Storable;
#[cfg(not(feature = "cuda"))]
use std::marker::Sized as Storable;

pub trait Value: Element + Storable + Debug + PartialEq {
    fn from_random(bits: u64) -> Self;

    /// Whether `self` is the reduction of `values`. `is_rough` if it travelled in 16 bits.
    fn is_reduction(
        self,
        values: &[Self],
        arithmetic: Arithmetic,
        divisor: usize,
        is_rough: bool,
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
            /// Few enough values that all sums and products are exact, in any order and any type.
            fn from_random(bits: u64) -> Self {
                $from([-2.0, -1.0, 0.5, 1.0, 2.0][bits as usize % 5])
            }

            fn is_reduction(self, values: &[Self], arithmetic: Arithmetic, divisor: usize, is_rough: bool) -> bool {
                let values = values.iter().map(|&value| f64::from(value) * arithmetic.prescale);
                let (reduced, tolerance) = match arithmetic.op {
                    ReduceOp::Sum => (values.sum(), 0.0),
                    ReduceOp::Product => (values.product(), 0.0),
                    ReduceOp::Min => (values.fold(f64::MAX, f64::min), 0.0),
                    ReduceOp::Max => (values.fold(f64::MIN, f64::max), 0.0),
                    _ => (values.sum::<f64>() / divisor as f64, if is_rough || size_of::<Self>() == 2 { 0.04 } else { 1e-6 }),
                };
                (f64::from(self) - reduced * arithmetic.postscale).abs() <= tolerance
            }
        }
    )+};
}

floats!(f16: f16::from_f32, bf16: bf16::from_f32, f32: f32::from, f64: f64::from);
