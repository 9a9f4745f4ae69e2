//! Decides which parameters the ranks compare before each step.
//!
//! The first step compares all of them. After that they take turns, so that a step reads only about a
//! hundredth of the weights. What a rank finds goes into one number, its *fingerprint*, which travels in
//! the step's status round. Only if the fingerprints differ do the ranks compare whole
//! [`Description`](super::Description)s, and only those decide. So a fingerprint may differ for a harmless
//! reason, as it does after one rank alone has loaded the weights that all ranks have.

use super::statement::digest_of;

/// Every parameter is due once in this many steps. A front may report a digest one step late, and a
/// difference is still found within 100 steps.
const ROTATION_STEPS: u64 = 96;

/// The turns of one optimizer's parameters.
#[derive(Debug, Default)]
pub struct Rotation {
    /// The parameters' indices, in the order of their names. Ranks may list parameters in any order.
    order: Vec<usize>,
    /// `None` if all parameters are due.
    steps: Option<Steps>,
    /// The step before which a change of the weights does not make all of them due again.
    calm_until: u64,
}

/// Both count from the step at which all parameters were due.
#[derive(Clone, Copy, Debug, Default)]
struct Steps {
    made: u64,
    compared: u64,
}

/// The parameters whose weights go into a step's fingerprint.
#[derive(Debug, PartialEq)]
pub struct Due {
    /// Their indices, in an order that is the same on all ranks. There may be none.
    pub parameters: Vec<usize>,
    /// Whether the rotation starts anew. A digest that the front has not reported yet is then void.
    pub is_restart: bool,
}

impl Rotation {
    /// Takes the parameters' names, by their indices.
    pub fn new(names: &[impl AsRef<str>]) -> Self {
        let mut order: Vec<_> = (0..names.len()).collect();
        order.sort_by_key(|&index| names[index].as_ref());
        Self { order, ..Self::default() }
    }

    /// Makes all parameters due, because the ranks may have missed steps or have restored a state.
    pub fn restart(&mut self) {
        self.calm_until = self.calm_until.saturating_sub(self.made());
        self.steps = None;
    }

    /// Says that the program has changed weights outside a step, perhaps by loading them. Some programs
    /// do that after every step, so this restarts the rotation at most once in its length.
    pub fn note_change(&mut self) {
        if self.steps.is_some() && self.made() >= self.calm_until {
            self.restart();
            self.calm_until = ROTATION_STEPS;
        }
    }

    /// Counts steps. A period of local SGD counts as all its steps.
    pub fn count_steps(&mut self, count: u64) {
        if let Some(steps) = &mut self.steps {
            steps.made = steps.made.saturating_add(count);
        }
    }

    /// Whether the present step is the one that has restarted the rotation.
    pub fn is_first_step(&self) -> bool {
        self.made() == 0
    }

    /// For a front that would rather read all parameters at once than a few in each step.
    pub fn are_all_due(&self) -> bool {
        self.steps.is_none_or(|Steps { made, compared }| made - compared >= ROTATION_STEPS)
    }

    /// The parameters whose turn has come. `None` if no step has been made since the last call.
    pub fn take_due(&mut self) -> Option<Due> {
        let Some(Steps { made, compared }) = &mut self.steps else {
            self.steps = Some(Steps::default());
            return Some(Due { parameters: self.order.clone(), is_restart: true });
        };
        let turns = std::mem::replace(compared, *made)..*made;
        if turns.is_empty() {
            return None;
        }
        let length = ROTATION_STEPS as usize;
        let of_turn =
            |turn| self.order.iter().skip((turn % ROTATION_STEPS) as usize).step_by(length);
        let parameters = turns.take(length).flat_map(of_turn).copied().collect();
        Some(Due { parameters, is_restart: false })
    }

    /// Combines the digests of the settings and of the weights that are due. A rank that has missed
    /// steps gets another fingerprint than the others, whatever its digests.
    pub fn fingerprint(&self, digests: &[u64]) -> u64 {
        digest_of(&(self.made(), digests))
    }

    fn made(&self) -> u64 {
        self.steps.map_or(0, |steps| steps.made)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotation(parameters: usize) -> Rotation {
        Rotation::new(&Vec::from_iter((0..parameters).map(|index| format!("{index:04}"))))
    }

    #[test]
    fn all_parameters_are_due_at_first_and_then_each_once_in_a_rotation() {
        for (parameters, period) in
            [(0, 1), (3, 1), (1000, 1), (1000, 8), (200, 96), (200, u64::MAX)]
        {
            let mut rotation = rotation(parameters);
            let all = Vec::from_iter(0..parameters);
            assert_eq!(
                rotation.take_due(),
                Some(Due { parameters: all.clone(), is_restart: true })
            );
            assert_eq!(rotation.take_due(), None);
            let mut seen = Vec::new();
            for _ in 0..ROTATION_STEPS.div_ceil(period) {
                rotation.count_steps(period);
                let due = rotation.take_due().unwrap().parameters;
                assert!(period > 1 || due.len() <= parameters.div_ceil(96));
                seen.extend(due);
            }
            seen.sort_unstable();
            assert_eq!(seen, all);
        }
    }

    #[test]
    fn all_parameters_may_be_taken_at_the_end_of_each_rotation() {
        let mut rotation = rotation(5);
        let mut step = |_: &u64| {
            let due = rotation.are_all_due().then(|| rotation.take_due().unwrap());
            rotation.count_steps(1);
            due.is_some_and(|due| due.parameters.len() == 5)
        };
        assert_eq!(Vec::from_iter((0..200).filter(&mut step)), [0, 96, 192]);
    }

    #[test]
    fn ranks_may_list_the_parameters_in_any_order() {
        let due = Rotation::new(&["b", "c", "a"]).take_due().unwrap();
        assert_eq!(due.parameters, [2, 0, 1]);
    }

    #[test]
    fn a_change_after_every_step_restarts_once_in_a_rotation() {
        let mut rotation = rotation(5);
        let mut step = |_: &u64| {
            rotation.note_change();
            let is_restart = rotation.take_due().unwrap().is_restart;
            rotation.count_steps(1);
            is_restart
        };
        assert_eq!(Vec::from_iter((0..200).filter(&mut step)), [0, 1, 97, 193]);
    }
}
