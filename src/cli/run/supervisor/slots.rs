//! An attempt's work on the hosts' slots: it follows the list of hosts, starts ranks in the free slots,
//! and ends the ranks of slots that are no longer listed.

use std::time::Duration;

use proto::limits;
use rustix::process::Signal;

use super::Attempt;
use crate::cli::run::clock::Deadline;
use crate::cli::run::discovery::DiscoveryScript;
use crate::cli::run::host_list::ListedHost;
use crate::cli::run::hosts::{HostState, SlotState};
use crate::cli::run::messages::Command;
use crate::cli::run::sink::say;

impl Attempt<'_> {
    pub(super) fn update_hosts(&mut self, listed: &[ListedHost]) {
        let is_elastic = self.arguments.is_elastic();
        let most = if is_elastic { limits::ELASTIC_LOCAL_RANKS } else { usize::MAX };
        self.hosts.update(listed, self.arguments.slots_per_host.map_or(1, usize::from), most);
    }

    /// If the script fails after its first run, the job keeps the hosts that it has.
    pub(super) fn follow_discovery(&mut self) {
        let Some(outcome) = self.discovery.as_mut().and_then(DiscoveryScript::poll) else { return };
        let previous = self.discovery_error.replace(outcome.as_ref().err().cloned());
        match (outcome, previous) {
            (Ok(listed), _) => self.update_hosts(&listed),
            (Err(why), None) => self.fail(&why, 1, Signal::TERM),
            (Err(why), Some(before)) if before.as_ref() == Some(&why) => {}
            (Err(why), Some(_)) => say(&format!("{why}. The list of hosts stays as it is")),
        }
    }

    pub(super) fn connect(&mut self) {
        for (id, host) in self.hosts.all.iter_mut().enumerate() {
            let is_wanted = host.free_slots().next().is_some() && !host.is_cooling_down();
            if is_wanted && matches!(host.state, HostState::Down) {
                host.state = HostState::Connecting;
                self.links.open(id, host);
            }
        }
        self.links.start_logins();
    }

    /// Starts the job once it has enough slots. After that, fills the slots that become free.
    pub(super) fn start_ranks(&mut self) {
        let staying = self.hosts.running().filter(|(_, is_listed)| *is_listed).count();
        let mut slots: Vec<_> = self.hosts.usable_slots().collect();
        if self.hosts.has_started() && !self.policy.has_begun() {
            // There is no job yet that could admit a newcomer, so only founders start again.
            slots.retain(|&(id, index)| self.hosts.all[id].slots[index].rank.is_some());
        }
        // A rank that has failed comes back before a slot is used for the first time.
        slots.sort_by_key(|&(id, index)| self.hosts.all[id].slots[index].rank.is_none());
        slots.truncate(self.ranks.end().saturating_sub(staying));
        if !self.hosts.has_started() && !self.may_start(slots.len()) {
            return;
        }
        let ranks = self.hosts.occupy(&slots);
        let members = self.arguments.is_elastic().then(|| self.policy.members());
        for (position, (id, _)) in
            self.hosts.positions(&ranks, members.as_deref()).iter().zip(slots)
        {
            let rank = position.global.0;
            let variables =
                [position.variables(&self.plan.variables), self.variables.clone()].concat();
            // An elastic job may still grow into the host's other slots.
            let local_ranks = self.hosts.all[id].listed_slots.min(*self.ranks.end());
            if self.arguments.verbose {
                say(&format!("rank {rank} starts on {}", position.host));
            }
            self.policy.on_start(rank);
            self.links.send(id, Command::Start { rank, variables, local_ranks });
        }
    }

    /// Whether the job should start with this many slots. Fails the job if it never can.
    fn may_start(&mut self, slots: usize) -> bool {
        let (least, most) = (*self.ranks.start(), *self.ranks.end());
        let is_connecting =
            self.hosts.all.iter().any(|it| matches!(it.state, HostState::Connecting));
        let may_get_more =
            self.discovery.is_some() || self.hosts.all.iter().any(|it| it.is_cooling_down());
        let is_late = self.arguments.is_elastic() && self.slot_deadline.has_passed();
        if slots >= least {
            return slots == most || !is_connecting || is_late;
        } else if is_late {
            let why = format!(
                "the job needs {least} slots to start, and has found {slots} within --elastic-timeout"
            );
            self.fail(&why, 1, Signal::TERM);
        } else if !is_connecting && !may_get_more {
            self.fail(
                &format!("the job needs {least} slots to start, and has {slots}"),
                1,
                Signal::TERM,
            );
        }
        false
    }

    /// Ends an elastic job that stays below its minimum. Its last ranks cannot do that if they hang.
    pub(super) fn check_shortage(&mut self) {
        let least = self.arguments.min_ranks.map_or(*self.ranks.start(), usize::from);
        if self.shortage_deadline.is_some() && self.hosts.running().count() >= least {
            self.shortage_deadline = None;
        }
        if self.shortage_deadline.is_some_and(Deadline::has_passed) {
            let why = format!(
                "the job has had fewer than {least} ranks (--min-ranks) for longer than --elastic-timeout"
            );
            self.fail(&why, 1, Signal::TERM);
        }
    }

    /// Ends the ranks whose slots are no longer listed, once a rank that stays has the job's state.
    pub(super) fn give_up_slots(&mut self) {
        let grace = self.arguments.grace_period();
        let sync_time = self.arguments.grace.filter(|&time| time != Duration::MAX);
        let sync_time = sync_time.unwrap_or(Duration::from_mins(1));
        let is_state_safe = self
            .hosts
            .running()
            .any(|(rank, stays)| stays && self.policy.has_state(rank, sync_time));
        for (id, host) in self.hosts.all.iter_mut().enumerate() {
            for (index, slot) in host.slots.iter_mut().enumerate() {
                let Some(rank) = slot.rank else { continue };
                let signal = match slot.state {
                    SlotState::Running if index >= host.listed_slots && is_state_safe => {
                        say(&format!(
                            "rank {rank} must leave, because its slot on {} is no longer listed",
                            host.name
                        ));
                        slot.state = SlotState::Leaving(Deadline::after(grace));
                        Signal::TERM
                    }
                    SlotState::Leaving(at) if at.has_passed() => Signal::KILL,
                    _ => continue,
                };
                self.links.send(id, Command::Signal { rank, number: signal.as_raw() });
            }
        }
    }
}
