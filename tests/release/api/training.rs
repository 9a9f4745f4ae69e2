//! `ringfuse::training`.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::ops::Index;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};

use ringfuse::elastic::Attempt;
use ringfuse::training::{
    Checkpoint, Commits, Embedding, EmbeddingOptions, Gradients, Optimizer, Origin, Participant,
    Replica, Restored, Sampler, SparseRows, StoredCheckpoint, Strategy, average_gradients,
    broadcast_parameters, finish_epoch, sparse_allreduce,
};
use ringfuse::{Communicator, Compression, Element, Result, Shaped};
use serde::Serialize;
use serde::de::DeserializeOwned;

function!(
    for[T: Element]
    average_gradients::<T> =>
    fn(&Communicator, &mut BTreeMap<String, Vec<T>>) -> Result<()>
);
function!(
    for['a, T: Element, A1: IntoIterator<Item = (&'a str, &'a mut [T])>]
    broadcast_parameters::<T> =>
    fn(&Communicator, A1, usize) -> Result<()>
);
function!(finish_epoch => fn(&Communicator, &mut [&mut dyn Participant]) -> Result<()>);
function!(sparse_allreduce => fn(&Communicator, &str, &SparseRows) -> Result<SparseRows>);

// Checkpoint
function!(for['a] Checkpoint::<'a>::new => fn() -> Checkpoint<'a>);
function!(
    for['a, T: Element, A1: Into<String>]
    Checkpoint::<'a>::replicated::<T> =>
    for<'s> fn(&'s mut Checkpoint<'a>, A1, &'a [T], &[usize]) -> &'s mut Checkpoint<'a>
);
function!(
    for['a, T: Element, A1: Into<String>]
    Checkpoint::<'a>::part::<T> =>
    for<'s> fn(&'s mut Checkpoint<'a>, A1, &'a [T], &[usize]) -> &'s mut Checkpoint<'a>
);
function!(
    for['a]
    Checkpoint::<'a>::keep =>
    for<'s> fn(&'s mut Checkpoint<'a>, usize) -> &'s mut Checkpoint<'a>
);
function!(
    for['a, A1: AsRef<Path>]
    Checkpoint::<'a>::save =>
    fn(&Checkpoint<'a>, &Communicator, A1) -> Result<PathBuf>
);
implements!(for['a] Checkpoint<'a>: Unpin);
implements!(Checkpoint<'_>: Default);

// Commits
function!(for['a, 'b: 'a] Commits::<'a>::new => fn(&'a Attempt<'b>) -> Commits<'a>);
function!(for['a, A1: Into<PathBuf>] Commits::<'a>::folder => fn(Commits<'a>, A1) -> Commits<'a>);
function!(
    for['a, S: DeserializeOwned]
    Commits::<'a>::restore::<S> =>
    fn(&mut Commits<'a>, &mut S) -> Result<Option<Restored>>
);
function!(
    for['a, S: Serialize]
    Commits::<'a>::commit::<S> =>
    fn(&Commits<'a>, &S, Checkpoint<'_>) -> Result<()>
);
function!(
    for['a, S: Serialize]
    Commits::<'a>::save::<S> =>
    fn(&Commits<'a>, &S, Checkpoint<'_>) -> Result<()>
);

// Embedding
function!(Embedding::new => fn(&Communicator, &str, EmbeddingOptions) -> Result<Embedding>);
function!(Embedding::lookup => fn(&mut Embedding, &Communicator, &[u64]) -> Result<Vec<f32>>);
function!(Embedding::peek => fn(&mut Embedding, &Communicator, &[u64]) -> Result<Vec<f32>>);
function!(Embedding::step => fn(&mut Embedding, &Communicator, &[u64], &[f32]) -> Result<()>);
function!(Embedding::steps => fn(&Embedding) -> u64);
function!(Embedding::local_rows => fn(&Embedding) -> usize);
function!(for['a] Embedding::save => fn(&'a Embedding, &mut Checkpoint<'a>));
function!(Embedding::load => fn(&mut Embedding, &StoredCheckpoint) -> Result<()>);
implements!(Embedding: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Participant);

// EmbeddingOptions
const fn embedding_options_new(width: usize, optimizer: Optimizer) -> EmbeddingOptions {
    EmbeddingOptions::new(width, optimizer)
}

const fn embedding_options_parts(this: EmbeddingOptions, parts: usize) -> EmbeddingOptions {
    EmbeddingOptions::parts(this, parts)
}

const fn embedding_options_admit_after(this: EmbeddingOptions, sightings: u64) -> EmbeddingOptions {
    EmbeddingOptions::admit_after(this, sightings)
}

const fn embedding_options_evict_after(this: EmbeddingOptions, steps: u64) -> EmbeddingOptions {
    EmbeddingOptions::evict_after(this, steps)
}

const fn embedding_options_initial(
    this: EmbeddingOptions,
    seed: u64,
    scale: f32,
) -> EmbeddingOptions {
    EmbeddingOptions::initial(this, seed, scale)
}

implements!(
    EmbeddingOptions:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
);

// Gradients
function!(Gradients::new => fn() -> Gradients);
function!(for[A1: Into<String>] Gradients::dense => fn(Gradients, A1, Vec<f32>) -> Gradients);
function!(for[A1: Into<String>] Gradients::sparse => fn(Gradients, A1, SparseRows) -> Gradients);
implements!(Gradients: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Default);

// Optimizer
const fn optimizer_sgd(rate: f64) -> Optimizer {
    Optimizer::sgd(rate)
}

const fn optimizer_adamw(rate: f64) -> Optimizer {
    Optimizer::adamw(rate)
}

const fn optimizer_momentum(this: Optimizer, momentum: f64) -> Optimizer {
    Optimizer::momentum(this, momentum)
}

const fn optimizer_nesterov(this: Optimizer) -> Optimizer {
    Optimizer::nesterov(this)
}

const fn optimizer_weight_decay(this: Optimizer, weight_decay: f64) -> Optimizer {
    Optimizer::weight_decay(this, weight_decay)
}

const fn optimizer_second_beta(this: Optimizer, second_beta: f64) -> Optimizer {
    Optimizer::second_beta(this, second_beta)
}

const fn optimizer_epsilon(this: Optimizer, epsilon: f64) -> Optimizer {
    Optimizer::epsilon(this, epsilon)
}

function!(Optimizer::state_per_weight => fn(&Optimizer) -> usize);
function!(Optimizer::update => fn(&Optimizer, &mut [f32], &mut [f32], &[f32], u64));
implements!(
    Optimizer: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq
);

// Origin
variants!(Origin: Commit, Copy, Checkpoint);

// Participant
implements!(Replica: Participant);

// Replica
function!(
    for[A1: Into<String>, A2: IntoIterator<Item = (A1, Shaped<Vec<f32>>)>]
    Replica::new =>
    fn(&Communicator, &str, A2, Optimizer, Strategy) -> Result<Replica>
);
function!(Replica::step => fn(&mut Replica, &Communicator, Gradients) -> Result<()>);

fn replica_parameters(this: &Replica) -> impl Iterator<Item = (&str, &[f32])> {
    Replica::parameters(this)
}

function!(Replica::steps => fn(&Replica) -> u64);
function!(Replica::set_rate => fn(&mut Replica, f64));
function!(Replica::broadcast => fn(&mut Replica, &Communicator, usize) -> Result<()>);
function!(for['a] Replica::save => fn(&'a Replica, &mut Checkpoint<'a>) -> Result<()>);
function!(Replica::load => fn(&mut Replica, &StoredCheckpoint) -> Result<()>);
implements!(Replica: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(for['a] Replica: Index<&'a str, Output = [f32]>);

// Restored
function!(Restored::checkpoint => fn(&Restored) -> &StoredCheckpoint);
function!(Restored::origin => fn(&Restored) -> Origin);

// Sampler
const fn sampler_new(len: usize) -> Sampler {
    Sampler::new(len)
}

const fn sampler_seed(this: Sampler, seed: u64) -> Sampler {
    Sampler::seed(this, seed)
}

const fn sampler_in_order(this: Sampler) -> Sampler {
    Sampler::in_order(this)
}

function!(Sampler::shard => fn(&Sampler, &Communicator, u64) -> Vec<usize>);

fn sampler_batches(
    this: &Sampler,
    comm: &Communicator,
    epoch: u64,
    done: usize,
    batch_size: usize,
) -> impl Iterator<Item = (Vec<usize>, usize)> + use<> {
    Sampler::batches(this, comm, epoch, done, batch_size)
}

implements!(
    Sampler:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq
);

// SparseRows
function!(SparseRows::new => fn(Vec<u64>, Vec<f32>, usize) -> Result<SparseRows>);
function!(SparseRows::ids => fn(&SparseRows) -> &[u64]);
function!(SparseRows::values => fn(&SparseRows) -> &[f32]);
function!(SparseRows::width => fn(&SparseRows) -> usize);

fn sparse_rows_iter(this: &SparseRows) -> impl Iterator<Item = (u64, &[f32])> {
    SparseRows::iter(this)
}

function!(SparseRows::scale => fn(&mut SparseRows, f32));
implements!(
    SparseRows: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + PartialEq
);

// StoredCheckpoint
function!(
    for[A1: AsRef<Path>]
    StoredCheckpoint::open =>
    fn(&Communicator, A1) -> Result<Option<StoredCheckpoint>>
);
function!(StoredCheckpoint::path => fn(&StoredCheckpoint) -> &Path);

fn stored_checkpoint_names(this: &StoredCheckpoint) -> impl Iterator<Item = &str> {
    StoredCheckpoint::names(this)
}

function!(StoredCheckpoint::shape => for<'s> fn(&'s StoredCheckpoint, &str) -> Option<&'s [usize]>);
function!(
    for[T: Element]
    StoredCheckpoint::read::<T> =>
    fn(&StoredCheckpoint, &str) -> Result<Shaped<Vec<T>>>
);
function!(
    for[T: Element]
    StoredCheckpoint::read_into::<T> =>
    fn(&StoredCheckpoint, &str, &mut [T]) -> Result<()>
);
implements!(StoredCheckpoint: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Debug);

// Strategy
const fn strategy_new() -> Strategy {
    Strategy::new()
}

const fn strategy_accumulate(this: Strategy, batches: u64) -> Strategy {
    Strategy::accumulate(this, batches)
}

const fn strategy_compression(this: Strategy, compression: Compression) -> Strategy {
    Strategy::compression(this, compression)
}

const fn strategy_sharded(this: Strategy) -> Strategy {
    Strategy::sharded(this)
}

const fn strategy_outer_overlap(this: Strategy) -> Strategy {
    Strategy::outer_overlap(this)
}

const fn strategy_outer_8_bit(this: Strategy) -> Strategy {
    Strategy::outer_8_bit(this)
}

const fn strategy_local_sgd(this: Strategy, period: u64) -> Strategy {
    Strategy::local_sgd(this, period)
}

const fn strategy_outer_rate(this: Strategy, rate: f64) -> Strategy {
    Strategy::outer_rate(this, rate)
}

const fn strategy_outer_momentum(this: Strategy, momentum: f64) -> Strategy {
    Strategy::outer_momentum(this, momentum)
}

implements!(
    Strategy:
    Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Default
);
