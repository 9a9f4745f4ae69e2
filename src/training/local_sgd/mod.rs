//! The outer loop of local SGD.
//!
//! Each parameter has two sets of weights. The *local* weights are the front's own, and the inner
//! optimizer updates them. The *global* weights are the same on all ranks, and the outer optimizer
//! updates them. They lie in host memory, where all the parameters of one type form a [`Group`].

mod convert;
mod eight_bits;
mod group;
mod mean;
mod period;

use self::group::Group;
pub use self::group::OuterState;
pub use self::period::{OuterTypes, Period};
use super::front::{DType, Front, Parameter, State};
use super::source::Source;
use super::strategy::AVERAGING;
use super::{Checkpoint, StoredCheckpoint, Strategy};
use crate::error::error;
use crate::{Communicator, ReduceOp, Result};

pub(super) struct LocalSgd {
    /// The groups of f32, f16 and bf16, which all compute in f32.
    single: Vec<Group<f32>>,
    double: Vec<Group<f64>>,
    overlaps: bool,
    /// For each parameter, 1 if this rank has had a gradient for it in the present period.
    had_gradient: Vec<u8>,
    /// The name of the allreduce of `had_gradient`. `None` if the outer step only averages the weights,
    /// which treats all parameters alike.
    name: Option<String>,
    /// Whether the ranks' changes of the previous period have been sent, and not yet applied.
    has_mean_in_flight: bool,
}

/// Runs `$body` for each group, whatever its type.
macro_rules! for_each_group {
    ($group:ident in $this:ident.$iter:ident() => $body:expr) => {{
        for $group in $this.single.$iter() {
            $body;
        }
        for $group in $this.double.$iter() {
            $body;
        }
    }};
}

impl LocalSgd {
    /// Takes the front's present weights as the global weights.
    pub fn new(
        model: &str,
        parameters: &[Parameter],
        front: &impl Front,
        strategy: Strategy,
    ) -> Result<Self> {
        let (mut single, mut double) = (Vec::new(), Vec::new());
        for dtype in [DType::F32, DType::F16, DType::Bf16, DType::F64] {
            if OuterTypes::of(dtype).arithmetic == DType::F64 {
                double.extend(Group::new(model, dtype, parameters, front, strategy)?);
            } else {
                single.extend(Group::new(model, dtype, parameters, front, strategy)?);
            }
        }
        Ok(Self {
            single,
            double,
            overlaps: strategy.overlaps,
            had_gradient: vec![0; parameters.len()],
            name: (strategy.outer != AVERAGING).then(|| format!("ringfuse.stepped in {model}")),
            has_mean_in_flight: false,
        })
    }

    pub fn note_gradient(&mut self, index: usize) {
        self.had_gradient[index] = 1;
    }

    pub fn has_mean_in_flight(&self) -> bool {
        self.has_mean_in_flight
    }

    /// Moves an overlapped mean on, without blocking.
    pub fn poll(&mut self, comm: &Communicator) -> Result<()> {
        for_each_group!(group in self.iter_mut() => group.poll(comm)?);
        Ok(())
    }

    /// Ends a period in which `divisor` ranks took a local step, and sets the local weights for the
    /// next one. Returns how many outer steps it has made, which is 0 or 1.
    pub fn end_period(
        &mut self,
        comm: &Communicator,
        front: &mut impl Front,
        divisor: u64,
    ) -> Result<u64> {
        if let Some(name) = &self.name {
            comm.allreduce(name, &mut self.had_gradient, ReduceOp::Max)?;
        }
        let had_gradient = |index| self.had_gradient[index] > 0;
        for_each_group!(group in self.iter_mut() => group.end_period(comm, front, divisor, had_gradient)?);
        self.had_gradient.fill(0);
        let had_mean_in_flight = self.has_mean_in_flight;
        self.has_mean_in_flight = self.overlaps && divisor > 0;
        Ok(u64::from(if self.overlaps { had_mean_in_flight } else { divisor > 0 }))
    }

    /// Gives all ranks the global weights and the outer optimizer of `root`, and goes on from them.
    pub fn broadcast(
        &mut self,
        comm: &Communicator,
        root: usize,
        front: &mut impl Front,
    ) -> Result<()> {
        for_each_group!(group in self.iter_mut() => group.broadcast(comm, root, front)?);
        Ok(())
    }

    /// Returns a trained parameter's global weights, its count of updates, and its outer momentum.
    pub fn tensors(&self, index: usize) -> [Source<'_>; 3] {
        let mut found = None;
        for_each_group!(group in self.iter() => found = found.or_else(|| group.tensors(index)));
        found.expect("a trained parameter holds floats")
    }

    /// Takes a parameter's local weights as its global weights, and `state` as its count of updates and
    /// its outer momentum. With an empty `state`, the outer optimizer starts anew.
    pub fn load(
        &mut self,
        index: usize,
        front: &impl Front,
        state: &[(State, Source<'_>)],
    ) -> Result<()> {
        for_each_group!(group in self.iter_mut() => group.load(index, front, state)?);
        Ok(())
    }

    pub fn state(&self) -> OuterState {
        let mut state = OuterState::default();
        for_each_group!(group in self.iter() => group.append_state(&mut state));
        state
    }

    /// Takes what [`state`](Self::state) has returned. If it does not fit, this fails and changes nothing.
    pub fn set_state(&mut self, state: &OuterState) -> Result<()> {
        let (mut momentum, mut residual) = (&state.momentum[..], &state.residual[..]);
        let mut bytes = 0;
        for_each_group!(group in self.iter() => bytes += group.bytes());
        if ![0, self.state().momentum.len()].contains(&momentum.len())
            || ![0, bytes].contains(&residual.len())
        {
            return Err(error!(
                Checkpoint,
                "the outer optimizer in the checkpoint is that of another model or strategy"
            ));
        }
        for_each_group!(group in self.iter_mut() => group.take_state(&mut momentum, &mut residual));
        Ok(())
    }

    pub fn save_residuals<'a>(&'a self, checkpoint: &mut Checkpoint<'a>, rank: usize) {
        for_each_group!(group in self.iter() => group.save_residual(checkpoint, rank));
    }

    /// Replaces this rank's residuals. If the stored ones do not fit, it fails and changes nothing.
    pub fn load_residuals(
        &mut self,
        stored: &StoredCheckpoint,
        rank: usize,
        size: usize,
    ) -> Result<()> {
        for_each_group!(group in self.iter() => group.stored_residuals(stored)?);
        for_each_group!(group in self.iter_mut() => group.load_residual(stored, rank, size)?);
        Ok(())
    }
}
