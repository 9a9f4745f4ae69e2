//! Adasum (Maleki and others, "Scaling Distributed Training with Adaptive Summation", 2021).
//!
//! Each participant collects its share of every tensor from all the others, and combines those
//! along a binary tree over the ranks. A pair's weights need dot products over whole tensors, so
//! each level of the tree takes one small allreduce. Then all gather the shares.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::partition::even_share;
use super::{Block, Data, Team, Tensor, allgather, allreduce, alltoall};
use crate::element::DType;
use crate::error::Result;
use crate::op::{ReduceOp, ReduceOptions};
use crate::reduce::Reduction;
use crate::transport::{Step, drive};

/// How many elements are handled between two turns of the engine.
const STEP: usize = 1 << 18;

pub(crate) struct AdasumTensor<'a> {
    pub dtype: DType,
    pub options: ReduceOptions,
    pub bytes: &'a mut [u8],
}

/// This participant's share of one tensor, for each rank of the process set. `None` stands for a
/// rank that has joined, and for one that has been combined into a lower one.
type Terms = Vec<Option<Vec<f64>>>;

/// `places` has each participant's rank within the process set.
pub(crate) async fn run(
    mut team: Team<'_>,
    tensors: &mut [AdasumTensor<'_>],
    places: &[usize],
) -> Result<()> {
    let mut terms = collect(team.reborrow(), tensors, places).await?;
    let span = places.iter().max().map_or(0, |last| last + 1);
    for level in 0..span.next_power_of_two().ilog2() {
        combine(team.reborrow(), &mut terms, 1 << level).await?;
    }

    let (me, owners) = (team.lineup.me, team.len());
    let mut blocks: Vec<Block<'_>> = (0..owners).map(|_| Vec::new()).collect();
    for (tensor, terms) in tensors.iter_mut().zip(terms) {
        let shares: Vec<_> = (0..owners).map(|owner| tensor.share(owner, owners)).collect();
        let result = terms.into_iter().flatten().next().expect("this rank contributes");
        let own = &mut tensor.bytes[shares[me].clone()];
        for (from, to) in result.chunks(STEP).zip(own.chunks_mut(STEP * tensor.dtype.size())) {
            narrow(from, tensor.options.postscale, tensor.dtype, to);
            pause().await?;
        }
        let mut rest = &mut *tensor.bytes;
        for (block, share) in blocks.iter_mut().zip(shares) {
            block.push(rest.split_off_mut(..share.len()).expect("the shares make up the tensor"));
        }
    }
    allgather::fill(&mut team, &mut blocks).await
}

impl AdasumTensor<'_> {
    /// In bytes.
    fn share(&self, owner: usize, owners: usize) -> Range<usize> {
        let size = self.dtype.size();
        let share = even_share(self.bytes.len() / size, owner, owners);
        share.start * size..share.end * size
    }
}

async fn collect(
    team: Team<'_>,
    tensors: &[AdasumTensor<'_>],
    places: &[usize],
) -> Result<Vec<Terms>> {
    let (me, owners) = (team.lineup.me, team.len());
    let shares_of = |owner| tensors.iter().map(move |it| &it.bytes[it.share(owner, owners)]);
    let outgoing: Vec<Vec<_>> = (0..owners).map(|owner| shares_of(owner).collect()).collect();
    let mut received: Vec<Vec<_>> =
        (0..owners).map(|_| shares_of(me).map(|share| vec![0; share.len()]).collect()).collect();
    let mut incoming: Vec<Block<'_>> = received
        .iter_mut()
        .map(|shares| shares.iter_mut().map(|it| &mut it[..]).collect())
        .collect();
    alltoall(team, &outgoing, &mut incoming).await?;

    let span = places.iter().max().map_or(0, |last| last + 1);
    let mut terms: Vec<Terms> = vec![vec![None; span]; tensors.len()];
    for (&place, shares) in places.iter().zip(received) {
        for ((tensor, terms), share) in tensors.iter().zip(&mut terms).zip(shares) {
            let values = terms[place].insert(Vec::with_capacity(share.len() / tensor.dtype.size()));
            for part in share.chunks(STEP * tensor.dtype.size()) {
                widen(part, tensor.dtype, tensor.options.prescale, values);
                pause().await?;
            }
        }
    }
    Ok(terms)
}

/// Combines each term at a multiple of `2 * distance` with the one that is `distance` above it.
async fn combine(team: Team<'_>, terms: &mut [Terms], distance: usize) -> Result<()> {
    let (mut pairs, mut products) = (Vec::new(), Vec::new());
    for terms in terms {
        let mut sums: Vec<[f64; 3]> = Vec::new();
        for node in terms.chunks_mut(2 * distance).filter(|node| node.len() > distance) {
            match (node[distance].take(), &mut node[0]) {
                (Some(b), Some(a)) => {
                    sums.push(dot_products(a, &b).await?);
                    pairs.push((a, b));
                }
                (Some(b), absent) => *absent = Some(b),
                (None, _) => {}
            }
        }
        products.push(sums);
    }

    // One tensor of sums for each tensor, so that their order of summation is not the batch's.
    let reduction = Reduction::new(DType::F64, &ReduceOp::Sum.into(), team.len(), team.len());
    let mut sums: Vec<_> = (products.iter_mut())
        .map(|sums| Tensor { reduction, data: Data::InPlace(cast_slice_mut(sums)) })
        .collect();
    allreduce(team, &mut sums).await?;

    for ((a, b), [ab, aa, bb]) in pairs.into_iter().zip(products.into_iter().flatten()) {
        let weight = |square: f64| if square == 0.0 { 1.0 } else { 1.0 - ab / square / 2.0 };
        let (of_a, of_b) = (weight(aa), weight(bb));
        for (a, b) in a.chunks_mut(STEP).zip(b.chunks(STEP)) {
            a.iter_mut().zip(b).for_each(|(a, b)| *a = of_a * *a + of_b * b);
            pause().await?;
        }
    }
    Ok(())
}

/// `a·b`, `a·a` and `b·b`.
async fn dot_products(a: &[f64], b: &[f64]) -> Result<[f64; 3]> {
    let mut sums = [0.0; 3];
    for (a, b) in a.chunks(STEP).zip(b.chunks(STEP)) {
        let add =
            |[ab, aa, bb]: [f64; 3], (a, b): (&f64, &f64)| [ab + a * b, aa + a * a, bb + b * b];
        sums = a.iter().zip(b).fold(sums, add);
        pause().await?;
    }
    Ok(sums)
}

/// Lets the engine take a turn.
async fn pause() -> Result<()> {
    let mut has_paused = false;
    drive(|| Ok(Step::new(std::mem::replace(&mut has_paused, true), true))).await
}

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
