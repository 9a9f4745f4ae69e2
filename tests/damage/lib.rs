//! Turns a real message into one that still decodes, but has another number, variant or length of a list.
//!
//! In postcard's format each of those is one variable-length integer. So a small edit of the bytes changes
//! one field of any type, and the edits after which nothing decodes are simply not used.

use std::ops::Range;

use fastrand::Rng;
use ringfuse_proto::{Decoder, Encoder, Message, frame};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Numbers at the ends of types and at ringfuse's limits.
const EXTREMES: [u64; 7] =
    [1 << 16, u32::MAX as u64, 1 << 40, 1 << 48, 1 << 63, u64::MAX - 1, u64::MAX];

/// The seeds of a test that has `count` cases. `TEST_DAMAGE` multiplies that number.
pub fn seeds(count: u64) -> Range<u64> {
    0..count * std::env::var("TEST_DAMAGE").map_or(1, |factor| factor.parse().unwrap())
}

/// Makes one edit, or now and then several. There must be some bytes.
pub fn bytes(bytes: &mut Vec<u8>, rng: &mut Rng) {
    loop {
        let at = rng.usize(..bytes.len());
        let after = at + 1..bytes.len().min(at + 1 + rng.usize(1..=8));
        match rng.u8(..7) {
            0 => bytes[at] ^= 1 << rng.u8(..8),
            1 => bytes[at] = rng.u8(..12),
            2 => bytes[at] = bytes[at].wrapping_add_signed([-1, 1][rng.usize(..2)]),
            3 | 4 => {
                let number = EXTREMES[rng.usize(..EXTREMES.len())];
                bytes.splice(at..=at, postcard::to_stdvec(&number).unwrap());
            }
            // A list gets a further entry, or an option a value.
            5 => {
                bytes[at] = bytes[at].wrapping_add(1);
                let entry = bytes[after].to_vec();
                bytes.splice(at + 1..at + 1, entry);
            }
            _ => {
                bytes[at] = bytes[at].wrapping_sub(1);
                bytes.drain(after);
            }
        }
        if rng.u8(..4) > 0 {
            return;
        }
    }
}

/// A damaged copy of a value that travels in postcard's format.
pub fn value<T: Serialize + DeserializeOwned>(value: &T, rng: &mut Rng) -> T {
    decodable(&postcard::to_stdvec(value).unwrap(), rng, |body| postcard::from_bytes(body).ok())
}

/// A damaged copy of a control message. The damage may be in a descriptor.
pub fn message(message: Message, rng: &mut Rng) -> Message {
    let mut original = Vec::new();
    Encoder::default().encode(message, &mut original);
    decodable(&original[frame::HEADER_BYTES..], rng, |body| {
        let mut framed = Vec::new();
        frame::append(&mut framed, |out| out.extend(body));
        Decoder::default().decode(&mut &framed[..]).ok()?
    })
}

fn decodable<T>(original: &[u8], rng: &mut Rng, decode: impl Fn(&[u8]) -> Option<T>) -> T {
    loop {
        let mut damaged = original.to_vec();
        bytes(&mut damaged, rng);
        if let Some(value) = decode(&damaged) {
            return value;
        }
    }
}
