//! A link to the parent or a child, as a stream of messages.

use std::io::{IoSlice, IoSliceMut};

use crate::protocol::{Decoder, Encoder, Message};
use crate::transport::Link;

const READ_BYTES: usize = 16 << 10;

pub(super) enum Incoming {
    Message(Message),
    Garbage(String),
    Closed,
}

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
    urgent: bool,
}

impl ControlLink {
    pub fn new(link: Link) -> Self {
        let (encoder, decoder) = (Encoder::new(), Decoder::default());
        Self {
            link: Some(link),
            encoder,
            decoder,
            input: Vec::new(),
            filled: 0,
            output: Vec::new(),
            written: 0,
            urgent: false,
        }
    }

    /// Hands over everything that has come.
    pub fn receive(&mut self, mut handle: impl FnMut(Incoming)) {
        while let Some(link) = &mut self.link {
            if self.filled == self.input.len() {
                self.input.resize((2 * self.filled).max(READ_BYTES), 0);
            }
            let trouble = match link.read(&mut [IoSliceMut::new(&mut self.input[self.filled..])]) {
                Ok(0) => break,
                Ok(count) => {
                    self.filled += count;
                    self.decode(&mut handle).err().map(Incoming::Garbage)
                }
                Err(_) => Some(Incoming::Closed),
            };
            if let Some(trouble) = trouble {
                self.link = None;
                handle(trouble);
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

    pub fn enqueue(&mut self, message: Message, urgent: bool) {
        self.encoder.encode(message, &mut self.output);
        self.urgent |= urgent;
    }

    /// Writes as much as the link takes.
    pub fn flush(&mut self) {
        while !self.is_flushed() {
            let unwritten = [IoSlice::new(&self.output[self.written..])];
            match self.link.as_mut().map(|link| link.write(&unwritten, self.urgent)) {
                // Whatever is left must make an idle peer read, or the queue would stay full.
                Some(Ok(0)) if !self.urgent => self.urgent = true,
                Some(Ok(0)) => return,
                Some(Ok(count)) => self.written += count,
                // Reading reports the broken link, after whatever the peer said before it went.
                Some(Err(_)) | None => break,
            }
        }
        self.output.clear();
        (self.written, self.urgent) = (0, false);
    }

    pub fn is_flushed(&self) -> bool {
        self.written == self.output.len()
    }
}
