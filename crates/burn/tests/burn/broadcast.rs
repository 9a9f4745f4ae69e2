use burn::module::{Module, Param, ParamId};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::tensor::quantization::QuantScheme;
use burn::tensor::{Bool, DType, Int, Tensor};
use ringfuse::ErrorKind;
use ringfuse_burn::broadcast_module;

use crate::model::{Network, device, noise, weights};
use crate::{assert_mentions, job, same_on_all_ranks};

/// A module with parameters of many types, and with running statistics.
#[derive(Module, Debug)]
pub struct Mixed {
    pub floats: Vec<Param<Tensor<2>>>,
    quantized: Param<Tensor<2>>,
    counts: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
    pub norm: BatchNorm,
}

impl Mixed {
    pub fn new(seed: usize) -> Self {
        let float =
            |dtype| Param::from_tensor(noise(&[seed, 9], 3, &device()).cast(dtype).detach());
        let quantized =
            noise(&[seed, 6], 4, &device().inner()).quantize_dynamic(&QuantScheme::default());
        let norm = BatchNormConfig::new(3).init(&device());
        // This updates the running statistics.
        drop(norm.forward(noise(&[seed, 7, 8], 3, &device())));
        Self {
            floats: [DType::F16, DType::BF16, DType::F32, DType::F64].map(float).into(),
            quantized: Param::initialized(ParamId::new(), Tensor::from_inner(quantized)),
            counts: Param::initialized(
                ParamId::new(),
                Tensor::from_data([seed as i32, -4], &device()),
            ),
            mask: Param::initialized(
                ParamId::new(),
                Tensor::from_data([seed == 1, true], &device()),
            ),
            norm,
        }
    }

    pub fn values(&self) -> (Vec<f32>, Vec<DType>, Vec<i64>, Vec<bool>) {
        (
            weights(self),
            self.floats.iter().map(|float| float.dtype()).collect(),
            self.counts.to_data().iter().collect(),
            self.mask.to_data().iter().collect(),
        )
    }
}

#[test]
fn all_ranks_get_the_parameters_and_the_running_statistics_of_the_root() {
    let results = job(3, |comm| {
        let mut module = Mixed::new(comm.rank());
        broadcast_module(&comm, &mut module, 1)?;
        Ok(module.values())
    });
    assert_eq!(same_on_all_ranks(results), Mixed::new(1).values());
}

#[test]
fn parameters_keep_their_ids_and_stay_frozen_or_trainable() {
    job(2, |comm| {
        let mut network = Network::new(comm.rank());
        network.hidden = network.hidden.no_grad();
        let id = network.output.weight.id;
        broadcast_module(&comm, &mut network, 0)?;
        let gradients = network.gradients(&[1, 2]);
        assert_eq!(gradients.len(), 2);
        assert!(gradients.get::<2>(id).is_some());
        Ok(())
    });
}

#[test]
fn a_parameter_whose_shape_differs_is_named_on_all_ranks() {
    let errors = job(2, |comm| {
        let mut network = Network::with_width(0, 5 + comm.rank());
        Ok(broadcast_module(&comm, &mut network, 0).unwrap_err())
    });
    let error = same_on_all_ranks(errors);
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    assert_mentions(error, &["hidden.bias", "[5]", "[6]"]);
}

#[test]
fn a_parameter_whose_type_differs_is_named_on_all_ranks() {
    let errors = job(2, |comm| {
        let mut module = Mixed::new(0);
        module.floats.swap(0, comm.rank());
        Ok(broadcast_module(&comm, &mut module, 0).unwrap_err())
    });
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_mentions(error, &["floats.0", "f16"]);
    }
}
