//! An embedding table that is too large for one rank.
//!
//! The table is divided into *parts* by the hash of the key, and each part has one *owner* rank. A
//! key is *admitted* when it gets a row, and *evicted* when it loses the row.

mod rows;

use std::collections::BTreeMap;

use self::rows::{Counters, LAST_LOOKUP, LOOKUPS, Rows, UPDATES};
use super::checkpoint::Key;
use super::epoch::{Participant, Sealed, announce};
use super::sampler::splitmix64;
use super::status_round;
use super::step::{Description, Remedies, StepKind};
use super::{Checkpoint, Optimizer, SparseRows, StoredCheckpoint};
use crate::error::error;
use crate::{Communicator, ReduceOp, Result, Shaped};

const MAX_PARTS: usize = 1 << 16;
const MAX_WIDTH: usize = 1 << 20;

/// The options of an [`Embedding`]. All ranks must use the same options.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct EmbeddingOptions {
    width: usize,
    optimizer: Optimizer,
    parts: usize,
    admit_after: u64,
    evict_after: u64,
    seed: u64,
    scale: f32,
}

impl EmbeddingOptions {
    /// Describes a table of 256 parts, with rows of `width` values. A key gets its row when it is
    /// first looked up, and is never evicted.
    #[doc(alias = "embedding_dim")]
    pub const fn new(width: usize, optimizer: Optimizer) -> Self {
        Self {
            width,
            optimizer,
            parts: 256,
            admit_after: 1,
            evict_after: u64::MAX,
            seed: 0,
            scale: 0.05,
        }
    }

    /// Sets the number of parts, which is at most 65,536. A key's hash chooses its part, and part
    /// `p` lies on rank `p % size`.
    ///
    /// A checkpoint loads on any number of ranks, but only into a table with the same number of
    /// parts.
    #[doc(alias = "shards")]
    pub const fn parts(self, parts: usize) -> Self {
        Self { parts, ..self }
    }

    /// Gives a key its row only once all ranks together have looked it up this many times. The
    /// lookup that reaches the number already returns the new row. Until then the key reads as
    /// zeros, and its gradients are dropped.
    pub const fn admit_after(self, lookups: u64) -> Self {
        Self { admit_after: lookups, ..self }
    }

    /// Removes a key, with its row and its count of lookups, after this many whole steps in which
    /// no rank has looked it up.
    pub const fn evict_after(self, steps: u64) -> Self {
        Self { evict_after: steps, ..self }
    }

    /// Sets how new rows start. Their values are uniform within `-scale..scale`, and depend only on
    /// the seed and the key. The default seed is 0, and the default scale is 0.05.
    pub const fn initial(self, seed: u64, scale: f32) -> Self {
        Self { seed, scale, ..self }
    }

    fn settings(&self) -> impl Iterator<Item = (&'static str, String)> {
        let own = [
            ("the width", self.width.to_string()),
            ("the number of parts", self.parts.to_string()),
            ("the learning rate", self.optimizer.rate.to_string()),
            ("admit_after", self.admit_after.to_string()),
            ("evict_after", self.evict_after.to_string()),
            ("initial", format!("({}, {})", self.seed, self.scale)),
        ];
        own.into_iter().chain(self.optimizer.settings())
    }
}

/// An embedding table with `u64` keys, whose parts lie on different ranks.
///
/// Keys and gradients travel to the rank that holds their rows. No rank ever holds the whole table.
#[doc(alias("ShardedEmbedding", "DistributedModelParallel"))]
pub struct Embedding {
    name: String,
    options: EmbeddingOptions,
    /// This rank, and the size of the communicator, when the table was made.
    rank: usize,
    size: usize,
    /// This rank's parts by their numbers. Each has the keys that have been admitted, and then the
    /// keys that wait for admission.
    parts: BTreeMap<usize, [Rows; 2]>,
    steps: [u64; 1],
}

impl Embedding {
    /// Makes an empty table. All ranks must call this.
    ///
    /// `name` tells this table apart from other tables and models, in collectives and in
    /// checkpoints.
    pub fn new(comm: &Communicator, name: &str, options: EmbeddingOptions) -> Result<Self> {
        let EmbeddingOptions { width, optimizer, parts, .. } = options;
        optimizer.check()?;
        if !(1..=MAX_WIDTH).contains(&width) || !(1..=MAX_PARTS).contains(&parts) {
            return Err(error!(
                InvalidArgument,
                "{name:?}: a table has a width of 1 to {MAX_WIDTH} and 1 to {MAX_PARTS} parts, not {width} and {parts}"
            ));
        }
        let settings = options.settings().map(|(it, value)| (format!("{it} of {name:?}"), value));
        let own = Description { settings: settings.collect(), ..Description::default() };
        let remedies = Remedies { settings: "Give all ranks the same options", weights: "" };
        status_round::compare(comm, &own, remedies)?;
        let part = |number| {
            let widths = [width, width * optimizer.state_per_weight()];
            let admitted = Rows::new(format!("{name}/{number}/admitted"), widths);
            (number, [admitted, Rows::new(format!("{name}/{number}/waiting"), [0, 0])])
        };
        let (rank, size) = (comm.rank(), comm.size());
        let parts = (0..parts)
            .filter(|&number| Key::Number(number).owner(size) == rank)
            .map(part)
            .collect();
        Ok(Self { name: name.to_owned(), options, rank, size, parts, steps: [0] })
    }

    /// Returns the row of each key, one after the other. Each entry of `keys` counts as one lookup,
    /// for admission and eviction.
    ///
    /// Every rank must call this, or be in [`finish_epoch`](super::finish_epoch).
    #[doc(alias("forward", "embedding_lookup"))]
    pub fn lookup(&mut self, comm: &Communicator, keys: &[u64]) -> Result<Vec<f32>> {
        announce(comm, &self.name, StepKind::Lookup)?;
        self.fetch(comm, keys, 1)
    }

    /// Like [`lookup`](Self::lookup), but does not count for admission or eviction. Use it to
    /// evaluate.
    pub fn peek(&mut self, comm: &Communicator, keys: &[u64]) -> Result<Vec<f32>> {
        announce(comm, &self.name, StepKind::Lookup)?;
        self.fetch(comm, keys, 0)
    }

    /// Updates the rows of `keys`. `gradients` has one row for each key.
    ///
    /// A row's gradients from all ranks are summed, and divided by the number of ranks that call
    /// this.
    pub fn step(&mut self, comm: &Communicator, keys: &[u64], gradients: &[f32]) -> Result<()> {
        let rows = SparseRows::new(keys.into(), gradients.into(), self.options.width)?;
        announce(comm, &self.name, StepKind::Update)?;
        self.update(comm, &rows.coalesced(), true)
    }

    /// Returns how many steps the ranks have made.
    pub fn steps(&self) -> u64 {
        self.steps[0]
    }

    /// Returns how many keys have a row on this rank.
    pub fn local_rows(&self) -> usize {
        self.parts.values().map(|[admitted, _]| admitted.count(self.is_alive())).sum()
    }

    /// Adds this rank's parts to `checkpoint`: the rows, their optimizer state, and the counters
    /// for admission and eviction.
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>) {
        checkpoint.replicated(format!("{}/steps", self.name), &self.steps, &[]);
        // This tensor is empty. Its shape records the number of parts.
        checkpoint.replicated::<u8>(format!("{}/parts", self.name), &[], &[self.options.parts, 0]);
        for (&number, part) in &self.parts {
            part.iter().for_each(|rows| rows.save(checkpoint, number));
        }
    }

    /// Restores this rank's parts, whatever the number of ranks that saved the table. If the
    /// checkpoint does not fit this table, the call fails and changes nothing.
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        stored.check::<u8>(&format!("{}/parts", self.name), &[self.options.parts, 0])?;
        self.parts.values().flatten().try_for_each(|rows| rows.check(stored).map(drop))?;
        stored.read_into(&format!("{}/steps", self.name), &mut self.steps)?;
        self.parts.values_mut().flatten().try_for_each(|rows| rows.load(stored))
    }

    /// Asks the owners of `keys` for their rows, and answers the queries of the other ranks. Each
    /// entry of `keys` counts as `lookups` lookups.
    fn fetch(&mut self, comm: &Communicator, keys: &[u64], lookups: u64) -> Result<Vec<f32>> {
        let (name, width) = (format!("ringfuse.{}", self.name), self.options.width);
        let mut wanted: Vec<_> = keys.iter().map(|&key| (self.owner(key), key)).collect();
        wanted.sort_unstable();
        // A query is a key and its number of lookups, so a repeated key travels only once.
        let repeats = wanted.chunk_by(|a, b| a == b);
        let queries: Vec<_> = repeats.flat_map(|it| [it[0].1, it.len() as u64 * lookups]).collect();
        wanted.dedup();
        let splits = self.splits(comm, wanted.iter().map(|&(_, key)| key))?;
        let received =
            comm.alltoall(&name, &Shaped::new(queries, [wanted.len(), 2]), Some(&splits))?;

        // All lookups are counted before any query is answered. So whether a key has been admitted
        // does not depend on the order of the ranks.
        let queries: &[[u64; 2]] = received.as_slice().as_chunks().0;
        for &[key, lookups] in queries.iter().filter(|[_, lookups]| *lookups > 0) {
            self.count_lookups(key, lookups);
        }
        let mut answers = vec![0.0; queries.len() * width];
        for (&[key, _], answer) in queries.iter().zip(answers.chunks_mut(width)) {
            if let Some((_, [weights, _])) = self.part(key)[0].get(key) {
                answer.copy_from_slice(weights);
            }
        }
        let answers = Shaped::new(answers, [queries.len(), width]);
        let answers = comm.alltoall(&name, &answers, Some(received.counts()))?;
        let row = |&key: &u64| {
            let index = wanted.binary_search(&(self.owner(key), key)).expect("it was asked for");
            &answers.as_slice()[index * width..][..width]
        };
        Ok(keys.iter().flat_map(row).copied().collect())
    }

    /// Counts lookups of a key that this rank owns, and admits the key once it has had enough.
    fn count_lookups(&mut self, key: u64, lookups: u64) {
        let EmbeddingOptions { admit_after, seed, scale, .. } = self.options;
        let ([step], [admitted, waiting]) = (self.steps, self.part(key));
        if admitted.get(key).is_none() && waiting.get(key).is_none() {
            waiting.insert(key, [0; 3], |_| 0.0);
        }
        let (counters, _) = admitted.get(key).or(waiting.get(key)).expect("it is in one of them");
        counters[LOOKUPS] = counters[LOOKUPS].saturating_add(lookups);
        counters[LAST_LOOKUP] = step;
        let counters = *counters;
        if counters[LOOKUPS] >= admit_after && admitted.get(key).is_none() {
            let stream = splitmix64(splitmix64(seed) ^ key);
            // The top 24 bits of a random number give a value in -1..1.
            let bits = |index: usize| splitmix64(stream.wrapping_add(index as u64)) >> 40;
            waiting.remove(key);
            admitted.insert(key, counters, |at| scale * (bits(at) as f32 / (1 << 23) as f32 - 1.0));
        }
    }

    /// Sends `rows` of gradients to their owners, and updates the rows that this rank owns. A rank
    /// in `finish_epoch` is not active, and does not count in the divisor.
    fn update(&mut self, comm: &Communicator, rows: &SparseRows, is_active: bool) -> Result<()> {
        let EmbeddingOptions { width, optimizer, evict_after, .. } = self.options;
        let mut rows: Vec<_> = rows.iter().collect();
        rows.sort_by_key(|&(key, _)| self.owner(key));
        let splits = self.splits(comm, rows.iter().map(|&(key, _)| key))?;
        let (keys, values): (Vec<u64>, Vec<&[f32]>) = rows.into_iter().unzip();
        let values = Shaped::new(values.concat(), [keys.len(), width]);
        let (name, active) = (&self.name, [u32::from(is_active)]);
        let active =
            comm.allreduce_async(&format!("ringfuse.counts of {name}"), active, ReduceOp::Sum);
        let keys = comm.alltoall_async(&format!("ringfuse.ids of {name}"), keys, Some(&splits));
        let values = comm.alltoall(&format!("ringfuse.{name}"), &values, Some(&splits))?;

        let received = SparseRows::new(keys.wait()?.into_inner(), values.into_inner(), width)?;
        let mut mean = received.coalesced();
        mean.scale(1.0 / active.wait()?[0] as f32);
        for (key, gradient) in mean.iter() {
            if let Some((counters, [weights, state])) = self.part(key)[0].get(key) {
                counters[UPDATES] += 1;
                optimizer.update(weights, state, gradient, counters[UPDATES]);
            }
        }
        self.steps[0] += 1;
        // This sweep only frees memory. A key already counts as absent from the step at which it
        // expires, because `part` removes it on access.
        if self.steps[0].is_multiple_of(evict_after.max(1)) {
            let is_alive = self.is_alive();
            self.parts.values_mut().flatten().for_each(|rows| rows.retain(&is_alive));
        }
        Ok(())
    }

    /// Returns the part that `key` belongs to, after evicting the key if it has expired.
    fn part(&mut self, key: u64) -> &mut [Rows; 2] {
        let (is_alive, number) = (self.is_alive(), self.part_number(key));
        let part = self.parts.get_mut(&number).expect("keys are sent to their owners");
        for rows in &mut *part {
            if rows.get(key).is_some_and(|(counters, _)| !is_alive(counters)) {
                rows.remove(key);
            }
        }
        part
    }

    /// Returns a test of whether a key with these counters has not yet expired.
    fn is_alive(&self) -> impl Fn(&Counters) -> bool + use<> {
        let ([step], evict_after) = (self.steps, self.options.evict_after);
        move |counters| step.saturating_sub(counters[LAST_LOOKUP]) <= evict_after
    }

    fn part_number(&self, key: u64) -> usize {
        (splitmix64(key) % self.options.parts as u64) as usize
    }

    fn owner(&self, key: u64) -> usize {
        Key::Number(self.part_number(key)).owner(self.size)
    }

    /// Counts how many of `keys` each rank owns.
    fn splits(&self, comm: &Communicator, keys: impl Iterator<Item = u64>) -> Result<Vec<usize>> {
        let Self { name, rank, size, .. } = self;
        if (comm.rank(), comm.size()) != (*rank, *size) {
            return Err(error!(InvalidArgument, "{name:?} was made for another communicator"));
        }
        let mut splits = vec![0; comm.size()];
        keys.for_each(|key| splits[self.owner(key)] += 1);
        Ok(splits)
    }
}

impl Participant for Embedding {}

impl Sealed for Embedding {
    fn name(&self) -> &str {
        &self.name
    }

    fn take_part(&mut self, comm: &Communicator, kind: StepKind) -> Result<()> {
        match kind {
            StepKind::Lookup => self.fetch(comm, &[], 0).map(drop),
            StepKind::Update => self.update(comm, &SparseRows::empty(self.options.width), false),
        }
    }
}
