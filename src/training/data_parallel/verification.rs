//! Takes the fingerprint and the description of a model, by which the ranks verify that theirs are equal.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;

use twox_hash::XxHash3_64;

use super::DataParallel;
use crate::training::front::{Front, Parameter};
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
    settings: BTreeMap<String, String>,
    settings_digest: u64,
    /// Whether each parameter has ever had a gradient. One that has not may be a statistic of a batch
    /// norm, which candle does not tell from a weight, and which each rank updates alone.
    has_had_gradient: Vec<bool>,
}

impl Verification {
    pub fn new(
        name: &str,
        parameters: &[Parameter],
        front: &impl Front,
        strategy: &Strategy,
    ) -> Self {
        // Under local SGD, the inner optimizer is each rank's own.
        let inner = if strategy.period.is_none() { front.settings() } else { Vec::new() };
        let named = |(setting, value)| (format!("{setting} of {name:?}"), value);
        let settings = strategy.settings().into_iter().chain(inner).map(named).collect();
        Self {
            rotation: Rotation::new(&Vec::from_iter(parameters.iter().map(|it| &it.name))),
            settings_digest: digest_of(&settings),
            settings,
            has_had_gradient: vec![false; parameters.len()],
        }
    }

    pub fn note_gradient(&mut self, index: usize) {
        self.has_had_gradient[index] = true;
    }
}

impl<F: Front> DataParallel<F> {
    pub(super) fn fingerprint(&mut self, samplers: &BTreeSet<String>) -> Result<u64> {
        if !self.strategy.is_verified {
            return Ok(0);
        }
        let mut digests = vec![self.verification.settings_digest, digest_of(samplers)];
        let rotation = &mut self.verification.rotation;
        let is_time = rotation.are_all_due() || !self.front.does_reading_stall();
        let due = if is_time { rotation.take_due() } else { None };
        for index in due.into_iter().flat_map(|due| due.parameters) {
            digests.extend(self.digest_of_weights(index)?);
        }
        Ok(self.verification.rotation.fingerprint(&digests))
    }

    /// Finds out why the fingerprints differ, and fails unless the reason is harmless.
    pub(super) fn compare(
        &mut self,
        comm: &Communicator,
        samplers: BTreeSet<String>,
    ) -> Result<()> {
        self.verification.rotation.restart();
        let mut weights = BTreeMap::new();
        for (index, parameter) in self.parameters.iter().enumerate() {
            let name = format!("{}/{}", self.name, parameter.name);
            weights.extend(self.digest_of_weights(index)?.map(|digest| (name, digest)));
        }
        let settings = self.verification.settings.clone();
        let recent_samplers = comm.samplers().recent();
        let own = Description { settings, samplers, recent_samplers, weights };
        status_round::compare(comm, &own, REMEDIES)
    }

    /// `None` for a parameter that may differ between the ranks.
    fn digest_of_weights(&self, index: usize) -> Result<Option<u64>> {
        let mut hasher = XxHash3_64::new();
        let mut sink = |piece: &[u8]| {
            hasher.write(piece);
            Ok(())
        };
        match &self.local_sgd {
            _ if !self.parameters[index].is_trained => return Ok(None),
            Some(local_sgd) => {
                let [global_weights, ..] = local_sgd.tensors(index);
                global_weights(&mut sink)?;
            }
            None if !self.verification.has_had_gradient[index] => return Ok(None),
            None => self.front.read_weights(index, &mut sink)?,
        }
        Ok(Some(hasher.finish()))
    }
}
