//! The loops. They work on bytes with any alignment, a block at a time; a short last block is
//! padded with zeros, so that every element goes through the same arithmetic.

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, pod_read_unaligned};

use super::Operand;
use super::isa::{Baseline, Isa, detect};
use super::number::{BLOCK, Cast, Number, Stored, map};
use crate::op::ReduceOp;

/// How far ahead a fold claims the cache lines that it will update. Most belong to another core,
/// and reading them first would cost a second trip there for the write.
const PREFETCH_BYTES: usize = 2048;
const LINE: usize = 64;

/// The constants of one fold.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fold {
    pub op: ReduceOp,
    /// What a sum of f16 or bf16 multiplies its first operand by, and each of the others.
    pub weights: [f64; 2],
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

/// Combines the operands from first to last, and stores the result in those that ask for it.
pub(super) fn fold<W: Stored>(operands: &mut [Operand<'_>], fold: &Fold) {
    dispatch!(isa => fold_on::<W>(isa, operands, fold));
}

#[inline(always)]
pub(super) fn fold_on<W: Stored>(isa: impl Isa, operands: &mut [Operand<'_>], fold: &Fold) {
    // Among integers only an average is finished here. Knowing that keeps the rest in registers.
    let usual = if W::Number::FLOAT { *fold } else { Fold { divisor: 1.0, factor: 1.0, ..*fold } };
    match fold.op {
        ReduceOp::Average if !W::Number::FLOAT => fold_with::<W>(isa, operands, fold, Number::add),
        ReduceOp::Sum | ReduceOp::Average => match operands {
            // The same loop, compiled once more for the case that sets the speed of training.
            [Operand::Update(a), Operand::Update(b)] if W::Number::FLOAT => {
                let b = &mut b[..a.len()];
                fold_with::<W>(
                    isa,
                    &mut [Operand::Update(a), Operand::Update(b)],
                    &usual,
                    Number::add,
                );
            }
            _ => fold_with::<W>(isa, operands, &usual, Number::add),
        },
        ReduceOp::Min => fold_with::<W>(isa, operands, &usual, Number::least),
        ReduceOp::Max => fold_with::<W>(isa, operands, &usual, Number::greatest),
        ReduceOp::Product => fold_with::<W>(isa, operands, &usual, Number::multiply),
        ReduceOp::Adasum => unreachable!("Adasum is not element-wise"),
    }
}

#[inline(always)]
fn fold_with<W: Stored>(
    isa: impl Isa,
    operands: &mut [Operand<'_>],
    fold: &Fold,
    combine: impl Fn(W::Number, W::Number) -> W::Number,
) {
    let Fold { weights, divisor, factor, .. } = *fold;
    let weights = if W::HALF { weights } else { [1.0; 2] };
    let len = operands[0].bytes().len() / size_of::<W>();
    for block in 0..len.div_ceil(BLOCK) {
        let mut total = scale(load_operand::<W>(isa, &operands[0], block), weights[0]);
        for operand in &operands[1..] {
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
            if let Operand::Update(bytes) = operand {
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
        for line in 0..size_of::<[T; BLOCK]>().div_ceil(LINE) {
            isa.prefetch_for_write(ahead.wrapping_add(line * LINE));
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

/// A factor of 1 is skipped: it would round a 64-bit integer to f64.
#[inline(always)]
fn scale<T: Number>(block: [T; BLOCK], factor: f64) -> [T; BLOCK] {
    if factor == 1.0 { block } else { T::scale(block, factor) }
}
