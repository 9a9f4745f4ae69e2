//! The link to this member's parent or to one of its children, as a stream of control messages.

use std::io::{ErrorKind, IoSlice, IoSliceMut};

use proto::{Decoder, Encoder, Message};

use crate::transport::Link;

const READ_BYTES: usize = 16 << 10;

pub(super) enum Incoming {
    Message(Message),
    Invalid(String),
    Closed,
    /// The link has been interrupted for too long.
    Down,
}

#[derive(Default)]
pub(super) struct ControlLink {
    /// `None` once the other end has closed.
    link: Option<Link>,
    encoder: Encoder,
    decoder: Decoder,
    /// `input[..filled]` has been read and is less than a frame. The rest is room for more.
    input: Vec<u8>,
    filled: usize,
    /// `output[written..]` has yet to be written.
    output: Vec<u8>,
    written: usize,
    is_urgent: bool,
}

impl ControlLink {
    pub fn new(link: Link) -> Self {
        Self { link: Some(link), ..Self::default() }
    }

    /// Passes everything that has arrived to `handle`.
    pub fn receive(&mut self, mut handle: impl FnMut(Incoming)) {
        while let Some(link) = &mut self.link {
            if self.filled == self.input.len() {
                self.input.resize((2 * self.filled).max(READ_BYTES), 0);
            }
            let fault = match link.read(&mut [IoSliceMut::new(&mut self.input[self.filled..])]) {
                Ok(0) => break,
                Ok(count) => {
                    self.filled += count;
                    self.decode(&mut handle).err().map(Incoming::Invalid)
                }
                Err(why) if why.kind() == ErrorKind::TimedOut => Some(Incoming::Down),
                Err(_) => Some(Incoming::Closed),
            };
            if let Some(fault) = fault {
                self.link = None;
                handle(fault);
            }
        }
    }

    fn decode(&mut self, handle: &mut impl FnMut(Incoming)) -> Result<(), String> {
        let mut rest = &self.input[..self.filled];
        while let Some(message) = self.decoder.decode(&mut rest)? {
            handle(Incoming::Message(message));
        }
        let used = self.filled - rest.len();
        if used > 0 {
            self.input.copy_within(used..self.filled, 0);
            self.filled -= used;
        }
        Ok(())
    }

    pub fn enqueue(&mut self, message: Message, is_urgent: bool) {
        self.encoder.encode(message, &mut self.output);
        self.is_urgent |= is_urgent;
    }

    /// Writes as much as the link takes.
    pub fn flush(&mut self) {
        while !self.is_flushed() {
            let unwritten = [IoSlice::new(&self.output[self.written..])];
            match self.link.as_mut().map(|link| link.write(&unwritten, self.is_urgent)) {
                // The queue is full. An idle peer must be woken to read it, or it would stay full.
                Some(Ok(0)) if !self.is_urgent => self.is_urgent = true,
                Some(Ok(0)) => return,
                Some(Ok(count)) => self.written += count,
                // `receive` reports the broken link, after the peer's last messages.
                Some(Err(_)) | None => break,
            }
        }
        self.output.clear();
        self.written = 0;
        self.is_urgent = false;
    }

    pub fn is_flushed(&self) -> bool {
        self.written == self.output.len()
    }

    /// See [`Link::settle`].
    pub fn settle(&mut self) -> bool {
        self.is_flushed() && self.link.as_mut().is_none_or(Link::settle)
    }

    pub fn is_interrupted(&self) -> bool {
        self.link.as_ref().is_some_and(Link::is_interrupted)
    }
}
