//! Divides a stream of bytes into messages. Every control connection of ringfuse uses this form.
//!
//! A *frame* is a little-endian `u32` length and then a *body* of that many bytes. A frame with an
//! empty body is a heartbeat, on the connections that have no message for that.

use std::fmt;

use serde::Serialize;

pub const HEADER_BYTES: usize = size_of::<u32>();
pub const HEARTBEAT: [u8; HEADER_BYTES] = [0; HEADER_BYTES];

/// A header announces more than its reader accepts, so the stream is damaged or of another kind.
#[derive(Debug, PartialEq)]
pub struct TooLong {
    length: usize,
    limit: usize,
}

impl fmt::Display for TooLong {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a frame of {} bytes is over the limit of {}", self.length, self.limit)
    }
}

/// Appends a frame to `out`. `write_body` must only append.
pub fn append(out: &mut Vec<u8>, write_body: impl FnOnce(&mut Vec<u8>)) {
    let header_start = out.len();
    out.extend([0; HEADER_BYTES]);
    let body_start = out.len();
    write_body(out);
    let length = (out.len() - body_start) as u32;
    out[header_start..body_start].copy_from_slice(&length.to_le_bytes());
}

/// Returns a frame whose body is `message` in postcard's format.
pub fn encode(message: &impl Serialize) -> postcard::Result<Vec<u8>> {
    let body = postcard::to_stdvec(message)?;
    let mut frame = Vec::with_capacity(HEADER_BYTES + body.len());
    append(&mut frame, |out| out.extend(body));
    Ok(frame)
}

/// How many bytes follow this header. A reader that blocks needs only this function.
#[inline]
pub fn body_length(header: [u8; HEADER_BYTES], limit: usize) -> Result<usize, TooLong> {
    let length = u32::from_le_bytes(header) as usize;
    if length > limit { Err(TooLong { length, limit }) } else { Ok(length) }
}

/// Takes one frame off the front of `bytes` and returns its body, if the whole frame has arrived.
#[inline]
pub fn take_body<'a>(bytes: &mut &'a [u8], limit: usize) -> Result<Option<&'a [u8]>, TooLong> {
    let Some((&header, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let Some((body, rest)) = rest.split_at_checked(body_length(header, limit)?) else {
        return Ok(None);
    };
    *bytes = rest;
    Ok(Some(body))
}
