//! The beginning and the end of a *flight*: the time in which gradients are with a collective.

use std::sync::Arc;

use smallvec::SmallVec;

use super::machine::{FlightId, Machine, OptimizerId, SetId, Together, Weighting};
use super::tensors::{GradientId, Layout, Tensors};

/// One collective for the driver to start. A rank that lacks one of the gradients sends zeros.
#[derive(Debug)]
pub struct Reduction {
    /// The id under which the driver reports the end.
    pub flight: FlightId,
    /// The ranks that take part.
    pub set: SetId,
    /// The optimizer whose options apply.
    pub optimizer: OptimizerId,
    /// The same on all ranks, and unique within the set.
    pub name: Arc<str>,
    /// One sparse gradient, or any number of dense ones.
    pub gradients: Together,
    /// The layout in which all ranks send.
    pub layout: Layout,
}

/// # Flights
impl Machine {
    /// Records that matched gradients are in flight, and describes their collective.
    pub(super) fn begin_flight(
        &mut self,
        set: SetId,
        gradients: Together,
        layout: Layout,
    ) -> Reduction {
        let flight = FlightId(self.flights_begun);
        self.flights_begun += 1;
        for &id in &gradients {
            self.gradient(id).begin_flight(layout);
        }
        self.set(set).in_flight.insert(flight, gradients.clone());
        let name = self.set(set).matching.name(gradients[0]);
        let optimizer = self.owner_of_matched(gradients[0]);
        Reduction { flight, set, optimizer, name, gradients, layout }
    }

    /// Whether the program has cleared all gradients of a flight.
    pub fn is_discarded(&self, set: SetId, flight: FlightId) -> bool {
        let is_discarded =
            |id| self.gradients[id].flight.as_ref().is_some_and(|it| it.is_discarded);
        self.sets[&set].in_flight.get(&flight).is_some_and(|all| all.iter().all(is_discarded))
    }

    /// Takes the end of one reduction that the driver was told to wait for.
    pub fn end_flight<T: Tensors>(
        &mut self,
        set_id: SetId,
        flight: FlightId,
        has_succeeded: bool,
        tensors: &mut T,
    ) -> Result<(), T::Error> {
        let set = self.set(set_id);
        let Some(gradients) = set.in_flight.remove(&flight) else { return Ok(()) };
        set.agreed.remove(&flight);
        set.received.extend(&gradients);
        let share = has_succeeded.then(|| self.share(set_id, gradients[0]));
        // The whole flight ends in the machine before the front can fail for any one gradient.
        let receipts: SmallVec<[_; 2]> =
            gradients.iter().map(|&id| self.gradient(id).end_flight(share)).collect();
        for (id, receipt) in gradients.into_iter().zip(receipts) {
            tensors.receive(id, receipt)?;
        }
        // Gradients may be views that share one version, so no version is final before the last flight.
        if self.set(set_id).agreed.is_empty() {
            self.stop_waiting(set_id, tensors)?;
        }
        Ok(())
    }

    /// Says that the program gets the gradients that have arrived. A driver calls this if an interrupt
    /// ends its waits early. It is then told to finish those waits before its next status round.
    pub fn stop_waiting<T: Tensors>(
        &mut self,
        set: SetId,
        tensors: &mut T,
    ) -> Result<(), T::Error> {
        for id in std::mem::take(&mut self.set(set).received) {
            self.gradient(id).note_version(tensors)?;
        }
        self.note_local_versions(tensors)
    }

    /// See [`Tensors::scale`].
    fn share(&self, set: SetId, gradient: GradientId) -> f64 {
        let set = &self.sets[&set];
        let size = set.members.map_or(set.active, |members| members.size);
        match self.owner_state(gradient).settings.weighting {
            Some(Weighting::Sum) => 1.0 / set.active as f64,
            Some(Weighting::Average) => size as f64 / set.active as f64,
            Some(Weighting::Neutral) | None => 1.0,
        }
    }
}
