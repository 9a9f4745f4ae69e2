//! What each member tells the others at start-up, and what all of them conclude from it: whether
//! their settings agree, which transports they use, and the job's layout.
//!
//! Every member holds the same list and does the same computation, so all reach the same result.
//! Messages here call a member "rank", because the ranks have not been numbered yet.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proto::{Layout, Member, MemberId, RankSet, limits};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::shared_memory::{self, Token};
use crate::config::{Settings, Transport};
use crate::error::{Result, error};
use crate::sys;
use crate::telemetry::warn;

#[derive(Serialize, Deserialize)]
pub(super) struct MemberInfo {
    hostname: String,
    pid: u32,
    /// How many ranks the member serves.
    #[serde(deserialize_with = "count_of_ranks")]
    pub ranks: usize,
    /// The processors on which the member may run.
    cpus: Vec<u16>,
    pub token: Token,
    /// Why the member cannot share memory, if it cannot.
    no_shared_memory: Option<String>,
    /// Why MPI cannot carry the member's data, if it cannot.
    no_mpi: Option<String>,
    /// The variable and the value of each setting on which all members must agree.
    settings: Vec<(String, String)>,
    /// The stall warning time and the stall timeout.
    pub stall_times: [Duration; 2],
}

fn count_of_ranks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let count = usize::deserialize(deserializer)?;
    let is_possible = (1..=limits::LOCAL_RANKS).contains(&count);
    is_possible.then_some(count).ok_or_else(|| de::Error::custom("no member has so many ranks"))
}

impl MemberInfo {
    pub fn new(ranks: usize, token: Token, no_mpi: Option<String>, settings: &Settings) -> Self {
        let hostname = sys::hostname();
        let pid = std::process::id();
        let cpus = sys::cpus::allowed();
        let no_shared_memory = shared_memory::check_available().err().map(|why| why.to_string());
        let stall_times = [settings.stall_warning, settings.stall_timeout];
        let settings = settings.shared();
        Self { hostname, pid, ranks, cpus, token, no_shared_memory, no_mpi, settings, stall_times }
    }
}

/// Fails if a setting that must be the same everywhere is not, and names the ranks on both sides.
pub(super) fn check_settings(all: &[MemberInfo]) -> Result<()> {
    for (index, (variable, ours)) in all[0].settings.iter().enumerate() {
        let value = |rank: usize| all[rank].settings.get(index).map_or("unset", |(_, value)| value);
        if let Some(theirs) = (0..all.len()).map(value).find(|value| value != ours) {
            let [with_ours, with_theirs]: [RankSet; 2] = [ours, theirs]
                .map(|wanted| (0..all.len()).filter(|&rank| value(rank) == wanted).collect());
            return Err(error!(
                Config,
                "{variable} must be the same on all ranks, but it is {ours} on {with_ours} and \
                 {theirs} on {with_theirs}"
            ));
        }
    }
    Ok(())
}

/// Chooses the transport between members that share no memory. It is MPI only if all can use MPI.
pub(super) fn network_transport(all: &[MemberInfo], wanted: Transport) -> Result<Transport> {
    let unable = (0..all.len()).find_map(|rank| Some((rank, all[rank].no_mpi.as_ref()?)));
    match (wanted, unable) {
        (Transport::Mpi, Some((rank, why))) => {
            Err(error!(Config, "RINGFUSE_TRANSPORT is mpi, but rank {rank} cannot use it: {why}"))
        }
        (Transport::Auto | Transport::Mpi, None) => Ok(Transport::Mpi),
        _ => Ok(Transport::Tcp),
    }
}

/// Returns the members that will share memory with the other members of their host. If some cannot,
/// member 0 prints one warning for the whole job.
pub(super) fn sharing(all: &[MemberInfo], wanted: Transport, me: MemberId) -> Result<RankSet> {
    if matches!(wanted, Transport::Tcp | Transport::Mpi) {
        return Ok(RankSet::default());
    }
    let unable: RankSet = (0..all.len()).filter(|&id| all[id].no_shared_memory.is_some()).collect();
    let why = all.iter().find_map(|member| member.no_shared_memory.as_ref());
    if let Some(why) = why
        && all.len() > 1
    {
        let problem = format!("{unable} cannot share memory");
        if wanted == Transport::Shm {
            return Err(error!(Config, "RINGFUSE_TRANSPORT is shm, but {problem}: {why}"));
        } else if me == 0 {
            warn(&format!("{problem} and will use the network, which is slower: {why}"));
        }
    }
    Ok(RankSet::range(0..all.len()).difference(&unable))
}

/// Numbers the ranks in the order of their members, and chooses the leaders. `hosts` gives, for
/// each member, the lowest member on its host. A member that shares no memory is its own leader.
pub(super) fn layout(all: &[MemberInfo], hosts: &[MemberId], sharing: &RankSet) -> Layout {
    let mut leaders = BTreeMap::new();
    let mut ranks = 0..0;
    let members = all.iter().zip(hosts).enumerate().map(|(id, (info, &host))| {
        let leader = if sharing.contains(id) { *leaders.entry(host).or_insert(id) } else { id };
        let hostname = info.hostname.clone();
        let pid = info.pid;
        ranks = ranks.end..ranks.end + info.ranks;
        Member { ranks: ranks.clone(), host, leader, hostname, pid }
    });
    Layout::new(members.collect())
}

/// Divides the processors of this machine by the members on it.
///
/// A launcher may pin each member to a core of its own, so this counts the processors that any of
/// them may use. It recognises the machine by its host name. That can be wrong, but a mistake here
/// costs only speed.
pub(super) fn cores_per_rank(all: &[MemberInfo], me: MemberId) -> usize {
    let here = all.iter().filter(|member| member.hostname == all[me].hostname);
    here.clone().flat_map(|member| &member.cpus).collect::<BTreeSet<_>>().len() / here.count()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::config::Config;

    #[test]
    fn any_members_and_hosts_that_decode_give_an_error_or_a_layout() {
        let (settings, _) = Settings::of_process(&Config::new()).unwrap();
        let info = |ranks| MemberInfo::new(ranks, Token([7; _]), None, &settings);
        let mut honest = ([info(1), info(2), info(1)], [0, 0, 2]);
        // Damage to the long texts would show little.
        honest.0.iter_mut().for_each(|member| member.settings.truncate(1));
        for seed in damage::seeds(3000) {
            let (all, hosts) = damage::value(&honest, &mut Rng::with_seed(seed));
            let _ = (check_settings(&all), network_transport(&all, Transport::Auto));
            cores_per_rank(&all, 1);
            let Ok(sharing) = sharing(&all, Transport::Auto, 1) else { continue };
            let layout = layout(&all, &hosts, &sharing);
            assert!((0..3).all(|member| !layout.members()[member].ranks.is_empty()), "seed {seed}");
            assert_eq!(layout.subtree(0), RankSet::range(0..layout.size()), "seed {seed}");
        }
    }
}
