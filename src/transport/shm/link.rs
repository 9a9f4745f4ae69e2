//! A link to a member of the same host: a queue in each direction, and a notifier to wake the peer.
//!
//! A link is used in one of two ways. `send` and `peek` pass whole messages, which are written and
//! read in place in the queue's slots. `write` and `read` treat the link as a stream of bytes.
//!
//! A message can be *lent*: the receiver overwrites it with a reply and gives the slot back, and
//! the sender then reads the reply with `reclaim`.

use std::io::{self, IoSlice, IoSliceMut};

use super::Notifier;
use super::segment::Duplex;
use crate::transport::Socket;

pub(crate) struct ShmLink {
    queues: Duplex,
    peer: Notifier,
    /// How many bytes of the oldest incoming message `read` has already returned.
    consumed: usize,
    /// A socket to the peer that carries no data. The kernel closes it when the peer dies, which
    /// shared memory cannot show.
    liveness: Option<Socket>,
}

impl ShmLink {
    /// Only a control link needs a `liveness` socket, because the control links report every death
    /// to every member.
    pub fn new(queues: Duplex, peer: Notifier, liveness: Option<Socket>) -> Self {
        Self { queues, peer, consumed: 0, liveness }
    }

    /// The length of the longest message. It is the same for all data links of a host.
    pub fn capacity(&self) -> usize {
        self.queues.capacity
    }

    pub fn has_room(&self) -> bool {
        self.queues.sender.has_room()
    }

    /// Sends a message of `len` bytes, which `fill` writes in place. The queue must have room.
    pub fn send(&mut self, len: usize, lent: bool, fill: impl FnOnce(&mut [u8])) {
        let sender = &mut self.queues.sender;
        assert!(if lent { sender.lend(len, fill) } else { sender.send(len, fill) });
        self.peer.notify(false);
    }

    /// Whether a lent message has yet to be reclaimed.
    pub fn has_lent(&self) -> bool {
        self.queues.sender.has_lent()
    }

    /// If the peer has given the oldest lent message back, passes it to `read` and returns true.
    pub fn reclaim(&mut self, read: impl FnOnce(&[u8])) -> bool {
        self.queues.sender.reclaim(read)
    }

    /// Returns the oldest incoming message, and leaves it in the queue.
    pub fn peek(&mut self) -> Option<&mut [u8]> {
        self.queues.receiver.peek()
    }

    /// Removes the message that `peek` returned. A `lent` message goes back to the sender.
    pub fn finish(&mut self, lent: bool) {
        if lent {
            self.queues.receiver.give_back();
            self.peer.notify(false);
        } else if self.queues.receiver.release() {
            self.peer.notify(false);
        }
    }

    /// See [`Link::write`](crate::transport::Link::write).
    pub fn write(&mut self, bytes: &[IoSlice<'_>], urgent: bool) -> usize {
        if !self.has_room() {
            // Messages that are not urgent do not wake an idle peer, so they can fill the queue.
            // The peer must be woken to make room for an urgent one.
            self.peer.notify(urgent);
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
            for part in bytes {
                let Some(to) = slot.split_off_mut(..part.len()) else {
                    return kernels::copy(&part[..slot.len()], slot);
                };
                kernels::copy(part, to);
            }
        });
        self.peer.notify(urgent);
        len
    }

    /// See [`Link::read`](crate::transport::Link::read).
    pub fn read(&mut self, bytes: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        // This is checked before the queue, so that the peer's last messages cannot be missed.
        let gone = self.liveness.as_ref().is_some_and(Socket::has_hung_up);
        let Some(message) = self.queues.receiver.peek() else {
            return if gone { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(0) };
        };
        let mut rest = &message[self.consumed..];
        let mut count = 0;
        for part in bytes {
            let (from, later) = rest.split_at(part.len().min(rest.len()));
            kernels::copy(from, &mut part[..from.len()]);
            count += from.len();
            rest = later;
            if rest.is_empty() {
                break;
            }
        }
        self.consumed += count;
        if rest.is_empty() {
            self.consumed = 0;
            self.finish(false);
        }
        Ok(count)
    }
}
