//! The tensors of a [`Replica`](super::Replica), and the arithmetic on their gradients.

use super::sparse::add;
use super::stepper::{Model, Reducing, Reduction};
use super::{Optimizer, SparseRows, sparse_allreduce};
use crate::Result;

#[derive(Clone, Debug)]
pub(super) enum Gradient {
    Dense(Vec<f32>),
    Sparse(SparseRows),
}

pub(super) struct Parameters {
    /// Sorted by name.
    pub all: Vec<Parameter>,
    pub optimizer: Optimizer,
    pub outer: Option<Optimizer>,
}

pub(super) struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub own: Weights,
    /// Under local SGD, what all ranks last agreed on.
    pub shared: Option<Weights>,
}

pub(super) struct Weights {
    pub values: Vec<f32>,
    pub state: Vec<f32>,
    pub updates: [u64; 1],
}

impl Weights {
    pub fn new(values: Vec<f32>, optimizer: &Optimizer) -> Self {
        Self { state: vec![0.0; values.len() * optimizer.state_per_weight()], values, updates: [0] }
    }

    fn update(&mut self, optimizer: &Optimizer, gradient: Gradient, factor: f32) {
        let Self { values, state, updates: [updates] } = self;
        *updates += 1;
        match gradient {
            Gradient::Dense(mut gradient) => {
                gradient.iter_mut().for_each(|value| *value *= factor);
                optimizer.update(values, state, &gradient, *updates);
            }
            Gradient::Sparse(rows) => {
                let mut rows = rows.merged();
                rows.scale(factor);
                let (width, state_width) =
                    (rows.width(), rows.width() * optimizer.state_per_weight());
                for (row, gradient) in rows.iter().map(|(id, gradient)| (id as usize, gradient)) {
                    let state = &mut state[row * state_width..][..state_width];
                    optimizer.update(
                        &mut values[row * width..][..width],
                        state,
                        gradient,
                        *updates,
                    );
                }
            }
        }
    }
}

impl Parameter {
    /// The weights and the state that are the same on all ranks.
    pub fn common_mut(&mut self) -> &mut Weights {
        self.shared.as_mut().unwrap_or(&mut self.own)
    }

    pub fn adopt_shared(&mut self) {
        if let Some(shared) = &self.shared {
            self.own.values.copy_from_slice(&shared.values);
        }
    }

    fn width(&self) -> usize {
        self.shape.iter().skip(1).product()
    }

    pub fn check(&self, gradient: &Gradient) -> Result<(), String> {
        let (shape, rows) = (&self.shape, self.shape.first().map_or(0, |&rows| rows as u64));
        match gradient {
            Gradient::Dense(values) if values.len() != self.own.values.len() => {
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

    fn densify(&self, gradient: Option<Gradient>) -> Vec<f32> {
        if let Some(Gradient::Dense(values)) = gradient {
            return values;
        }
        let mut values = vec![0.0; self.own.values.len()];
        if let Some(Gradient::Sparse(rows)) = gradient {
            rows.iter().for_each(|(id, row)| add(&mut values[id as usize * row.len()..], row));
        }
        values
    }
}

impl Parameters {
    pub fn find(&self, name: &str) -> Option<usize> {
        self.all.binary_search_by_key(&name, |parameter| &parameter.name).ok()
    }
}

impl Model for Parameters {
    type Gradient = Gradient;

    fn names(&self) -> Vec<&str> {
        self.all.iter().map(|parameter| &parameter.name[..]).collect()
    }

    fn rate(&self) -> f64 {
        self.optimizer.rate
    }

    fn set_rate(&mut self, rate: f64) {
        self.optimizer.rate = rate;
    }

    fn is_sparse(gradient: &Gradient) -> bool {
        matches!(gradient, Gradient::Sparse(_))
    }

    fn add(&self, index: usize, sum: Gradient, more: Gradient) -> Result<Gradient> {
        Ok(match (sum, more) {
            (Gradient::Sparse(mut sum), Gradient::Sparse(more)) => {
                sum.append(more);
                Gradient::Sparse(sum)
            }
            (sum, more) => {
                let [mut sum, more] =
                    [sum, more].map(|gradient| self.all[index].densify(Some(gradient)));
                add(&mut sum, &more);
                Gradient::Dense(sum)
            }
        })
    }

    fn reduce(
        &self,
        index: usize,
        gradient: Option<Gradient>,
        how: &Reduction<'_>,
    ) -> Result<Reducing<Gradient>> {
        let parameter = &self.all[index];
        if !how.is_sparse {
            let pending =
                how.comm.allreduce_async(&how.name, parameter.densify(gradient), how.options);
            return Ok(Box::new(|| pending.wait().map(Gradient::Dense)));
        }
        let rows = match gradient {
            Some(Gradient::Sparse(rows)) => rows,
            _ => SparseRows::new(Vec::new(), Vec::new(), parameter.width())?,
        };
        let mut mean = sparse_allreduce(how.comm, &how.name, &rows)?;
        mean.scale(1.0 / how.divisor as f32);
        Ok(Box::new(|| Ok(Gradient::Sparse(mean))))
    }

    fn apply(&mut self, gradients: Vec<Option<Gradient>>, factor: f64) -> Result<()> {
        for (parameter, gradient) in self.all.iter_mut().zip(gradients) {
            if let Some(gradient) = gradient {
                parameter.own.update(&self.optimizer, gradient, factor as f32);
            }
        }
        Ok(())
    }

    fn drift(&self) -> Result<Vec<Option<Gradient>>> {
        let drift = |Parameter { own, shared, .. }: &Parameter| {
            let pairs = shared.as_ref()?.values.iter().zip(&own.values);
            Some(Gradient::Dense(pairs.map(|(shared, own)| shared - own).collect()))
        };
        Ok(self.all.iter().map(drift).collect())
    }

    fn apply_outer(&mut self, drift: Vec<Option<Gradient>>) -> Result<()> {
        for (parameter, drift) in self.all.iter_mut().zip(drift) {
            if let Some((outer, drift)) = self.outer.zip(drift) {
                parameter.common_mut().update(&outer, drift, 1.0);
                parameter.adopt_shared();
            }
        }
        Ok(())
    }
}
