//! `ringfuse status`: shows what the ranks of a running job are doing, and why the job is slow or stuck.

mod ask;
mod findings;
mod json;
#[cfg(test)]
mod tests;
mod text;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use super::error::Result;

const WATCH_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Arguments {
    /// The id of a job, or the start of it. Without an id, several jobs are listed with their conclusions
    job: Option<String>,
    /// Also show the stacks of the threads of each Python rank
    #[arg(long)]
    stacks: bool,
    /// Ask again every 2 seconds, until the job has ended
    #[arg(long)]
    watch: bool,
    /// Print one line of JSON, which has all jobs in full
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let wanted = arguments.job.as_deref().unwrap_or_default().trim().to_lowercase();
    let mut jobs = ask::ask(&wanted, arguments.stacks)?;
    if jobs.is_empty() {
        let which =
            if wanted.is_empty() { String::new() } else { format!(" with the id {wanted:?}") };
        return Err(format!(
            "no job{which} is running on this host as this user. If the ranks are in a container with \
             a network of its own, run this command in that container"
        )
        .into());
    }
    while !jobs.is_empty() {
        let mut output = match &jobs[..] {
            _ if arguments.json => json::of_jobs(&jobs).to_string() + "\n",
            [job] => text::of_job(job),
            _ => text::list(&jobs),
        };
        if arguments.watch && !arguments.json {
            // This clears the screen.
            output.insert_str(0, if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" });
        }
        match io::stdout().write_all(output.as_bytes()) {
            Err(why) if why.kind() == io::ErrorKind::BrokenPipe => break,
            written => written.map_err(|why| format!("cannot write the output: {why}"))?,
        }
        if !arguments.watch {
            break;
        }
        std::thread::sleep(WATCH_INTERVAL);
        jobs = ask::ask(&wanted, arguments.stacks)?;
    }
    Ok(0)
}
