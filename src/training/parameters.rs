//! The plain f32 tensors of a [`Replica`](super::Replica), and the arithmetic on their gradients.

use std::ops::Range;

use super::front::{DType, Front, Parameter, Reduction, Resume, State, Wait};
use super::source::{Sink, Source, fill, source};
use super::sparse::add;
use super::{Optimizer, SparseRows, sparse_allreduce};
use crate::{Communicator, Result, Shaped};

#[derive(Clone, Debug)]
pub(super) enum Gradient {
    Dense(Vec<f32>),
    Sparse(SparseRows),
}

impl Gradient {
    /// Returns a value for each of the parameter's `len` weights.
    fn into_dense(self, len: usize) -> Vec<f32> {
        let rows = match self {
            Self::Dense(values) => return values,
            Self::Sparse(rows) => rows,
        };
        let mut values = vec![0.0; len];
        rows.iter().for_each(|(id, row)| add(&mut values[id as usize * row.len()..], row));
        values
    }
}

pub(super) struct F32Parameters {
    /// Sorted by the names of the parameters.
    pub all: Vec<Weights>,
    pub optimizer: Optimizer,
}

/// The values of one parameter, with the optimizer's state for them.
pub(super) struct Weights {
    shape: Vec<usize>,
    pub values: Vec<f32>,
    /// If the model is sharded, the values that this rank steps. `state` is then only for those.
    share: Option<Range<usize>>,
    pub state: Vec<f32>,
    /// How often the values have been updated.
    pub updates: [u64; 1],
    /// What a sharded step has updated and not yet sent.
    updated: Option<Updated>,
}

/// The new values of a rank's share, or of those of its values that lie in some rows.
struct Updated {
    values: Vec<f32>,
    /// The rows that the ranks together have updated, if the gradient was sparse.
    rows: Option<Vec<u64>>,
}

/// Waits for the values that the other ranks have updated, and stores them.
type FinishGather = Box<dyn FnOnce(&mut Weights) -> Result<()>>;

impl Weights {
    pub fn new(
        values: Shaped<Vec<f32>>,
        share: Option<Range<usize>>,
        optimizer: &Optimizer,
    ) -> Self {
        let (shape, values) = (values.shape().into(), values.into_inner());
        let stepped = share.as_ref().map_or(values.len(), Range::len);
        let state = vec![0.0; stepped * optimizer.state_per_weight()];
        Self { shape, values, share, state, updates: [0], updated: None }
    }

    fn update(&mut self, optimizer: &Optimizer, gradient: Gradient, factor: f32) {
        let Self { values, share, state, updates: [updates], updated, .. } = self;
        let own = share.clone().unwrap_or(0..values.len());
        *updates += 1;
        match gradient {
            Gradient::Dense(mut gradient) => {
                if factor != 1.0 {
                    gradient.iter_mut().for_each(|value| *value *= factor);
                }
                optimizer.update(&mut values[own.clone()], state, &gradient, *updates);
                if share.is_some() {
                    gradient.copy_from_slice(&values[own]);
                    *updated = Some(Updated { values: gradient, rows: None });
                }
            }
            Gradient::Sparse(rows) => {
                let (mut rows, mut new) = (rows.coalesced(), Vec::new());
                rows.scale(factor);
                let (width, per_weight) = (rows.width(), optimizer.state_per_weight());
                for (id, gradient) in rows.iter() {
                    // A row may lie partly in this rank's share.
                    let row = id as usize * width;
                    let part = row.max(own.start)..own.end.min(row + width);
                    if part.is_empty() {
                        continue;
                    }
                    let gradient = &gradient[part.start - row..][..part.len()];
                    let state = &mut state[(part.start - own.start) * per_weight..];
                    let (values, state) =
                        (&mut values[part], &mut state[..gradient.len() * per_weight]);
                    optimizer.update(values, state, gradient, *updates);
                    if share.is_some() {
                        new.extend_from_slice(values);
                    }
                }
                *updated =
                    share.is_some().then(|| Updated { values: new, rows: Some(rows.ids().into()) });
            }
        }
    }

    /// Starts to gather what the ranks have updated. The values of a dense parameter are lent to the
    /// collective, and the returned function puts them back, even after an error.
    fn gather(&mut self, comm: &Communicator, name: &str) -> FinishGather {
        let Updated { values, rows } = self.updated.take().expect("the parameter has been updated");
        if let Some(rows) = rows {
            // The shares follow each other in rank order, so the result is the whole rows in order.
            let pending = comm.allgather_async(name, values);
            return Box::new(move |this| {
                let (new, width) = (pending.wait()?.into_inner(), this.width().max(1));
                for (id, row) in rows.into_iter().zip(new.chunks(width)) {
                    this.values[id as usize * width..][..width].copy_from_slice(row);
                }
                Ok(())
            });
        }
        let pending = comm.allgather_into_async(name, values, std::mem::take(&mut self.values));
        Box::new(|this| {
            let (outcome, values) = match pending.wait_or_recover() {
                Ok(((_, values), _)) => (Ok(()), values),
                Err((error, (_, values))) => (Err(error), values),
            };
            this.values = values;
            outcome
        })
    }

    fn width(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    /// Fails, with the reason, if `gradient` does not fit this parameter.
    pub fn check(&self, gradient: &Gradient) -> Result<(), String> {
        let (shape, rows) = (&self.shape, self.shape.first().map_or(0, |&rows| rows as u64));
        match gradient {
            Gradient::Dense(values) if values.len() != self.values.len() => {
                Err(format!("{} values do not fit the shape {shape:?}", values.len()))
            }
            Gradient::Sparse(sparse) if sparse.width() != self.width() => {
                Err(format!("rows of width {} do not fit the shape {shape:?}", sparse.width()))
            }
            Gradient::Sparse(sparse)
                if let Some(id) = sparse.ids().iter().find(|&&id| id >= rows) =>
            {
                Err(format!("row {id} is beyond the shape {shape:?}"))
            }
            _ => Ok(()),
        }
    }
}

impl Front for F32Parameters {
    type Gradient = Gradient;

    fn rates(&self) -> Vec<f64> {
        vec![self.optimizer.rate]
    }

    fn set_rates(&mut self, rates: &[f64]) {
        self.optimizer.rate = rates[0];
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        self.optimizer.settings()
    }

    fn is_sparse(gradient: &Gradient) -> bool {
        matches!(gradient, Gradient::Sparse(_))
    }

    fn add(sum: Gradient, more: Gradient) -> Result<Gradient> {
        Ok(match (sum, more) {
            (Gradient::Sparse(sum), Gradient::Sparse(more)) => Gradient::Sparse(sum.concat(more)),
            (Gradient::Dense(mut sum), other) | (other, Gradient::Dense(mut sum)) => {
                let other = other.into_dense(sum.len());
                add(&mut sum, &other);
                Gradient::Dense(sum)
            }
        })
    }

    fn reduce(&mut self, own: Option<Gradient>, args: &Reduction<'_>) -> Result<Wait<Gradient>> {
        let parameter = &self.all[args.index];
        // A parameter may have empty rows, but sparse rows have a width of at least 1.
        let width = parameter.width().max(1);
        match own.unwrap_or_else(|| Gradient::Sparse(SparseRows::empty(width))) {
            Gradient::Sparse(rows) if args.is_sparse => {
                let mut mean = sparse_allreduce(args.comm, args.name, &rows)?;
                mean.scale(1.0 / args.divisor as f32);
                Ok(Box::new(|| Ok(Gradient::Sparse(mean))))
            }
            own => {
                let wait = args.start(own.into_dense(parameter.values.len()));
                Ok(Box::new(|| wait().map(Gradient::Dense)))
            }
        }
    }

    fn apply(&mut self, gradients: Vec<(usize, Gradient)>, factor: f64) -> Result<()> {
        for (index, gradient) in gradients {
            self.all[index].update(&self.optimizer, gradient, factor as f32);
        }
        Ok(())
    }

    fn gather(&mut self, comm: &Communicator, name: &str, indices: &[usize]) -> Result<()> {
        let start =
            |&index: &usize| (index, self.all[index].gather(comm, &format!("{name}/{index}")));
        let waits: Vec<_> = indices.iter().map(start).collect();
        // All are waited for, even after an error, so that every parameter has its values again.
        let outcomes: Vec<_> =
            waits.into_iter().map(|(at, wait)| wait(&mut self.all[at])).collect();
        outcomes.into_iter().collect()
    }

    fn read_weights(&self, index: usize, sink: Sink<'_>) -> Result<()> {
        sink(bytemuck::cast_slice(&self.all[index].values))
    }

    fn write_weights(&mut self, index: usize, weights: Source<'_>) -> Result<()> {
        fill(&mut self.all[index].values, &weights)
    }
}

impl Resume for F32Parameters {
    fn state(&self, index: usize, parameter: &Parameter) -> Result<Vec<(State, Source<'_>)>> {
        let Weights { updates, state, .. } = &self.all[index];
        let roles = Self::state_of_rule(parameter, &self.optimizer);
        Ok(roles.into_iter().zip([source(updates), source(state)]).collect())
    }

    fn set_state(&mut self, index: usize, stored: Vec<(State, Source<'_>)>) -> Result<()> {
        let Weights { updates, state, .. } = &mut self.all[index];
        fill(updates, &stored[0].1)?;
        fill(state, &stored[1].1)
    }

    fn state_of_rule(parameter: &Parameter, rule: &Optimizer) -> Vec<State> {
        let len = parameter.elements() * rule.state_per_weight();
        vec![State::scalar("updates", DType::U64), State::per_weight("state", DType::F32, &[len])]
    }
}
