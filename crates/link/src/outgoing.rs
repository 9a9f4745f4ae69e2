//! The bytes that one end of a stream has written, until the other end has acknowledged them.

use std::collections::VecDeque;
use std::io;

use crate::connection::Acknowledgement;
use crate::format::{BODY_BYTES, MAX_WINDOW, MIN_WINDOW};
use crate::session::damaged;

pub(crate) struct Outgoing {
    /// The other end has everything before this position.
    pub acknowledged: u64,
    /// Everything that has been written from `acknowledged` on.
    kept: VecDeque<u8>,
    /// How many bytes of `kept` have been given to a connection.
    sent: usize,
    /// The other end has room for everything before this position.
    limit: u64,
    pub most_kept: usize,
}

impl Outgoing {
    pub fn new() -> Self {
        let limit = MIN_WINDOW as u64;
        Self { acknowledged: 0, kept: VecDeque::new(), sent: 0, limit, most_kept: MAX_WINDOW }
    }

    /// The position after the last byte that has been written.
    pub fn end(&self) -> u64 {
        self.acknowledged + self.kept.len() as u64
    }

    /// How many more bytes both ends have room for.
    pub fn room(&self) -> usize {
        ((self.limit - self.end()) as usize).min(self.most_kept.saturating_sub(self.kept.len()))
    }

    pub fn unsent(&self) -> usize {
        self.kept.len() - self.sent
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.kept.extend(bytes);
    }

    /// Returns the position and the bytes of the next body, and counts them as sent.
    pub fn next_body(&mut self) -> (u64, &[u8]) {
        let offset = self.acknowledged + self.sent as u64;
        let (front, back) = self.kept.as_slices();
        let unsent = match self.sent.checked_sub(front.len()) {
            None => &front[self.sent..],
            Some(start) => &back[start..],
        };
        let body = &unsent[..unsent.len().min(BODY_BYTES)];
        self.sent += body.len();
        (offset, body)
    }

    /// Makes everything that has not been acknowledged go out again.
    pub fn rewind(&mut self) {
        self.sent = 0;
    }

    /// Acknowledgements on different connections can overtake each other, so an older one changes nothing.
    pub fn acknowledge(
        &mut self,
        Acknowledgement { received, limit }: Acknowledgement,
    ) -> io::Result<()> {
        if received > self.end() || limit > received + MAX_WINDOW as u64 {
            return Err(damaged());
        }
        let count = received.saturating_sub(self.acknowledged);
        self.kept.drain(..count as usize);
        self.sent = self.sent.saturating_sub(count as usize);
        self.acknowledged += count;
        self.limit = self.limit.max(limit);
        Ok(())
    }

    pub fn shrink(&mut self) {
        self.kept.shrink_to(BODY_BYTES);
    }
}
