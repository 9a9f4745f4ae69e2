//! Chooses the *wire format* of a reduction: the representation in which NCCL sees the values.
//!
//! A reduction must mean the same on a GPU as on the host, and NCCL alone does not give that. Its
//! average multiplies by a rounded 1/n, its minimum and maximum ignore NaN, and it has no 16-bit
//! integers. So kernels encode the values before the NCCL call, and decode them afterwards.

use nccl_sys::*;
use proto::{Compression, DType, ReduceOp, ReduceOptions};

use crate::cuda::device::kernel_args::{Combine, Conversion, Format};
use crate::cuda::device::nccl_wrapper::Reducer;

#[derive(Clone, Copy)]
pub(super) struct WireFormat {
    /// Converts a tensor's elements to the wire format, and applies the prescale.
    pub encode: Conversion,
    /// Converts back, divides for an average, and applies the postscale.
    pub decode: Conversion,
    /// Writes the identity of the reduction, for a rank that has joined.
    pub fill: Conversion,
    pub reducer: Reducer,
    /// For a bitwise reduction, which NCCL lacks, combines one rank's words with another's.
    pub bitwise: Option<Conversion>,
}

impl WireFormat {
    /// The format for collectives that move data without reducing it.
    pub const BYTES: Self = {
        let copy = Conversion::copy(Format::U8);
        Self {
            encode: copy,
            decode: copy,
            fill: copy,
            reducer: Reducer(ncclUint8, ncclSum),
            bitwise: None,
        }
    };

    /// `contributors` of the process set's `size` ranks have a tensor. The others have joined.
    pub fn new(dtype: DType, options: &ReduceOptions, contributors: usize, size: usize) -> Self {
        let element = format_of(dtype);
        let op = options.op;
        if op.is_bitwise() {
            let combine = match op {
                ReduceOp::BitAnd => Combine::And,
                ReduceOp::BitOr => Combine::Or,
                _ => Combine::Xor,
            };
            let bitwise = Some(Conversion { combine, ..Conversion::copy(Format::U32) });
            return Self { bitwise, ..Self::BYTES };
        }
        let wire = choose_format(element, options);
        // The sum behind a 16-bit average could overflow, so each term is scaled down first. Scaling by
        // a power of two does not round, except near zero. In f16 that happens only under compression.
        let weight = match (op, wire) {
            (ReduceOp::Average, Format::F16 | Format::Bf16) => {
                1.0 / contributors.next_power_of_two() as f64
            }
            _ => 1.0,
        };
        let mut divisor = options.divisor_for(contributors, size) as f64 * weight;
        let mut factor = options.postscale;
        // If the divisor is a power of two, its mantissa is 0, and multiplying by its inverse is exact.
        if element.is_float() && factor == 1.0 && divisor.to_bits() << 12 == 0 {
            factor = 1.0 / divisor;
            divisor = 1.0;
        }
        // If any input is NaN, the result must be NaN. So NaN is encoded as the least key for `Min`, and
        // as the greatest key for `Max`.
        let pattern = extreme(wire, op != ReduceOp::Min);
        let conversion = |from, to, divisor, factor| Conversion {
            from,
            to,
            element,
            divisor,
            factor,
            pattern,
            combine: Combine::Replace,
        };
        let (function, identity) = match op {
            ReduceOp::Sum | ReduceOp::Average => (ncclSum, 0),
            ReduceOp::Product => (ncclProd, one(wire)),
            ReduceOp::Min => (ncclMin, extreme(wire, true)),
            ReduceOp::Max => (ncclMax, extreme(wire, false)),
            _ => unreachable!("{op:?} on a device is refused"),
        };
        Self {
            encode: conversion(element, wire, 1.0, options.prescale * weight),
            decode: conversion(wire, element, divisor, factor),
            fill: Conversion { pattern: repeat(wire, identity), ..Conversion::copy(wire) },
            reducer: Reducer(nccl_type(wire), function),
            bitwise: None,
        }
    }

    /// The bytes of one element in a tensor.
    pub fn element_size(&self) -> usize {
        self.encode.from.size()
    }

    /// The bytes of one element in the wire format.
    pub fn size(&self) -> usize {
        self.encode.to.size()
    }

    /// Whether the wire format is the tensor's own. Only then can NCCL work in the caller's memory.
    pub fn is_element_format(&self) -> bool {
        self.encode.from == self.encode.to
    }

    /// How many values NCCL sees for `elements` elements. In `Halves`, each element is two values.
    pub fn count(&self, elements: usize) -> usize {
        elements * (self.size() / self.value_size())
    }

    /// The bytes of one value that NCCL sees.
    pub fn value_size(&self) -> usize {
        self.size().min(8)
    }
}

fn format_of(dtype: DType) -> Format {
    macro_rules! same_names {
        ($($name:ident)+) => { match dtype { $(DType::$name => Format::$name),+ } };
    }
    same_names!(F16 Bf16 F32 F64 I8 I16 I32 I64 U8 U16 U32 U64)
}

fn choose_format(element: Format, options: &ReduceOptions) -> Format {
    use Format::*;
    use ReduceOp::{Average, Max, Min};
    // The range of f16 is too narrow for the values on the way to a scaled result. Summing first would
    // overflow, and scaling first would flush small values to zero.
    let is_scaled = options.op == Average || options.prescale != 1.0 || options.postscale != 1.0;
    match (element, options.op, options.compression) {
        (F16 | Bf16 | F32, Min | Max, _) => Key32,
        (F64, Min | Max, _) => Key64,
        (F16, ..) if is_scaled => F32,
        (F32 | F64, _, Compression::F16) => F16,
        (F32 | F64, _, Compression::Bf16) => Bf16,
        // Even in the largest possible job, the sum of 16-bit values fits into 32 bits.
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

/// The bits of the number 1.
fn one(wire: Format) -> u64 {
    match wire {
        Format::F16 => half::f16::ONE.to_bits().into(),
        Format::Bf16 => half::bf16::ONE.to_bits().into(),
        Format::F32 => 1_f32.to_bits().into(),
        Format::F64 => 1_f64.to_bits(),
        _ => 1,
    }
}

/// Has a 1 for each bit of one value.
fn mask(wire: Format) -> u64 {
    u64::MAX >> (64 - 8 * wire.size().min(8))
}

/// The bits of an integer format's greatest or least value.
fn extreme(wire: Format, greatest: bool) -> u64 {
    let is_unsigned = matches!(wire, Format::U8 | Format::U32 | Format::U64);
    let most = if is_unsigned { mask(wire) } else { mask(wire) >> 1 };
    if greatest { most } else { !most & mask(wire) }
}

/// Repeats one value's bits until they fill 64 bits.
fn repeat(wire: Format, bits: u64) -> u64 {
    bits * (u64::MAX / mask(wire))
}
