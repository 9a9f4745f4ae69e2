//! The element types, and the small whole numbers that benchmarks fill them with.

use crate::{Element, bf16, f16};

use super::cuda::DeviceValue;

pub trait Value: Element + DeviceValue + PartialEq {
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    const TYPE: Type;
    /// Every whole number up to this one is exact.
    const EXACT: usize;

    fn of(number: usize) -> Self;
}

/// Something to do for an element type that is known only at run time.
pub trait ForType {
    type Output;

    fn call<T: Value>(self) -> Self::Output;
}

macro_rules! values {
    ($($variant:ident = $type:ty, $exact:expr, $of:expr;)+) => {
        #[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
        pub enum Type {
            $($variant),+
        }

        impl Type {
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),+
                }
            }

            pub fn dispatch<F: ForType>(self, work: F) -> F::Output {
                match self {
                    $(Self::$variant => work.call::<$type>()),+
                }
            }
        }

        $(impl Value for $type {
            const TYPE: Type = Type::$variant;
            const EXACT: usize = $exact;

            fn of(number: usize) -> Self {
                $of(number)
            }
        })+
    };
}

values! {
    F16 = f16, 1 << 11, |number| f16::from_f32(number as f32);
    Bf16 = bf16, 1 << 8, |number| bf16::from_f32(number as f32);
    F32 = f32, 1 << 24, |number| number as f32;
    F64 = f64, 1 << 24, |number| number as f64;
    I8 = i8, 127, |number| number as i8;
    I16 = i16, 1 << 14, |number| number as i16;
    I32 = i32, 1 << 24, |number| number as i32;
    I64 = i64, 1 << 24, |number| number as i64;
    U8 = u8, 255, |number| number as u8;
    U16 = u16, 1 << 15, |number| number as u16;
    U32 = u32, 1 << 24, |number| number as u32;
    U64 = u64, 1 << 24, |number| number as u64;
}

/// Values repeat after a prime number of elements, so that a misplaced chunk shows.
pub const PERIOD: usize = 251;

/// What `rank` of `size` has at `index`. The sum over all ranks is exact in `T`.
pub fn input<T: Value>(index: usize, rank: usize, size: usize) -> usize {
    let most = (T::EXACT / size).max(1);
    if rank < T::EXACT { (index + 7 * rank) % PERIOD % (most + 1) } else { 0 }
}
