//! Sending to some participants while receiving from others, straight from and into tensors.

use std::collections::BTreeMap;
use std::io::{IoSlice, IoSliceMut};

use super::Team;
use crate::error::Result;
use crate::transport::{Step, drive};

/// What one participant sends or receives: a slice of each tensor, in order.
pub(crate) type Block<'a> = Vec<&'a mut [u8]>;

/// All transfers advance together, so none can block another. What is added for one peer travels
/// in that order, and its link must exist.
#[derive(Default)]
pub(super) struct Exchange<'a> {
    sends: BTreeMap<usize, Vec<IoSlice<'a>>>,
    receives: BTreeMap<usize, Vec<IoSliceMut<'a>>>,
}

impl<'a> Exchange<'a> {
    pub fn send(&mut self, peer: usize, parts: &'a [impl AsRef<[u8]>]) {
        let parts = parts.iter().map(AsRef::as_ref).filter(|part| !part.is_empty());
        self.sends.entry(peer).or_default().extend(parts.map(IoSlice::new));
    }

    pub fn receive(&mut self, peer: usize, parts: &'a mut [&mut [u8]]) {
        let parts = parts.iter_mut().filter(|part| !part.is_empty());
        self.receives.entry(peer).or_default().extend(parts.map(|part| IoSliceMut::new(part)));
    }

    pub async fn run(mut self, team: &mut Team<'_>) -> Result<()> {
        let ranks = &team.lineup.ranks;
        let mut sends: Vec<_> =
            self.sends.iter_mut().map(|(peer, parts)| (ranks[*peer], &mut parts[..])).collect();
        let mut receives: Vec<_> =
            self.receives.iter_mut().map(|(peer, parts)| (ranks[*peer], &mut parts[..])).collect();
        drive(|| {
            let (mut done, mut moved) = (true, false);
            for (peer, parts) in sends.iter_mut().filter(|(_, parts)| !parts.is_empty()) {
                let count = team.mesh.write(*peer, parts)?;
                IoSlice::advance_slices(parts, count);
                done &= parts.is_empty();
                moved |= count > 0;
            }
            for (peer, parts) in receives.iter_mut().filter(|(_, parts)| !parts.is_empty()) {
                let count = team.mesh.read(*peer, parts)?;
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
    mut team: Team<'_>,
    outgoing: &[Vec<&[u8]>],
    incoming: &mut [Block<'_>],
) -> Result<()> {
    // Both ends of a pair see the same sizes, so they agree on whether they need a link.
    let has_bytes = |peer: &usize| {
        outgoing[*peer].iter().any(|part| !part.is_empty())
            || incoming[*peer].iter().any(|part| !part.is_empty())
    };
    let peers: Vec<usize> = (0..team.len()).filter(has_bytes).collect();
    team.connect(peers).await?;
    let mut exchange = Exchange::default();
    for (peer, (outgoing, incoming)) in outgoing.iter().zip(incoming).enumerate() {
        if peer == team.lineup.me {
            copy(outgoing, incoming).await?;
        } else {
            exchange.send(peer, outgoing);
            exchange.receive(peer, incoming);
        }
    }
    exchange.run(&mut team).await
}

/// Copies a rank's own part of a result, in steps short enough to keep the engine responsive.
pub(super) async fn copy(from: &[&[u8]], to: &mut [&mut [u8]]) -> Result<()> {
    const STEP_BYTES: usize = 4 << 20;
    let mut parts = from
        .iter()
        .zip(to)
        .flat_map(|(from, to)| from.chunks(STEP_BYTES).zip(to.chunks_mut(STEP_BYTES)));
    drive(|| {
        let mut copied = 0;
        while copied < STEP_BYTES {
            let Some((from, to)) = parts.next() else { return Ok(Step::Done) };
            to.copy_from_slice(from);
            copied += from.len();
        }
        Ok(Step::Moved)
    })
    .await
}
