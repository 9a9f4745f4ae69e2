//! A checkpoint that lies in the memory of the ranks, and survives the loss of any one host.
//!
//! Each rank keeps the replicated tensors, its own tensors, and *copies* of the own tensors of some other
//! ranks. A later generation finds out who still has what, and divides the tensors among its ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use proto::RankSet;
use serde::{Deserialize, Serialize};

use super::bundle::{self, Bundles};
use super::save::{Entry, check_names};
use super::{Checkpoint, Placement, StoredCheckpoint, allgather_results};
use crate::error::error;
use crate::{Communicator, Result};

/// What one rank keeps of a commit. Ranks are numbered as in the generation that made the snapshot.
pub(super) struct Snapshot {
    rank: usize,
    /// The ranks that have tensors of their own.
    owners: Vec<usize>,
    common: Arc<Vec<u8>>,
    own: Arc<Vec<u8>>,
    /// The own bundles of other ranks, by those ranks.
    copies: BTreeMap<usize, Vec<u8>>,
}

/// What a rank tells the others about its snapshot.
#[derive(Serialize, Deserialize)]
struct Inventory {
    rank: usize,
    owners: Vec<usize>,
    copies: Vec<usize>,
}

/// What has become of a snapshot in a later generation.
pub(super) enum Recovery {
    /// All tensors are there. The set has the lost ranks whose tensors came from copies.
    Complete(Snapshot, RankSet),
    /// The tensors of these ranks are gone.
    Incomplete(RankSet),
}

impl Snapshot {
    /// Copies the tensors of `checkpoint`. All ranks must call this.
    pub fn take(comm: &Communicator, checkpoint: &Checkpoint<'_>) -> Result<Self> {
        checkpoint.check(comm)?;
        let names = allgather_results(comm, unique_names(comm, &checkpoint.entries))?;
        let mut writers = BTreeMap::new();
        for (rank, names) in names.iter().enumerate() {
            check_names(&mut writers, rank, names).map_err(|why| error!(Checkpoint, "{why}"))?;
        }
        Self::share_copies(comm, Bundles::of(&checkpoint.entries)?)
    }

    /// Divides a snapshot of an earlier generation among the ranks of `comm`, and makes new copies. All
    /// ranks must call this. `earlier` is `None` on a newcomer.
    pub fn recover(comm: &Communicator, earlier: Option<&Self>) -> Result<Recovery> {
        let inventory = earlier.map(|Self { rank, owners, copies, .. }| Inventory {
            rank: *rank,
            owners: owners.clone(),
            copies: copies.keys().copied().collect(),
        });
        let all = allgather_results(comm, Ok(inventory))?;
        let survivors: Vec<_> = (0..comm.size()).filter(|&rank| all[rank].is_some()).collect();
        let Some(Inventory { owners, .. }) = all.iter().flatten().next() else {
            return Ok(Recovery::Incomplete(std::iter::empty().collect()));
        };
        let is_lost = |owner: &usize| !all.iter().flatten().any(|it| it.rank == *owner);
        let has_copy = |owner: &usize| all.iter().flatten().any(|it| it.copies.contains(owner));
        let lost: Vec<_> = owners.iter().copied().filter(is_lost).collect();
        if !lost.iter().all(has_copy) {
            return Ok(Recovery::Incomplete(lost.into_iter().filter(|it| !has_copy(it)).collect()));
        }

        let mut targets: Vec<_> = (0..comm.size()).map(|_| Bundles::default()).collect();
        if let Some(Self { common, own, copies, .. }) = earlier {
            for (rank, target) in targets.iter_mut().enumerate() {
                let giver =
                    if all[rank].is_some() { rank } else { survivors[rank % survivors.len()] };
                if giver == comm.rank() {
                    target.common.extend_from_slice(common);
                }
            }
            bundle::divide(own, &mut targets);
            for copy in lost.iter().filter_map(|owner| copies.get(owner)) {
                bundle::divide(copy, &mut targets);
            }
        }
        let (common, own) = targets.into_iter().map(|it| (it.common, it.own)).unzip();
        let bundles =
            Bundles { common: send_to_each(comm, common)?, own: send_to_each(comm, own)? };
        Ok(Recovery::Complete(Self::share_copies(comm, bundles)?, lost.into_iter().collect()))
    }

    /// Returns the tensors that this rank has, for loading.
    pub fn stored(&self) -> StoredCheckpoint {
        StoredCheckpoint::in_memory(bundle::tensors([&self.common, &self.own]))
    }

    /// Sends this rank's own bundle to the rank that keeps its copy, and takes in those of others.
    fn share_copies(comm: &Communicator, Bundles { common, own }: Bundles) -> Result<Self> {
        let (rank, mut splits) = (comm.rank(), vec![0; comm.size()]);
        let sizes = comm.allgather("ringfuse.sizes of a commit", &[own.len()])?.into_inner();
        let owners = (0..comm.size()).filter(|&rank| sizes[rank] > 0).collect();
        let mut copies = BTreeMap::new();
        let hosts: Vec<_> = (0..comm.size()).filter_map(|rank| comm.host_of(rank)).collect();
        if let Some(keeper) = keeper(&hosts, rank) {
            splits[keeper] = own.len();
            let received = comm.alltoall("ringfuse.copies of a commit", &own, Some(&splits))?;
            let (counts, mut rest) = (received.counts().to_vec(), received.into_inner());
            for (owner, &count) in counts.iter().enumerate().rev().filter(|&(_, &count)| count > 0)
            {
                let start = rest.len() - count;
                copies.insert(
                    owner,
                    if start == 0 { std::mem::take(&mut rest) } else { rest.split_off(start) },
                );
            }
        }
        copies.values().try_for_each(|copy| bundle::check(copy))?;
        Ok(Self { rank, owners, common: common.into(), own: own.into(), copies })
    }
}

/// Returns the names that this rank has chosen for parts. It fails for a share or an owned tensor that
/// belongs on another rank, because a recovery would not bring that tensor back to its model.
fn unique_names(comm: &Communicator, entries: &[Entry<'_>]) -> Result<Vec<String>, String> {
    if let Some(Entry { name, .. }) = entries.iter().find(|it| !it.placement.belongs_on(comm)) {
        return Err(format!(
            "{name:?} is of a model or a table that was not made on the attempt's communicator"
        ));
    }
    let unique = entries.iter().filter(|entry| entry.placement == Placement::Unique);
    Ok(unique.map(|entry| entry.name.clone()).collect())
}

/// Sends each rank its bundle, and returns the bundles that have arrived as one.
fn send_to_each(comm: &Communicator, bundles: Vec<Vec<u8>>) -> Result<Vec<u8>> {
    let splits: Vec<_> = bundles.iter().map(Vec::len).collect();
    let mut all = Vec::with_capacity(splits.iter().sum());
    bundles.into_iter().for_each(|bundle| all.extend(bundle));
    let received = comm.alltoall("ringfuse.tensors of a commit", &all, Some(&splits))?.into_inner();
    bundle::check(&received).map(|()| received)
}

/// Returns the rank that keeps the copy for `rank`, given the host of each rank. That is a rank on
/// another host if there is one, and otherwise the next rank. If all hosts have equally many ranks,
/// each rank keeps one copy.
fn keeper(hosts: &[usize], rank: usize) -> Option<usize> {
    let mut others: Vec<_> =
        (0..hosts.len()).filter(|&other| hosts[other] != hosts[rank]).collect();
    if others.is_empty() {
        return (hosts.len() > 1).then(|| (rank + 1) % hosts.len());
    }
    // The hosts form a ring, and the ranks of the next host come first.
    others.sort_by_key(|&other| hosts[other].wrapping_sub(hosts[rank]));
    let local_rank = hosts[..rank].iter().filter(|&&host| host == hosts[rank]).count();
    Some(others[local_rank % others.len()])
}

#[cfg(test)]
mod tests {
    use super::keeper;

    #[test]
    fn a_copy_lies_on_another_host_and_equal_hosts_share_the_load() {
        let keepers = |hosts: &[usize]| {
            Vec::from_iter((0..hosts.len()).filter_map(|rank| keeper(hosts, rank)))
        };
        assert!(keepers(&[0]).is_empty());
        assert_eq!(keepers(&[0, 0, 0]), [1, 2, 0]);
        assert_eq!(keepers(&[0, 0, 1, 1, 2, 2]), [2, 3, 4, 5, 0, 1]);
        assert_eq!(keepers(&[0, 1, 0, 1]), [1, 0, 3, 2]);
        assert_eq!(keepers(&[0, 0, 0, 1]), [3, 3, 3, 0]);
    }
}
