//! One connection of the rendezvous: whole messages, and heartbeats between them.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::rc::Rc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result, error};
use crate::protocol::limits;
use crate::transport::Socket;

const HEADER: usize = size_of::<u32>();

/// What a rank sends in place of a message when it gives up.
#[derive(Serialize, Deserialize)]
struct Failure {
    is_config: bool,
    message: String,
}

/// A length and a message. The length 0 alone is a heartbeat.
#[derive(Clone)]
pub(super) struct Frame(Rc<[u8]>);

impl Frame {
    pub fn of<T: Serialize>(value: &T) -> Self {
        Self::new(Ok(value))
    }

    fn new<T: Serialize>(content: Result<&T, Failure>) -> Self {
        let body = postcard::to_stdvec(&content).expect("a Vec takes any message");
        Self([&(body.len() as u32).to_le_bytes(), &body[..]].concat().into())
    }
}

pub(super) struct Line {
    socket: Socket,
    /// The other end, as messages name it.
    pub who: String,
    input: Vec<u8>,
    messages: VecDeque<Vec<u8>>,
    output: VecDeque<Frame>,
    written: usize,
    pub silence: Duration,
    /// Why the other end has given up, if it has said so.
    pub failure: Option<Error>,
    pub is_closed: bool,
}

impl Line {
    pub fn new(socket: Socket, who: String) -> Self {
        let (input, messages, output, written, silence, failure, is_closed) = Default::default();
        Self { socket, who, input, messages, output, written, silence, failure, is_closed }
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }

    pub fn send(&mut self, frame: Frame) {
        self.output.push_back(frame);
        self.flush();
    }

    pub fn beat(&mut self) {
        if self.is_flushed() {
            self.send(Frame([0; HEADER].into()));
        }
    }

    /// Does not wait: a rank that cannot take a short message finds the connection closed instead.
    pub fn refuse(&mut self, cause: &Error) {
        let is_config = cause.kind() == ErrorKind::Config;
        self.send(Frame::new::<()>(Err(Failure { is_config, message: cause.message().into() })));
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    pub fn backlog(&self) -> usize {
        self.output.len()
    }

    pub fn has_message(&self) -> bool {
        !self.messages.is_empty()
    }

    pub fn take<T: DeserializeOwned>(&mut self) -> Option<Result<T>> {
        let message = postcard::from_bytes::<Result<T, ()>>(&self.messages.pop_front()?);
        let garbled =
            || error!(Startup, "{} sent a bad message while the job was starting", self.who);
        Some(message.ok().and_then(Result::ok).ok_or_else(garbled))
    }

    /// Writes and reads what the socket allows.
    pub fn pump(&mut self) {
        self.flush();
        self.is_closed = self.is_closed || self.fill().is_err();
    }

    fn flush(&mut self) {
        while let Some(Frame(bytes)) = self.output.front() {
            match self.socket.write(&[IoSlice::new(&bytes[self.written..])]) {
                Ok(0) => return,
                Ok(count) if self.written + count < bytes.len() => self.written += count,
                // Reading reports a broken connection, after whatever was said before.
                Ok(_) | Err(_) => {
                    self.output.pop_front();
                    self.written = 0;
                }
            }
        }
    }

    fn fill(&mut self) -> io::Result<()> {
        let mut bytes = [0; 4096];
        while let count @ 1.. = self.socket.read(&mut [IoSliceMut::new(&mut bytes)])? {
            self.silence = Duration::ZERO;
            self.input.extend_from_slice(&bytes[..count]);
            while let Some(&header) = self.input.first_chunk::<HEADER>() {
                let length = u32::from_le_bytes(header) as usize;
                if length > limits::FRAME_BYTES {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                let Some(body) = self.input.get(HEADER..HEADER + length) else { break };
                if let Ok(Err(Failure { is_config, message })) =
                    postcard::from_bytes::<Result<(), _>>(body)
                {
                    let kind = if is_config { ErrorKind::Config } else { ErrorKind::Startup };
                    self.failure = Some(Error::new(kind, message));
                } else if length > 0 {
                    self.messages.push_back(body.to_vec());
                }
                self.input.drain(..HEADER + length);
            }
        }
        Ok(())
    }
}
