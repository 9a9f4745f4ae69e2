//! A table of rows by u64 key, too large for one rank.

mod rows;

use std::collections::BTreeMap;

use self::rows::{Counters, LAST_SEEN, Rows, SEEN, UPDATES};
use super::epoch::{Exchange, Follower, Participant, announce};
use super::sampler::mix;
use super::{Checkpoint, Optimizer, SparseRows, StoredCheckpoint, named};
use crate::error::error;
use crate::{Communicator, ReduceOp, Result, Shaped};

const MOST_PARTS: usize = 1 << 16;
const MOST_WIDTH: usize = 1 << 20;

/// What an [`Embedding`] is like. All ranks must give the same.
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
    /// Rows of `width` values in 256 parts. A key gets its row at first sight, and keeps it.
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

    /// Keys are hashed into this many parts, at most 65,536, and part `p` lies on rank `p % size`.
    /// A checkpoint loads on any number of ranks, but only with the same number of parts.
    pub const fn parts(self, parts: usize) -> Self {
        Self { parts, ..self }
    }

    /// A key gets a row in the lookup that brings its sightings on all ranks to this many. Until then
    /// it reads as zeros, and its gradients are dropped.
    pub const fn admit_after(self, sightings: u64) -> Self {
        Self { admit_after: sightings, ..self }
    }

    /// A key is forgotten, with its row and its sightings, after this many whole steps without one.
    pub const fn evict_after(self, steps: u64) -> Self {
        Self { evict_after: steps, ..self }
    }

    /// New rows are uniform within `-scale..scale`, as a function of the seed and the key alone. The
    /// defaults are 0 and 0.05.
    pub const fn initial(self, seed: u64, scale: f32) -> Self {
        Self { seed, scale, ..self }
    }
}

/// An embedding table whose parts lie on different ranks. Keys and gradients travel to the rank that
/// has their rows, and a part never leaves it.
pub struct Embedding {
    name: String,
    options: EmbeddingOptions,
    /// The rank and the size that it was made for.
    place: (usize, usize),
    /// This rank's parts by number, each as its admitted keys and its waiting ones.
    parts: BTreeMap<usize, [Rows; 2]>,
    steps: [u64; 1],
}

impl Embedding {
    /// An empty table. All ranks call this. `name` tells it from other tables and models.
    pub fn new(comm: &Communicator, name: &str, options: EmbeddingOptions) -> Result<Self> {
        let EmbeddingOptions { width, optimizer, parts, .. } = options;
        optimizer.check()?;
        if !(1..=MOST_WIDTH).contains(&width) || !(1..=MOST_PARTS).contains(&parts) {
            return Err(error!(
                InvalidArgument,
                "{name:?}: a table has a width of 1 to {MOST_WIDTH} and 1 to {MOST_PARTS} parts, not {width} and {parts}"
            ));
        }
        named::check_same(
            comm,
            name,
            [("width".into(), vec![width]), ("parts".into(), vec![parts])].into(),
        )?;
        let part = |number| {
            (number, [[width, width * optimizer.state_per_weight()], [0, 0]].map(Rows::new))
        };
        let parts = (comm.rank()..parts).step_by(comm.size()).map(part).collect();
        Ok(Self {
            name: name.to_owned(),
            options,
            place: (comm.rank(), comm.size()),
            parts,
            steps: [0],
        })
    }

    /// A row for each key, one after the other. Each key counts as one sighting.
    pub fn lookup(&mut self, comm: &Communicator, keys: &[u64]) -> Result<Vec<f32>> {
        announce(comm, &self.name, Exchange::Lookup)?;
        self.fetch(comm, keys, 1)
    }

    /// Like [`lookup`](Self::lookup), but it counts no sighting, as for an evaluation.
    pub fn peek(&mut self, comm: &Communicator, keys: &[u64]) -> Result<Vec<f32>> {
        announce(comm, &self.name, Exchange::Lookup)?;
        self.fetch(comm, keys, 0)
    }

    /// Updates the rows with their gradients' sum, divided by the number of ranks that call this.
    /// `gradients` has a row for each key.
    pub fn step(&mut self, comm: &Communicator, keys: &[u64], gradients: &[f32]) -> Result<()> {
        let rows = SparseRows::new(keys.into(), gradients.into(), self.options.width)?;
        announce(comm, &self.name, Exchange::Step)?;
        self.update(comm, &rows.merged(), 1)
    }

    /// How many steps the ranks have made.
    pub fn steps(&self) -> u64 {
        self.steps[0]
    }

    /// How many keys have a row on this rank.
    pub fn local_rows(&self) -> usize {
        self.parts.values().map(|[admitted, _]| admitted.count(self.is_alive())).sum()
    }

    /// Adds this rank's parts: rows, optimizer state, and the counters of admission and eviction.
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>) {
        checkpoint.replicated(format!("{}/steps", self.name), &self.steps, &[]);
        // Its shape is what it stores.
        checkpoint.replicated::<u8>(format!("{}/parts", self.name), &[], &[self.options.parts, 0]);
        for (&number, part) in &self.parts {
            prefixes(&self.name, number)
                .zip(part)
                .for_each(|(prefix, rows)| rows.save(&prefix, checkpoint));
        }
    }

    /// Reads this rank's parts, whatever the number of ranks that saved them. A checkpoint that does
    /// not fit changes nothing.
    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        stored.expect::<u8>(&format!("{}/parts", self.name), &[self.options.parts, 0])?;
        for (&number, part) in &self.parts {
            prefixes(&self.name, number)
                .zip(part)
                .try_for_each(|(prefix, rows)| rows.expect(&prefix, stored).map(drop))?;
        }
        stored.read_into(&format!("{}/steps", self.name), &mut self.steps)?;
        for (&number, part) in &mut self.parts {
            prefixes(&self.name, number)
                .zip(part)
                .try_for_each(|(prefix, rows)| rows.load(&prefix, stored))?;
        }
        Ok(())
    }

    fn fetch(&mut self, comm: &Communicator, keys: &[u64], sightings: u64) -> Result<Vec<f32>> {
        let (name, width) = (format!("ringfuse.{}", self.name), self.options.width);
        let mut wanted: Vec<_> = keys.iter().map(|&key| (self.owner(key), key)).collect();
        wanted.sort_unstable();
        let same = wanted.chunk_by(|a, b| a == b);
        let asked: Vec<[u64; 2]> =
            same.map(|same| [same[0].1, same.len() as u64 * sightings]).collect();
        wanted.dedup();
        let splits = self.splits(comm, wanted.iter().map(|&(owner, _)| owner))?;
        let asked = comm.alltoall(
            &name,
            &Shaped::new(asked.as_flattened(), [asked.len(), 2]),
            Some(&splits),
        )?;

        // All sightings count before any answer, so the answers do not depend on the ranks' order.
        let questions: &[[u64; 2]] = asked.as_slice().as_chunks().0;
        questions.iter().for_each(|&[key, sightings]| self.sight(key, sightings));
        let mut answers = vec![0.0; questions.len() * width];
        for (&[key, _], answer) in questions.iter().zip(answers.chunks_mut(width)) {
            if let Some((_, [weights, _])) = self.part(key)[0].get(key) {
                answer.copy_from_slice(weights);
            }
        }
        let answers = comm.alltoall(
            &name,
            &Shaped::new(answers, [questions.len(), width]),
            Some(asked.counts()),
        )?;
        let row = |&key: &u64| {
            let place = wanted.binary_search(&(self.owner(key), key)).expect("it was asked for");
            &answers.as_slice()[place * width..][..width]
        };
        Ok(keys.iter().flat_map(row).copied().collect())
    }

    fn sight(&mut self, key: u64, sightings: u64) {
        let (EmbeddingOptions { admit_after, seed, scale, .. }, [step]) =
            (self.options, self.steps);
        let [admitted, waiting] = self.part(key);
        if sightings == 0 {
            return;
        }
        if admitted.get(key).is_none() && waiting.get(key).is_none() {
            waiting.insert(key, [0; 3], |_| 0.0);
        }
        let (counters, _) = admitted.get(key).or(waiting.get(key)).expect("it is in one of them");
        (counters[SEEN], counters[LAST_SEEN]) = (counters[SEEN].saturating_add(sightings), step);
        let counters = *counters;
        if counters[SEEN] >= admit_after && admitted.get(key).is_none() {
            let stream = mix(mix(seed) ^ key);
            let uniform = |column| {
                (mix(stream.wrapping_add(column as u64)) >> 40) as f32 / (1 << 23) as f32 - 1.0
            };
            waiting.remove(key);
            admitted.insert(key, counters, |column| scale * uniform(column));
        }
    }

    fn update(&mut self, comm: &Communicator, rows: &SparseRows, weight: u32) -> Result<()> {
        let (name, EmbeddingOptions { width, optimizer, evict_after, .. }) =
            (&self.name, self.options);
        let mut rows: Vec<_> = rows.iter().collect();
        rows.sort_by_key(|&(key, _)| self.owner(key));
        let splits = self.splits(comm, rows.iter().map(|&(key, _)| self.owner(key)))?;
        let values = Shaped::new(
            rows.iter().flat_map(|(_, row)| *row).copied().collect::<Vec<_>>(),
            [rows.len(), width],
        );
        let keys: Vec<u64> = rows.iter().map(|&(key, _)| key).collect();
        let ranks =
            comm.allreduce_async(&format!("ringfuse.census of {name}"), [weight], ReduceOp::Sum);
        let keys = comm.alltoall_async(&format!("ringfuse.ids of {name}"), keys, Some(&splits));
        let values = comm.alltoall(&format!("ringfuse.{name}"), &values, Some(&splits))?;

        let mut mean =
            SparseRows::new(keys.wait()?.into_inner(), values.into_inner(), width)?.merged();
        mean.scale(1.0 / ranks.wait()?[0] as f32);
        for (key, gradient) in mean.iter() {
            if let Some((counters, [weights, state])) = self.part(key)[0].get(key) {
                counters[UPDATES] += 1;
                optimizer.update(weights, state, gradient, counters[UPDATES]);
            }
        }
        self.steps[0] += 1;
        // This only frees memory: a key is gone from the step at which it is no longer alive.
        if self.steps[0].is_multiple_of(evict_after.max(1)) {
            let is_alive = self.is_alive();
            self.parts.values_mut().flatten().for_each(|rows| rows.retain(&is_alive));
        }
        Ok(())
    }

    /// The key's part, which no longer has the key if that is due for eviction.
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

    fn is_alive(&self) -> impl Fn(&Counters) -> bool + use<> {
        let ([step], evict_after) = (self.steps, self.options.evict_after);
        move |counters| step.saturating_sub(counters[LAST_SEEN]) <= evict_after
    }

    fn part_number(&self, key: u64) -> usize {
        (mix(key) % self.options.parts as u64) as usize
    }

    fn owner(&self, key: u64) -> usize {
        self.part_number(key) % self.place.1
    }

    fn splits(
        &self,
        comm: &Communicator,
        owners: impl Iterator<Item = usize>,
    ) -> Result<Vec<usize>> {
        if (comm.rank(), comm.size()) != self.place {
            return Err(error!(
                InvalidArgument,
                "{:?} was made for another communicator", self.name
            ));
        }
        let mut splits = vec![0; comm.size()];
        owners.for_each(|owner| splits[owner] += 1);
        Ok(splits)
    }
}

fn prefixes(name: &str, part: usize) -> impl Iterator<Item = String> + use<> {
    ["admitted", "waiting"].map(|rows| format!("{name}/{part}/{rows}")).into_iter()
}

impl Participant for Embedding {}

impl Follower for Embedding {
    fn name(&self) -> &str {
        &self.name
    }

    fn has_leftovers(&self) -> bool {
        false
    }

    fn follow(&mut self, comm: &Communicator, exchange: Exchange) -> Result<()> {
        match exchange {
            Exchange::Lookup => self.fetch(comm, &[], 0).map(drop),
            Exchange::Step => {
                self.update(comm, &SparseRows::new(Vec::new(), Vec::new(), self.options.width)?, 0)
            }
        }
    }
}
