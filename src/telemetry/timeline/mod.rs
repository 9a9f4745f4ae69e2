//! The timeline's file, and the thread that writes it. Only that thread waits for the file for long.

mod events;

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};
use proto::{Layout, Trace, WaitingOperation};

use self::events::Events;
use crate::error::{Error, Result, error};

/// A slow disk must not hold up the engine, so traces beyond this many are dropped.
const BACKLOG: usize = 1 << 16;
/// The thread writes when it has this much text, or when no more traces are waiting.
const WRITE_BYTES: usize = 64 << 10;
/// How long a job that has failed waits for the file before its callers get the error.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(1);
/// A file that takes nothing for this long is given up when the timeline ends.
const FINISH_TIMEOUT: Duration = Duration::from_secs(10);
const END: &[u8] = b"\n]\n";

enum Entry {
    Trace(Trace),
    /// The thread drops `_written` when the file has this entry.
    Failure {
        cause: String,
        open: Vec<WaitingOperation>,
        at: u64,
        _written: Sender<()>,
    },
}

pub(crate) struct Timeline {
    entries: Sender<Entry>,
    /// Shows how many entries are waiting.
    backlog: Receiver<Entry>,
    result: Receiver<io::Result<()>>,
    path: PathBuf,
    dropped: usize,
}

impl Timeline {
    /// Opens or creates the file. Its contents are replaced only when the timeline starts. Opening a
    /// named pipe blocks until it has a reader, so that is left to the thread, and this returns `None`.
    pub fn open(path: &Path) -> Result<Option<File>> {
        if path.metadata().is_ok_and(|it| it.file_type().is_fifo()) {
            return Ok(None);
        }
        let file = File::options().write(true).create(true).truncate(false).open(path);
        file.map(Some).map_err(|why| uncreatable(path, &why))
    }

    pub fn start(path: &Path, file: Option<File>, layout: Arc<Layout>) -> Result<Self> {
        let (entries, backlog) = bounded(BACKLOG);
        let (finished, result) = bounded(1);
        let inbox = backlog.clone();
        let pipe = path.to_owned();
        let run = move || {
            let file = file.map_or_else(|| File::options().write(true).open(pipe), Ok);
            let _ = finished.send(file.and_then(|file| write(file, layout, &inbox)));
        };
        let thread = std::thread::Builder::new().name("ringfuse-trace".into()).spawn(run);
        thread.map_err(|why| uncreatable(path, &why))?;
        Ok(Self { entries, backlog, result, path: path.to_owned(), dropped: 0 })
    }

    pub fn add(&mut self, trace: Trace) {
        if self.entries.try_send(Entry::Trace(trace)).is_err() {
            self.dropped += 1;
        }
    }

    /// Adds the job's failure and the operations that were `open` at that time, and waits a moment for them
    /// to be written.
    pub fn add_failure(&mut self, cause: String, open: Vec<WaitingOperation>, at: u64) {
        let (_written, is_written) = bounded(0);
        drop(self.entries.try_send(Entry::Failure { cause, open, at, _written }));
        let _ = is_written.recv_timeout(FAILURE_TIMEOUT);
    }

    /// Blocks until the file is complete, or has stopped taking anything.
    pub fn finish(self) -> Result<()> {
        let Self { entries, backlog, result, path, dropped } = self;
        drop(entries);
        let why = loop {
            let waiting = backlog.len();
            break match result.recv_timeout(FINISH_TIMEOUT) {
                Ok(Ok(())) if dropped == 0 => return Ok(()),
                Ok(Ok(())) => format!("{dropped} batches came faster than they could be written"),
                Ok(Err(why)) => why.to_string(),
                Err(RecvTimeoutError::Timeout) if backlog.len() < waiting => continue,
                Err(RecvTimeoutError::Timeout) => {
                    format!("nothing could be written for {FINISH_TIMEOUT:?}")
                }
                Err(RecvTimeoutError::Disconnected) => "its thread panicked".to_owned(),
            };
        };
        Err(error!(System, "the timeline {path:?} is incomplete: {why}"))
    }
}

/// A regular file gets the closing bracket with every write, and the next write replaces that bracket. So
/// the file is valid JSON even if the process is killed.
fn write(mut file: File, layout: Arc<Layout>, inbox: &Receiver<Entry>) -> io::Result<()> {
    let mut events = Events::new(layout)?;
    let is_regular = file.metadata()?.is_file();
    if is_regular {
        file.set_len(0)?;
    }
    let mut is_open = true;
    while is_open {
        let entry = if events.out.is_empty() { inbox.recv().ok() } else { inbox.try_recv().ok() };
        is_open = entry.is_some() || !events.out.is_empty();
        match &entry {
            Some(Entry::Trace(trace)) => events.trace(trace)?,
            Some(Entry::Failure { cause, open, at, .. }) => {
                events.failure(cause, open, *at)?;
                is_open = false;
            }
            None => {}
        }
        if entry.is_none() || !is_open || events.out.len() >= WRITE_BYTES {
            events.out.extend(if is_regular || !is_open { END } else { &[] });
            file.write_all(&std::mem::take(&mut events.out))?;
            if is_regular {
                file.seek_relative(-(END.len() as i64))?;
            }
        }
    }
    Ok(())
}

fn uncreatable(path: &Path, why: &io::Error) -> Error {
    error!(Config, "cannot create the timeline {path:?}: {why}")
}
