//! The `ringfuse` command. It is in the library so that the Python package can offer it too, but it
//! is not part of the public API.

mod bench;
mod doctor;
mod error;
mod run;
mod status;
mod straggler;
mod text_file;

use std::ffi::OsString;
use std::io::Write;

use clap::{CommandFactory, Parser};

/// Collective communication for data-parallel training
#[derive(Parser)]
#[command(name = "ringfuse", bin_name = "ringfuse", no_binary_name = true, version)]
#[command(max_term_width = 100)]
enum Command {
    /// Start a program as several ranks, on this host or on several
    Run(Box<run::Arguments>),
    /// Show what the ranks of a running job are doing, and why the job is slow or stuck
    Status(status::Arguments),
    /// Time collectives, with one process for each rank
    ///
    /// It prints the time, the algorithm bandwidth and the bus bandwidth as nccl-tests defines them,
    /// and counts wrong elements.
    Bench(Box<bench::Arguments>),
    /// Show what this build and this machine offer. Under a launcher, also check that the job works
    ///
    /// It shows the settings in force, and names faults of the setup for GPUs with their remedies. Under
    /// a launcher, as in `mpirun -np 8 ringfuse doctor`, it lists each rank's host and transports, and
    /// checks the result of an allreduce.
    Doctor,
}

/// Runs the command with `arguments`, and returns its exit status.
///
/// `command` is the start of the command line, such as `python -m ringfuse`. It is used to start
/// further processes of `ringfuse`.
pub fn main(command: Vec<OsString>, mut arguments: Vec<OsString>) -> u8 {
    match arguments.split_first_mut() {
        Some((name, rest)) if name == "run" => {
            run::add_second_dashes(
                Command::command().find_subcommand(name).expect("it exists"),
                rest,
            );
        }
        _ => accept_np(&mut arguments),
    }
    let result = match Command::parse_from(&arguments) {
        Command::Run(parsed) if parsed.check_build => doctor::main(),
        Command::Run(parsed) => run::main(&parsed, &command, &arguments[1..]),
        Command::Bench(parsed) => bench::main(&parsed, &command, &arguments),
        Command::Status(parsed) => status::main(&parsed),
        Command::Doctor => doctor::main(),
    };
    result.inspect_err(|why| drop(writeln!(std::io::stderr(), "ringfuse: {why}"))).unwrap_or(1)
}

/// Turns mpirun's `-np` into `--np`, which clap can parse, for a subcommand that starts no program.
fn accept_np(arguments: &mut [OsString]) {
    for flag in arguments.iter_mut().filter(|flag| flag.to_string_lossy().starts_with("-np")) {
        *flag = format!("-{}", flag.display()).into();
    }
}
