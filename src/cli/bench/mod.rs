//! `ringfuse bench`: times collectives through the public API, negotiation included.

mod case;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod fusion;
mod measure;
mod memory;
mod plot;
mod report;
mod sweep;
mod value;
mod workload;

use std::ffi::OsString;
use std::path::PathBuf;

use crate::{Config, Transport};

use self::case::Device;
use crate::cli::{Failure, Invocation, run};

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

/// What both kinds of benchmark take.
#[derive(clap::Args)]
struct Setup {
    /// How many ranks to start [default: the launcher's ranks under mpirun and the like, else 2]
    #[arg(short = 'n', long, alias = "np", value_parser = clap::value_parser!(u16).range(1..=run::MOST_RANKS))]
    ranks: Option<u16>,
    /// Where the tensors lie
    #[arg(long, value_enum, ignore_case = true, default_value = "host")]
    device: Device,
    /// Write the figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Plot them in this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// This process is one of the ranks that the command started
    #[arg(long, hide = true)]
    as_rank: bool,
}

pub fn main(arguments: &Arguments, invocation: &Invocation) -> Result<u8, Failure> {
    let setup = match &arguments.mode {
        Some(Mode::Fusion(fusion)) => fusion.check().map(|()| &fusion.setup),
        None => arguments.sweep.check().map(|()| &arguments.sweep.setup),
    };
    let setup = setup.unwrap_or_else(|why| {
        clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{why}\n")).exit()
    });
    let is_rank = setup.as_rank || (setup.ranks.is_none() && crate::init()?.size() > 1);

    if is_rank {
        return match &arguments.mode {
            Some(Mode::Fusion(fusion)) => fusion::run(fusion),
            None => sweep::run(&arguments.sweep),
        };
    }
    let (command, rest) =
        invocation.arguments.split_at(if arguments.mode.is_some() { 2 } else { 1 });
    let options =
        ["--no-tags", "-n", &setup.ranks.unwrap_or(2).to_string(), "--"].map(OsString::from);
    run::launch(
        invocation,
        &[&options[..], &invocation.command, command, &["--as-rank".into()], rest].concat(),
    )
}

/// `None` leaves the choice to `RINGFUSE_TRANSPORT`.
fn config(transport: Option<Transport>) -> Config {
    transport.into_iter().fold(Config::new(), Config::transport)
}
