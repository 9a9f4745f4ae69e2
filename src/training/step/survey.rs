//! Looks at this rank's gradients, and makes its status from them.

use std::collections::{BTreeMap, BTreeSet};

use super::machine::{Machine, SetId};
use super::statement::digest_of;
use super::status::{Activity, Status, StepStatus};
use super::tensors::{GradientId, Layout, Tensors};

/// Gradients appear under their numbers. One that has no number yet only sets `has_unmatched`.
#[derive(Default)]
pub(super) struct Survey {
    has_unmatched: bool,
    layouts: BTreeMap<usize, Layout>,
    has_unlisted_dense: bool,
    discarded: BTreeSet<usize>,
    has_more: bool,
    has_changed_local: bool,
    /// The gradients that the rank is in the round for.
    parameters: Vec<usize>,
    /// Those that exist, each with the number of reductions that have gone into it.
    present: Vec<(usize, u64)>,
    is_changed: bool,
    /// Whether a gradient has been sent for this step, or exists and is not to be sent.
    has_other_than_local: bool,
}

impl Survey {
    /// Covers `gradients`, and all that is in flight on the set.
    pub fn take<T: Tensors>(
        machine: &mut Machine,
        set: SetId,
        gradients: &[GradientId],
        tensors: &mut T,
    ) -> Result<Self, T::Error> {
        machine.look_for_changes(tensors)?;
        let mut survey = Self::default();
        let in_flight: Vec<_> = machine.sets[&set].in_flight.values().flatten().copied().collect();
        for id in in_flight {
            let number = machine.sets[&set].matching.number(id);
            let gradient = machine.gradient(id);
            gradient.check_if_discarded(tensors.look(id)?);
            survey.has_more |= gradient.is_pending;
            survey.has_changed_local |= gradient.is_changed_early;
            survey.has_other_than_local = true;
            if let (Some(number), Some(flight)) = (number, &gradient.flight) {
                survey.layouts.insert(number, flight.layout);
                if flight.is_discarded {
                    survey.discarded.insert(number);
                }
            }
        }
        for &id in gradients {
            match machine.sets[&set].matching.number(id) {
                Some(number) => survey.add(machine, id, number, tensors)?,
                None => survey.has_unmatched = true,
            }
        }
        survey.parameters.sort_unstable();
        survey.parameters.dedup();
        survey.present.sort_unstable();
        survey.present.dedup();
        Ok(survey)
    }

    fn add<T: Tensors>(
        &mut self,
        machine: &Machine,
        id: GradientId,
        number: usize,
        tensors: &mut T,
    ) -> Result<(), T::Error> {
        self.parameters.push(number);
        let gradient = &machine.gradients[&id];
        // A step never goes on from a round that has a gradient in flight, so such a one needs no more here.
        if gradient.flight.is_some() {
            return Ok(());
        }
        let Some(view) = tensors.look(id)? else { return Ok(()) };
        let layout = gradient.local_layout(view, tensors)?;
        if let Some(layout) = layout {
            self.layouts.insert(number, machine.wanted_layout(id, layout));
        }
        self.has_changed_local |= gradient.is_changed_early;
        self.has_unlisted_dense |= layout.is_none() && view.layout == Layout::Dense;
        self.present.push((number, gradient.reductions));
        // What autograd has added since the reduction is no change by the program.
        self.is_changed |= gradient.is_in_step && !gradient.is_pending && gradient.is_changed(view);
        self.has_other_than_local |= layout.is_none() || gradient.reductions > 0;
        Ok(())
    }

    /// Lists what this rank holds of a gradient that another rank has to send.
    pub fn add_layout<T: Tensors>(
        &mut self,
        machine: &Machine,
        set: SetId,
        number: usize,
        tensors: &mut T,
    ) -> Result<(), T::Error> {
        if let Some(id) = machine.sets[&set].matching.gradient(number)
            && let Some(view) = tensors.look(id)?
        {
            self.layouts.entry(number).or_insert(machine.wanted_layout(id, view.layout));
        }
        Ok(())
    }

    pub fn of_backward(self, passes: Option<u64>, later_sets: u64) -> Status {
        self.with(Activity::Backward { passes, later_sets })
    }

    /// Adds what concerns the gradients to `step`.
    pub fn of_step(self, mut step: StepStatus) -> Status {
        let present: Vec<_> = self.present.iter().map(|(number, _)| number).collect();
        let has_reductions = self.present.iter().any(|&(_, reductions)| reductions > 0);
        step.present = (!present.is_empty()).then(|| digest_of(&present));
        step.reductions = has_reductions.then(|| digest_of(&self.present));
        step.is_changed = self.is_changed;
        step.is_all_local = !self.has_other_than_local;
        self.with(Activity::Step(step))
    }

    fn with(self, activity: Activity) -> Status {
        Status {
            activity,
            parameters: digest_of(&self.parameters),
            has_unmatched: self.has_unmatched,
            layouts: self.layouts.into_iter().collect(),
            has_unlisted_dense: self.has_unlisted_dense,
            discarded: self.discarded.into_iter().collect(),
            has_more: self.has_more,
            has_changed_local: self.has_changed_local,
        }
    }
}
