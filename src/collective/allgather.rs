//! Allgather: everyone to everyone within a host, and along the rails between hosts.
//!
//! The block of a host's `i`-th participant travels on rail `i % rails`, so it enters each other
//! host once. There it is handed round while the next round's blocks are on their way. Much data
//! goes round a ring. Little data goes 1, 2, 4, ... hosts ahead, each time with all that is known.

use super::Team;
use super::exchange::{Block, Exchange, copy};
use crate::error::Result;

/// Up to this many bytes from each host, on average, few hops matter most.
pub(super) const FEW_HOPS_BYTES: usize = 32 << 10;

/// Fills `blocks[p]` with what each participant `p` has as `own`.
pub(crate) async fn allgather(
    mut team: Team<'_>,
    own: &[&[u8]],
    blocks: &mut [Block<'_>],
) -> Result<()> {
    copy(own, &mut blocks[team.lineup.me]).await?;
    fill(&mut team, blocks).await
}

/// Fills the other participants' blocks. This one's is in place.
pub(super) async fn fill(team: &mut Team<'_>, blocks: &mut [Block<'_>]) -> Result<()> {
    let lineup = team.lineup;
    let (hosts, local, place) = (lineup.hosts.len(), lineup.local(), lineup.place());
    let neighbours = local.clone().filter(|&peer| peer != lineup.me);
    let bytes: usize = blocks.iter().flatten().map(|part| part.len()).sum();
    let is_small = bytes <= hosts * FEW_HOPS_BYTES;

    if local.len() > 1 {
        let mut exchange = Exchange::default();
        for (peer, block) in local.clone().zip(&mut blocks[local.clone()]) {
            if peer == lineup.me {
                let block = &*block;
                neighbours.clone().for_each(|neighbour| exchange.send(neighbour, block));
            } else {
                exchange.receive(peer, block);
            }
        }
        exchange.run(team).await?;
    }

    // From here on a host is known by how far it is behind this one.
    let mut rest = blocks;
    let split = lineup.hosts.iter().map(|host| rest.split_off_mut(..host.len()));
    let mut behind: Vec<_> = split.collect::<Option<_>>().expect("each participant has a block");
    behind.reverse();
    behind.rotate_right(lineup.host + 1);

    let (mut known, mut unshared) = (1, 1..1);
    while known < hosts || (!unshared.is_empty() && local.len() > 1) {
        let (distance, count) = if is_small { (known, known) } else { (1, 1) };
        let incoming = known..hosts.min(known + count);
        let outgoing = incoming.start - distance..incoming.end - distance;
        let [next, previous] = [distance, hosts - distance]
            .map(|ahead| lineup.hosts[(lineup.host + ahead) % hosts].start + place);
        if place < lineup.rails && !incoming.is_empty() {
            team.connect([next, previous]).await?;
        }
        let mut exchange = Exchange::default();
        for (host, blocks) in behind
            .iter_mut()
            .enumerate()
            .take(incoming.end)
            .skip(outgoing.start.min(unshared.start))
        {
            for (rail, block) in (0..lineup.rails).cycle().zip(blocks.iter_mut()) {
                if rail != place {
                    if unshared.contains(&host) {
                        exchange.receive(local.start + rail, block);
                    }
                } else if incoming.contains(&host) {
                    exchange.receive(previous, block);
                } else {
                    let block = &*block;
                    let near = neighbours.clone().filter(|_| unshared.contains(&host));
                    let far = outgoing.contains(&host).then_some(next);
                    near.chain(far).for_each(|peer| exchange.send(peer, block));
                }
            }
        }
        exchange.run(team).await?;
        (known, unshared) = (incoming.end, incoming);
    }
    Ok(())
}
