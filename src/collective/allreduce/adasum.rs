//! Adasum (Maleki and others, "Scaling Distributed Training with Adaptive Summation", 2021).
//!
//! Each participant gathers its share of every tensor from all the others, and combines those
//! values in pairs, along a binary tree over the ranks. The weights of a pair depend on dot
//! products over the whole tensor, so each level of the tree takes two small allreduces. An
//! allgather of the shares then gives every participant the result.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use kernels::Reduction;
use proto::{DType, ReduceOp, ReduceOptions};

use super::allreduce;
use super::partition::{Data, Tensor, even_share};
use crate::collective::{Context, Parts, allgather, alltoall};
use crate::error::Result;
use crate::transport::yield_now;

/// The algorithm yields to the engine after this many elements.
const STEP: usize = 1 << 18;

/// One tensor of floats, whose bytes the result replaces.
pub(crate) struct AdasumTensor<'a> {
    pub dtype: DType,
    pub options: ReduceOptions,
    pub bytes: &'a mut [u8],
}

/// For one tensor, each rank's values of this participant's share, by rank within the process set.
/// An entry is `None` if the rank has joined, or if its values have been combined into a lower
/// rank's.
type Terms = Vec<Option<Vec<f64>>>;

/// Replaces each tensor with its adaptive sum. `set_ranks` has each participant's rank within the
/// process set.
pub(crate) async fn adasum(
    mut context: Context<'_>,
    tensors: &mut [AdasumTensor<'_>],
    set_ranks: &[usize],
) -> Result<()> {
    let span = set_ranks.iter().max().map_or(0, |last| last + 1);
    let mut terms: Vec<Terms> = vec![vec![None; span]; tensors.len()];
    for (&rank, shares) in set_ranks.iter().zip(gather_shares(context.reborrow(), tensors).await?) {
        for ((tensor, terms), share) in tensors.iter().zip(&mut terms).zip(shares) {
            let values = terms[rank].insert(Vec::with_capacity(share.len() / tensor.dtype.size()));
            for part in share.chunks(STEP * tensor.dtype.size()) {
                widen(part, tensor.dtype, tensor.options.prescale, values);
                yield_now().await;
            }
        }
    }
    for level in 0..span.next_power_of_two().ilog2() {
        combine(context.reborrow(), &mut terms, 1 << level).await?;
    }

    let me = context.topology.me;
    let owners = context.len();
    let mut gathered: Vec<Parts<'_>> = (0..owners).map(|_| Vec::new()).collect();
    for (tensor, terms) in tensors.iter_mut().zip(terms) {
        let shares: Vec<_> = (0..owners).map(|owner| tensor.share(owner, owners)).collect();
        let result = terms.into_iter().flatten().next().expect("this rank contributes");
        let own = &mut tensor.bytes[shares[me].clone()];
        for (from, to) in result.chunks(STEP).zip(own.chunks_mut(STEP * tensor.dtype.size())) {
            narrow(from, tensor.options.postscale, tensor.dtype, to);
            yield_now().await;
        }
        let mut rest = &mut *tensor.bytes;
        for (parts, share) in gathered.iter_mut().zip(shares) {
            parts.push(rest.split_off_mut(..share.len()).expect("the shares make up the tensor"));
        }
    }
    allgather::allgather(context, &[], &mut gathered).await
}

impl AdasumTensor<'_> {
    /// The bytes of the share of `owner`.
    fn share(&self, owner: usize, owners: usize) -> Range<usize> {
        let size = self.dtype.size();
        let share = even_share(self.bytes.len() / size, owner, owners);
        share.start * size..share.end * size
    }
}

/// Returns each participant's values of this participant's share, for each tensor.
async fn gather_shares(
    context: Context<'_>,
    tensors: &[AdasumTensor<'_>],
) -> Result<Vec<Vec<Vec<u8>>>> {
    let me = context.topology.me;
    let owners = context.len();
    let shares_of = |owner| tensors.iter().map(move |it| &it.bytes[it.share(owner, owners)]);
    let outgoing: Vec<Vec<_>> = (0..owners).map(|owner| shares_of(owner).collect()).collect();
    let mut received: Vec<Vec<_>> =
        (0..owners).map(|_| shares_of(me).map(|share| vec![0; share.len()]).collect()).collect();
    let mut incoming: Vec<Parts<'_>> =
        received.iter_mut().map(|it| it.iter_mut().map(Vec::as_mut_slice).collect()).collect();
    alltoall(context, &outgoing, &mut incoming).await?;
    Ok(received)
}

/// Runs one level of the tree. Each term whose index is a multiple of `2 * distance` is combined
/// with the term that is `distance` above it.
async fn combine(mut context: Context<'_>, terms: &mut [Terms], distance: usize) -> Result<()> {
    let mut pairs: Vec<Vec<(&mut Vec<f64>, Vec<f64>)>> = Vec::new();
    for terms in terms {
        let pairs = pairs.push_mut(Vec::new());
        for node in terms.chunks_mut(2 * distance).filter(|node| node.len() > distance) {
            match (node[distance].take(), &mut node[0]) {
                (Some(b), Some(a)) => pairs.push((a, b)),
                (Some(b), absent) => *absent = Some(b),
                (None, _) => {}
            }
        }
    }

    // The squares of 1e200 and of 1e-200 are no f64, so each term is first divided by its scale.
    let mut scales: Vec<_> = pairs.iter().map(|pairs| vec![[0.0; 2]; pairs.len()]).collect();
    for ((a, b), scales) in pairs.iter().flatten().zip(scales.iter_mut().flatten()) {
        *scales = [scale_of(a).await, scale_of(b).await];
    }
    reduce(context.reborrow(), &mut scales, ReduceOp::Max).await?;
    let scales = scales.concat();
    let mut products: Vec<_> = pairs.iter().map(|pairs| vec![[0.0; 3]; pairs.len()]).collect();
    for (((a, b), sums), scales) in
        pairs.iter().flatten().zip(products.iter_mut().flatten()).zip(&scales)
    {
        *sums = dot_products(a, b, *scales).await;
    }
    reduce(context, &mut products, ReduceOp::Sum).await?;

    for (((a, b), [ab, aa, bb]), [of_a, of_b]) in
        pairs.into_iter().flatten().zip(products.concat()).zip(scales)
    {
        // Each term loses half of the other term's projection on it.
        let [half_a, half_b] =
            [aa, bb].map(|square| if square == 0.0 { 0.0 } else { ab / square / 2.0 });
        let (per_a, per_b) = (of_a.recip(), of_b.recip());
        for (a, b) in a.chunks_mut(STEP).zip(b.chunks(STEP)) {
            for (a, b) in a.iter_mut().zip(b) {
                *a = (*a - *a * per_a * half_a * of_b) + (b - b * per_b * half_b * of_a);
            }
            yield_now().await;
        }
    }
    Ok(())
}

/// Reduces the numbers of each tensor as a tensor of their own. Otherwise their order of summation would
/// depend on the rest of the batch.
async fn reduce<const N: usize>(
    context: Context<'_>,
    numbers: &mut [Vec<[f64; N]>],
    op: ReduceOp,
) -> Result<()> {
    let reduction = Reduction::new(DType::F64, &op.into(), context.len(), context.len());
    let mut tensors: Vec<_> = (numbers.iter_mut())
        .map(|numbers| Tensor { reduction, data: Data::InPlace(cast_slice_mut(numbers)) })
        .collect();
    allreduce(context, &mut tensors).await
}

/// A power of two near the largest magnitude among the values. Dividing by it changes none of their digits.
async fn scale_of(values: &[f64]) -> f64 {
    const EXPONENT: u64 = 0x7ff << 52;
    let mut largest = f64::MIN_POSITIVE.to_bits();
    for part in values.chunks(STEP) {
        largest = part.iter().map(|value| value.to_bits() & EXPONENT).fold(largest, u64::max);
        yield_now().await;
    }
    f64::from_bits(largest)
}

/// Returns `a·b`, `a·a` and `b·b`, after dividing each of the two by its scale.
async fn dot_products(a: &[f64], b: &[f64], scales: [f64; 2]) -> [f64; 3] {
    let mut sums = [0.0; 3];
    let [per_a, per_b] = scales.map(f64::recip);
    for (a, b) in a.chunks(STEP).zip(b.chunks(STEP)) {
        let scaled = a.iter().zip(b).map(|(a, b)| (a * per_a, b * per_b));
        sums = scaled.fold(sums, |[ab, aa, bb], (a, b)| [ab + a * b, aa + a * a, bb + b * b]);
        yield_now().await;
    }
    sums
}

/// Converts the elements in `bytes` to f64, multiplies them by `factor` and appends them to
/// `values`.
fn widen(bytes: &[u8], dtype: DType, factor: f64, values: &mut Vec<f64>) {
    fn read<T: bytemuck::Pod + Into<f64>>(bytes: &[u8], factor: f64, values: &mut Vec<f64>) {
        let elements = bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned::<T>);
        values.extend(elements.map(|element| element.into() * factor));
    }
    match dtype {
        DType::F16 => read::<f16>(bytes, factor, values),
        DType::Bf16 => read::<bf16>(bytes, factor, values),
        DType::F32 => read::<f32>(bytes, factor, values),
        DType::F64 => read::<f64>(bytes, factor, values),
        _ => unreachable!("a call with integers is refused"),
    }
}

/// Multiplies `values` by `factor`, and writes them to `bytes` as elements of type `dtype`.
fn narrow(values: &[f64], factor: f64, dtype: DType, bytes: &mut [u8]) {
    fn write<T: bytemuck::Pod>(values: &[f64], bytes: &mut [u8], convert: impl Fn(f64) -> T) {
        for (to, &value) in bytes.chunks_exact_mut(size_of::<T>()).zip(values) {
            to.copy_from_slice(cast_slice(&[convert(value)]));
        }
    }
    match dtype {
        DType::F16 => write(values, bytes, |value| f16::from_f64(value * factor)),
        DType::Bf16 => write(values, bytes, |value| bf16::from_f64(value * factor)),
        DType::F32 => write(values, bytes, |value| (value * factor) as f32),
        DType::F64 => write(values, bytes, |value| value * factor),
        _ => unreachable!("a call with integers is refused"),
    }
}
