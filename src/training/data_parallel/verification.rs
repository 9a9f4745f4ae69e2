//! Takes the fingerprint and the description of a model, by which the ranks verify that theirs are equal.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;

use twox_hash::XxHash3_64;

use crate::training::front::{Front, Parameter};
use crate::training::local_sgd::LocalSgd;
use crate::training::step::{Description, Remedies, Rotation, digest_of};
use crate::training::{Strategy, status_round};
use crate::{Communicator, Result};

const REMEDIES: Remedies = Remedies {
    settings: "Give all ranks the same optimizer and the same strategy",
    weights: "After `join`, give all ranks the model of the last rank, or use `finish_epoch`. All ranks \
              must load the same checkpoint, make the same changes, and give the optimizer the same \
              settings. If they do, their hardware is faulty, or rounds differently and needs \
              `Strategy::unverified`",
};

pub(super) struct Verification {
    pub rotation: Rotation,
    is_on: bool,
    settings: BTreeMap<String, String>,
    settings_digest: u64,
    /// The name of each parameter. `None` for one that is not trained.
    names: Vec<Option<String>>,
    /// Whether each parameter has ever had a gradient. One that has not may be a statistic of a batch
    /// norm, which candle does not tell from a weight, and which each rank updates alone.
    has_had_gradient: Vec<bool>,
}

/// Where the weights lie that must be equal on all ranks.
pub(super) enum Weights<'a, F> {
    OfFront(&'a F),
    Global(&'a LocalSgd),
}

impl<'a, F> Weights<'a, F> {
    pub fn of(front: &'a F, local_sgd: Option<&'a LocalSgd>) -> Self {
        local_sgd.map_or(Self::OfFront(front), Self::Global)
    }
}

impl Verification {
    pub fn new(
        model: &str,
        parameters: &[Parameter],
        front: &impl Front,
        strategy: &Strategy,
    ) -> Self {
        // Under local SGD, the inner optimizer is each rank's own.
        let inner = if strategy.period.is_none() { front.settings() } else { Vec::new() };
        let named = |(setting, value)| (format!("{setting} of {model:?}"), value);
        let settings = strategy.settings().into_iter().chain(inner).map(named).collect();
        let name = |it: &Parameter| it.is_trained.then(|| format!("{model}/{}", it.name));
        Self {
            rotation: Rotation::new(&Vec::from_iter(parameters.iter().map(|it| &it.name))),
            is_on: strategy.is_verified,
            settings_digest: digest_of(&settings),
            settings,
            names: parameters.iter().map(name).collect(),
            has_had_gradient: vec![false; parameters.len()],
        }
    }

    pub fn note_gradient(&mut self, index: usize) {
        self.has_had_gradient[index] = true;
    }

    pub fn fingerprint(
        &mut self,
        comm: &Communicator,
        weights: &Weights<'_, impl Front>,
        samplers: &BTreeSet<String>,
    ) -> Result<u64> {
        if !self.is_on || comm.size() == 1 {
            return Ok(0);
        }
        let stalls = matches!(weights, Weights::OfFront(front) if front.does_reading_stall());
        let is_time = !stalls || self.rotation.are_all_due();
        let due = if is_time { self.rotation.take_due() } else { None };
        let mut digests = vec![self.settings_digest, digest_of(samplers)];
        for index in due.into_iter().flat_map(|due| due.parameters) {
            digests.extend(self.digest(weights, index)?);
        }
        Ok(self.rotation.fingerprint(&digests))
    }

    /// Finds out why the fingerprints differ, and fails unless the reason is harmless.
    pub fn compare(
        &mut self,
        comm: &Communicator,
        weights: &Weights<'_, impl Front>,
        samplers: BTreeSet<String>,
    ) -> Result<()> {
        self.rotation.restart();
        let (settings, recent_samplers) = (self.settings.clone(), comm.samplers().recent());
        let mut own = Description { settings, samplers, recent_samplers, weights: BTreeMap::new() };
        for (index, name) in self.names.iter().enumerate() {
            own.weights.extend(name.clone().zip(self.digest(weights, index)?));
        }
        status_round::compare(comm, &own, REMEDIES)
    }

    /// `None` for a parameter that may differ between the ranks.
    fn digest(&self, weights: &Weights<'_, impl Front>, index: usize) -> Result<Option<u64>> {
        let mut hasher = XxHash3_64::new();
        let mut sink = |piece: &[u8]| {
            hasher.write(piece);
            Ok(())
        };
        match weights {
            _ if self.names[index].is_none() => return Ok(None),
            Weights::Global(local_sgd) => {
                let [global, ..] = local_sgd.tensors(index);
                global(&mut sink)?;
            }
            Weights::OfFront(_) if !self.has_had_gradient[index] => return Ok(None),
            Weights::OfFront(front) => front.read_weights(index, &mut sink)?,
        }
        Ok(Some(hasher.finish()))
    }
}
