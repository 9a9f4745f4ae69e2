//! The agent: the `ringfuse run` that ssh starts on another host. It is the parent of that host's
//! ranks, takes commands from the supervisor on its standard input, and sends events back.
//!
//! The agent lives only as long as its connection. When that closes or falls silent, the agent kills
//! all its descendants and exits.

use std::io::{self, BufReader, ErrorKind, Write};
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, Sender, bounded, select, unbounded};
use proto::Rank;
use rustix::process::{Pid, getppid};

use super::local_ranks::{LocalRanks, OpenOutput, REPORT_INTERVAL};
use super::messages::{self, Command, Event, Setup, Stream, TimedReader};
use super::signals::{self, Caught};
use super::thread;
use crate::cli::error::Result;

/// How long the agent waits for its first message. Later, the job's peer timeout applies.
const SETUP_TIMEOUT: Duration = Duration::from_secs(120);
/// How many pieces of the ranks' output may wait for the connection.
const OUTPUT_BACKLOG: usize = 4;

/// Serves one supervisor. `parent` is the process that cleans up if this one is killed.
pub fn run(parent: i32) -> Result<u8> {
    let signals = signals::listen()?;
    // The line break ends anything that a login script has left unfinished.
    write!(io::stdout(), "\n{}", messages::greeting())?;
    let mut input = BufReader::new(TimedReader { pipe: io::stdin(), timeout: SETUP_TIMEOUT });
    let mut setup: Setup = messages::read(&mut input).map_err(|why| {
        format!(
            "nothing has arrived on the standard input. The remote shell must pass it on ({why})"
        )
    })?;
    let peer_timeout = setup.peer_timeout;
    let grace = setup.grace;
    input.get_mut().timeout = peer_timeout;
    if let Err(why) = std::env::set_current_dir(&setup.directory) {
        let why = format!("cannot change to the directory {}: {why}", setup.directory.display());
        messages::write(&mut io::stdout(), &Event::Closed(why))?;
        return Ok(1);
    }
    setup.environment.splice(..0, super::variables::inherited());

    let (events, queued_events) = unbounded();
    let (output, queued_output) = bounded(OUTPUT_BACKLOG);
    let write =
        move || messages::write_all(io::stdout(), &queued_events, &queued_output, peer_timeout);
    let writer = thread::spawn(write)?;
    let (sender, commands) = unbounded::<io::Result<Command>>();
    thread::spawn(move || {
        let mut is_open = true;
        while is_open {
            let command = messages::read(&mut input);
            is_open = command.is_ok() & sender.send(command).is_ok();
        }
    })?;
    let (pipe, feed) = feed_rank_0(output.clone())?;
    let open_output: OpenOutput = {
        let output = output.clone();
        Box::new(move |rank, stream| {
            Some(Box::new(OutputSender { rank, stream, output: output.clone() }))
        })
    };
    let mut ranks = LocalRanks::new(setup, open_output, Some(pipe.into()))?;
    ranks.open();

    let mut ends_at = None;
    let is_silent = loop {
        ranks.poll(|_, _| {}).into_iter().for_each(|event| drop(events.send(event)));
        if Pid::as_raw(getppid()) != parent || ends_at.is_some_and(|at| Instant::now() >= at) {
            break false;
        }
        select! {
            recv(commands) -> command => match command? {
                Ok(Command::Input(bytes)) => drop(feed.send(bytes)),
                Ok(command) => ranks.execute(command),
                Err(why) => break why.kind() == ErrorKind::TimedOut,
            },
            // Someone on this host has sent the signal, for example because it shuts down.
            recv(signals) -> caught => if let caught @ Caught { signal, must_forward: true } = caught? {
                ranks.signal(signal, None);
                ends_at = ends_at.or(Instant::now().checked_add(grace).filter(|_| caught.ends_job()));
            },
            default(REPORT_INTERVAL) => {}
        }
    };
    ranks.kill_all().into_iter().for_each(|event| drop(events.send(event)));
    // On a connection that has fallen silent, the last messages could wait for ever.
    if !is_silent {
        ranks.into_forwarders().for_each(|thread| drop(thread.join()));
        drop(events);
        let _ = writer.join();
    }
    Ok(0)
}

/// Returns the pipe from which rank 0 reads, and the channel that fills it. A thread does the
/// writing, because a rank that never reads must not stop the agent.
fn feed_rank_0(events: Sender<Event>) -> io::Result<(io::PipeReader, Sender<Vec<u8>>)> {
    let (reader, mut writer) = io::pipe()?;
    let (sender, parts) = unbounded();
    let parts: Receiver<Vec<u8>> = parts;
    thread::spawn(move || {
        for part in parts.iter().take_while(|part| !part.is_empty()) {
            if writer.write_all(&part).is_err() || events.send(Event::InputTaken).is_err() {
                return;
            }
        }
    })?;
    Ok((reader, sender))
}

/// Sends what one stream of a rank writes to the supervisor. An empty piece marks the end.
struct OutputSender {
    rank: Rank,
    stream: Stream,
    output: Sender<Event>,
}

impl Write for OutputSender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let event = Event::Output { rank: self.rank, stream: self.stream, bytes: bytes.into() };
        self.output.send(event).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for OutputSender {
    fn drop(&mut self) {
        let _ = self.write(&[]);
    }
}
