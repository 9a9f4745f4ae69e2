//! The handwritten digits, and an ordinary perceptron for them. Nothing here is distributed.

use fastrand::Rng;

pub const BATCH: usize = 16;
const WIDTHS: [usize; 4] = [64, 128, 64, 10];
const MOMENTUM: f32 = 0.9;

pub struct Digit {
    pixels: Vec<f32>,
    label: usize,
}

/// The digits to train on, and every fifth one, which is held out.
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

/// Dense layers with ReLU between them. A layer has a row for each output: its weights, then its bias.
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

    /// The input of each layer, with a 1 for the bias at its end, and the last layer's output.
    fn forward(&self, digit: &Digit) -> (Vec<Vec<f32>>, Vec<f32>) {
        let (mut inputs, mut values) = (Vec::new(), digit.pixels.clone());
        for layer in &self.layers {
            let input: Vec<f32> = values.iter().map(|value| value.max(0.0)).chain([1.0]).collect();
            values = layer
                .chunks(input.len())
                .map(|row| row.iter().zip(&input).map(|(w, x)| w * x).sum())
                .collect();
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

    /// SGD with momentum, for one layer.
    pub fn update(&mut self, layer: usize, velocity: &mut [f32], gradient: &[f32], rate: f32) {
        for ((weight, velocity), gradient) in
            self.layers[layer].iter_mut().zip(velocity).zip(gradient)
        {
            *velocity = MOMENTUM * *velocity + gradient;
            *weight -= rate * *velocity;
        }
    }

    fn classify(&self, digit: &Digit) -> usize {
        let (_, scores) = self.forward(digit);
        (0..scores.len())
            .max_by(|&a, &b| scores[a].total_cmp(&scores[b]))
            .expect("there are classes")
    }

    /// Yields each layer's gradient, the last layer's first, and returns the summed cross-entropy.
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
            let mut gradient = vec![0.0; layer.len()];
            for (inputs, errors) in inputs.iter().zip(&mut errors) {
                let input = &inputs[index];
                let mut below = vec![0.0; input.len()];
                let rows = layer.chunks(input.len()).zip(gradient.chunks_mut(input.len()));
                for ((weights, gradient), error) in rows.zip(&*errors) {
                    gradient.iter_mut().zip(input).for_each(|(sum, x)| *sum += error * x);
                    below.iter_mut().zip(weights).for_each(|(sum, w)| *sum += error * w);
                }
                *errors = below
                    .iter()
                    .zip(input)
                    .map(|(&error, &x)| if x > 0.0 { error } else { 0.0 })
                    .collect();
            }
            emit(index, gradient);
        }
        loss
    }
}
