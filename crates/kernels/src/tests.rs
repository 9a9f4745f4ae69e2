//! Compares the kernels with the `half` crate, and the instruction sets with each other. The tests
//! of the `ringfuse` crate check the arithmetic against a model.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use proto::ReduceOp;

use super::Operand;
use super::isa::Baseline;
use super::kernel::{self, Params};
use super::number::Stored;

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
    let (mut halves, mut bfloats) = (vec![f16::ZERO; values.len()], vec![bf16::ZERO; values.len()]);
    kernel::encode::<f32, f16>(cast_slice(&values), cast_slice_mut(&mut halves), 1.0);
    kernel::encode::<f32, bf16>(cast_slice(&values), cast_slice_mut(&mut bfloats), 1.0);
    for ((value, half), bfloat) in values.into_iter().zip(halves).zip(bfloats) {
        assert_eq!(half.to_bits(), f16::from_f32_const(value).to_bits(), "{value:e}");
        assert_eq!(bfloat.to_bits(), bf16::from_f32(value).to_bits(), "{value:e}");
    }
}

#[test]
fn every_instruction_set_reduces_to_the_same_values_at_any_length_and_alignment() {
    fn check<W: Stored + PartialEq + std::fmt::Debug>(rng: &mut fastrand::Rng) {
        for op in [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product] {
            for len in 0..100 {
                let (offset, bytes) = (rng.usize(..8), len * size_of::<W>());
                let [a, b, mut best] = [(); 3].map(|()| random_bytes(rng, offset + bytes));
                let mut baseline = best.clone();
                let params = Params { op, weights: [0.75, 0.25], divisor: 3.0, factor: 0.1 };
                let operands = |own| {
                    [Operand::Read(&a[offset..]), Operand::Update(own), Operand::Read(&b[offset..])]
                };
                kernel::reduce::<W>(&mut operands(&mut best[offset..]), &params);
                kernel::reduce_on::<W>(Baseline, &mut operands(&mut baseline[offset..]), &params);
                // Printed values compare equal for any two NaNs, whose payloads may differ.
                let [best, baseline] = [best, baseline].map(|bytes| {
                    format!("{:?}", bytemuck::pod_collect_to_vec::<u8, W>(&bytes[offset..]))
                });
                assert_eq!(best, baseline);
            }
        }
    }
    if super::isa::detect().is_none() {
        // The harness hides what a passing test prints with `eprintln!`, but not a direct write.
        let line = b"the comparison of instruction sets: skipped: this processor has only one\n";
        return std::io::Write::write_all(&mut std::io::stderr(), line).unwrap();
    }
    let rng = &mut fastrand::Rng::with_seed(1);
    [check::<f16>, check::<bf16>, check::<f32>, check::<f64>, check::<i8>, check::<u64>]
        .iter()
        .for_each(|check| check(rng));
}

#[test]
fn a_copy_is_exact_at_every_alignment_and_length() {
    let from: Vec<u8> = (0..5000).map(|index| (index % 251) as u8).collect();
    for (start, len) in
        (0..70).flat_map(|start| [0, 1, 4095, 4096, 4100 + start].map(|len| (start, len)))
    {
        let mut to = vec![255; 5000];
        crate::copy(&from[3..][..len], &mut to[start..][..len]);
        assert_eq!(
            to,
            [&vec![255; start], &from[3..][..len], &vec![255; 5000 - start - len]].concat()
        );
    }
}
