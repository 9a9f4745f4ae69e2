//! Verifies that the ranks have equal weights and equal settings for one of Python's optimizers.

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use ringfuse::training::step::{Description, Fingerprint, Remedies, Rotation};

use super::members::Members;
use super::settings::OptimizerSettings;
use crate::error::exception;

/// The stub's `Replica`.
pub type Replica<'py> = Bound<'py, PyAny>;

const REMEDIES: Remedies = Remedies {
    settings: "Give all ranks the same settings, and step their schedulers alike. After an uneven epoch, \
               pass the optimizer and its scheduler to hvd.join_and_sync",
    weights: "Call hvd.broadcast_parameters before the first step and after one rank has loaded weights, \
              and hvd.join_and_sync, with any GradScaler, in place of hvd.join. Change .grad and not \
              .grad.data, and call synchronize() after changing it differently on each rank. If the \
              forward pass writes to the parameter, or the ranks' hardware rounds differently, give \
              verify=False. Otherwise the hardware is faulty",
};

/// Its lock is never held while Python code runs.
#[pyclass(frozen, module = "ringfuse._native")]
pub struct Verification {
    /// The parameters' names, by their indices. `None` if the ranks may differ.
    names: Option<Vec<String>>,
    turns: Mutex<Turns>,
}

#[derive(Default)]
struct Turns {
    rotation: Rotation,
    /// That of the process set at the last step.
    epoch: u64,
    /// Whether the ranks have compared their fingerprints since the last step.
    is_done: bool,
}

#[pymethods]
impl Verification {
    /// Without `names`, it verifies nothing.
    #[new]
    fn new(names: Option<Vec<String>>) -> Self {
        let rotation = Rotation::new(names.as_deref().unwrap_or_default());
        Self { names, turns: Mutex::new(Turns { rotation, ..Turns::default() }) }
    }

    /// Makes the next step compare all weights.
    fn restart(&self) {
        self.turns.lock().rotation.restart();
    }

    /// Says that the program has changed weights outside a step.
    fn note_change(&self) {
        self.turns.lock().rotation.note_change();
    }

    fn count_steps(&self, count: u64) {
        let mut turns = self.turns.lock();
        turns.rotation.count_steps(count);
        turns.is_done = false;
    }

    /// Whether a round has verified the present step. All ranks have the same answer.
    fn is_done(&self, set: &Members) -> bool {
        let turns = self.turns.lock();
        turns.is_done && turns.epoch == set.members.epoch
    }

    /// Verifies in a round of its own, for a step that has no status round.
    fn verify(&self, set: &Members, replica: Replica<'_>) -> PyResult<()> {
        if !self.applies_to(set) {
            return Ok(());
        }
        let own = Fingerprint(self.fingerprint(set, &replica)?);
        let heard = set.say(replica.py(), &own.statement())?;
        self.conclude(set, &replica, Fingerprint::differs(&heard).map_err(exception)?)
    }
}

impl Verification {
    fn applies_to(&self, set: &Members) -> bool {
        self.names.is_some() && set.members.size > 1
    }

    pub fn fingerprint(&self, set: &Members, replica: &Replica<'_>) -> PyResult<u64> {
        let due = {
            let mut turns = self.turns.lock();
            if std::mem::replace(&mut turns.epoch, set.members.epoch) != set.members.epoch {
                turns.rotation.restart();
                turns.is_done = false;
            }
            turns.rotation.take_due()
        };
        if !self.applies_to(set) {
            return Ok(0);
        }
        let weights = match due {
            None => 0,
            Some(due) => {
                let method = intern!(replica.py(), "checksum_of_due");
                replica.call_method1(method, (due.parameters, due.is_restart))?.extract::<i64>()?
            }
        };
        let digests = [settings_of(replica)?.digest()?, weights.cast_unsigned()];
        Ok(self.turns.lock().rotation.fingerprint(&digests))
    }

    pub fn is_first_step(&self) -> bool {
        self.names.is_some() && self.turns.lock().rotation.is_first_step()
    }

    /// If the fingerprints differ, finds out why, and fails unless the reason is harmless.
    pub fn conclude(&self, set: &Members, replica: &Replica<'_>, do_differ: bool) -> PyResult<()> {
        if do_differ {
            self.restart();
            let heard = set.say(replica.py(), &self.describe(replica)?.statement())?;
            Description::check(&heard, REMEDIES).map_err(exception)?;
        }
        self.turns.lock().is_done = true;
        Ok(())
    }

    fn describe(&self, replica: &Replica<'_>) -> PyResult<Description> {
        let Some(names) = &self.names else { return Ok(Description::default()) };
        let checksums: Vec<Option<i64>> = replica.call_method0("checksum_of_each")?.extract()?;
        let named =
            |(name, sum): (&String, Option<i64>)| Some((name.clone(), sum?.cast_unsigned()));
        let weights = names.iter().zip(checksums).filter_map(named);
        let settings = settings_of(replica)?.describe()?;
        Ok(Description { settings, weights: weights.collect(), ..Description::default() })
    }
}

fn settings_of<'py>(replica: &Replica<'py>) -> PyResult<OptimizerSettings<'py>> {
    replica.call_method0(intern!(replica.py(), "settings"))?.extract()
}
