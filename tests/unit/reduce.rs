//! The kernels against `half` and against each other. The model test covers their arithmetic.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::Operand;
use super::isa::Baseline;
use super::kernel::{self, Fold};
use super::number::Stored;
use crate::op::ReduceOp;

fn random_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    std::iter::repeat_with(|| rng.u8(..)).take(len).collect()
}

#[test]
fn narrowing_rounds_as_the_half_crate_does() {
    // Every pattern of the upper bits, with lower bits just below, at and above each tie.
    let lower = [0, 0x0fff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xffff];
    let values: Vec<f32> = (0..=0xffff_u32)
        .flat_map(|upper| lower.map(|lower| f32::from_bits(upper << 16 | lower)))
        .collect();
    let (mut halves, mut brains) = (vec![f16::ZERO; values.len()], vec![bf16::ZERO; values.len()]);
    kernel::encode::<f32, f16>(cast_slice(&values), cast_slice_mut(&mut halves), 1.0);
    kernel::encode::<f32, bf16>(cast_slice(&values), cast_slice_mut(&mut brains), 1.0);
    for ((value, half), brain) in values.into_iter().zip(halves).zip(brains) {
        assert_eq!(half.to_bits(), f16::from_f32_const(value).to_bits(), "{value:e}");
        assert_eq!(brain.to_bits(), bf16::from_f32(value).to_bits(), "{value:e}");
    }
}

#[test]
fn every_instruction_set_folds_to_the_same_values_at_any_length_and_alignment() {
    fn check<W: Stored + PartialEq + std::fmt::Debug>(rng: &mut fastrand::Rng) {
        for op in [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product] {
            for len in 0..100 {
                let (offset, bytes) = (rng.usize(..8), len * size_of::<W>());
                let [a, b, mut best] = [(); 3].map(|()| random_bytes(rng, offset + bytes));
                let mut baseline = best.clone();
                let fold = Fold { op, weights: [0.75, 0.25], divisor: 3.0, factor: 0.1 };
                let operands = |own| {
                    [Operand::Read(&a[offset..]), Operand::Update(own), Operand::Read(&b[offset..])]
                };
                kernel::fold::<W>(&mut operands(&mut best[offset..]), &fold);
                kernel::fold_on::<W>(Baseline, &mut operands(&mut baseline[offset..]), &fold);
                // Printed values compare equal for any two NaNs, whose payloads may differ.
                let [best, baseline] = [best, baseline].map(|bytes| {
                    format!("{:?}", bytemuck::pod_collect_to_vec::<u8, W>(&bytes[offset..]))
                });
                assert_eq!(best, baseline);
            }
        }
    }
    let rng = &mut fastrand::Rng::with_seed(1);
    [check::<f16>, check::<bf16>, check::<f32>, check::<f64>, check::<i8>, check::<u64>]
        .iter()
        .for_each(|check| check(rng));
}
