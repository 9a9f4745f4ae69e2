//! A connection that carries whole messages, with heartbeats between them. The rendezvous uses it,
//! and so do the processes of an elastic job and `ringfuse status`.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::time::Duration;

use proto::{frame, limits};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result, error};
use crate::transport::Link;

/// What a rank sends in place of a message when it gives up. It becomes the receiver's error.
#[derive(Serialize, Deserialize)]
struct Failure {
    is_config: bool,
    message: String,
}

/// An encoded [frame], which several connections can share.
#[derive(Clone)]
pub(crate) struct Frame(Arc<[u8]>);

impl Frame {
    pub fn of<T: Serialize>(value: &T) -> Self {
        Self::new(Ok(value))
    }

    fn new<T: Serialize>(content: Result<&T, Failure>) -> Self {
        Self(frame::encode(&content).expect("a Vec takes any message").into())
    }
}

/// No method blocks. The owner calls [`progress`](Self::progress) whenever the socket may be ready.
pub(crate) struct FramedConn {
    link: Link,
    /// The other end, as error messages name it.
    pub who: String,
    /// The start of a frame that has not arrived in full.
    input: Vec<u8>,
    messages: VecDeque<Vec<u8>>,
    output: VecDeque<Frame>,
    /// How many bytes of the first frame in `output` have been written.
    written: usize,
    /// How long nothing has arrived, by the calls of [`note_silence`](Self::note_silence).
    pub silent_for: Duration,
    /// The part of that time since the link was last interrupted.
    pub unresponsive_for: Duration,
    /// Why the other end has given up, if it has said so.
    pub failure: Option<Error>,
    /// Why nothing more can be read.
    pub end: Option<io::Error>,
}

impl FramedConn {
    pub fn new(link: Link, who: String) -> Self {
        Self {
            link,
            who,
            input: Vec::new(),
            messages: VecDeque::new(),
            output: VecDeque::new(),
            written: 0,
            silent_for: Duration::ZERO,
            unresponsive_for: Duration::ZERO,
            failure: None,
            end: None,
        }
    }

    pub fn send(&mut self, frame: Frame) {
        self.output.push_back(frame);
        self.flush();
    }

    /// Says that so much time has passed. Any byte that arrives ends the silence.
    pub fn note_silence(&mut self, passed: Duration) {
        self.silent_for += passed;
        self.unresponsive_for = if self.link.is_interrupted() {
            Duration::ZERO
        } else {
            self.unresponsive_for + passed
        };
    }

    pub fn send_heartbeat(&mut self) {
        if self.is_flushed() {
            self.send(Frame(frame::HEARTBEAT.into()));
        }
    }

    /// Tells the other end why this end gives up. The caller need not wait until that is sent: if
    /// the socket has no room for a short message, the other end sees the connection close instead.
    pub fn send_failure(&mut self, cause: &Error) {
        let is_config = cause.kind() == ErrorKind::Config;
        self.send(Frame::new::<()>(Err(Failure { is_config, message: cause.to_string() })));
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty()
    }

    /// The number of frames that wait to be written.
    pub fn backlog(&self) -> usize {
        self.output.len()
    }

    pub fn has_message(&self) -> bool {
        !self.messages.is_empty()
    }

    /// Decodes the oldest message that has arrived, if there is one.
    pub fn take<T: DeserializeOwned>(&mut self) -> Option<Result<T>> {
        let message = postcard::from_bytes::<Result<T, ()>>(&self.messages.pop_front()?);
        Some(match message {
            Ok(Ok(value)) => Ok(value),
            _ => Err(bad_message(&self.who)),
        })
    }

    /// Writes and reads as much as the socket allows without blocking.
    pub fn progress(&mut self) {
        self.flush();
        if !self.is_closed() {
            self.end = self.fill().err();
        }
    }

    pub fn is_closed(&self) -> bool {
        self.end.is_some()
    }

    fn flush(&mut self) {
        while let Some(Frame(bytes)) = self.output.front() {
            match self.link.write(&[IoSlice::new(&bytes[self.written..])], true) {
                Ok(0) => return,
                Ok(count) if self.written + count < bytes.len() => self.written += count,
                // A write error is ignored. Reading reports the broken connection, but only after
                // the messages that the other end sent before it broke.
                Ok(_) | Err(_) => {
                    self.output.pop_front();
                    self.written = 0;
                }
            }
        }
    }

    fn fill(&mut self) -> io::Result<()> {
        let mut bytes = [0; 4096];
        while let count @ 1.. = self.link.read(&mut [IoSliceMut::new(&mut bytes)])? {
            self.silent_for = Duration::ZERO;
            self.unresponsive_for = Duration::ZERO;
            self.input.extend_from_slice(&bytes[..count]);
            let mut rest = &self.input[..];
            let too_long = |_| io::ErrorKind::InvalidData;
            while let Some(body) =
                frame::take_body(&mut rest, limits::FRAME_BYTES).map_err(too_long)?
            {
                if let Ok(Err(why)) = postcard::from_bytes::<Result<(), Failure>>(body) {
                    let kind = if why.is_config { ErrorKind::Config } else { ErrorKind::Startup };
                    self.failure = Some(Error::new(kind, why.message));
                } else if !body.is_empty() {
                    self.messages.push_back(body.to_vec());
                }
            }
            let used = self.input.len() - rest.len();
            self.input.drain(..used);
        }
        Ok(())
    }
}

pub(super) fn bad_message(who: &str) -> Error {
    error!(Startup, "{who} sent a bad message while the job was starting")
}
