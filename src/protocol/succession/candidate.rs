//! A process that has yet to be admitted. It looks for a running job, and founds one with the others
//! if there is none. So a restarted process needs no other settings than it had at first.

use std::sync::Arc;
use std::time::Duration;

use super::{Desk, Note, Recipient, Roster, is_due};
use crate::error::{Error, error};

/// How many members it stays in touch with, beside those at the doors.
const CONTACTS: usize = 8;

#[derive(Default)]
pub(super) struct Candidate {
    knocked: Option<Duration>,
    /// When a member last answered. It waits for a commit for as long as they do.
    answered: Duration,
}

impl Candidate {
    pub fn answered_at(now: Duration) -> Self {
        Self { knocked: None, answered: now }
    }

    pub fn hear(&mut self, desk: &mut Desk, note: Note, now: Duration) {
        match note {
            Note::Refusal(cause) => desk.give_up(cause),
            Note::Here => self.answered = now,
            _ => {}
        }
    }

    /// Returns the first roster, if this process founds the job.
    pub fn advance(&mut self, desk: &mut Desk, now: Duration) -> Option<Arc<Roster>> {
        let founders = desk.terms.founders.filter(|_| desk.roster.is_none());
        if now >= desk.terms.search
            && let Some(Ok(members)) = founders.map(|size| desk.lobby.founders(desk.me.id, size))
        {
            return Some(Arc::new(Roster { founder: desk.me.id, generation: 0, members }));
        }
        if desk.is_work_done {
            desk.give_up(error!(Closed, "the job has finished before this process was admitted"));
        } else if now - self.answered > desk.terms.start_timeout {
            desk.give_up(why_not_admitted(desk));
        } else if is_due(&mut self.knocked, now) {
            let shared = desk.terms.shared.clone();
            let knock = |founders| Note::Knock { shared: shared.clone(), founders };
            desk.post(Recipient::FirstDoor, knock(founders));
            desk.post(Recipient::OtherDoors, knock(None));
            if let Some(roster) = desk.roster.clone() {
                roster.members.iter().take(CONTACTS).for_each(|peer| desk.send(peer, knock(None)));
            }
        }
        None
    }
}

fn why_not_admitted(desk: &Desk) -> Error {
    let advice = "Check that all have the same coordinator and secret, or the same job name";
    let missing = desk.terms.founders.and_then(|size| desk.lobby.founders(desk.me.id, size).err());
    match missing.zip(desk.terms.founders) {
        _ if desk.roster.is_some() => error!(
            Startup,
            "the job that this process waited to join has not answered for RINGFUSE_START_TIMEOUT"
        ),
        Some((missing, size)) if !missing.contains(0) => error!(
            Startup,
            "{missing} of {size} did not start within RINGFUSE_START_TIMEOUT. {advice}"
        ),
        _ => error!(
            Startup,
            "no running job has answered within RINGFUSE_START_TIMEOUT, and rank 0 has started no \
             new one: its output says which ranks were missing. {advice}"
        ),
    }
}
