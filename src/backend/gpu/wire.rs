//! The form in which a reduction's values go through NCCL, chosen so that results mean what they do
//! on the host. NCCL's own average rounds 1/n, its minimum drops NaN, and it has no 16-bit integers.

use nccl_sys::*;

use crate::device::nccl::Reducer;
use crate::device::work::{Conversion, Format};
use crate::element::DType;
use crate::op::{Compression, ReduceOp, ReduceOptions};

#[derive(Clone, Copy)]
pub(super) struct Wire {
    pub encode: Conversion,
    pub decode: Conversion,
    /// Writes the identity of the reduction, for a rank that has joined.
    pub fill: Conversion,
    pub reducer: Reducer,
}

impl Wire {
    /// For data that is only moved.
    pub const BYTES: Self = {
        let copy = Conversion::copy(Format::U8);
        Self { encode: copy, decode: copy, fill: copy, reducer: Reducer(ncclUint8, ncclSum) }
    };

    /// For `contributors` ranks of a set of `size`; the rest have joined.
    pub fn new(dtype: DType, options: &ReduceOptions, contributors: usize, size: usize) -> Self {
        let (element, op) = (format_of(dtype), options.op);
        let wire = wire_format(element, options);
        // A 16-bit sum could overflow. A power of two scales the terms down without rounding them.
        let weight = match (op, wire) {
            (ReduceOp::Average, Format::F16 | Format::Bf16) => {
                1.0 / contributors.next_power_of_two() as f64
            }
            _ => 1.0,
        };
        let (mut divisor, mut factor) =
            (options.divisor_for(contributors, size) as f64 * weight, options.postscale);
        if element.is_float() && factor == 1.0 && divisor.to_bits() << 12 == 0 {
            (divisor, factor) = (1.0, 1.0 / divisor);
        }
        // A NaN must win, so its key is the identity of the opposite reduction.
        let pattern = extreme(wire, op != ReduceOp::Min);
        let conversion =
            |from, to, divisor, factor| Conversion { from, to, element, divisor, factor, pattern };
        let (function, identity) = match op {
            ReduceOp::Sum | ReduceOp::Average => (ncclSum, 0),
            ReduceOp::Product => (ncclProd, one(wire)),
            ReduceOp::Min => (ncclMin, extreme(wire, true)),
            ReduceOp::Max => (ncclMax, extreme(wire, false)),
            ReduceOp::Adasum => unreachable!("Adasum on a device is refused"),
        };
        Self {
            encode: conversion(element, wire, 1.0, options.prescale * weight),
            decode: conversion(wire, element, divisor, factor),
            fill: Conversion { pattern: repeat(wire, identity), ..Conversion::copy(wire) },
            reducer: Reducer(nccl_type(wire), function),
        }
    }

    pub fn element_size(&self) -> usize {
        self.encode.from.size()
    }

    pub fn size(&self) -> usize {
        self.encode.to.size()
    }

    /// Whether NCCL can work in the caller's memory.
    pub fn keeps_format(&self) -> bool {
        self.encode.from == self.encode.to
    }

    /// How many values NCCL sees in `elements`.
    pub fn count(&self, elements: usize) -> usize {
        elements * self.size().div_ceil(8)
    }
}

fn format_of(dtype: DType) -> Format {
    macro_rules! same_names {
        ($($name:ident)+) => { match dtype { $(DType::$name => Format::$name),+ } };
    }
    same_names!(F16 Bf16 F32 F64 I8 I16 I32 I64 U8 U16 U32 U64)
}

fn wire_format(element: Format, options: &ReduceOptions) -> Format {
    use Format::*;
    use ReduceOp::{Average, Max, Min};
    match (element, options.op, options.compression) {
        (F16 | Bf16 | F32, Min | Max, _) => Key32,
        (F64, Min | Max, _) => Key64,
        (F32 | F64, _, Compression::F16) => F16,
        (F32 | F64, _, Compression::Bf16) => Bf16,
        // 32 bits hold the sum of 16-bit values over the most ranks that a job can have.
        (I16, ..) | (I8, Average, _) => I32,
        (U16, ..) | (U8, Average, _) => U32,
        (I32, Average, _) => I64,
        (U32, Average, _) => U64,
        (I64 | U64, Average, _) => Halves,
        _ => element,
    }
}

fn nccl_type(wire: Format) -> ncclDataType_t {
    match wire {
        Format::F16 => ncclFloat16,
        Format::Bf16 => ncclBfloat16,
        Format::F32 => ncclFloat32,
        Format::F64 => ncclFloat64,
        Format::I8 => ncclInt8,
        Format::U8 => ncclUint8,
        Format::I32 | Format::Key32 => ncclInt32,
        Format::U32 => ncclUint32,
        Format::I64 | Format::Key64 | Format::Halves => ncclInt64,
        Format::U64 => ncclUint64,
        Format::I16 | Format::U16 => unreachable!("16-bit integers are widened"),
    }
}

fn one(wire: Format) -> u64 {
    match wire {
        Format::F16 => half::f16::ONE.to_bits().into(),
        Format::Bf16 => half::bf16::ONE.to_bits().into(),
        Format::F32 => 1_f32.to_bits().into(),
        Format::F64 => 1_f64.to_bits(),
        _ => 1,
    }
}

fn mask(wire: Format) -> u64 {
    u64::MAX >> (64 - 8 * wire.size().min(8))
}

/// The bits of an integer format's greatest or least value.
fn extreme(wire: Format, greatest: bool) -> u64 {
    let is_unsigned = matches!(wire, Format::U8 | Format::U32 | Format::U64);
    let most = if is_unsigned { mask(wire) } else { mask(wire) >> 1 };
    if greatest { most } else { !most & mask(wire) }
}

fn repeat(wire: Format, bits: u64) -> u64 {
    bits * (u64::MAX / mask(wire))
}
