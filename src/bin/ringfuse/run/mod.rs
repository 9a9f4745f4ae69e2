//! `ringfuse run`: starts the ranks, and ends the job when one of them fails.
//!
//! It takes two processes to leave nothing behind, whichever is killed: the one that the user
//! started waits for a [supervisor](supervisor), and each kills all that is left when the other goes.

mod family;
mod output;
mod supervisor;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use self::family::{Descendants, Event};
use crate::Failure;

pub const MOST_RANKS: i64 = 1024;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start (also -np)
    #[arg(short = 'n', long, alias = "np", value_parser = clap::value_parser!(u16).range(1..=MOST_RANKS))]
    ranks: u16,
    /// How long the ranks get to end, after a signal that tells them to, before they are killed
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = |text: &str| humantime::parse_duration(&text.to_lowercase()))]
    grace: Duration,
    /// Pass the ranks' output on as it is, without their numbers
    #[arg(long)]
    no_tags: bool,
    /// This process is the supervisor that the one with this pid started
    #[arg(long, hide = true)]
    supervise_for: Option<i32>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

pub fn main(arguments: &Arguments, line: &[OsString]) -> Result<ExitCode, Failure> {
    match arguments.supervise_for {
        Some(parent) => supervisor::run(arguments, parent),
        None => launch(&line[2..]),
    }
}

/// `arguments` are those of `ringfuse run`.
pub fn launch(arguments: &[OsString]) -> Result<ExitCode, Failure> {
    let (sender, events) = crossbeam::channel::unbounded();
    family::listen(sender)?;
    let _descendants = Descendants::adopt()?;
    let own = crate::own_command()?;
    let mut command = std::process::Command::new(&own[0]);
    command
        .args(&own[1..])
        .args(["run", "--supervise-for", &std::process::id().to_string()])
        .args(arguments);
    family::tie(&mut command, Signal::TERM);
    let mut supervisor = command.spawn()?;
    loop {
        if let Some(status) = supervisor.try_wait()? {
            return Ok(family::code(status).into());
        }
        if let Event::Signal { signal, is_from_terminal: false } = events.recv()? {
            // It has not been reaped, so its id is still its own.
            let _ = kill_process(Pid::from_child(&supervisor), signal);
        }
    }
}
