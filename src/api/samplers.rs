//! Remembers how a communicator's ranks have divided their data. A sampler does not communicate, so it
//! leaves its description here, and the next training step compares the descriptions.

use std::collections::{BTreeSet, VecDeque};

/// A program may make a new sampler for each epoch, and need never step.
const KEPT: usize = 64;

#[derive(Default)]
pub(crate) struct Samplers {
    /// The one that was used last comes last.
    recent: VecDeque<String>,
    /// How many of those have been used since the last step.
    new: usize,
}

impl Samplers {
    pub fn note(&mut self, description: String) {
        let first_new = self.recent.len() - self.new;
        match self.recent.iter().position(|it| *it == description) {
            Some(place) if place >= first_new => return,
            Some(place) => drop(self.recent.remove(place)),
            None if self.recent.len() == KEPT => drop(self.recent.pop_front()),
            None => {}
        }
        self.recent.push_back(description);
        self.new = KEPT.min(self.new + 1);
    }

    /// Those that have been used since the last call.
    pub fn take_new(&mut self) -> BTreeSet<String> {
        self.recent.iter().rev().take(std::mem::take(&mut self.new)).cloned().collect()
    }

    pub fn recent(&self) -> BTreeSet<String> {
        self.recent.iter().cloned().collect()
    }
}
