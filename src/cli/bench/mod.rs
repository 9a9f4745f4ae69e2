//! `ringfuse bench`: times collectives through the public API, so the times include negotiation.

mod case;
#[cfg(feature = "cuda")]
mod cuda;
mod element_type;
mod fusion;
mod measure;
mod memory;
mod plot;
mod report;
mod setup;
mod sweep;
mod workload;
mod workload_file;

use std::ffi::OsString;

use crate::cli::error::Result;
use crate::cli::run;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(subcommand)]
    mode: Option<Mode>,
    #[command(flatten)]
    sweep: sweep::Arguments,
}

#[derive(clap::Subcommand)]
enum Mode {
    /// Time training steps at each fusion threshold, and recommend one
    Fusion(fusion::Arguments),
}

/// Runs the benchmark if this process is a rank of a job. Otherwise it starts the ranks, each with
/// the same `unparsed` arguments. `ringfuse` is the command that starts ringfuse.
pub fn main(arguments: &Arguments, ringfuse: &[OsString], unparsed: &[OsString]) -> Result<u8> {
    let setup = match &arguments.mode {
        Some(Mode::Fusion(fusion)) => fusion.check().map(|()| &fusion.setup),
        None => arguments.sweep.check().map(|()| &arguments.sweep.setup),
    };
    let setup = setup.unwrap_or_else(|why| {
        clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{why}\n")).exit()
    });
    if setup.as_rank || (setup.ranks.is_none() && crate::init()?.size() > 1) {
        return match &arguments.mode {
            Some(Mode::Fusion(fusion)) => fusion::run(fusion),
            None => sweep::run(&arguments.sweep),
        };
    }
    let (subcommand, rest) = unparsed.split_at(if arguments.mode.is_some() { 2 } else { 1 });
    let ranks = setup.ranks.unwrap_or(2).to_string();
    let options = ["--no-tags", "-n", &ranks, "--"].map(OsString::from);
    run::launch(ringfuse, &[&options, ringfuse, subcommand, &["--as-rank".into()], rest].concat())
}
