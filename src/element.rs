//! The types that a tensor can hold.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A number that collectives can carry: [`f16`](struct@f16), [`bf16`], `f32`, `f64`, and the signed
/// and unsigned integers of 8 to 64 bits.
pub trait Element: Sealed + Copy + Send + Sync + 'static {}

pub trait Sealed: bytemuck::Pod {
    const DTYPE: DType;
}

macro_rules! elements {
    ($($variant:ident = $type:ident),+) => {
        /// An [`Element`] type as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum DType {
            $($variant),+
        }

        impl DType {
            pub(crate) fn is_float(self) -> bool {
                matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
            }

            pub(crate) fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),+
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => stringify!($type)),+
                })
            }
        }

        $(
            impl Element for $type {}
            impl Sealed for $type {
                const DTYPE: DType = DType::$variant;
            }
        )+
    };
}

elements!(
    F16 = f16,
    Bf16 = bf16,
    F32 = f32,
    F64 = f64,
    I8 = i8,
    I16 = i16,
    I32 = i32,
    I64 = i64,
    U8 = u8,
    U16 = u16,
    U32 = u32,
    U64 = u64
);
