//! The types that a tensor can hold.

use half::{bf16, f16};
use proto::DType;

/// A number that collectives can carry: [`f16`](struct@f16), [`bf16`], `f32`, `f64`, the signed and
/// unsigned integers of 8 to 64 bits, and `isize` and `usize`, which travel as `i64` and `u64`.
#[doc(alias = "dtype")]
pub trait Element: Sealed + Copy + Send + Sync + 'static {}

/// Seals [`Element`].
pub trait Sealed: bytemuck::Pod {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($type:ident: $dtype:ident)+) => {$(
        impl Element for $type {}
        impl Sealed for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements! { f16: F16 bf16: Bf16 f32: F32 f64: F64 }
elements! { i8: I8 i16: I16 i32: I32 i64: I64 u8: U8 u16: U16 u32: U32 u64: U64 }
elements! { isize: I64 usize: U64 }

const _: () = assert!(usize::BITS == 64, "ringfuse needs a 64-bit system");
