//! The storage of an embedding table's rows.
//!
//! Keys, counters, weights and optimizer state each lie in one flat vector, so that a checkpoint
//! can write them without a copy.

use foldhash::HashMap;

use crate::Result;
use crate::error::error;
use crate::training::checkpoint::{Key, Placement};
use crate::training::{Checkpoint, StoredCheckpoint};

/// Three counters for a key: how often it has been looked up, the step of its latest lookup, and
/// how often its row has been updated.
pub(super) type Counters = [u64; 3];
pub(super) const LOOKUPS: usize = 0;
pub(super) const LAST_LOOKUP: usize = 1;
pub(super) const UPDATES: usize = 2;

#[derive(Default)]
pub(super) struct Rows {
    /// What the names of these rows' tensors start with in a checkpoint.
    prefix: String,
    /// The position of each key in the vectors below.
    index: HashMap<u64, usize>,
    keys: Vec<u64>,
    counters: Vec<Counters>,
    /// The weights and the optimizer's state, each with its number of values for one key.
    columns: [(Vec<f32>, usize); 2],
}

impl Rows {
    pub fn new(prefix: String, widths: [usize; 2]) -> Self {
        Self { prefix, columns: widths.map(|width| (Vec::new(), width)), ..Self::default() }
    }

    /// Returns the key's counters, weights and optimizer state.
    pub fn get(&mut self, key: u64) -> Option<(&mut Counters, [&mut [f32]; 2])> {
        let row = *self.index.get(&key)?;
        let columns = self.columns.each_mut().map(|(it, width)| &mut it[row * *width..][..*width]);
        Some((&mut self.counters[row], columns))
    }

    /// Adds a key that has no row yet. `weight` gives the initial value at each index of the row,
    /// and the optimizer state starts as zeros.
    pub fn insert(&mut self, key: u64, counters: Counters, weight: impl Fn(usize) -> f32) {
        self.index.insert(key, self.keys.len());
        self.keys.push(key);
        self.counters.push(counters);
        let [(weights, width), (state, state_width)] = &mut self.columns;
        weights.extend((0..*width).map(weight));
        state.resize(self.keys.len() * *state_width, 0.0);
    }

    /// Removes the key, if it is here, by moving the last row into its place.
    pub fn remove(&mut self, key: u64) {
        let Some(row) = self.index.remove(&key) else { return };
        self.keys.swap_remove(row);
        self.counters.swap_remove(row);
        for (values, width) in &mut self.columns {
            values.copy_within(self.keys.len() * *width.., row * *width);
            values.truncate(self.keys.len() * *width);
        }
        if let Some(&moved) = self.keys.get(row) {
            self.index.insert(moved, row);
        }
    }

    pub fn count(&self, is_counted: impl Fn(&Counters) -> bool) -> usize {
        self.counters.iter().filter(|counters| is_counted(counters)).count()
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Counters) -> bool) {
        for row in (0..self.keys.len()).rev() {
            if !is_kept(&self.counters[row]) {
                self.remove(self.keys[row]);
            }
        }
    }

    /// Adds the rows to `checkpoint`, as belonging to the part with this number.
    pub fn save<'a>(&'a self, checkpoint: &mut Checkpoint<'a>, part: usize) {
        let (len, owned) = (self.keys.len(), || Placement::Owned(Key::Number(part)));
        checkpoint.add_values(self.name("keys"), &self.keys, &[len], owned());
        checkpoint.add_values(
            self.name("counters"),
            self.counters.as_flattened(),
            &[len, 3],
            owned(),
        );
        for (name, (values, width)) in self.column_names().zip(&self.columns) {
            checkpoint.add_values(name, values, &[len, *width], owned());
        }
    }

    /// Checks that the checkpoint has all that `load` needs, and returns the number of stored rows.
    pub fn check(&self, stored: &StoredCheckpoint) -> Result<usize> {
        let len = stored.shape(&self.name("keys")).and_then(<[_]>::first).map_or(0, |&len| len);
        stored.check::<u64>(&self.name("keys"), &[len])?;
        stored.check::<u64>(&self.name("counters"), &[len, 3])?;
        let mut columns = self.column_names().zip(&self.columns);
        columns.try_for_each(|(name, (_, width))| stored.check::<f32>(&name, &[len, *width]))?;
        Ok(len)
    }

    pub fn load(&mut self, stored: &StoredCheckpoint) -> Result<()> {
        let (len, widths) = (self.check(stored)?, self.columns.each_ref().map(|(_, width)| *width));
        // The old rows are freed first, so that the old and the new never take memory together.
        *self = Self::new(self.prefix.clone(), widths);
        let keys = stored.read::<u64>(&self.name("keys"))?.into_inner();
        let mut counters = vec![[0; 3]; len];
        stored.read_into(&self.name("counters"), counters.as_flattened_mut())?;
        let mut columns = widths.map(|width| (vec![0.0; len * width], width));
        for (name, (values, _)) in self.column_names().zip(&mut columns) {
            stored.read_into(&name, values)?;
        }
        let index: HashMap<_, _> = keys.iter().copied().zip(0..).collect();
        if index.len() != len {
            return Err(error!(Checkpoint, "{:?} has a key twice", self.prefix));
        }
        *self = Self { prefix: self.prefix.clone(), index, keys, counters, columns };
        Ok(())
    }

    fn name(&self, tensor: &str) -> String {
        format!("{}/{tensor}", self.prefix)
    }

    /// The names of `columns` in a checkpoint. Keys that wait for admission have no weights, so
    /// neither column is stored for them.
    fn column_names(&self) -> impl Iterator<Item = String> + use<> {
        let names = ["weights", "state"].map(|column| self.name(column));
        names.into_iter().take(if self.columns[0].1 == 0 { 0 } else { 2 })
    }
}
