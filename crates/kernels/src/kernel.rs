//! The loops that encode, reduce and decode.
//!
//! They take bytes with any alignment, and work on one block of [`BLOCK`] elements at a time. A
//! short last block is padded with zeros, so that every element goes through the same arithmetic.

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, pod_read_unaligned};
use proto::ReduceOp;

use super::isa::{BLOCK, Baseline, Isa, detect};
use super::number::{Cast, Number, Stored, map};

/// How far ahead a reduction prefetches, for writing, the cache lines that it will update. Most of
/// them are in another core's cache. A plain read would fetch such a line as shared, and the write
/// would then have to go to that core a second time.
const PREFETCH_BYTES: usize = 2048;
const CACHE_LINE: usize = 64;

/// One rank's wire values, as an input of a reduction.
pub enum Operand<'a> {
    /// Values that are only read.
    Read(&'a [u8]),
    /// Values that are read and then replaced by the result.
    Update(&'a mut [u8]),
    /// Memory that only takes the result. It must come after the other operands.
    Write(&'a mut [u8]),
}

impl Operand<'_> {
    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Read(bytes) => bytes,
            Self::Update(bytes) | Self::Write(bytes) => bytes,
        }
    }
}

/// The constants of one reducing pass.
#[derive(Clone, Copy, Debug)]
pub(super) struct Params {
    pub op: ReduceOp,
    /// A sum of f16 or bf16 multiplies its first operand by the first weight, and every other
    /// operand by the second.
    pub weights: [f64; 2],
    /// The combined value is divided by `divisor`, and then multiplied by `factor`.
    pub divisor: f64,
    pub factor: f64,
}

/// Runs `$kernel` with `$isa` bound to the best instruction set of this processor.
macro_rules! dispatch {
    ($isa:ident => $kernel:expr) => {
        match detect() {
            Some($isa) => $isa.run(
                #[inline(always)]
                || $kernel,
            ),
            None => {
                let $isa = Baseline;
                $kernel
            }
        }
    };
}

/// Scales elements of type `E` and converts them to the wire type `W`.
pub(super) fn encode<E: Stored<Number: Cast<W::Number>>, W: Stored>(
    from: &[u8],
    to: &mut [u8],
    factor: f64,
) {
    dispatch!(isa => convert::<E, W>(isa, from, to, #[inline(always)] |block| map(scale(block, factor), Cast::cast)));
}

/// Converts values of the wire type `W` to elements of type `E` and scales them.
pub(super) fn decode<W: Stored<Number: Cast<E::Number>>, E: Stored>(
    from: &[u8],
    to: &mut [u8],
    factor: f64,
) {
    dispatch!(isa => convert::<W, E>(isa, from, to, #[inline(always)] |block| scale(map(block, Cast::cast), factor)));
}

/// Combines the operands from first to last, and stores the result in each that can take it.
pub(super) fn reduce<W: Stored>(operands: &mut [Operand<'_>], params: &Params) {
    dispatch!(isa => reduce_on::<W>(isa, operands, params));
}

#[inline(always)]
pub(super) fn reduce_on<W: Stored>(isa: impl Isa, operands: &mut [Operand<'_>], params: &Params) {
    // For integers, only an average has a divisor or a factor here. Telling the compiler so lets it
    // keep the other integer reductions in registers.
    let usual =
        if W::Number::FLOAT { *params } else { Params { divisor: 1.0, factor: 1.0, ..*params } };
    match params.op {
        ReduceOp::Average if !W::Number::FLOAT => {
            reduce_with::<W>(isa, operands, params, Number::add)
        }
        ReduceOp::Sum | ReduceOp::Average => match operands {
            // The same loop is compiled again for the sums of two float operands, because those
            // set the speed of training.
            [Operand::Read(a), Operand::Read(b), Operand::Write(sum)] if W::Number::FLOAT => {
                let b = &b[..a.len()];
                let sum = &mut sum[..a.len()];
                let three = &mut [Operand::Read(a), Operand::Read(b), Operand::Write(sum)];
                reduce_with::<W>(isa, three, &usual, Number::add);
            }
            [Operand::Update(a), Operand::Update(b)] if W::Number::FLOAT => {
                let len = a.len();
                let pair = &mut [Operand::Update(a), Operand::Update(&mut b[..len])];
                reduce_with::<W>(isa, pair, &usual, Number::add);
            }
            _ => reduce_with::<W>(isa, operands, &usual, Number::add),
        },
        ReduceOp::Min => reduce_with::<W>(isa, operands, &usual, Number::lesser),
        ReduceOp::Max => reduce_with::<W>(isa, operands, &usual, Number::greater),
        ReduceOp::Product => reduce_with::<W>(isa, operands, &usual, Number::multiply),
        ReduceOp::BitAnd if !W::Number::FLOAT => {
            reduce_with::<W>(isa, operands, &usual, Number::and)
        }
        ReduceOp::BitOr if !W::Number::FLOAT => reduce_with::<W>(isa, operands, &usual, Number::or),
        ReduceOp::BitXor if !W::Number::FLOAT => {
            reduce_with::<W>(isa, operands, &usual, Number::xor)
        }
        op => unreachable!("{op:?} is not element-wise for this type"),
    }
}

#[inline(always)]
fn reduce_with<W: Stored>(
    isa: impl Isa,
    operands: &mut [Operand<'_>],
    params: &Params,
    combine: impl Fn(W::Number, W::Number) -> W::Number,
) {
    let Params { weights, divisor, factor, .. } = *params;
    let weights = if W::HALF { weights } else { [1.0; 2] };
    let len = operands[0].bytes().len() / size_of::<W>();
    for block in 0..len.div_ceil(BLOCK) {
        let mut total = scale(load_operand::<W>(isa, &operands[0], block), weights[0]);
        for operand in &operands[1..] {
            if let Operand::Write(_) = operand {
                break;
            }
            let values = scale(load_operand::<W>(isa, operand, block), weights[1]);
            for index in 0..BLOCK {
                total[index] = combine(total[index], values[index]);
            }
        }
        if divisor != 1.0 {
            total = Number::divide(total, divisor);
        }
        let result = W::narrow(isa, scale(total, factor));
        for operand in &mut *operands {
            if let Operand::Update(bytes) | Operand::Write(bytes) = operand {
                store(result, bytes, block);
            }
        }
    }
}

#[inline(always)]
fn convert<S: Stored, D: Stored>(
    isa: impl Isa,
    from: &[u8],
    to: &mut [u8],
    change: impl Fn([S::Number; BLOCK]) -> [D::Number; BLOCK],
) {
    for block in 0..(from.len() / size_of::<S>()).div_ceil(BLOCK) {
        store(D::narrow(isa, change(load::<S>(isa, from, block))), to, block);
    }
}

#[inline(always)]
fn load_operand<T: Stored>(
    isa: impl Isa,
    operand: &Operand<'_>,
    block: usize,
) -> [T::Number; BLOCK] {
    if let Operand::Update(bytes) = operand {
        let ahead = bytes.as_ptr().wrapping_add(block * size_of::<[T; BLOCK]>() + PREFETCH_BYTES);
        for line in 0..size_of::<[T; BLOCK]>().div_ceil(CACHE_LINE) {
            isa.prefetch_for_write(ahead.wrapping_add(line * CACHE_LINE));
        }
    }
    load::<T>(isa, operand.bytes(), block)
}

#[inline(always)]
fn load<T: Stored>(isa: impl Isa, bytes: &[u8], block: usize) -> [T::Number; BLOCK] {
    let size = size_of::<[T; BLOCK]>();
    let rest = &bytes[block * size..];
    let mut padded;
    let whole = match rest.get(..size) {
        Some(whole) => whole,
        None => {
            padded = <[T; BLOCK]>::zeroed();
            copy_short(rest, bytes_of_mut(&mut padded));
            bytes_of(&padded)
        }
    };
    T::widen(isa, pod_read_unaligned(whole))
}

#[inline(always)]
fn store<T: Stored>(values: [T; BLOCK], bytes: &mut [u8], block: usize) {
    let size = size_of::<[T; BLOCK]>();
    let rest = &mut bytes[block * size..];
    match rest.get_mut(..size) {
        Some(whole) => whole.copy_from_slice(bytes_of(&values)),
        // The braces make a copy, so that only this path needs the values in memory.
        None => copy_short(bytes_of(&{ values }), rest),
    }
}

#[cold]
fn copy_short(from: &[u8], to: &mut [u8]) {
    let len = from.len().min(to.len());
    to[..len].copy_from_slice(&from[..len]);
}

/// A factor of 1 is skipped, because multiplying by it would round a 64-bit integer to f64.
#[inline(always)]
fn scale<T: Number>(block: [T; BLOCK], factor: f64) -> [T; BLOCK] {
    if factor == 1.0 { block } else { T::scale(block, factor) }
}
