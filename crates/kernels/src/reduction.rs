//! Chooses the kernels and their constants for one operation.

use half::{bf16, f16};
use proto::{Compression, DType, ReduceOp, ReduceOptions};

use crate::kernel::{self, Operand, Params};
use crate::number::{Cast, Number, Stored};

/// The loops for one pair of an element type and a wire type.
struct Kernels {
    element_size: usize,
    wire_size: usize,
    is_float: bool,
    /// Whether the wire type is f16 or bf16.
    half_wire: bool,
    encode: fn(&[u8], &mut [u8], f64),
    reduce: fn(&mut [Operand<'_>], &Params),
    decode: fn(&[u8], &mut [u8], f64),
}

impl Kernels {
    fn of<E: Stored<Number: Cast<W::Number>>, W: Stored<Number: Cast<E::Number>>>() -> &'static Self
    {
        &const {
            Self {
                element_size: size_of::<E>(),
                wire_size: size_of::<W>(),
                is_float: W::Number::FLOAT,
                half_wire: W::HALF,
                encode: kernel::encode::<E, W>,
                reduce: kernel::reduce::<W>,
                decode: kernel::decode::<W, E>,
            }
        }
    }

    fn choose(dtype: DType, options: &ReduceOptions) -> &'static Self {
        macro_rules! float {
            ($type:ty) => {
                match options.compression {
                    Compression::F16 => Self::of::<$type, f16>(),
                    Compression::Bf16 => Self::of::<$type, bf16>(),
                    _ => Self::of::<$type, $type>(),
                }
            };
        }
        // An average of integers is summed in a wider type, so that the sum does not wrap.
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

/// The arithmetic of one operation over a known number of ranks.
#[derive(Clone, Copy)]
pub struct Reduction {
    kernels: &'static Kernels,
    element_size: usize,
    op: ReduceOp,
    contributors: usize,
    /// What the sum is divided by. It is 1 unless the operation is an average.
    divisor: usize,
    prescale: f64,
    /// What the last reducing pass, and what the decoding, multiplies by. One is the postscale and
    /// the other is 1. The reducing pass applies the postscale to floats that travel in their own
    /// type, which saves a pass and a rounding.
    postscales: [f64; 2],
}

impl Reduction {
    /// A reduction over `contributors` ranks of a process set of `size`. The others have joined.
    pub fn new(dtype: DType, options: &ReduceOptions, contributors: usize, size: usize) -> Self {
        let kernels @ &Kernels { element_size, .. } = Kernels::choose(dtype, options);
        let divisor = options.divisor_for(contributors, size);
        let ReduceOptions { op, prescale, postscale, .. } = *options;
        let scale_early = kernels.is_float && kernels.wire_size == element_size;
        let postscales = if scale_early { [postscale, 1.0] } else { [1.0, postscale] };
        Self { kernels, element_size, op, contributors, divisor, prescale, postscales }
    }

    #[inline]
    pub fn element_size(&self) -> usize {
        self.element_size
    }

    /// The same reduction for values that are encoded already and will be decoded later. Its own
    /// encoding and decoding only copy.
    pub fn on_wire(self) -> Self {
        let postscales = [self.postscales[0], 1.0];
        Self { element_size: self.wire_size(), prescale: 1.0, postscales, ..self }
    }

    #[inline]
    pub fn wire_size(&self) -> usize {
        self.kernels.wire_size
    }

    /// Whether elements are their own wire values, so that encoding and decoding only copy.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.wire_size() == self.element_size && self.prescale == 1.0 && self.postscales[1] == 1.0
    }

    /// Converts elements to wire values.
    #[inline]
    pub fn encode(&self, elements: &[u8], wire: &mut [u8]) {
        if self.is_plain() {
            crate::copy(elements, wire);
        } else {
            (self.kernels.encode)(elements, wire, self.prescale);
        }
    }

    /// Converts the final wire values to elements.
    #[inline]
    pub fn decode(&self, wire: &[u8], elements: &mut [u8]) {
        if self.wire_size() == self.element_size() && self.postscales[1] == 1.0 {
            elements.copy_from_slice(wire);
        } else {
            (self.kernels.decode)(wire, elements, self.postscales[1]);
        }
    }

    /// Reduces the values of all contributors, in the order given, to the final wire values.
    pub fn reduce_all(&self, operands: &mut [Operand<'_>]) {
        let weight = self.weight(self.contributors);
        (self.kernels.reduce)(operands, &self.final_params([weight; 2], weight));
    }

    /// Reduces the values of one host's contributors to a partial result, for [`Self::reduce_hop`]. No
    /// operand may be an [`Operand::Write`].
    pub fn reduce_host(&self, operands: &mut [Operand<'_>]) {
        let weight = self.weight(operands.len());
        let divisor = if self.is_half_average() { operands.len() as f64 * weight } else { 1.0 };
        let params = Params { op: self.op, weights: [weight; 2], divisor, factor: 1.0 };
        (self.kernels.reduce)(operands, &params);
    }

    /// Reduces two partial results. The first covers `earlier` ranks, and the second `more` ranks.
    /// The hop that adds the last contributor gives the final wire values.
    pub fn reduce_hop(&self, operands: &mut [Operand<'_>; 2], earlier: usize, more: usize) {
        // A partial average in a 16-bit type is kept as a running mean, because a sum could
        // overflow.
        let (weights, weight) = if self.is_half_average() {
            let weight = 1.0 / (earlier + more) as f64;
            ([earlier as f64 * weight, more as f64 * weight], weight)
        } else {
            ([1.0; 2], 1.0)
        };
        let params = if earlier + more == self.contributors {
            self.final_params(weights, weight)
        } else {
            Params { op: self.op, weights, divisor: 1.0, factor: 1.0 }
        };
        (self.kernels.reduce)(operands, &params);
    }

    /// What each term of a sum with so many `terms` is multiplied by. bf16 has the range of f32, so
    /// a sum could overflow even in f32. A power of two scales the terms down without rounding
    /// them.
    fn weight(&self, terms: usize) -> f64 {
        if self.is_half_average() { 1.0 / terms.next_power_of_two() as f64 } else { 1.0 }
    }

    fn is_half_average(&self) -> bool {
        self.op == ReduceOp::Average && self.kernels.half_wire
    }

    /// The constants of the pass that finishes the reduction. With these `weights`, the weighted
    /// sum is `weight` times the true sum, which the divisor makes up for.
    fn final_params(&self, weights: [f64; 2], weight: f64) -> Params {
        let divisor = self.divisor as f64 * weight;
        let factor = self.postscales[0];
        // Multiplying is faster than dividing, and for a power of two it gives the same bits.
        let power_of_two = divisor.to_bits() << 12 == 0;
        let [divisor, factor] = if self.kernels.is_float && power_of_two && factor == 1.0 {
            [1.0, 1.0 / divisor]
        } else {
            [divisor, factor]
        };
        Params { op: self.op, weights, divisor, factor }
    }
}
