//! Carries records over one pipe.
//!
//! A record is a [`Header`] and then, unless its length is 0, a body. Each is a message of the
//! session. The header has a fixed size and is sealed by itself, so a damaged length is found at once
//! and never makes the reader wait for bytes that will not come.

use std::io;

use twox_hash::XxHash3_128;

use crate::format::BODY_BYTES;
use crate::session::damaged;
use crate::{Session, TAG_BYTES};

const HEADER_BYTES: usize = 3 * size_of::<u64>() + size_of::<u16>() + 1;
const FIRST_INPUT_BYTES: usize = 4 << 10;
/// The input grows to this size while reads fill it.
const MOST_INPUT_BYTES: usize = 8 * (HEADER_BYTES + BODY_BYTES + 2 * TAG_BYTES);

/// An ordered stream of bytes in each direction that may break or damage them, such as a TCP socket.
pub trait Pipe {
    /// Returns 0 while nothing has arrived. The end of the stream is `UnexpectedEof`.
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize>;

    /// Returns 0 while the pipe is full.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize>;

    /// Ends the pipe, so that the other end gets an error other than `UnexpectedEof`.
    fn reset(self);
}

/// What one end of a stream tells the other of the bytes that it receives. A position counts the bytes
/// from the start of the stream.
#[derive(Clone, Copy)]
pub(crate) struct Acknowledgement {
    /// Everything before this position has arrived.
    pub received: u64,
    /// There is room for everything before this position.
    pub limit: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct Header {
    /// The position of the body.
    pub offset: u64,
    pub acknowledgement: Acknowledgement,
    /// The length of the body.
    pub length: u16,
    /// The record's sender wants each of its records to be acknowledged at once.
    pub is_impatient: bool,
}

impl Header {
    fn to_bytes(self) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; _];
        let Acknowledgement { received, limit } = self.acknowledgement;
        let positions = [self.offset, received, limit].map(u64::to_le_bytes);
        bytes[..24].copy_from_slice(positions.as_flattened());
        bytes[24..26].copy_from_slice(&self.length.to_le_bytes());
        bytes[26] = self.is_impatient.into();
        bytes
    }

    fn from_bytes(bytes: [u8; HEADER_BYTES]) -> Self {
        let (positions, rest) = bytes.as_chunks();
        let [offset, received, limit] = [0, 1, 2].map(|index| u64::from_le_bytes(positions[index]));
        let length = u16::from_le_bytes([rest[0], rest[1]]);
        let acknowledgement = Acknowledgement { received, limit };
        Self { offset, acknowledgement, length, is_impatient: rest[2] != 0 }
    }
}

/// `bytes[start..end]` waits to be used. The rest is kept, so that it need not be cleared again.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    fn content(&self) -> &[u8] {
        &self.bytes[self.start..self.end]
    }

    fn append(&mut self, length: usize) -> &mut [u8] {
        self.end += length;
        self.bytes.resize(self.bytes.len().max(self.end), 0);
        &mut self.bytes[self.end - length..self.end]
    }

    fn consume(&mut self, length: usize) {
        self.start += length;
        if self.start == self.end {
            (self.start, self.end) = (0, 0);
        }
    }
}

pub struct Connection<P> {
    pub(crate) pipe: P,
    session: Session,
    is_encrypted: bool,
    output: Buffer,
    /// Reading reports this, after the records that the other end has sent before.
    write_error: Option<io::Error>,
    input: Buffer,
    /// The header whose body is at the start of `input`.
    header: Option<Header>,
}

impl<P: Pipe> Connection<P> {
    /// Unless the connection `is_encrypted`, each body travels as it is, with a checksum in place of
    /// its tag. Both ends must make the same choice.
    pub fn new(pipe: P, session: Session, is_encrypted: bool) -> Self {
        let [output, input] = Default::default();
        Self { pipe, session, is_encrypted, output, write_error: None, input, header: None }
    }

    /// Adds a record to those that [`flush`](Self::flush) writes. `body` must have the length that
    /// the header gives.
    pub(crate) fn push(&mut self, header: Header, body: &[u8]) {
        self.session.seal(&header.to_bytes(), self.output.append(HEADER_BYTES + TAG_BYTES));
        if body.is_empty() {
            return;
        }
        let sealed = self.output.append(body.len() + TAG_BYTES);
        if self.is_encrypted {
            self.session.seal(body, sealed);
        } else {
            let (text, tag) = sealed.split_at_mut(body.len());
            text.copy_from_slice(body);
            tag.copy_from_slice(&checksum(body));
        }
    }

    /// Writes what the pipe takes, and returns whether that was everything.
    pub(crate) fn flush(&mut self) -> bool {
        while !self.is_flushed() && self.write_error.is_none() {
            match self.pipe.write(self.output.content()) {
                Ok(0) => break,
                Ok(count) => self.output.consume(count),
                Err(why) => self.write_error = Some(why),
            }
        }
        self.is_flushed()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.output.content().is_empty()
    }

    /// Returns the header of the next record, once all of the record has arrived. The caller must
    /// then [`take_body`](Self::take_body).
    pub(crate) fn next_record(&mut self) -> io::Result<Option<Header>> {
        if self.header.is_none() && self.fill(HEADER_BYTES + TAG_BYTES)? {
            let mut bytes = [0; _];
            self.session.open(&self.input.content()[..HEADER_BYTES + TAG_BYTES], &mut bytes)?;
            self.input.consume(HEADER_BYTES + TAG_BYTES);
            self.header = Some(Header::from_bytes(bytes));
        }
        let is_whole = match self.header.map(|header| header.length.into()) {
            None | Some(0) => true,
            Some(length @ ..=BODY_BYTES) => self.fill(length + TAG_BYTES)?,
            Some(_) => return Err(damaged()),
        };
        Ok(self.header.take_if(|_| is_whole))
    }

    /// `body` must have the length that the header gives. After an error its content means nothing.
    pub(crate) fn take_body(&mut self, body: &mut [u8]) -> io::Result<()> {
        if body.is_empty() {
            return Ok(());
        }
        let sealed = &self.input.content()[..body.len() + TAG_BYTES];
        if self.is_encrypted {
            self.session.open(sealed, body)?;
        } else {
            let (text, tag) = sealed.split_at(body.len());
            if tag != checksum(text) {
                return Err(damaged());
            }
            body.copy_from_slice(text);
        }
        self.input.consume(body.len() + TAG_BYTES);
        Ok(())
    }

    /// Frees the buffers that hold nothing.
    pub(crate) fn shrink(&mut self) {
        for buffer in [&mut self.input, &mut self.output] {
            if buffer.content().is_empty() && buffer.bytes.len() > FIRST_INPUT_BYTES {
                *buffer = Buffer::default();
            }
        }
    }

    /// Reads until the input has `length` bytes, and returns whether it has.
    fn fill(&mut self, length: usize) -> io::Result<bool> {
        let input = &mut self.input;
        while input.content().len() < length {
            if input.end == input.bytes.len() {
                input.bytes.copy_within(input.start.., 0);
                (input.start, input.end) = (0, input.end - input.start);
                let size = (2 * input.bytes.len()).clamp(FIRST_INPUT_BYTES, MOST_INPUT_BYTES);
                input.bytes.resize(size, 0);
            }
            match self.pipe.read(&mut input.bytes[input.end..]) {
                Ok(0) => return self.write_error.take().map_or(Ok(false), Err),
                Ok(count) => input.end += count,
                // A socket reports a reset only once, and from then on seems to have been closed.
                Err(why) => return Err(self.write_error.take().unwrap_or(why)),
            }
        }
        Ok(true)
    }
}

fn checksum(body: &[u8]) -> [u8; TAG_BYTES] {
    XxHash3_128::oneshot(body).to_le_bytes()
}
