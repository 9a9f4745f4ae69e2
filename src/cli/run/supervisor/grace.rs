//! Passes the user's signals on, and gives the ranks their grace period once they have been told to end.

use std::time::Duration;

use proto::RankSet;
use rustix::process::Signal;

use super::Attempt;
use crate::cli::run::clock::Deadline;
use crate::cli::run::restart::Ending;
use crate::cli::run::signals::Caught;
use crate::cli::run::sink::say;

/// Ranks that outlive a signal for this long are either saving or stuck.
const TIME_TO_EXIT: Duration = Duration::from_secs(3);
/// The survivors of a failure may save too, but more often they wait for the lost rank in other libraries.
const GRACE_AFTER_FAILURE: Duration = Duration::from_mins(1);
/// After a signal and the grace period, how long the supervisor still waits for a host that hangs.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(10);

impl Attempt<'_> {
    pub(super) fn on_signal(&mut self, caught: &Caught) {
        let &Caught { signal, must_forward } = caught;
        if signal != Signal::CHILD {
            // The terminal's signals have reached the ranks of this host already.
            self.signal(signal, |this, rank| {
                must_forward
                    || this.hosts.slot_of(rank).is_some_and(|(id, _)| !this.hosts.all[id].is_local)
            });
        }
        if caught.ends_job() {
            self.policy.end(Ending::Final);
            self.ending_signal.get_or_insert(signal.as_raw());
            self.begin_grace_period();
            // An early repetition does not count, because one signal may arrive by two ways.
            if self.are_exits_late && signal == Signal::INT {
                self.signal(Signal::KILL, |_, _| true);
                self.gives_up_at = Some(Deadline::after(TIME_TO_CLEAN_UP));
            }
            let time = self.arguments.grace_period().saturating_add(TIME_TO_CLEAN_UP);
            self.gives_up_at.get_or_insert(Deadline::after(time));
            if !self.hosts.has_started() {
                self.status.get_or_insert(128 + signal.as_raw() as u8);
            }
        }
    }

    fn grace_period(&self) -> Duration {
        match (self.arguments.grace, self.ending_signal) {
            (None, None) => GRACE_AFTER_FAILURE,
            _ => self.arguments.grace_period(),
        }
    }

    /// The ranks have been told to end. Telling them again does not prolong their time.
    pub(super) fn begin_grace_period(&mut self) {
        let grace = self.grace_period().max(Duration::from_millis(10));
        let kill = self.next_signal.filter(|&(_, signal)| signal == Signal::KILL);
        self.next_signal = kill.or(Some((Deadline::after(grace), Signal::KILL)));
        self.exits_due_at.get_or_insert(Deadline::after(TIME_TO_EXIT));
        // A stopped rank would neither save nor exit.
        self.signal(Signal::CONT, |_, _| true);
    }

    /// Kills the hung ranks, and says why the job goes on if there are others.
    pub(super) fn handle_late_exits(&mut self) {
        if !self.exits_due_at.is_some_and(Deadline::has_passed) {
            return;
        }
        let is_given_up = |this: &Self, rank| {
            this.arguments.grace.is_none() && this.failures.hung.contains_key(&rank)
        };
        self.signal(Signal::KILL, is_given_up);
        let running = self.hosts.running().map(|(rank, _)| rank);
        let late: RankSet = running.filter(|&rank| !is_given_up(self, rank)).collect();
        let grace = self.grace_period();
        let is_first_time = !std::mem::replace(&mut self.are_exits_late, true);
        if is_first_time && !late.is_empty() && grace > TIME_TO_EXIT {
            let period = match grace {
                Duration::MAX => "has no end".to_owned(),
                _ => format!("is {}", humantime::format_duration(grace)),
            };
            let verb = late.verb("is", "are");
            say(&format!(
                "{late} {verb} still running, perhaps to save a checkpoint. The grace period {period} \
                 (--grace), and Ctrl-C ends it now"
            ));
        }
    }
}
