//! Converts between a parameter's own type and the type in which its group computes.
//!
//! The two differ only for f16 and bf16, whose groups compute in f32.

use crate::training::float::Float;
use crate::training::front::{DType, Front};
use crate::training::source::{PIECE_BYTES, Source, elements, source};
use crate::{Element, Result, bf16, f16};

/// Appends the local weights of a parameter of type `dtype` to `values`.
pub(super) fn read<T: Float>(
    front: &impl Front,
    index: usize,
    dtype: DType,
    values: &mut Vec<T>,
) -> Result<()> {
    front.read_weights(index, &mut |piece| {
        match dtype {
            DType::F16 => values.extend(elements::<f16>(piece).iter().map(|it| T::of(it.to_f64()))),
            DType::Bf16 => {
                values.extend(elements::<bf16>(piece).iter().map(|it| T::of(it.to_f64())));
            }
            _ => values.extend_from_slice(elements(piece)),
        }
        Ok(())
    })
}

/// Makes a source of `values` as elements of `dtype`.
pub(super) fn as_source<T: Float>(values: &[T], dtype: DType) -> Source<'_> {
    match dtype {
        DType::F16 => narrowed(values, f16::from_f32),
        DType::Bf16 => narrowed(values, bf16::from_f32),
        _ => source(values),
    }
}

fn narrowed<T: Float, N: Element>(values: &[T], round: fn(f32) -> N) -> Source<'_> {
    Box::new(move |sink| {
        values
            .chunks(PIECE_BYTES / size_of::<N>())
            .try_for_each(|piece| sink(bytemuck::cast_slice(&narrow(piece, round))))
    })
}

/// Converts values that were computed in f32 to a type of 16 bits.
pub(super) fn narrow<T: Float, N>(values: &[T], round: fn(f32) -> N) -> Vec<N> {
    values.iter().map(|&value| round(value.into() as f32)).collect()
}

/// Rounds `values` to what `dtype` can hold.
pub(super) fn round<T: Float>(values: &mut [T], dtype: DType) {
    // `from_f64` drops the low bits before it rounds, and so takes some values above a tie for ties.
    let round: fn(f32) -> f64 = match dtype {
        DType::F16 => |value| f16::from_f32(value).to_f64(),
        DType::Bf16 => |value| bf16::from_f32(value).to_f64(),
        _ => return,
    };
    for value in values {
        *value = T::of(round((*value).into() as f32));
    }
}
