//! Local SGD on weights of each type. `tests/python/ranks/test_local_sgd.py` runs the same cases, so the
//! two fronts must get the same bits.

use ringfuse::training::front::*;
use ringfuse::training::{Participant, Strategy, finish_epoch};
use ringfuse::{Communicator, Element, Result, bf16, f16};

use crate::{job, same_on_all_ranks};

const WEIGHTS: usize = 6;

/// One parameter, whose inner optimizer subtracts the gradient and rounds once.
struct Weights<T> {
    values: Vec<T>,
    widen: fn(T) -> f64,
    round: fn(f64) -> T,
}

impl<T: Element> Front for Weights<T> {
    type Gradient = Vec<f64>;

    fn apply(&mut self, gradients: Vec<(usize, Vec<f64>)>, _: f64) -> Result<()> {
        for (value, gradient) in self.values.iter_mut().zip(&gradients[0].1) {
            *value = (self.round)((self.widen)(*value) - gradient);
        }
        Ok(())
    }

    fn read_weights(&self, _: usize, sink: Sink<'_>) -> Result<()> {
        source(&self.values)(sink)
    }

    fn write_weights(&mut self, _: usize, weights: Source<'_>) -> Result<()> {
        fill(&mut self.values, &weights)
    }

    fn rates(&self) -> Vec<f64> {
        unreachable!("under local SGD each rank keeps its own rate")
    }

    fn set_rates(&mut self, _: &[f64]) {
        unreachable!("under local SGD each rank keeps its own rate")
    }

    fn add(_: Vec<f64>, _: Vec<f64>) -> Result<Vec<f64>> {
        unreachable!("the cases do not accumulate")
    }

    fn reduce(&mut self, _: Option<Vec<f64>>, _: &Reduction<'_>) -> Result<Wait<Vec<f64>>> {
        unreachable!("local SGD reduces no gradient")
    }

    fn gather(&mut self, _: &Communicator, _: &str, _: &[usize]) -> Result<()> {
        unreachable!("local SGD is not sharded")
    }
}

struct Model<T: Element>(DataParallel<Weights<T>>);

impl<T: Element> Participant for Model<T> {}

impl<T: Element> Sealed for Model<T> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn has_unsent_work(&self) -> bool {
        self.0.has_unsent_work()
    }

    fn take_part(&mut self, comm: &Communicator, _: StepKind) -> Result<()> {
        self.0.take_part(comm)
    }
}

fn train<T: Element>(
    dtype: DType,
    batches: Vec<usize>,
    widen: fn(T) -> f64,
    round: fn(f64) -> T,
) -> Vec<f64> {
    same_on_all_ranks(job(batches.len(), move |comm| -> Result<_> {
        let values = (0..WEIGHTS).map(|index| round(index as f64 / 4.0)).collect();
        let parameter =
            Parameter { name: "w".into(), shape: vec![WEIGHTS], dtype, is_trained: true };
        let strategy = Strategy::new().local_sgd(2).outer_rate(0.7).outer_momentum(0.9);
        let front = Weights { values, widen, round };
        let mut model = Model(DataParallel::new(comm, "model", vec![parameter], front, strategy)?);
        for step in 0..batches[comm.rank()] {
            let slope = |index| ((7 * index + 3 * step + 5 * comm.rank()) % 11) as f64 / 256.0;
            model.0.step(comm, vec![Some((0..WEIGHTS).map(slope).collect())])?;
        }
        finish_epoch(comm, &mut [&mut model])?;
        Ok(model.0.front.values.into_iter().map(widen).collect())
    }))
}

#[test]
fn each_type_ends_in_the_weights_that_pytorch_gets() {
    let cases = include_str!("local_sgd_cases.txt").lines().filter(|line| !line.starts_with('#'));
    let mut wrong = Vec::new();
    for case in cases {
        let [dtype, batches, expected] = case.split('|').collect::<Vec<_>>()[..] else {
            panic!("{case:?} does not have three columns");
        };
        let batches = batches.split_whitespace().map(|count| count.parse().unwrap()).collect();
        let ours = match dtype.trim() {
            "float16" => train(DType::F16, batches, f16::to_f64, |it| f16::from_f32(it as f32)),
            "bfloat16" => train(DType::Bf16, batches, bf16::to_f64, |it| bf16::from_f32(it as f32)),
            "float32" => train(DType::F32, batches, f64::from, |it| it as f32),
            "float64" => train(DType::F64, batches, f64::from, f64::from),
            other => panic!("there is no type {other}"),
        };
        let expected = expected.split_whitespace().map(|weight| weight.parse::<f64>().unwrap());
        if !expected.eq(ours.iter().copied()) {
            wrong.push(format!("{case} gives {ours:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
