//! The loops. They work on bytes with any alignment, a block at a time; a short last block is
//! padded with zeros, so that every element goes through the same arithmetic.

use std::ops::Range;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};

use super::Operand;
use super::isa::{Baseline, Isa, detect};
use super::number::{BLOCK, Cast, Number, Stored, map};
use crate::op::ReduceOp;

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
    match fold.op {
        ReduceOp::Sum | ReduceOp::Average => fold_with::<W>(isa, operands, fold, Number::add),
        ReduceOp::Min => fold_with::<W>(isa, operands, fold, Number::least),
        ReduceOp::Max => fold_with::<W>(isa, operands, fold, Number::greatest),
        ReduceOp::Product => fold_with::<W>(isa, operands, fold, Number::multiply),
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
    for_blocks(
        operands[0].bytes().len() / size_of::<W>(),
        #[inline(always)]
        |block| {
            let mut total = scale(load::<W>(isa, operands[0].bytes(), &block), weights[0]);
            for operand in &operands[1..] {
                let values = scale(load::<W>(isa, operand.bytes(), &block), weights[1]);
                for index in 0..BLOCK {
                    total[index] = combine(total[index], values[index]);
                }
            }
            if divisor != 1.0 {
                total = map(total, |value| value.divide(divisor));
            }
            let result = W::narrow(isa, scale(total, factor));
            for operand in &mut *operands {
                if let Operand::Update(bytes) = operand {
                    store(&result, bytes, &block);
                }
            }
        },
    );
}

#[inline(always)]
fn convert<S: Stored, D: Stored>(
    isa: impl Isa,
    from: &[u8],
    to: &mut [u8],
    change: impl Fn([S::Number; BLOCK]) -> [D::Number; BLOCK],
) {
    for_blocks(
        from.len() / size_of::<S>(),
        #[inline(always)]
        |block| {
            store(&D::narrow(isa, change(load::<S>(isa, from, &block))), to, &block);
        },
    );
}

/// The first element of a block, and how many it has.
struct Block(usize, usize);

impl Block {
    #[inline(always)]
    fn bytes<T>(&self) -> Range<usize> {
        self.0 * size_of::<T>()..(self.0 + self.1) * size_of::<T>()
    }
}

/// `body` is inlined twice: with a constant length for whole blocks, and once more for the rest.
#[inline(always)]
fn for_blocks(len: usize, mut body: impl FnMut(Block)) {
    for index in 0..len / BLOCK {
        body(Block(index * BLOCK, BLOCK));
    }
    if !len.is_multiple_of(BLOCK) {
        body(Block(len - len % BLOCK, len % BLOCK));
    }
}

#[inline(always)]
fn load<T: Stored>(isa: impl Isa, bytes: &[u8], block: &Block) -> [T::Number; BLOCK] {
    let mut values = <[T; BLOCK]>::zeroed();
    bytes_of_mut(&mut values)[..block.1 * size_of::<T>()]
        .copy_from_slice(&bytes[block.bytes::<T>()]);
    T::widen(isa, values)
}

#[inline(always)]
fn store<T: Stored>(values: &[T; BLOCK], bytes: &mut [u8], block: &Block) {
    bytes[block.bytes::<T>()].copy_from_slice(&bytes_of(values)[..block.1 * size_of::<T>()]);
}

/// A factor of 1 is skipped: it would round a 64-bit integer to f64.
#[inline(always)]
fn scale<T: Number>(block: [T; BLOCK], factor: f64) -> [T; BLOCK] {
    if factor == 1.0 { block } else { map(block, |value| value.scale(factor)) }
}
