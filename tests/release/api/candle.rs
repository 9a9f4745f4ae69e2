//! `ringfuse::training::candle`, and what else the `candle` feature adds.

use ringfuse::training::candle::candle_core::Tensor;
use ringfuse::training::candle::candle_core::backprop::GradStore;
use ringfuse::training::candle::candle_nn::VarMap;
use ringfuse::training::candle::{
    DistributedOptimizer, Resumable, broadcast_variables, candle_core, candle_nn,
};
use ringfuse::training::{Checkpoint, Optimizer, Participant, StoredCheckpoint, Strategy};
use ringfuse::{Communicator, Error};

function!(broadcast_variables => fn(&Communicator, &VarMap, usize) -> candle_core::Result<()>);

// DistributedOptimizer
function!(
    for[O: candle_nn::Optimizer]
    DistributedOptimizer::<O>::new =>
    fn(&Communicator, &str, &VarMap, O::Config, Strategy)
        -> candle_core::Result<DistributedOptimizer<O>>
);
function!(
    for[O: candle_nn::Optimizer]
    DistributedOptimizer::<O>::step =>
    fn(&mut DistributedOptimizer<O>, &Communicator, &GradStore) -> candle_core::Result<()>
);
function!(
    for[O: candle_nn::Optimizer]
    DistributedOptimizer::<O>::backward_step =>
    fn(&mut DistributedOptimizer<O>, &Communicator, &Tensor) -> candle_core::Result<()>
);
function!(
    for[O: candle_nn::Optimizer]
    DistributedOptimizer::<O>::steps =>
    fn(&DistributedOptimizer<O>) -> u64
);
function!(
    for[O: candle_nn::Optimizer]
    DistributedOptimizer::<O>::get_ref =>
    fn(&DistributedOptimizer<O>) -> &O
);
function!(
    for[O: candle_nn::Optimizer]
    DistributedOptimizer::<O>::get_mut =>
    fn(&mut DistributedOptimizer<O>) -> &mut O
);
function!(
    for['a]
    DistributedOptimizer::<Resumable>::save =>
    fn(&'a DistributedOptimizer<Resumable>, &mut Checkpoint<'a>) -> candle_core::Result<()>
);
function!(
    DistributedOptimizer::<Resumable>::load =>
    fn(&mut DistributedOptimizer<Resumable>, &StoredCheckpoint) -> candle_core::Result<()>
);
implements!(for[O: candle_nn::Optimizer + Send] DistributedOptimizer<O>: Send);
implements!(for[O: candle_nn::Optimizer + Sync] DistributedOptimizer<O>: Sync);
implements!(for[O: candle_nn::Optimizer + Unpin] DistributedOptimizer<O>: Unpin);
implements!(for[O: candle_nn::Optimizer] DistributedOptimizer<O>: Participant);

// Resumable
implements!(Resumable: Send + Sync + Unpin + candle_nn::Optimizer<Config = Optimizer>);

// Error
implements!(candle_core::Error: From<Error>);
