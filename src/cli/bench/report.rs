//! The output of a benchmark, which only rank 0 writes: a table with a progress bar, and the JSON and
//! SVG files.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::case::name_of;
use super::measure::Measurement;
use super::plot::Plot;
use super::setup::Setup;
use super::workload::Workload;
use crate::Communicator;
use crate::cli::error::Result;

pub struct Report<'a> {
    setup: &'a Setup,
    is_first_rank: bool,
    ranks: usize,
    pub progress: ProgressBar,
    rows: Vec<Value>,
}

impl<'a> Report<'a> {
    /// All ranks call this. If there is a progress bar, it is full after `total` increments.
    pub fn new(comm: &Communicator, setup: &'a Setup, total: usize, has_bar: bool) -> Result<Self> {
        let is_first_rank = comm.rank() == 0;
        // Find out now whether a file cannot be written, but keep its old content until the end.
        for path in [&setup.json, &setup.svg].into_iter().flatten().filter(|_| is_first_rank) {
            File::options().append(true).create(true).open(path).map_err(unwritable(path))?;
        }
        let has_bar = has_bar && is_first_rank;
        let progress = if has_bar { ProgressBar::new(total as u64) } else { ProgressBar::hidden() };
        progress.set_style(ProgressStyle::with_template("{bar:30} {msg}")?);
        Ok(Self { setup, is_first_rank, ranks: comm.size(), progress, rows: Vec::new() })
    }

    pub fn line(&self, text: impl AsRef<str>) -> std::io::Result<()> {
        if !self.is_first_rank {
            return Ok(());
        }
        self.progress.suspend(|| writeln!(std::io::stdout(), "{}", text.as_ref().trim_end()))
    }

    /// Adds a result to the JSON. `row` is an object with the fields that only this benchmark has.
    pub fn add_row(&mut self, workload: &Workload, measured: &Measurement, mut row: Value) {
        row["workload"] = json!(workload.name);
        row["wrong"] = json!(measured.wrong);
        row["tensors"] = json!(measured.tensors);
        row["bytes"] = json!(measured.bytes);
        row["microseconds"] = json!(measured.micros);
        row["batches"] = json!(measured.batches);
        self.rows.push(row);
    }

    /// Writes the files, and fails if any element was wrong. `summary` is an object with the
    /// top-level JSON fields that only this benchmark has.
    pub fn finish(self, mut summary: Value, plot: &Plot) -> Result<u8> {
        self.progress.finish_and_clear();
        if !self.is_first_rank {
            return Ok(0);
        }
        if let Some(path) = &self.setup.json {
            summary["ranks"] = json!(self.ranks);
            summary["device"] = json!(name_of(&self.setup.device));
            summary["results"] = json!(self.rows);
            std::fs::write(path, format!("{summary:#}\n")).map_err(unwritable(path))?;
        }
        if let Some(path) = &self.setup.svg {
            let mut svg = String::new();
            plot.draw(&mut svg)?;
            std::fs::write(path, svg).map_err(unwritable(path))?;
        }
        match self.rows.iter().filter_map(|row| row["wrong"].as_u64()).sum::<u64>() {
            0 => Ok(0),
            wrong => Err(format!("{wrong} elements were wrong").into()),
        }
    }
}

fn unwritable(path: &Path) -> impl Fn(std::io::Error) -> String {
    move |why| format!("cannot write {}: {why}", path.display())
}
