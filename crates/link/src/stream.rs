//! A reliable, ordered stream of bytes in each direction, over connections that come and go.
//!
//! Each record says where in the stream its body belongs, so any connection can carry any record.
//! When a connection is lost, everything that has not been acknowledged is sent again.
//!
//! An end may be at most a *window* ahead of what the other end's reader has taken. That bounds the
//! memory of both. It also lets each end empty its pipes at any time, so an acknowledgement never
//! waits behind data that nobody reads.

use std::io::{self, IoSlice, IoSliceMut};

use crate::connection::{Acknowledgement, Header};
use crate::format::{BODY_BYTES, MAX_WINDOW, MIN_WINDOW};
use crate::incoming::Incoming;
use crate::outgoing::Outgoing;
use crate::session::damaged;
use crate::{Connection, Pipe};

/// The most bytes that one call reads or writes. They stay in the cache on their way to the kernel.
const BURST_BYTES: usize = 256 << 10;
/// Every record acknowledges. If none leaves, one without a body is sent after so many bytes.
const ACKNOWLEDGE_BYTES: u64 = 512 << 10;

pub struct Stream<P> {
    connections: Vec<Connection<P>>,
    outgoing: Outgoing,
    incoming: Incoming,
    window: usize,
    /// What the last header has said.
    announced: Acknowledgement,
    /// A header must be sent, even if no body is waiting.
    must_announce: bool,
    /// See [`hasten`](Self::hasten).
    is_impatient: bool,
    is_peer_impatient: bool,
    /// The reader has come since the last call of [`progress`](Self::progress).
    has_been_read: bool,
    /// The last write found no room.
    is_writer_waiting: bool,
    /// The sum of the reader's and the writer's positions at the last tick.
    moved_at_tick: u64,
    /// Why a connection has last been lost, until the owner has asked.
    loss: Option<io::Error>,
}

impl<P> Default for Stream<P> {
    fn default() -> Self {
        Self {
            connections: Vec::new(),
            outgoing: Outgoing::new(),
            incoming: Incoming::default(),
            window: MIN_WINDOW,
            announced: Acknowledgement { received: 0, limit: MIN_WINDOW as u64 },
            must_announce: false,
            is_impatient: false,
            is_peer_impatient: false,
            has_been_read: false,
            is_writer_waiting: false,
            moved_at_tick: 0,
            loss: None,
        }
    }
}

impl<P: Pipe> Stream<P> {
    /// The other end must add the connection too, or else reset it.
    pub fn add(&mut self, connection: Connection<P>) {
        self.connections.push(connection);
        self.must_announce = true;
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    /// Says why a connection has been lost, if one has since the last call.
    pub fn take_loss(&mut self) -> Option<io::Error> {
        self.loss.take()
    }

    /// Lets the other end be up to `window` bytes ahead of the reader. A window never shrinks.
    pub fn widen(&mut self, window: usize) {
        self.window = window.clamp(self.window, MAX_WINDOW);
    }

    /// Makes the writer wait while so many bytes are not acknowledged. That saves memory and costs speed.
    pub fn keep_at_most(&mut self, bytes: usize) {
        self.outgoing.most_kept = bytes;
        self.hasten();
    }

    /// Takes as many bytes as there is room for, and returns their number.
    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let room = self.room();
        let mut count = 0;
        for part in parts {
            let length = part.len().min(room - count);
            self.outgoing.push(&part[..length]);
            count += length;
            if length < part.len() {
                break;
            }
        }
        self.is_writer_waiting = count == 0;
        self.transmit();
        count
    }

    /// Fills `parts` with bytes that have arrived, and returns their number. It may also overwrite
    /// the rest of `parts`.
    pub fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> usize {
        self.has_been_read = true;
        let mut count = 0;
        for part in parts {
            let room = part.len().min(BURST_BYTES - count);
            let length = if room > 0 { self.receive(Some(&mut part[..room])) } else { 0 };
            count += length;
            if length < part.len() {
                break;
            }
        }
        self.transmit();
        count
    }

    /// Moves what the pipes allow. The owner must call this whenever a pipe may be ready. It returns
    /// whether the reader, the writer or a caller of [`hasten`](Self::hasten) can now go further.
    pub fn progress(&mut self) -> bool {
        let before = (self.incoming.received, self.is_impatient && self.is_delivered());
        // A reader that is at work empties the pipes itself, and with one copy less.
        if !std::mem::take(&mut self.has_been_read) {
            self.receive(None);
        }
        self.transmit();
        let has_new_room = self.room() > 0 && std::mem::take(&mut self.is_writer_waiting);
        has_new_room || before != (self.incoming.received, self.is_impatient && self.is_delivered())
    }

    /// Acknowledges what has arrived, and frees the buffers of a stream that has been nearly idle since the
    /// last tick. The owner should call this a few times a second.
    pub fn handle_tick(&mut self) {
        self.must_announce |= self.announced.received != self.incoming.received;
        let moved = self.incoming.taken + self.outgoing.end();
        if moved - std::mem::replace(&mut self.moved_at_tick, moved) < BODY_BYTES as u64 {
            self.outgoing.shrink();
            self.connections.iter_mut().for_each(Connection::shrink);
        }
    }

    /// Asks the other end to acknowledge each record at once from now on.
    pub fn hasten(&mut self) {
        self.must_announce |= !std::mem::replace(&mut self.is_impatient, true);
        self.transmit();
    }

    /// How many bytes the other end has acknowledged.
    pub fn delivered(&self) -> u64 {
        self.outgoing.acknowledged
    }

    /// Whether the other end has acknowledged every byte that was written.
    pub fn is_delivered(&self) -> bool {
        self.outgoing.acknowledged == self.outgoing.end()
    }

    /// Whether the pipes have taken every byte that was written.
    pub fn is_flushed(&self) -> bool {
        self.outgoing.unsent() == 0 && self.connections.iter().all(Connection::is_flushed)
    }

    fn room(&self) -> usize {
        let is_busy = self.outgoing.unsent() > 0;
        if is_busy { 0 } else { self.outgoing.room().min(BURST_BYTES) }
    }

    fn acknowledgement(&self) -> Acknowledgement {
        let limit = self.incoming.taken + self.window as u64;
        Acknowledgement { received: self.incoming.received, limit }
    }

    /// Gives records to the connections that have room, the first one first. So the later connections
    /// carry only what the earlier ones are too slow for.
    fn transmit(&mut self) {
        let acknowledgement = self.acknowledgement();
        let new_bytes = acknowledgement.received - self.announced.received;
        let new_room = acknowledgement.limit - self.announced.limit;
        self.must_announce |= new_bytes.max(new_room) >= ACKNOWLEDGE_BYTES
            || (self.is_peer_impatient && new_bytes > 0);
        // What waits for a slow connection holds up the stream, although the others have room.
        let records = if self.connections.len() > 1 { 1 } else { BURST_BYTES / BODY_BYTES + 1 };
        for connection in &mut self.connections {
            while connection.flush() && (self.must_announce || self.outgoing.unsent() > 0) {
                for _ in 0..records {
                    let (offset, body) = self.outgoing.next_body();
                    let (length, is_impatient) = (body.len() as u16, self.is_impatient);
                    connection.push(Header { offset, acknowledgement, length, is_impatient }, body);
                    if self.outgoing.unsent() == 0 {
                        break;
                    }
                }
                self.announced = acknowledgement;
                self.must_announce = false;
            }
        }
    }

    /// Reads records until the pipes are empty or `out` is full, and returns how much of `out` is
    /// filled. It drops each connection that fails.
    fn receive(&mut self, mut out: Option<&mut [u8]>) -> usize {
        let mut count = out.as_deref_mut().map_or(0, |out| self.incoming.take(out));
        let mut index = 0;
        while index < self.connections.len() && out.as_ref().is_none_or(|out| count < out.len()) {
            let rest = out.as_deref_mut().map_or(&mut [][..], |out| &mut out[count..]);
            match self.receive_record(index, rest) {
                Ok(Some(length)) => count += length,
                Ok(None) => index += 1,
                Err(why) => {
                    self.connections.remove(index).pipe.reset();
                    self.outgoing.rewind();
                    self.must_announce = true;
                    self.loss = Some(why);
                }
            }
        }
        count
    }

    /// Returns `None` if the connection has no whole record, and else how much of `out` is filled.
    fn receive_record(&mut self, index: usize, out: &mut [u8]) -> io::Result<Option<usize>> {
        let limit = self.acknowledgement().limit;
        let connection = &mut self.connections[index];
        let Some(header) = connection.next_record()? else { return Ok(None) };
        let length = usize::from(header.length);
        if header.offset > limit - length as u64 {
            return Err(damaged());
        }
        self.outgoing.acknowledge(header.acknowledgement)?;
        self.is_peer_impatient |= header.is_impatient;
        if length <= out.len() && self.incoming.is_next(header.offset) {
            connection.take_body(&mut out[..length])?;
            self.incoming.skip(length);
            return Ok(Some(length));
        }
        let mut body = vec![0; length];
        connection.take_body(&mut body)?;
        self.incoming.insert(header.offset, body);
        Ok(Some(self.incoming.take(out)))
    }
}
