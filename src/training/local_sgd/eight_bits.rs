//! The 8-bit form of the changes of the weights.
//!
//! A *block* is an f32 scale followed by 256 signed bytes. Each value is its byte times the scale.

use crate::training::float::Float;

pub(super) const BLOCK_VALUES: usize = 256;
pub(super) const BLOCK_BYTES: usize = size_of::<f32>() + BLOCK_VALUES;

/// Encodes `values`, and replaces each value with the error that its rounding has made. The last block
/// is padded with zeros.
pub(super) fn encode<T: Float>(values: &mut [T]) -> Vec<u8> {
    let mut bytes = vec![0; values.len().div_ceil(BLOCK_VALUES) * BLOCK_BYTES];
    for (values, block) in values.chunks_mut(BLOCK_VALUES).zip(bytes.chunks_mut(BLOCK_BYTES)) {
        // The bits of magnitudes are ordered as their values, with NaN last. So unlike `f32::max`, this
        // lets a NaN through to the weights, as an exact mean would.
        let magnitudes = values.iter().map(|&value| (value.into() as f32).abs().to_bits());
        let scale = f32::from_bits(magnitudes.max().unwrap_or(0)) / 127.0;
        let (header, codes) = block.split_first_chunk_mut().expect("a block has a scale");
        *header = scale.to_le_bytes();
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / f64::from(scale) };
        for (value, byte) in values.iter_mut().zip(codes) {
            let scaled = (*value).into() * inverse;
            *byte = ((scaled + 0.5_f64.copysign(scaled)) as i8).cast_unsigned();
            *value = *value - decode(*byte, scale);
        }
    }
    bytes
}

/// Adds the values of the blocks in `bytes` to `sums`.
pub(super) fn add_decoded<T: Float>(sums: &mut [T], bytes: &[u8]) {
    for (sums, block) in sums.chunks_mut(BLOCK_VALUES).zip(bytes.chunks(BLOCK_BYTES)) {
        let (header, codes) = block.split_first_chunk().expect("a block has a scale");
        let scale = f32::from_le_bytes(*header);
        sums.iter_mut().zip(codes).for_each(|(sum, &byte)| *sum = *sum + decode(byte, scale));
    }
}

fn decode<T: Float>(byte: u8, scale: f32) -> T {
    T::of(byte.cast_signed().into()) * T::of(scale.into())
}
