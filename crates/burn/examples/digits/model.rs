//! The handwritten digits, and an ordinary convolutional network for them. Nothing here is
//! distributed.

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::activation::relu;
use burn::tensor::{Device, Int, Tensor, TensorData};

/// The 8 by 8 pixels of a digit, from 0 to 16, and then its label.
pub type Digit = Vec<u8>;

/// Returns the digits to train on, and the digits to test on. Every fifth digit is for the test.
pub fn load() -> (Vec<Digit>, Vec<Digit>) {
    let (mut training, mut held_out) = (Vec::new(), Vec::new());
    for (index, row) in include_str!("../../../../examples/data/digits.csv").lines().enumerate() {
        let digit = row.split(',').map(|field| field.parse().expect("a small number")).collect();
        if index % 5 == 0 { held_out.push(digit) } else { training.push(digit) }
    }
    (training, held_out)
}

#[derive(Clone)]
pub struct Batch {
    images: Tensor<4>,
    labels: Tensor<1, Int>,
}

impl Batch {
    pub fn new<'a>(digits: impl IntoIterator<Item = &'a Digit>, device: &Device) -> Self {
        let (mut pixels, mut labels) = (Vec::new(), Vec::new());
        for digit in digits {
            pixels.extend(digit[..64].iter().map(|&pixel| f32::from(pixel) / 8.0 - 0.6));
            labels.push(i32::from(digit[64]));
        }
        let images = Tensor::from_data(TensorData::new(pixels, [labels.len(), 1, 8, 8]), device);
        Self { images, labels: Tensor::from_data(&labels[..], device) }
    }
}

/// Two convolutions of 3 by 3, and two dense layers.
#[derive(Module, Debug)]
pub struct Network {
    convolutions: [Conv2d; 2],
    hidden: Linear,
    output: Linear,
}

impl Network {
    /// The first convolution has `channels` channels. The later layers grow with it.
    pub fn new(channels: usize, device: &Device) -> Self {
        let convolution = |channels| Conv2dConfig::new(channels, [3, 3]).init(device);
        Self {
            convolutions: [[1, channels], [channels, 2 * channels]].map(convolution),
            hidden: LinearConfig::new(2 * channels * 4 * 4, 4 * channels).init(device),
            output: LinearConfig::new(4 * channels, 10).init(device),
        }
    }

    fn scores(&self, images: Tensor<4>) -> Tensor<2> {
        let features = self.convolutions.iter().fold(images, |x, layer| relu(layer.forward(x)));
        self.output.forward(relu(self.hidden.forward(features.flatten(1, 3))))
    }

    /// Returns the mean cross-entropy.
    pub fn loss(&self, batch: Batch) -> Tensor<1> {
        let loss = CrossEntropyLossConfig::new().init(&batch.images.device());
        loss.forward(self.scores(batch.images), batch.labels)
    }

    /// Returns how many digits of the batch the network reads correctly.
    pub fn count_correct(&self, batch: Batch) -> u32 {
        let guesses = self.scores(batch.images).argmax(1).flatten(0, 1);
        guesses.equal(batch.labels).int().sum().into_scalar()
    }
}
