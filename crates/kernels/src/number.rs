//! Arithmetic on single values, and the conversion of blocks to the type in which they are added.

use bytemuck::Pod;
use half::{bf16, f16};

use super::isa::{BLOCK, Isa};

/// A type in which arithmetic is done.
pub(super) trait Number: Pod {
    const FLOAT: bool = false;

    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    /// For floats, the minimum and the maximum are NaN if either value is.
    fn lesser(self, other: Self) -> Self;
    fn greater(self, other: Self) -> Self;
    /// Only integers have the three bitwise operations. A call with floats is refused.
    fn and(self, _: Self) -> Self {
        unreachable!()
    }
    fn or(self, _: Self) -> Self {
        unreachable!()
    }
    fn xor(self, _: Self) -> Self {
        unreachable!()
    }
    fn scale(block: [Self; BLOCK], factor: f64) -> [Self; BLOCK];
    /// For an integer type, `divisor` is a whole number.
    fn divide(block: [Self; BLOCK], divisor: f64) -> [Self; BLOCK];
}

macro_rules! floats {
    ($($type:ty),+) => {$(
        impl Number for $type {
            const FLOAT: bool = true;

            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                if (self < other) | self.is_nan() { self } else { other }
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                if (self > other) | self.is_nan() { self } else { other }
            }
            #[inline(always)]
            fn scale(block: [Self; BLOCK], factor: f64) -> [Self; BLOCK] {
                map(block, |value| value * factor as Self)
            }
            #[inline(always)]
            fn divide(block: [Self; BLOCK], divisor: f64) -> [Self; BLOCK] {
                map(block, |value| value / divisor as Self)
            }
        }
    )+};
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Number for $type {
            #[inline(always)]
            fn add(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn multiply(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn lesser(self, other: Self) -> Self {
                self.min(other)
            }
            #[inline(always)]
            fn greater(self, other: Self) -> Self {
                self.max(other)
            }
            #[inline(always)]
            fn and(self, other: Self) -> Self {
                self & other
            }
            #[inline(always)]
            fn or(self, other: Self) -> Self {
                self | other
            }
            #[inline(always)]
            fn xor(self, other: Self) -> Self {
                self ^ other
            }
            // These two have no vector instructions, so inlining them would only bloat the kernels.
            #[inline(never)]
            fn scale(block: [Self; BLOCK], factor: f64) -> [Self; BLOCK] {
                map(block, |value| (value as f64 * factor) as Self)
            }
            #[inline(never)]
            fn divide(block: [Self; BLOCK], divisor: f64) -> [Self; BLOCK] {
                map(block, |value| value / divisor as Self)
            }
        }
    )+};
}

floats!(f32, f64);
integers!(i8, i16, i32, i64, i128, u8, u16, u32, u64);

/// A type in which values are stored or sent. f16 and bf16 are widened to f32 for arithmetic.
pub(super) trait Stored: Pod {
    type Number: Number;
    /// Whether this is f16 or bf16.
    const HALF: bool = false;

    fn widen(isa: impl Isa, block: [Self; BLOCK]) -> [Self::Number; BLOCK];
    fn narrow(isa: impl Isa, block: [Self::Number; BLOCK]) -> [Self; BLOCK];
}

impl<T: Number> Stored for T {
    type Number = T;

    #[inline(always)]
    fn widen(_: impl Isa, block: [T; BLOCK]) -> [T; BLOCK] {
        block
    }

    #[inline(always)]
    fn narrow(_: impl Isa, block: [T; BLOCK]) -> [T; BLOCK] {
        block
    }
}

impl Stored for f16 {
    type Number = f32;
    const HALF: bool = true;

    #[inline(always)]
    fn widen(isa: impl Isa, block: [f16; BLOCK]) -> [f32; BLOCK] {
        isa.widen_f16(block)
    }

    #[inline(always)]
    fn narrow(isa: impl Isa, block: [f32; BLOCK]) -> [f16; BLOCK] {
        isa.narrow_f16(block)
    }
}

/// The conversions of the `half` crate have branches. These have none, so that the loops vectorise.
impl Stored for bf16 {
    type Number = f32;
    const HALF: bool = true;

    #[inline(always)]
    fn widen(_: impl Isa, block: [bf16; BLOCK]) -> [f32; BLOCK] {
        map(block, |value| f32::from_bits(u32::from(value.to_bits()) << 16))
    }

    #[inline(always)]
    fn narrow(_: impl Isa, block: [f32; BLOCK]) -> [bf16; BLOCK] {
        map(block, |value| {
            let bits = value.to_bits();
            let nearest_even = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
            let quiet_nan = bits | 0x0040_0000;
            bf16::from_bits((if value.is_nan() { quiet_nan } else { nearest_even } >> 16) as u16)
        })
    }
}

/// Does what `array::map` does. Unlike that, it is always inlined, and so it is compiled for the
/// caller's instruction set.
#[inline(always)]
pub(super) fn map<T: Pod, U: Pod>(block: [T; BLOCK], f: impl Fn(T) -> U) -> [U; BLOCK] {
    let mut result = [U::zeroed(); BLOCK];
    for index in 0..BLOCK {
        result[index] = f(block[index]);
    }
    result
}

/// An `as` conversion between the number type of an element and the number type of its wire value.
pub(super) trait Cast<To> {
    fn cast(self) -> To;
}

impl<T> Cast<T> for T {
    #[inline(always)]
    fn cast(self) -> T {
        self
    }
}

macro_rules! casts {
    ($($a:ty => $b:ty),+) => {$(
        impl Cast<$b> for $a {
            #[inline(always)]
            fn cast(self) -> $b {
                self as $b
            }
        }

        impl Cast<$a> for $b {
            #[inline(always)]
            fn cast(self) -> $a {
                self as $a
            }
        }
    )+};
}

casts!(f64 => f32, i8 => i32, u8 => i32, i16 => i64, u16 => i64, i32 => i64, u32 => i64, i64 => i128, u64 => i128);
