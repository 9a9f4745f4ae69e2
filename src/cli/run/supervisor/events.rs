//! What an attempt does about the hosts' events: reports and exits of ranks, and connections that end.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use proto::RankSet;
use rustix::process::Signal;

use super::attempt::{Attempt, HOST_LOST};
use crate::cli::run::clock::Deadline;
use crate::cli::run::failures::Exit;
use crate::cli::run::hosts::{HostId, HostState, SlotState};
use crate::cli::run::messages::{Command, Event};
use crate::cli::run::process_tree;
use crate::cli::run::restart::{Ending, RestartAction};
use crate::cli::run::sink::say;
use crate::telemetry::LauncherReport;

/// Ranks that are too few get this long to give up by themselves, with an error that says more.
const TIME_TO_GIVE_UP: Duration = Duration::from_secs(3);

impl Attempt<'_> {
    pub(super) fn on_event(&mut self, id: HostId, event: Event) {
        let name = self.hosts.all[id].name.clone();
        let is_alone = self.hosts.all.len() == 1 && self.hosts.all[id].is_local;
        match event {
            Event::Ready(network) => self.hosts.all[id].state = HostState::Ready(network),
            Event::Closed(why) => self.on_closed(id, &why),
            Event::CannotStart { rank, why, code } => {
                let place = if is_alone { String::new() } else { format!(" on {name}") };
                let description =
                    format!("cannot start {:?}{place}: {why}", self.arguments.program[0]);
                if !self.policy.has_begun() {
                    self.fail(&description, code, Signal::KILL);
                }
                self.on_exit(Exit { rank, description, code });
            }
            Event::Report { rank, report: LauncherReport::PeerError(why) } => {
                self.failures.peer_errors.insert(rank, why);
            }
            Event::Report { rank, report: LauncherReport::Hung } => {
                let who =
                    if is_alone { format!("rank {rank}") } else { format!("rank {rank} ({name})") };
                if self.arguments.is_elastic() {
                    say(&format!("{who} hung until the stall timeout, so it is killed"));
                    self.signal(Signal::KILL, |_, other| other == rank);
                } else {
                    self.failures.hung.insert(rank, who);
                }
            }
            Event::Report { rank, report: LauncherReport::Resumed } => {
                _ = self.failures.hung.remove(&rank)
            }
            Event::Report { report: LauncherReport::Summary(job, usages), .. } => {
                let host = if self.hosts.all[id].is_local { crate::sys::hostname() } else { name };
                self.summary.add(job, &host, usages);
            }
            Event::Report { report: LauncherReport::StateLost, .. } => {
                self.policy.end(Ending::StateLost);
                // After SIGTERM, a newcomer could save its empty state over the checkpoint.
                self.fail("every rank that held the job's state has been lost", 1, Signal::KILL);
            }
            Event::Report { rank, report } if self.arguments.is_elastic() => {
                self.policy.record(rank, &report);
                if let LauncherReport::Admitted(_) = report {
                    self.failures.peer_errors.remove(&rank);
                }
                if let Some(limit) =
                    self.arguments.reset_limit.filter(|&limit| self.policy.resets() > limit)
                {
                    let why =
                        format!("the job has regrouped more than {limit} times (--reset-limit)");
                    self.fail(&why, 1, Signal::TERM);
                }
            }
            Event::Exited { rank, pid, status } => {
                let status = ExitStatus::from_raw(status);
                let place = if is_alone { String::new() } else { format!("{name}, ") };
                let description = format!("rank {rank} ({place}pid {pid}) failed with {status}");
                self.on_exit(Exit { rank, description, code: process_tree::exit_code(status) });
            }
            Event::Death(proof) => {
                for other in (0..self.hosts.all.len()).filter(|&other| other != id) {
                    self.links.send(other, Command::Death(proof.clone()));
                }
            }
            Event::Report { .. }
            | Event::Output { .. }
            | Event::InputTaken
            | Event::LoginDropped => {}
        }
    }

    fn on_exit(&mut self, exit: Exit) {
        let Some((id, index)) = self.hosts.slot_of(exit.rank) else { return };
        let host = &mut self.hosts.all[id];
        let was_told_to_leave = matches!(host.slots[index].state, SlotState::Leaving(_));
        // In an elastic job, such an error is a stall from which the job cannot recover.
        let has_peer_error = exit.code != 0 && self.failures.peer_errors.contains_key(&exit.rank);
        if has_peer_error && self.policy.is_elastic() {
            self.policy.end(Ending::Final);
        }
        let action = self.policy.on_exit(exit.rank, exit.code != 0 && !was_told_to_leave);
        let is_free = was_told_to_leave || matches!(action, RestartAction::Restart);
        host.slots[index].state = if is_free { SlotState::Free } else { SlotState::Retired };
        match action {
            RestartAction::Ignore => {}
            RestartAction::FailAttempt => return self.failures.exits.push(exit),
            RestartAction::GoOn => exit.print("; it is not replaced"),
            RestartAction::Restart => {
                // The other founders wait for this rank, so it gets no cool-down before they have it.
                let range =
                    if self.policy.has_begun() { &self.arguments.cooldown[..] } else { &[] };
                exit.print(&match host.cool_down(range) {
                    Some(time) => {
                        format!("; it starts again in {}", humantime::format_duration(time))
                    }
                    None => "; it starts again".to_owned(),
                });
            }
        }
        self.failures.peer_errors.remove(&exit.rank);
        if exit.code != 0 && self.policy.has_begun() {
            let time = self.plan.slot_timeout.saturating_add(TIME_TO_GIVE_UP);
            self.shortage_deadline.get_or_insert(Deadline::after(time));
        }
    }

    /// The host's link has ended, and so have all its ranks.
    fn on_closed(&mut self, id: HostId, why: &str) {
        let host = &mut self.hosts.all[id];
        let name = host.name.clone();
        let state = std::mem::replace(&mut host.state, HostState::Down);
        let ranks: Vec<_> =
            host.slots.iter().filter(|it| it.has_process()).flat_map(|it| it.rank).collect();
        let problem = match state {
            HostState::Closing | HostState::Down => return,
            HostState::Connecting => format!("cannot use the host {name}: {why}"),
            HostState::Ready(_) => format!("the host {name} is lost: {why}"),
        };
        if ranks.is_empty()
            && (self.policy.is_ending() || self.hosts.has_started() && !self.arguments.is_elastic())
        {
            // The job does not need this host any more.
        } else if !self.arguments.is_elastic() || !ranks.is_empty() && !self.policy.has_begun() {
            let ranks: RankSet = ranks.iter().copied().collect();
            let had = if ranks.is_empty() { String::new() } else { format!(". It had {ranks}") };
            self.policy.end(if ranks.is_empty() { Ending::Final } else { Ending::Failure });
            self.fail(&format!("{problem}{had}"), HOST_LOST, Signal::TERM);
        } else if ranks.is_empty() {
            let host = &mut self.hosts.all[id];
            if let Some(time) = host.cool_down(&self.arguments.cooldown) {
                say(&format!(
                    "{problem}. It is tried again in {}",
                    humantime::format_duration(time)
                ));
            } else if self.arguments.cooldown.is_empty() {
                say(&format!("{problem}. It is not tried again"));
                host.slots.iter_mut().for_each(|slot| slot.state = SlotState::Retired);
            }
        } else {
            say(&problem);
        }
        for rank in ranks {
            self.on_exit(Exit {
                rank,
                description: format!("rank {rank} was lost with {name}"),
                code: HOST_LOST,
            });
        }
    }
}
