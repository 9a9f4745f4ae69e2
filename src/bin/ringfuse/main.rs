//! The `ringfuse` command.

mod bench;
mod doctor;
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
    /// Show what this build and machine offer; under a launcher, check the job too
    Doctor,
}

fn main() -> ExitCode {
    let line = arguments();
    let result = match Command::parse_from(&line) {
        Command::Run(arguments) => run::main(&arguments, &line),
        Command::Bench(arguments) => bench::main(&arguments, &line),
        Command::Doctor => doctor::main(),
    };
    result.unwrap_or_else(|failure| {
        eprintln!("ringfuse: {failure}");
        ExitCode::FAILURE
    })
}

/// What starts this command again.
fn own_command() -> std::io::Result<Vec<OsString>> {
    Ok(vec![std::env::current_exe()?.into()])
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
