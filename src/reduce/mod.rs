//! The arithmetic of reductions.
//!
//! Each rank *encodes* its elements into wire values (prescale, then narrow or widen). One rank
//! *folds* all ranks' wire values, at once or hop by hop. Each rank *decodes* the result. In the
//! common case wire values are the elements themselves, and only the fold does any work.

mod isa;
mod kernel;
mod number;

use half::{bf16, f16};

use self::kernel::Fold;
use self::number::{Cast, Stored};
use crate::element::DType;
use crate::op::{Compression, ReduceOp, ReduceOptions};

/// What the kernels use on this processor.
#[cfg(feature = "cli")]
pub(crate) fn instruction_set() -> &'static str {
    if isa::detect().is_some() {
        "AVX2 and F16C"
    } else {
        "those that every processor of this kind has"
    }
}

/// One rank's wire values in a fold.
pub(crate) enum Operand<'a> {
    Read(&'a [u8]),
    /// Replaced by the result.
    Update(&'a mut [u8]),
}

impl Operand<'_> {
    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Read(bytes) => bytes,
            Self::Update(bytes) => bytes,
        }
    }
}

/// The loops for one element type and one wire type.
struct Kernels {
    element_size: usize,
    wire_size: usize,
    half_wire: bool,
    encode: fn(&[u8], &mut [u8], f64),
    fold: fn(&mut [Operand<'_>], &Fold),
    decode: fn(&[u8], &mut [u8], f64),
}

impl Kernels {
    fn of<E: Stored<Number: Cast<W::Number>>, W: Stored<Number: Cast<E::Number>>>() -> &'static Self
    {
        &const {
            Self {
                element_size: size_of::<E>(),
                wire_size: size_of::<W>(),
                half_wire: W::HALF,
                encode: kernel::encode::<E, W>,
                fold: kernel::fold::<W>,
                decode: kernel::decode::<W, E>,
            }
        }
    }

    fn choose(dtype: DType, options: &ReduceOptions) -> &'static Self {
        macro_rules! float {
            ($type:ty) => {
                match options.compression {
                    Compression::None => Self::of::<$type, $type>(),
                    Compression::F16 => Self::of::<$type, f16>(),
                    Compression::Bf16 => Self::of::<$type, bf16>(),
                }
            };
        }
        macro_rules! integer {
            ($type:ty, $sum:ty) => {
                match options.op {
                    ReduceOp::Average => Self::of::<$type, $sum>(),
                    _ => Self::of::<$type, $type>(),
                }
            };
        }
        match dtype {
            DType::F16 => Self::of::<f16, f16>(),
            DType::Bf16 => Self::of::<bf16, bf16>(),
            DType::F32 => float!(f32),
            DType::F64 => float!(f64),
            DType::I8 => integer!(i8, i32),
            DType::U8 => integer!(u8, i32),
            DType::I16 => integer!(i16, i64),
            DType::U16 => integer!(u16, i64),
            DType::I32 => integer!(i32, i64),
            DType::U32 => integer!(u32, i64),
            DType::I64 => integer!(i64, i128),
            DType::U64 => integer!(u64, i128),
        }
    }
}

/// One operation's reduction over a known number of ranks.
#[derive(Clone, Copy)]
pub(crate) struct Reduction {
    kernels: &'static Kernels,
    element_size: usize,
    op: ReduceOp,
    contributors: usize,
    /// 1 unless this is an average.
    divisor: usize,
    prescale: f64,
    /// The postscale is applied by the last fold where that saves a pass and a rounding, and
    /// otherwise by the decoding. The other of these two factors is 1.
    fold_factor: f64,
    decode_factor: f64,
    float: bool,
}

impl Reduction {
    /// For `contributors` ranks of a set of `size`; the rest have joined.
    pub fn new(dtype: DType, options: &ReduceOptions, contributors: usize, size: usize) -> Self {
        let kernels = Kernels::choose(dtype, options);
        let divisor = options.divisor_for(contributors, size);
        let float = dtype.is_float();
        let [fold_factor, decode_factor] = match float && kernels.wire_size == kernels.element_size
        {
            true => [options.postscale, 1.0],
            false => [1.0, options.postscale],
        };
        let ReduceOptions { op, prescale, .. } = *options;
        Self {
            kernels,
            element_size: kernels.element_size,
            op,
            contributors,
            divisor,
            prescale,
            fold_factor,
            decode_factor,
            float,
        }
    }

    pub fn element_size(&self) -> usize {
        self.element_size
    }

    /// The same folds, for values that have been encoded already and will be decoded elsewhere.
    pub fn on_wire(self) -> Self {
        Self { element_size: self.wire_size(), prescale: 1.0, decode_factor: 1.0, ..self }
    }

    pub fn wire_size(&self) -> usize {
        self.kernels.wire_size
    }

    /// Whether elements are their own wire values, so that encoding and decoding only copy.
    pub fn is_plain(&self) -> bool {
        self.wire_size() == self.element_size() && self.prescale == 1.0 && self.decode_factor == 1.0
    }

    pub fn encode(&self, elements: &[u8], wire: &mut [u8]) {
        if self.is_plain() {
            wire.copy_from_slice(elements);
        } else {
            (self.kernels.encode)(elements, wire, self.prescale);
        }
    }

    pub fn decode(&self, wire: &[u8], elements: &mut [u8]) {
        if self.wire_size() == self.element_size() && self.decode_factor == 1.0 {
            elements.copy_from_slice(wire);
        } else {
            (self.kernels.decode)(wire, elements, self.decode_factor);
        }
    }

    /// Folds the values of all contributors, in the order given, into the final wire values.
    pub fn fold_all(&self, operands: &mut [Operand<'_>]) {
        let weight = self.weight(operands.len());
        (self.kernels.fold)(operands, &self.last_fold([weight; 2], weight));
    }

    /// Folds the values of one host's contributors into a partial result.
    pub fn fold_host(&self, operands: &mut [Operand<'_>]) {
        let weight = self.weight(operands.len());
        let divisor = if self.is_half_average() { operands.len() as f64 * weight } else { 1.0 };
        (self.kernels.fold)(
            operands,
            &Fold { op: self.op, weights: [weight; 2], divisor, factor: 1.0 },
        );
    }

    /// Folds the partial result of `more` ranks, the second operand, into that of `earlier` ranks.
    /// The hop that adds the last contributor gives the final wire values.
    pub fn fold_hop(&self, operands: &mut [Operand<'_>; 2], earlier: usize, more: usize) {
        // A partial average in a 16-bit type is kept as a running mean, which stays in range.
        let (weights, share) = if self.is_half_average() {
            let share = 1.0 / (earlier + more) as f64;
            ([earlier as f64 * share, more as f64 * share], share)
        } else {
            ([1.0; 2], 1.0)
        };
        let fold = match earlier + more == self.contributors {
            true => self.last_fold(weights, share),
            false => Fold { op: self.op, weights, divisor: 1.0, factor: 1.0 },
        };
        (self.kernels.fold)(operands, &fold);
    }

    /// What each of so many terms is multiplied by. bf16 has the range of f32, so even a sum in f32
    /// could overflow. A power of two scales the terms down without rounding them.
    fn weight(&self, terms: usize) -> f64 {
        if self.is_half_average() { 1.0 / terms.next_power_of_two() as f64 } else { 1.0 }
    }

    fn is_half_average(&self) -> bool {
        self.op == ReduceOp::Average && self.kernels.half_wire
    }

    /// The fold that finishes the reduction, when `weights` leave the sum multiplied by `weight`.
    fn last_fold(&self, weights: [f64; 2], weight: f64) -> Fold {
        let (divisor, factor) = (self.divisor as f64 * weight, self.fold_factor);
        // Multiplying is faster than dividing, and for a power of two it gives the same bits.
        let power_of_two = divisor.to_bits() << 12 == 0;
        let [divisor, factor] = if self.float && power_of_two && factor == 1.0 {
            [1.0, 1.0 / divisor]
        } else {
            [divisor, factor]
        };
        Fold { op: self.op, weights, divisor, factor }
    }
}

#[cfg(test)]
#[path = "../../tests/unit/reduce.rs"]
mod tests;
