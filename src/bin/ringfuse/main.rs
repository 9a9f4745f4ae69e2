//! The `ringfuse` command.

mod bench;
mod output;
mod run;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

type Failure = Box<dyn std::error::Error>;

/// Collective communication for data-parallel training
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Start a program as several ranks on this host
    Run(run::Arguments),
    /// Time collectives, with processes as ranks
    Bench(Box<bench::Arguments>),
}

fn main() -> ExitCode {
    let result = match Command::parse_from(arguments()) {
        Command::Run(arguments) => run::main(&arguments),
        Command::Bench(arguments) => bench::main(&arguments),
    };
    result.unwrap_or_else(|failure| {
        eprintln!("ringfuse: {failure}");
        ExitCode::FAILURE
    })
}

/// The command line with mpirun's `-np` spelt as clap needs it. Only the first count is ours:
/// what follows may belong to the program.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let is_count = |text: &str| {
        text == "--" || ["-n", "--np", "--ranks"].iter().any(|flag| text.starts_with(flag))
    };
    if let Some(flag) =
        arguments.iter_mut().find(|argument| argument.to_str().is_some_and(is_count))
        && let Some(text) = flag.to_str().filter(|text| text.starts_with("-np"))
    {
        *flag = format!("-{text}").into();
    }
    arguments
}
