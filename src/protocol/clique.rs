//! Which ranks share an NCCL communicator, on which devices, and when its batches are done.
//!
//! The coordinator forms and dissolves cliques at places in the global order, so that all members
//! do so together and between the same two batches.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::fusion::Fusion;
use super::{Decision, Rank, RankSet, SetId};

/// Each takes device memory. Beyond this many for one process set, the least recently used goes.
const PER_SET: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct CliqueId(u64);

/// Ranks of one process set, each on one of its devices.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Clique {
    pub id: CliqueId,
    pub ranks: RankSet,
}

/// What the coordinator tells a clique's members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Directive {
    /// With each rank's device.
    Form(Vec<u16>),
    Dissolve,
    /// NCCL's unique id. This and `Confirm` have no place in the global order: members wait for
    /// them, so they overtake whatever is held back.
    Invite(Vec<u8>),
    /// The oldest batch that was not yet confirmed has ended well on all ranks.
    Confirm,
}

/// What a member tells the coordinator about a clique.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Bulletin {
    Invitation(Vec<u8>),
    /// The clique's n-th batch has ended on these ranks, which had not aborted.
    Landed {
        batch: u64,
        ranks: RankSet,
    },
}

struct Formed {
    clique: Clique,
    devices: Vec<u16>,
}

#[derive(Default)]
pub(super) struct Cliques {
    /// Each set's cliques, the most recently used last.
    of_set: HashMap<SetId, Vec<Formed>>,
    formed: u64,
    /// The ranks on which a batch has yet to land.
    airborne: HashMap<(CliqueId, u64), RankSet>,
}

impl Cliques {
    /// A clique that has the contributors on these devices. It may also have ranks that have joined,
    /// which is far cheaper than forming one whenever a rank joins. A new one has no such ranks, so
    /// a rank that has never used a device needs none.
    pub fn choose(
        &mut self,
        set: SetId,
        contributors: &RankSet,
        devices: Vec<u16>,
        decisions: &mut Fusion,
    ) -> Clique {
        let known = self.of_set.entry(set).or_default();
        let fits = |Formed { clique: Clique { ranks, .. }, devices: theirs }: &Formed| {
            let mut wanted = contributors.iter().zip(&devices);
            wanted.all(|(rank, &device)| {
                ranks.contains(rank) && theirs[ranks.position(rank)] == device
            })
        };
        let smallest = (0..known.len())
            .filter(|&index| fits(&known[index]))
            .min_by_key(|&index| known[index].devices.len());
        let formed = smallest.map(|index| known.remove(index)).unwrap_or_else(|| {
            if known.len() == PER_SET {
                decisions.push(Decision::Clique(known.remove(0).clique, Directive::Dissolve));
            }
            self.formed += 1;
            let clique = Clique { id: CliqueId(self.formed), ranks: contributors.clone() };
            decisions.push(Decision::Clique(clique.clone(), Directive::Form(devices.clone())));
            Formed { clique, devices }
        });
        known.push_mut(formed).clique.clone()
    }

    /// Dissolves the set's cliques that have a rank of `left` which `is_done`.
    pub fn release(
        &mut self,
        set: SetId,
        left: &RankSet,
        is_done: impl Fn(Rank) -> bool,
        decisions: &mut Fusion,
    ) {
        let Some(known) = self.of_set.get_mut(&set) else { return };
        let is_spent =
            |formed: &mut Formed| formed.clique.ranks.intersection(left).iter().any(&is_done);
        for Formed { clique, .. } in known.extract_if(.., is_spent) {
            decisions.push(Decision::Clique(clique, Directive::Dissolve));
        }
        if known.is_empty() {
            self.of_set.remove(&set);
        }
    }

    /// What to tell the clique at once, if anything.
    ///
    /// A kernel that is aborted stops waiting but goes on sending, so a peer's kernel can end
    /// without an error on garbage. Hence a batch is done only when it has landed everywhere.
    pub fn hear(&mut self, clique: &Clique, bulletin: Bulletin) -> Option<Directive> {
        match bulletin {
            Bulletin::Invitation(id) => Some(Directive::Invite(id)),
            Bulletin::Landed { batch, ranks } => {
                let key = (clique.id, batch);
                let airborne = self.airborne.remove(&key);
                let airborne = airborne.as_ref().unwrap_or(&clique.ranks).difference(&ranks);
                if airborne.is_empty() {
                    return Some(Directive::Confirm);
                }
                self.airborne.insert(key, airborne);
                None
            }
        }
    }
}
