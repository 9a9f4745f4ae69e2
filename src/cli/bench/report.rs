//! Rank 0's output: a table that grows under a progress bar, and the files.

use std::io::Write;
use std::path::Path;

use crate::Communicator;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::Setup;
use super::case::word;
use super::plot::Plot;
use crate::cli::Failure;

pub struct Report<'a> {
    setup: &'a Setup,
    is_first_rank: bool,
    ranks: usize,
    pub progress: ProgressBar,
    pub rows: Vec<Value>,
    pub wrong: u64,
}

impl<'a> Report<'a> {
    /// The bar, if it `is_shown`, counts to `samples`. All ranks call this.
    pub fn new(
        comm: &Communicator,
        setup: &'a Setup,
        samples: usize,
        is_shown: bool,
    ) -> Result<Self, Failure> {
        let is_first_rank = comm.rank() == 0;
        // A path that cannot be written is found now, and what is there stays until the end.
        for path in [&setup.json, &setup.svg].into_iter().flatten().filter(|_| is_first_rank) {
            std::fs::File::options()
                .append(true)
                .create(true)
                .open(path)
                .map_err(unwritable(path))?;
        }
        let progress = match is_first_rank && is_shown {
            true => ProgressBar::new(samples as u64),
            false => ProgressBar::hidden(),
        };
        progress.set_style(ProgressStyle::with_template("{bar:30} {msg}")?);
        Ok(Self { setup, is_first_rank, ranks: comm.size(), progress, rows: Vec::new(), wrong: 0 })
    }

    pub fn line(&self, text: impl AsRef<str>) -> std::io::Result<()> {
        if !self.is_first_rank {
            return Ok(());
        }
        self.progress.suspend(|| writeln!(std::io::stdout(), "{}", text.as_ref().trim_end()))
    }

    /// `summary` is an object with what the JSON has beside the rows.
    pub fn finish(self, mut summary: Value, plot: &Plot) -> Result<u8, Failure> {
        self.progress.finish_and_clear();
        if !self.is_first_rank {
            return Ok(0);
        }
        if let Some(path) = &self.setup.json {
            summary["ranks"] = json!(self.ranks);
            summary["device"] = json!(word(&self.setup.device));
            summary["results"] = json!(self.rows);
            std::fs::write(path, format!("{summary:#}\n")).map_err(unwritable(path))?;
        }
        if let Some(path) = &self.setup.svg {
            std::fs::write(path, plot.draw()?).map_err(unwritable(path))?;
        }
        match self.wrong {
            0 => Ok(0),
            wrong => Err(format!("{wrong} elements were wrong").into()),
        }
    }
}

fn unwritable(path: &Path) -> impl Fn(std::io::Error) -> String {
    move |why| format!("cannot write {}: {why}", path.display())
}
