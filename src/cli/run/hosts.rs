//! The supervisor's record of the hosts and their slots. It decides where ranks start, and what each
//! is told about its position. It starts nothing itself.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use proto::Rank;

use super::addresses::{self, HostNetwork};
use super::clock::Deadline;
use super::host_list::ListedHost;
use super::variables::Position;

/// At how many members a process that starts later asks to be admitted.
const SEEDS: usize = 8;

/// A host's index in [`Hosts::all`], which never changes.
pub type HostId = usize;

pub struct Host {
    pub name: String,
    pub is_local: bool,
    pub state: HostState,
    /// How many slots the list gives the host now. Any slots beyond these are to be given up.
    pub listed_slots: usize,
    pub slots: Vec<Slot>,
    /// No rank starts on the host before this moment.
    cools_until: Deadline,
    cooldowns: u32,
}

pub enum HostState {
    Down,
    Connecting,
    Ready(HostNetwork),
    /// The supervisor has closed the connection, and the agent is cleaning up.
    Closing,
}

/// The place of one rank. A rank that starts again in a slot has the same number as before.
#[derive(Clone, Default)]
pub struct Slot {
    pub rank: Option<Rank>,
    pub state: SlotState,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum SlotState {
    #[default]
    Free,
    Running,
    /// The slot is no longer listed, and its rank has been told to exit. It is killed at this time.
    Leaving(Deadline),
    /// The slot's rank has ended and is not replaced.
    Retired,
}

impl Slot {
    pub fn has_process(&self) -> bool {
        matches!(self.state, SlotState::Running | SlotState::Leaving(_))
    }
}

impl Host {
    pub fn network(&self) -> Option<&HostNetwork> {
        if let HostState::Ready(network) = &self.state { Some(network) } else { None }
    }

    /// The indices of the listed slots that wait for a rank, even if the host is cooling down.
    pub fn free_slots(&self) -> impl Iterator<Item = usize> {
        (0..self.listed_slots).filter(|&slot| self.slots[slot].state == SlotState::Free)
    }

    pub fn is_cooling_down(&self) -> bool {
        !self.cools_until.has_passed()
    }

    /// Starts a cool-down and returns its length, which doubles each time from the first of `range`
    /// up to the second. Failures during a cool-down probably have the same cause, and add nothing.
    pub fn cool_down(&mut self, range: &[Duration]) -> Option<Duration> {
        let &[least, most] = range else { return None };
        if self.is_cooling_down() {
            return None;
        }
        let time = least.saturating_mul(2_u32.saturating_pow(self.cooldowns)).min(most);
        self.cooldowns += 1;
        self.cools_until = Deadline::after(time);
        Some(time)
    }
}

#[derive(Default)]
pub struct Hosts {
    pub all: Vec<Host>,
    /// Several names may lead to this host, and they then share one entry.
    by_name: HashMap<String, HostId>,
    by_rank: Vec<(HostId, usize)>,
    /// How many ranks the job has started with, and where PyTorch's store listens.
    start: Option<(usize, SocketAddr)>,
}

impl Hosts {
    /// Makes `listed` the current list. A host that is listed without a number has `default_slots`.
    pub fn update(&mut self, listed: &[ListedHost], default_slots: usize, max_slots: usize) {
        let mut counts = HashMap::<HostId, usize>::new();
        for ListedHost { name, slots } in listed {
            *counts.entry(self.find_or_add(name)).or_default() += slots.unwrap_or(default_slots);
        }
        for (id, host) in self.all.iter_mut().enumerate() {
            host.listed_slots = counts.get(&id).map_or(0, |&count| count.min(max_slots));
            host.slots.resize(host.slots.len().max(host.listed_slots), Slot::default());
            // If such a slot is listed again, the machine has probably been repaired or replaced.
            for slot in
                host.slots[host.listed_slots..].iter_mut().filter(|slot| !slot.has_process())
            {
                slot.state = SlotState::Free;
            }
        }
    }

    fn find_or_add(&mut self, name: &str) -> HostId {
        *self.by_name.entry(name.to_lowercase()).or_insert_with(|| {
            let is_local = addresses::is_this_host(name);
            self.all.iter().position(|host| is_local && host.is_local).unwrap_or_else(|| {
                self.all.push(Host {
                    name: name.to_owned(),
                    is_local,
                    state: HostState::Down,
                    listed_slots: 0,
                    slots: Vec::new(),
                    cools_until: Deadline::after(Duration::ZERO),
                    cooldowns: 0,
                });
                self.all.len() - 1
            })
        })
    }

    pub fn has_started(&self) -> bool {
        self.start.is_some()
    }

    /// The host of a rank that has been placed, and the index of its slot.
    pub fn slot_of(&self, rank: Rank) -> Option<(HostId, usize)> {
        self.by_rank.get(rank).copied()
    }

    /// Each rank that has a process, with whether its slot is still listed.
    pub fn running(&self) -> impl Iterator<Item = (Rank, bool)> {
        self.all.iter().flat_map(|host| {
            let slots = host.slots.iter().enumerate().filter(|(_, slot)| slot.has_process());
            slots.filter_map(|(index, slot)| {
                Some((slot.rank?, index < host.listed_slots && slot.state == SlotState::Running))
            })
        })
    }

    /// The slots in which a rank could start now, in the order of the hosts.
    pub fn usable_slots(&self) -> impl Iterator<Item = (HostId, usize)> {
        let hosts = self.all.iter().enumerate();
        let usable = hosts.filter(|(_, host)| host.network().is_some() && !host.is_cooling_down());
        usable.flat_map(|(id, host)| host.free_slots().map(move |slot| (id, slot)))
    }

    /// Marks these slots as running, and returns their ranks. The first call starts the job.
    pub fn occupy(&mut self, slots: &[(HostId, usize)]) -> Vec<Rank> {
        if self.start.is_none()
            && let Some(&(first, _)) = slots.first()
        {
            let ip = self
                .addresses_of(first, 0)
                .first()
                .map_or(Ipv4Addr::LOCALHOST.into(), SocketAddr::ip);
            let port = self.all[first].network().expect("the host is ready").master_port;
            self.start = Some((slots.len(), (ip, port).into()));
        }
        let mut occupy = |&(id, index): &(HostId, usize)| {
            let slot = &mut self.all[id].slots[index];
            slot.state = SlotState::Running;
            *slot.rank.get_or_insert_with(|| {
                self.by_rank.push((id, index));
                self.by_rank.len() - 1
            })
        };
        slots.iter().map(&mut occupy).collect()
    }

    /// Returns the position of each of `ranks`, which have just been placed. `members` are the ranks
    /// of an elastic job that can admit a process, or `None` if the job is not elastic.
    pub fn positions(&self, ranks: &[Rank], members: Option<&[Rank]>) -> Vec<Position<'_>> {
        let Some((size, master)) = self.start.filter(|_| !ranks.is_empty()) else {
            return Vec::new();
        };
        let addresses_of =
            |rank: Rank| self.addresses_of(self.by_rank[rank].0, self.by_rank[rank].1);
        let seed_of = |rank: &Rank| addresses_of(*rank).first().copied();
        let shared: Vec<_> = match members {
            None => addresses_of(0),
            Some([]) => seed_of(&0).into_iter().collect(),
            Some(members) => {
                // Members of all ages are taken, because the hosts of one age often leave together.
                let step = members.len().div_ceil(SEEDS);
                members.iter().step_by(step).filter_map(seed_of).collect()
            }
        };
        // For each local rank, the hosts that have one.
        let mut rails =
            vec![Vec::new(); self.all.iter().map(|it| it.slots.len()).max().unwrap_or(0)];
        self.by_rank.iter().for_each(|&(id, index)| rails[index].push(id));
        let position = |&rank: &Rank| {
            let (id, index) = self.by_rank[rank];
            let host = &self.all[id];
            let rail = &rails[index];
            let mut coordinator = shared.clone();
            if members.is_some()
                && let Some(own) = seed_of(&rank)
            {
                // A process listens at the first free seed address of its host, but only rank 0 at
                // the very first. This order makes each process listen at the port of its own slot.
                coordinator.retain(|seed| *seed != own);
                let place = if rank == 0 || coordinator.is_empty() { 0 } else { 1 };
                coordinator.insert(place, own);
            }
            Position {
                host: &host.name,
                global: (rank, size),
                local: (index, host.slots.iter().filter(|slot| slot.rank.is_some()).count()),
                cross: (rail.iter().position(|&other| other == id).unwrap_or(0), rail.len()),
                master: (master.ip(), master.port()),
                coordinator,
            }
        };
        ranks.iter().map(position).collect()
    }

    /// The addresses of a slot's port, the likeliest first. There are none in a job on one host.
    fn addresses_of(&self, id: HostId, slot: usize) -> Vec<SocketAddr> {
        let Some(network) = self.all[id].network() else { return Vec::new() };
        let Some(&port) = network.ports.get(slot) else { return Vec::new() };
        let others = self.all.iter().enumerate().filter(|(other, _)| *other != id);
        let others: Vec<_> = others.filter_map(|(_, host)| host.network()).collect();
        network.ranked_addresses(&others).into_iter().map(|ip| (ip, port).into()).collect()
    }
}
