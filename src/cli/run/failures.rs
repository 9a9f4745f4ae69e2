//! Decides which of the ranks that have failed was the cause, and describes it.

use std::collections::BTreeMap;

use proto::{Rank, RankSet};

use super::sink::say;

/// How a rank has ended.
pub struct Exit {
    pub rank: Rank,
    /// A sentence such as `rank 3 (node-b, pid 4711) failed with exit status: 1`.
    pub description: String,
    /// The status as a shell reports it.
    pub code: u8,
}

impl Exit {
    pub fn print(&self, suffix: &str) {
        say(&format!("{}{suffix}", self.description));
    }
}

#[derive(Default)]
pub struct Failures {
    /// The exits that fail the job, in the order in which they were seen.
    pub exits: Vec<Exit>,
    /// The error of each rank that has reported that another rank made it fail.
    pub peer_errors: BTreeMap<Rank, String>,
    /// The ranks that have reported that the others have given up waiting for them, with their names.
    pub hung: BTreeMap<Rank, String>,
}

impl Failures {
    /// Prints which rank made the job fail, if that is known yet, and returns its exit status.
    ///
    /// A rank that makes the others fail may well exit after them. So a rank that has reported a
    /// peer's error is named only when there is no time left to wait, together with that error.
    pub fn report_cause(&self, is_last_chance: bool) -> Option<u8> {
        if let Some(who) = self.hung.values().next() {
            let ranks: RankSet = self.hung.keys().copied().collect();
            if !is_last_chance {
                return None;
            }
            let who = if ranks.len() == 1 { who.clone() } else { ranks.to_string() };
            say(&format!("{who} hung, and the other ranks waited until the stall timeout"));
            return Some(self.exits.first().map_or(1, |exit| exit.code));
        }
        let original = self.exits.iter().find(|exit| !self.peer_errors.contains_key(&exit.rank));
        let exit = original.or(self.exits.first().filter(|_| is_last_chance))?;
        let because = self.peer_errors.get(&exit.rank).map(|why| format!(", because {why}"));
        exit.print(&because.unwrap_or_default());
        Some(exit.code)
    }
}
