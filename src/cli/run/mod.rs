//! `ringfuse run`: starts the ranks, and ends the job when one of them fails.
//!
//! It takes two processes to leave nothing behind, whichever is killed: the one that the user
//! started waits for a [supervisor](supervisor), and each kills all that is left when the other goes.

mod elastic;
mod family;
mod output;
mod supervisor;

use std::ffi::OsString;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use self::family::{Descendants, Event};
use crate::cli::{Failure, Invocation};

pub const MOST_RANKS: i64 = 1024;

#[derive(clap::Args)]
pub struct Arguments {
    /// How many ranks to start (also -np)
    #[arg(short = 'n', long, alias = "np", value_parser = clap::value_parser!(u16).range(1..=MOST_RANKS))]
    ranks: u16,
    /// Make the job elastic: it goes on after a failure while it has this many ranks (also --min-np)
    #[arg(long, alias = "min-np", value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..))]
    min_ranks: Option<u16>,
    /// How many failed ranks of an elastic job are replaced, in all
    #[arg(long, value_name = "COUNT", default_value_t = 0, requires = "min_ranks")]
    max_restarts: u32,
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

pub fn main(arguments: &Arguments, invocation: &Invocation) -> Result<u8, Failure> {
    let (ranks, most) = (arguments.ranks, crate::protocol::limits::ELASTIC_LOCAL_RANKS);
    match arguments.min_ranks {
        Some(least) if least > ranks => {
            return Err(format!("--min-ranks {least} is more than the {ranks} ranks").into());
        }
        Some(_) if usize::from(ranks) > most => {
            return Err(format!("an elastic job can have {most} ranks on one host").into());
        }
        _ => {}
    }
    match arguments.supervise_for {
        Some(parent) => supervisor::run(arguments, parent),
        None => launch(invocation, &invocation.arguments[1..]),
    }
}

/// `arguments` are those of `ringfuse run`.
pub fn launch(invocation: &Invocation, arguments: &[OsString]) -> Result<u8, Failure> {
    let (sender, events) = crossbeam::channel::unbounded();
    family::listen(sender)?;
    let _descendants = Descendants::adopt()?;
    let own = &invocation.command;
    let mut command = std::process::Command::new(&own[0]);
    command
        .args(&own[1..])
        .args(["run", "--supervise-for", &std::process::id().to_string()])
        .args(arguments);
    family::tie(&mut command, Signal::TERM);
    let mut supervisor = command.spawn()?;
    loop {
        if let Some(status) = supervisor.try_wait()? {
            return Ok(family::code(status));
        }
        if let Event::Signal { signal, is_from_terminal: false } = events.recv()? {
            // It has not been reaped, so its id is still its own.
            let _ = kill_process(Pid::from_child(&supervisor), signal);
        }
    }
}
