//! Rows by key, in columns that a checkpoint can take as they are.

use foldhash::HashMap;

use crate::Result;
use crate::error::error;
use crate::training::{Checkpoint, StoredCheckpoint};

/// How often a key has been seen, the step at which it last was, and how often it has been updated.
pub(super) type Counters = [u64; 3];
pub(super) const SEEN: usize = 0;
pub(super) const LAST_SEEN: usize = 1;
pub(super) const UPDATES: usize = 2;

#[derive(Default)]
pub(super) struct Rows {
    index: HashMap<u64, usize>,
    keys: Vec<u64>,
    counters: Vec<Counters>,
    /// The weights and the optimizer's state, with the width of each.
    columns: [(Vec<f32>, usize); 2],
}

impl Rows {
    pub fn new(widths: [usize; 2]) -> Self {
        Self { columns: widths.map(|width| (Vec::new(), width)), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    /// The key's counters, weights and state.
    pub fn get(&mut self, key: u64) -> Option<(&mut Counters, [&mut [f32]; 2])> {
        let row = *self.index.get(&key)?;
        let columns =
            self.columns.each_mut().map(|(values, width)| &mut values[row * *width..][..*width]);
        Some((&mut self.counters[row], columns))
    }

    /// For a key that has no row. Its state is zeros.
    pub fn insert(&mut self, key: u64, counters: Counters, weight: impl Fn(usize) -> f32) {
        self.index.insert(key, self.keys.len());
        self.keys.push(key);
        self.counters.push(counters);
        let [(weights, width), (state, state_width)] = &mut self.columns;
        weights.extend((0..*width).map(weight));
        state.resize(self.keys.len() * *state_width, 0.0);
    }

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
        for row in (0..self.len()).rev() {
            if !is_kept(&self.counters[row]) {
                self.remove(self.keys[row]);
            }
        }
    }

    pub fn save<'a>(&'a self, prefix: &str, checkpoint: &mut Checkpoint<'a>) {
        checkpoint.part(format!("{prefix}/keys"), &self.keys, &[self.len()]);
        checkpoint.part(
            format!("{prefix}/counters"),
            self.counters.as_flattened(),
            &[self.len(), 3],
        );
        for (name, (values, width)) in self.named_columns(prefix).zip(&self.columns) {
            checkpoint.part(name, values, &[self.len(), *width]);
        }
    }

    /// Whether `load` would find what it needs. Returns the number of rows.
    pub fn expect(&self, prefix: &str, stored: &StoredCheckpoint) -> Result<usize> {
        let keys = format!("{prefix}/keys");
        let len = stored.shape(&keys).and_then(|shape| shape.first().copied()).unwrap_or(0);
        stored.expect::<u64>(&keys, &[len])?;
        stored.expect::<u64>(&format!("{prefix}/counters"), &[len, 3])?;
        let mut columns = self.named_columns(prefix).zip(&self.columns);
        columns.try_for_each(|(name, (_, width))| stored.expect::<f32>(&name, &[len, *width]))?;
        Ok(len)
    }

    pub fn load(&mut self, prefix: &str, stored: &StoredCheckpoint) -> Result<()> {
        let (len, widths) =
            (self.expect(prefix, stored)?, self.columns.each_ref().map(|(_, width)| *width));
        // The old rows go first, so that the two never take memory together.
        *self = Self::new(widths);
        let keys = stored.read::<u64>(&format!("{prefix}/keys"))?.into_inner();
        let (mut counters, mut columns) =
            (vec![[0; 3]; len], widths.map(|width| (vec![0.0; len * width], width)));
        stored.read_into(&format!("{prefix}/counters"), counters.as_flattened_mut())?;
        for (name, (values, _)) in self.named_columns(prefix).zip(&mut columns) {
            stored.read_into(&name, values)?;
        }
        let index: HashMap<_, _> = keys.iter().copied().zip(0..).collect();
        if index.len() != len {
            return Err(error!(Checkpoint, "{prefix:?} has a key twice"));
        }
        *self = Self { index, keys, counters, columns };
        Ok(())
    }

    /// Keys that wait for admission have no weights, and so store none.
    fn named_columns(&self, prefix: &str) -> impl Iterator<Item = String> + use<> {
        let names = ["weights", "state"].map(|column| format!("{prefix}/{column}"));
        names.into_iter().take(if self.columns[0].1 == 0 { 0 } else { 2 })
    }
}
