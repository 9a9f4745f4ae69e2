//! Allgather: from every participant to every other within a host, and along the rails between
//! hosts.
//!
//! The data of a host's `i`-th participant travels on rail `i % rails`, so it enters each other
//! host only once. The participant that receives it passes it to the others of its host in the next
//! step, while more data arrives from other hosts.
//!
//! Much data goes around a ring of the hosts. For little data, each host sends all that it has to
//! the host 1 ahead, then 2 ahead, then 4 ahead, and so on, which takes log2(hosts) steps.

use super::Context;
use super::alltoall::{PairwiseSends, Parts};
use crate::config::small_allreduce::FEW_HOPS_BYTES;
use crate::error::Result;

/// Fills `gathered[p]` with the data that participant `p` passes as `own`, for every `p`. An empty part
/// of `own` means that this participant's data is already in its place, as does a missing one.
pub(crate) async fn allgather(
    mut context: Context<'_>,
    own: &[&[u8]],
    gathered: &mut [Parts<'_>],
) -> Result<()> {
    let topology = context.topology;
    let context = &mut context;
    let hosts = topology.hosts.len();
    let local = topology.local();
    let my_rail = topology.local_index();
    let neighbours = local.clone().filter(|&peer| peer != topology.me);
    let bytes: usize = gathered.iter().flatten().map(|part| part.len()).sum();
    let is_small = bytes <= hosts * FEW_HOPS_BYTES;

    let mut pairwise = PairwiseSends::default();
    for (peer, parts) in local.clone().zip(&mut gathered[local.clone()]) {
        if peer != topology.me {
            pairwise.receive(peer, parts);
            continue;
        }
        for (index, part) in parts.iter_mut().enumerate() {
            let data = match own.get(index).filter(|own| !own.is_empty()) {
                Some(own) => {
                    pairwise.copy(own, part);
                    *own
                }
                None => &**part,
            };
            neighbours.clone().for_each(|neighbour| pairwise.send_part(neighbour, data));
        }
    }
    pairwise.run(context).await?;

    // From here on a host is known by how far it is behind this host on the ring. This host is 0.
    let mut rest = gathered;
    let split = topology.hosts.iter().map(|host| rest.split_off_mut(..host.len()));
    let mut behind: Vec<_> = split.collect::<Option<_>>().expect("each participant has an entry");
    behind.reverse();
    behind.rotate_right(topology.host + 1);

    // The data of the hosts `0..known` has reached this host. That of the hosts `unshared` came in
    // the last step, and only the participants that received it have it so far.
    let mut known = 1;
    let mut unshared = 1..1;
    while known < hosts || (!unshared.is_empty() && local.len() > 1) {
        let (distance, count) = if is_small { (known, known) } else { (1, 1) };
        let incoming = known..hosts.min(known + count);
        let outgoing = incoming.start - distance..incoming.end - distance;
        let [next, previous] = [distance, hosts - distance]
            .map(|ahead| topology.hosts[(topology.host + ahead) % hosts].start + my_rail);
        if my_rail < topology.rails && !incoming.is_empty() {
            context.connect([next, previous].into_iter()).await?;
        }
        let mut pairwise = PairwiseSends::default();
        let involved = outgoing.start.min(unshared.start)..incoming.end;
        for (host, of_host) in involved.clone().zip(&mut behind[involved]) {
            for (rail, parts) in (0..topology.rails).cycle().zip(of_host.iter_mut()) {
                if rail != my_rail {
                    if unshared.contains(&host) {
                        pairwise.receive(local.start + rail, parts);
                    }
                } else if incoming.contains(&host) {
                    pairwise.receive(previous, parts);
                } else {
                    let parts = &*parts;
                    let local_peers = neighbours.clone().filter(|_| unshared.contains(&host));
                    let remote_peer = outgoing.contains(&host).then_some(next);
                    local_peers.chain(remote_peer).for_each(|peer| pairwise.send(peer, parts));
                }
            }
        }
        pairwise.run(context).await?;
        known = incoming.end;
        unshared = incoming;
    }
    Ok(())
}
