//! candle's tensors on a GPU. `scripts/build-candle-gpu` builds these tests, and the bundle runs them.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

#[allow(dead_code, unused_imports, reason = "the other GPU tests use the rest")]
mod harness;

use candle_core::cuda_backend::CudaStorage;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Storage, Tensor, Var};
use candle_nn::{SGD, VarMap};
use ringfuse::Communicator;
use ringfuse::training::Strategy;
use ringfuse::training::candle::{DistributedOptimizer, broadcast_variables};

use crate::harness::{Job, device, process_index};

/// Runs `body` on candle's usual device, which has the per-thread stream, and on one with its own stream.
fn on_both_streams(body: fn(&Communicator, &Device) -> Result<()>) -> ringfuse::Result<()> {
    let (comm, number) = (ringfuse::init()?, device(process_index()));
    for device in [Device::new_cuda(number), Device::new_cuda_with_stream(number)] {
        body(&comm, &device.unwrap()).unwrap();
    }
    comm.close()
}

fn add(variables: &VarMap, name: &str, values: &Tensor, device: &Device) -> Result<Var> {
    let variable = Var::from_tensor(&values.to_device(device)?)?;
    variables.data().lock().unwrap().insert(name.to_owned(), variable.clone());
    Ok(variable)
}

#[test]
fn variables_of_every_type_are_broadcast() {
    let body = |comm: &Communicator, device: &Device| {
        use DType::*;
        let of_rank = |rank: usize| Tensor::new(&[[1, 2], [3, rank as u8]], &Device::Cpu);
        let (variables, own) = (VarMap::new(), of_rank(comm.rank())?);
        let all = [U8, U32, I64, BF16, F16, F32, F64]
            .map(|dtype| add(&variables, dtype.as_str(), &own.to_dtype(dtype)?, device));
        broadcast_variables(comm, &variables, 1)?;
        for variable in all {
            let values = variable?.to_device(&Device::Cpu)?.to_dtype(U8)?;
            assert_eq!(values.to_vec2::<u8>()?, [[1, 2], [3, 1]]);
        }
        Ok(())
    };
    Job::new(|| on_both_streams(body)).run_ok(2);
}

/// An optimizer that stores each gradient in its variable. Unlike a real one, it launches no kernel.
struct KeepGradients(Vec<Var>);

impl candle_nn::Optimizer for KeepGradients {
    type Config = ();

    fn new(variables: Vec<Var>, (): ()) -> Result<Self> {
        Ok(Self(variables))
    }

    fn step(&mut self, gradients: &candle_core::backprop::GradStore) -> Result<()> {
        self.0.iter().try_for_each(|variable| variable.set(gradients.get(variable).unwrap()))
    }

    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn set_learning_rate(&mut self, _: f64) {}
}

#[test]
fn gradients_are_averaged_on_their_stream_and_the_ranks_own_are_left_alone() {
    let body = |comm: &Communicator, device: &Device| {
        let variables = VarMap::new();
        let weight = add(&variables, "weight", &Tensor::new(&[0_f32; 3], &Device::Cpu)?, device)?;
        let mut optimizer = DistributedOptimizer::<KeepGradients>::new(
            comm,
            "model",
            &variables,
            (),
            Strategy::new(),
        )?;
        for step in [1.0_f32, 2.0, 3.0] {
            let own = [step + 2.0 * comm.rank() as f32; 3];
            let mut gradients = Tensor::new(0_f32, &Device::Cpu)?.backward()?;
            gradients.insert(&weight, Tensor::new(&own, device)?);
            optimizer.step(comm, &gradients)?;
            assert_eq!(weight.to_vec1::<f32>()?, [step + 1.0; 3]);
            assert_eq!(gradients.get(&weight).unwrap().to_vec1::<f32>()?, own);
        }
        Ok(())
    };
    Job::new(|| on_both_streams(body)).run_ok(2);
}

#[test]
fn a_gathered_result_becomes_a_tensor_without_a_copy() {
    let body = |comm: &Communicator, device: &Device| {
        let own = Tensor::new(vec![comm.rank() as f32; comm.rank() + 1], device)?;
        let (storage, _) = own.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { panic!("the tensor is not on a GPU") };
        let all = comm.allgather("x", storage.as_cuda_slice::<f32>()?)?.into_inner();
        let all = Storage::Cuda(CudaStorage::wrap_cuda_slice(all, storage.device.clone()));
        let all = Tensor::from_storage(all, 3, BackpropOp::none(), false);
        assert_eq!(all.to_vec1::<f32>()?, [0.0, 1.0, 1.0]);
        Ok(())
    };
    Job::new(|| on_both_streams(body)).run_ok(2);
}

#[test]
fn sgd_on_a_gpu_takes_the_steps_of_the_mean_loss() {
    let body = |comm: &Communicator, device: &Device| {
        let variables = VarMap::new();
        let weight = add(&variables, "weight", &Tensor::new(8_f32, &Device::Cpu)?, device)?;
        let mut optimizer =
            DistributedOptimizer::<SGD>::new(comm, "model", &variables, 0.25, Strategy::new())?;
        // The ranks' targets are -2 and 2, so each step halves the weight.
        let target = Tensor::new(4.0 * comm.rank() as f32 - 2.0, device)?;
        for expected in [4.0, 2.0, 1.0] {
            optimizer.backward_step(comm, &(weight.as_tensor() - &target)?.sqr()?)?;
            assert_eq!(weight.to_scalar::<f32>()?, expected);
        }
        Ok(())
    };
    Job::new(|| on_both_streams(body)).on_real_gpus().inspect(|job| drop(job.run_ok(2)));
}
