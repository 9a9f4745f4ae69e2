//! Allgather: everyone to everyone within a host, and round the ring between hosts.

use super::Team;
use super::exchange::{Block, Exchange, copy};
use crate::error::Result;

/// Fills `blocks[p]` with what each participant `p` has as `own`.
pub(crate) async fn allgather(
    mut team: Team<'_>,
    own: &[&[u8]],
    blocks: &mut [Block<'_>],
) -> Result<()> {
    copy(own, &mut blocks[team.me]).await?;
    if team.on_one_host {
        let mut exchange = Exchange::default();
        for (peer, block) in blocks.iter_mut().enumerate().filter(|(peer, _)| *peer != team.me) {
            exchange.send(peer, own);
            exchange.receive(peer, block);
        }
        return exchange.run(&mut team).await;
    }
    let (next, previous) = (team.after(1), team.before(1));
    team.connect([next, previous]).await?;
    for hop in 0..team.len() - 1 {
        let [outgoing, incoming] = blocks
            .get_disjoint_mut([team.before(hop), team.before(hop + 1)])
            .expect("a ring has two participants");
        let mut exchange = Exchange::default();
        exchange.send(next, outgoing);
        exchange.receive(previous, incoming);
        exchange.run(&mut team).await?;
    }
    Ok(())
}
