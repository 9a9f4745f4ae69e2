//! The handwritten digits, and an ordinary multilayer perceptron for them. Nothing here is
//! distributed.
//!
//! The innermost loops use `while`, because that is many times faster than an iterator in a build
//! without optimisation.

use fastrand::Rng;

pub const BATCH: usize = 16;
const WIDTHS: [usize; 4] = [64, 128, 64, 10];
const MOMENTUM: f32 = 0.9;

pub struct Digit {
    pixels: Vec<f32>,
    label: usize,
}

/// Returns the digits to train on, and the digits to test on. Every fifth digit is for the test.
pub fn load() -> (Vec<Digit>, Vec<Digit>) {
    let (mut training, mut held_out) = (Vec::new(), Vec::new());
    for (index, row) in include_str!("../data/digits.csv").lines().enumerate() {
        let numbers: Vec<u8> =
            row.split(',').map(|field| field.parse().expect("a small number")).collect();
        let pixels = numbers[..WIDTHS[0]].iter().map(|&pixel| f32::from(pixel) / 16.0).collect();
        let digit = Digit { pixels, label: numbers[WIDTHS[0]].into() };
        if index % 5 == 0 { held_out.push(digit) } else { training.push(digit) }
    }
    (training, held_out)
}

/// The input of a layer, as the index and the value of each entry that is not zero. After a ReLU
/// about half of the entries are zero, so leaving them out halves the work.
type Input = Vec<(usize, f32)>;

/// Dense layers with a ReLU between them. A layer has one row for each of its outputs. The row
/// holds the output's weights, and then its bias.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Network {
    pub layers: Vec<Vec<f32>>,
}

impl Network {
    pub fn new(rng: &mut Rng) -> Self {
        let layer = |widths: &[usize]| {
            let bound = (6.0 / widths[0] as f32).sqrt();
            (0..(widths[0] + 1) * widths[1]).map(|_| (2.0 * rng.f32() - 1.0) * bound).collect()
        };
        Self { layers: WIDTHS.windows(2).map(layer).collect() }
    }

    /// Returns the input of each layer, and the output of the last layer.
    fn forward(&self, digit: &Digit) -> (Vec<Input>, Vec<f32>) {
        let (mut inputs, mut values) = (Vec::new(), digit.pixels.clone());
        for layer in &self.layers {
            // The bias is the weight of an input that is always 1.
            values.push(1.0);
            let input: Input = values.iter().copied().enumerate().filter(|it| it.1 > 0.0).collect();
            values = layer.chunks(values.len()).map(|row| dot(row, &input)).collect();
            inputs.push(input);
        }
        (inputs, values)
    }

    pub fn accuracy(&self, digits: &[Digit]) -> f64 {
        let correct = digits.iter().filter(|digit| self.classify(digit) == digit.label);
        correct.count() as f64 / digits.len() as f64
    }

    pub fn zeros(&self) -> Vec<Vec<f32>> {
        self.layers.iter().map(|layer| vec![0.0; layer.len()]).collect()
    }

    /// Makes one step of SGD with momentum on one layer.
    pub fn update(&mut self, layer: usize, velocity: &mut [f32], gradient: &[f32], rate: f32) {
        let weights = &mut self.layers[layer][..];
        let mut at = 0;
        while at < weights.len() {
            velocity[at] = MOMENTUM * velocity[at] + gradient[at];
            weights[at] -= rate * velocity[at];
            at += 1;
        }
    }

    fn classify(&self, digit: &Digit) -> usize {
        let (_, scores) = self.forward(digit);
        (0..scores.len())
            .max_by(|&a, &b| scores[a].total_cmp(&scores[b]))
            .expect("there are classes")
    }

    /// Passes each layer's index and gradient to `emit`, starting with the last layer. Returns the
    /// sum of the cross-entropy over the batch.
    pub fn backward(&self, batch: &[&Digit], mut emit: impl FnMut(usize, Vec<f32>)) -> f32 {
        let (inputs, mut errors): (Vec<_>, Vec<_>) =
            batch.iter().map(|digit| self.forward(digit)).unzip();
        let mut loss = 0.0;
        for (scores, digit) in errors.iter_mut().zip(batch) {
            let top = scores.iter().copied().fold(f32::MIN, f32::max);
            let log_total = top + scores.iter().map(|score| (score - top).exp()).sum::<f32>().ln();
            loss += log_total - scores[digit.label];
            for (class, score) in scores.iter_mut().enumerate() {
                *score =
                    ((*score - log_total).exp() - f32::from(class == digit.label)) / BATCH as f32;
            }
        }
        for (index, layer) in self.layers.iter().enumerate().rev() {
            let (mut gradient, width) = (vec![0.0; layer.len()], WIDTHS[index] + 1);
            for (inputs, errors) in inputs.iter().zip(&mut errors) {
                let mut errors_below = vec![0.0; width];
                let rows = layer.chunks(width).zip(gradient.chunks_mut(width));
                for ((weights, gradient), &error) in rows.zip(&*errors) {
                    if error != 0.0 {
                        propagate(error, &inputs[index], weights, gradient, &mut errors_below);
                    }
                }
                *errors = errors_below;
            }
            emit(index, gradient);
        }
        loss
    }
}

fn dot(weights: &[f32], input: &[(usize, f32)]) -> f32 {
    let (mut sum, mut at) = (0.0, 0);
    while at < input.len() {
        let (index, x) = input[at];
        sum += weights[index] * x;
        at += 1;
    }
    sum
}

/// Adds the `error` of one output to the `gradient` of that output's `weights`, and to the errors
/// of the layer `below`. An input that the ReLU has made zero gets no error.
fn propagate(
    error: f32,
    input: &[(usize, f32)],
    weights: &[f32],
    gradient: &mut [f32],
    below: &mut [f32],
) {
    let mut at = 0;
    while at < input.len() {
        let (index, x) = input[at];
        gradient[index] += error * x;
        below[index] += error * weights[index];
        at += 1;
    }
}
