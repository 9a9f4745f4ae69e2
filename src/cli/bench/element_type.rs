//! The element types that a benchmark can use. This is where a type that is named on the command
//! line becomes a type parameter.

use proto::DType;

use super::case::{Case, Device};
use super::measure::{self, Measurement, Value};
use super::workload::Workload;
use crate::cli::error::Result;
use crate::{bf16, f16};

macro_rules! element_types {
    ($($variant:ident = $type:ty, $exact:expr, $of:expr;)+) => {
        #[derive(Clone, Copy, clap::ValueEnum)]
        pub enum Type {
            $($variant),+
        }

        impl Type {
            /// Checks that each workload can be made of elements of this type.
            pub fn check(self, workloads: &[Workload]) -> Result<(), String> {
                let dtype = match self { $(Self::$variant => DType::$variant),+ };
                workloads.iter().try_for_each(|workload| workload.lengths(dtype).map(drop))
            }

            /// Times the case with elements of this type. All ranks call this.
            pub fn measure(self, case: Case<'_>) -> Result<Measurement> {
                match (case.device, self) {
                    $((Device::Cuda, Self::$variant) => cfg_select! {
                        feature = "cuda" => { super::cuda::measure::<$type>(case) }
                        _ => { Err("this build of ringfuse lacks the `cuda` feature".into()) }
                    },)+
                    $((_, Self::$variant) => measure::on_host::<$type>(case),)+
                }
            }
        }

        $(impl Value for $type {
            const EXACT: usize = $exact;
            const OF: fn(usize) -> Self = $of;
        })+
    };
}

element_types! {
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
