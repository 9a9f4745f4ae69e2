//! Which step comes next while some ranks have run out of batches.
//!
//! A rank that has run out stays in the status rounds. It so learns which step the others make, whatever
//! their loop does, and takes part in that step.

use super::statement::{Heard, Statement, Topic};
use super::status::{Activity, Status, StepName, StepStatus};
use crate::Result;

/// One status round of a rank that has run out of batches.
pub struct Waiting {
    /// A step that this rank needs, for work that the other ranks have not seen.
    pub unsent: Option<StepName>,
}

impl Waiting {
    /// What this rank says.
    pub fn statement(&self) -> Statement {
        Status::of(Activity::Waiting { unsent: self.unsent }).statement()
    }

    /// The step in which this rank must take part now. `None` means that the epoch is over.
    ///
    /// A step for unsent work comes only when no rank has batches left.
    pub fn next_step(&self, heard: &Heard) -> Result<Option<StepName>> {
        let statuses = heard.decode::<Status>(Topic::Status)?;
        statuses.check_same_step()?;
        let announced = statuses.steps().find_map(|(_, step)| step.name);
        let unsent = statuses.values().filter_map(|status| match status.activity {
            Activity::Waiting { unsent } => unsent,
            _ => None,
        });
        Ok(announced.or(unsent.max()))
    }
}

/// The one status round before a step that has no gradients to agree on, such as a lookup in a table.
pub struct Announcement(pub StepName);

impl Announcement {
    /// What this rank says.
    pub fn statement(&self) -> Statement {
        let step = StepStatus { name: Some(self.0), ..StepStatus::default() };
        Status::of(Activity::Step(step)).statement()
    }

    /// Fails unless all ranks that have batches are at the same step.
    pub fn check(&self, heard: &Heard) -> Result<()> {
        heard.decode::<Status>(Topic::Status)?.check_same_step()
    }
}
