//! The `ringfuse` command. It lives in the library so that the Python package can offer it too, and
//! is no part of the public API.

mod bench;
mod doctor;
mod run;

use std::ffi::OsString;

use clap::Parser;

type Failure = Box<dyn std::error::Error>;

/// Collective communication for data-parallel training
#[derive(Parser)]
#[command(name = "ringfuse", bin_name = "ringfuse", no_binary_name = true, version)]
enum Command {
    /// Start a program as several ranks on this host
    Run(run::Arguments),
    /// Time collectives, with processes as ranks
    Bench(Box<bench::Arguments>),
    /// Show what this build and machine offer; under a launcher, check the job too
    Doctor,
}

/// How this process was started, and so how to start another like it.
struct Invocation {
    command: Vec<OsString>,
    arguments: Vec<OsString>,
}

/// `command` is what starts `ringfuse`, and `arguments` is what followed. Returns the exit status.
pub fn main(command: Vec<OsString>, mut arguments: Vec<OsString>) -> u8 {
    respell_np(&mut arguments);
    let invocation = Invocation { command, arguments };
    let result = match Command::parse_from(&invocation.arguments) {
        Command::Run(arguments) => run::main(&arguments, &invocation),
        Command::Bench(arguments) => bench::main(&arguments, &invocation),
        Command::Doctor => doctor::main(),
    };
    result.unwrap_or_else(|failure| {
        eprintln!("ringfuse: {failure}");
        1
    })
}

/// Spells mpirun's `-np` as clap needs it. Only the first count is ours: what follows may belong to
/// the program.
fn respell_np(arguments: &mut [OsString]) {
    let is_count = |text: &str| {
        text == "--" || ["-n", "--np", "--ranks"].iter().any(|flag| text.starts_with(flag))
    };
    if let Some(flag) =
        arguments.iter_mut().find(|argument| argument.to_str().is_some_and(is_count))
        && let Some(text) = flag.to_str().filter(|text| text.starts_with("-np"))
    {
        *flag = format!("-{text}").into();
    }
}
