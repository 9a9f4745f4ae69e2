//! A link to a member of the same host: two queues, and the bell that wakes the other end.
//!
//! It carries either whole messages, which are written and read in place, or a stream of bytes.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::sync::Arc;

use super::segment::Duplex;
use super::{Bell, Segment, Socket};

pub(crate) struct ShmLink {
    queues: Duplex,
    peer: Bell,
    /// How much of the oldest incoming message the stream has consumed.
    consumed: usize,
    /// Carries nothing. The kernel closes it when the peer dies, which memory cannot show.
    lifeline: Option<Socket>,
}

impl ShmLink {
    /// `me` and `peer` are indices in the segment.
    pub fn control(
        segment: &Arc<Segment>,
        me: usize,
        peer: usize,
        bell: Bell,
        lifeline: Socket,
    ) -> Self {
        Self {
            queues: segment.control(me, peer),
            peer: bell,
            consumed: 0,
            lifeline: Some(lifeline),
        }
    }

    /// It has no lifeline, because the control links report every death to every member.
    pub fn data(segment: &Arc<Segment>, me: usize, peer: usize, bell: Bell) -> Self {
        Self { queues: segment.data(me, peer), peer: bell, consumed: 0, lifeline: None }
    }

    /// The longest message. It is the same for all data links of a host.
    pub fn capacity(&self) -> usize {
        self.queues.capacity
    }

    pub fn has_room(&self) -> bool {
        self.queues.sender.has_room()
    }

    /// Sends a message of `len` bytes, for which there must be room. The peer gives a `lent` one back.
    pub fn send(&mut self, len: usize, lent: bool, fill: impl FnOnce(&mut [u8])) {
        let sender = &mut self.queues.sender;
        assert!(if lent { sender.lend(len, fill) } else { sender.send(len, fill) });
        self.peer.ring(false);
    }

    pub fn has_lent(&self) -> bool {
        self.queues.sender.has_lent()
    }

    /// Has `read` take the oldest lent message, if it is back.
    pub fn reclaim(&mut self, read: impl FnOnce(&[u8])) -> bool {
        self.queues.sender.reclaim(read)
    }

    /// The oldest incoming message.
    pub fn peek(&mut self) -> Option<&mut [u8]> {
        self.queues.receiver.peek()
    }

    /// Ends the use of the message that `peek` showed.
    pub fn finish(&mut self, lent: bool) {
        if lent {
            self.queues.receiver.give_back();
            self.peer.ring(false);
        } else if self.queues.receiver.release() {
            self.peer.ring(false);
        }
    }

    pub(super) fn write(&mut self, bytes: &[IoSlice<'_>], urgent: bool) -> usize {
        if !self.has_room() {
            // An idle peer lets news that is not urgent pile up, so it must be told to make room.
            self.peer.ring(urgent);
            return 0;
        }
        let mut len = 0;
        for part in bytes {
            len = self.capacity().min(len + part.len());
            if len == self.capacity() {
                break;
            }
        }
        self.queues.sender.send(len, |mut slot| {
            io::Write::write_vectored(&mut slot, bytes).expect("writing to memory cannot fail");
        });
        self.peer.ring(urgent);
        len
    }

    pub(super) fn read(&mut self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        // Checked first: what the peer sent before it went is in the queue by then.
        let gone = self.lifeline.as_ref().is_some_and(Socket::has_hung_up);
        let Some(message) = self.queues.receiver.peek() else {
            return if gone { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(0) };
        };
        let mut rest = &message[self.consumed..];
        let count = rest.read_vectored(bytes)?;
        self.consumed += count;
        if rest.is_empty() {
            self.consumed = 0;
            self.finish(false);
        }
        Ok(count)
    }
}
