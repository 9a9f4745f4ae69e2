//! Alltoall: sending to some participants while receiving from others.
//!
//! The data moves straight from and into the tensors. Allgather and broadcast are built from the
//! same [`PairwiseSends`]. A gather, a scatter and a batch of transfers are alltoalls in which most pairs
//! send nothing.

use std::collections::BTreeMap;
use std::io::{IoSlice, IoSliceMut};

use super::Context;
use crate::error::Result;
use crate::transport::{Step, drive, yield_now};

/// How much of its own data a rank copies between two looks at its links. It is the size of a slot, so that
/// an allgather copies each stretch of its input while that is still in the cache from being sent.
const COPY_BYTES: usize = 64 << 10;

/// The memory for one participant's data: a slice of each tensor, in the order of the batch.
pub(crate) type Parts<'a> = Vec<&'a mut [u8]>;

/// A set of sends and receives that advance together, so that none can block another.
///
/// The slices for one peer travel in the order in which they were added. Peers are participants'
/// indices, and the links to them must exist.
#[derive(Default)]
pub(super) struct PairwiseSends<'a> {
    sends: BTreeMap<usize, Vec<IoSlice<'a>>>,
    receives: BTreeMap<usize, Vec<IoSliceMut<'a>>>,
    copies: Vec<(&'a [u8], &'a mut [u8])>,
}

impl<'a> PairwiseSends<'a> {
    pub fn send(&mut self, peer: usize, parts: &'a [impl AsRef<[u8]>]) {
        parts.iter().for_each(|part| self.send_part(peer, part.as_ref()));
    }

    pub fn send_part(&mut self, peer: usize, part: &'a [u8]) {
        if !part.is_empty() {
            self.sends.entry(peer).or_default().push(IoSlice::new(part));
        }
    }

    pub fn receive(&mut self, peer: usize, parts: &'a mut [&mut [u8]]) {
        let parts = parts.iter_mut().filter(|part| !part.is_empty());
        self.receives.entry(peer).or_default().extend(parts.map(|part| IoSliceMut::new(part)));
    }

    /// Copies this participant's own data into its result meanwhile.
    pub fn copy(&mut self, from: &'a [u8], to: &'a mut [u8]) {
        self.copies.extend(from.chunks(COPY_BYTES).zip(to.chunks_mut(COPY_BYTES)));
    }

    pub async fn run(mut self, context: &mut Context<'_>) -> Result<()> {
        let ranks = &context.topology.ranks;
        let mut sends: Vec<_> =
            self.sends.iter_mut().map(|(peer, parts)| (ranks[*peer], &mut parts[..])).collect();
        let mut receives: Vec<_> =
            self.receives.iter_mut().map(|(peer, parts)| (ranks[*peer], &mut parts[..])).collect();
        let mut copies = self.copies.into_iter().peekable();
        drive(|| {
            let mut done = true;
            let mut moved = false;
            for (peer, parts) in sends.iter_mut().filter(|(_, parts)| !parts.is_empty()) {
                let count = context.mesh.write(*peer, parts)?;
                IoSlice::advance_slices(parts, count);
                done &= parts.is_empty();
                moved |= count > 0;
            }
            let mut copied = 0;
            while let Some((from, to)) = copies.next_if(|_| copied < COPY_BYTES) {
                kernels::copy(from, to);
                copied += from.len();
                moved = true;
            }
            done &= copies.peek().is_none();
            for (peer, parts) in receives.iter_mut().filter(|(_, parts)| !parts.is_empty()) {
                let count = context.mesh.read(*peer, parts)?;
                IoSliceMut::advance_slices(parts, count);
                done &= parts.is_empty();
                moved |= count > 0;
            }
            Ok(Step::new(done, moved))
        })
        .await
    }
}

/// Sends `outgoing[p]` to each participant `p`, and fills `incoming[p]` from it.
pub(crate) async fn alltoall(
    mut context: Context<'_>,
    outgoing: &[Vec<&[u8]>],
    incoming: &mut [Parts<'_>],
) -> Result<()> {
    // Both ends of a pair see the same sizes, so they agree on whether they need a link.
    let has_bytes = |peer: &usize| {
        outgoing[*peer].iter().any(|part| !part.is_empty())
            || incoming[*peer].iter().any(|part| !part.is_empty())
    };
    let peers: Vec<usize> = (0..context.len()).filter(has_bytes).collect();
    context.connect(peers.into_iter()).await?;
    let mut pairwise = PairwiseSends::default();
    for (peer, (outgoing, incoming)) in outgoing.iter().zip(incoming).enumerate() {
        if peer == context.topology.me {
            outgoing.iter().zip(incoming).for_each(|(from, to)| pairwise.copy(from, to));
        } else {
            pairwise.send(peer, outgoing);
            pairwise.receive(peer, incoming);
        }
    }
    pairwise.run(&mut context).await
}

/// Copies within this process. It yields after every few megabytes, so that the engine keeps answering
/// its peers.
pub(super) async fn copy(from: &[u8], to: &mut [u8]) {
    const STEP_BYTES: usize = 4 << 20;
    for (from, to) in from.chunks(STEP_BYTES).zip(to.chunks_mut(STEP_BYTES)) {
        kernels::copy(from, to);
        yield_now().await;
    }
}
