//! What the supervisor of an elastic job knows of its ranks, and which losses the job survives.

use std::collections::BTreeMap;

use crate::report::Report;

pub struct Elastic {
    restarts_left: u32,
    /// By rank, for the processes that are running and have been admitted.
    members: BTreeMap<usize, Member>,
    /// The newest generation that has started.
    generation: Option<u64>,
    /// The work is done, or the job has been told to end.
    is_ending: bool,
}

#[derive(Default)]
struct Member {
    generation: u64,
    is_work_done: bool,
}

/// What becomes of a rank that has failed.
pub enum Fate {
    Replaced,
    /// The others go on without it.
    Missed,
    /// Its failure is the job's.
    Fatal,
    /// It was no member of the job.
    Ignored,
}

impl Elastic {
    pub fn new(restarts: u32) -> Self {
        Self {
            restarts_left: restarts,
            members: BTreeMap::new(),
            generation: None,
            is_ending: false,
        }
    }

    pub fn hear(&mut self, rank: usize, report: &Report) {
        match *report {
            Report::Admitted(generation) => {
                self.members.entry(rank).or_default().generation = generation
            }
            Report::Started(generation) => self.generation = self.generation.max(Some(generation)),
            Report::WorkDone(is_done) => {
                self.members.entry(rank).or_default().is_work_done = is_done
            }
            Report::Blame(_) => {}
        }
    }

    pub fn end(&mut self) {
        self.is_ending = true;
    }

    /// Whether the process has no part in the job and never will: the others have gone on without it,
    /// or have all ended while it waited.
    pub fn is_stranded(&self, rank: usize) -> bool {
        match self.members.get(&rank) {
            Some(member) => !self.is_current(member),
            None => self.generation.is_some() && !self.has_members(),
        }
    }

    /// Says that the rank's process has ended, and returns its fate if it has failed.
    pub fn bury(&mut self, rank: usize) -> Fate {
        let member = self.members.remove(&rank).filter(|member| self.is_current(member));
        self.is_ending |= member.as_ref().is_some_and(|member| member.is_work_done);
        let has_begun = self.generation.is_some();
        if self.is_ending || (has_begun && !self.has_members()) {
            if member.is_some() || !has_begun { Fate::Fatal } else { Fate::Ignored }
        } else if self.restarts_left > 0 {
            Fate::Replaced
        } else if has_begun {
            Fate::Missed
        } else {
            Fate::Fatal
        }
    }

    pub fn count_restart(&mut self) {
        self.restarts_left -= 1;
    }

    fn has_members(&self) -> bool {
        self.members.values().any(|member| self.is_current(member))
    }

    fn is_current(&self, member: &Member) -> bool {
        Some(member.generation) >= self.generation
    }
}
