//! Where the command's output ends up: its two streams, and the files of `--output-folder`.
//!
//! A sink that cannot be written, for example on a full disk, must not kill the ranks. So it keeps the
//! text and tries again with the next lines. If text is lost in the end, the command fails.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{LazyLock, OnceLock};

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::messages::Stream;

/// A sink keeps at most this much text that it could not write.
const KEPT_BYTES: usize = 16 << 20;

/// Why output has been lost for the first time. Like the streams, this belongs to the whole process.
static LOSS: OnceLock<String> = OnceLock::new();

pub struct Sink {
    name: String,
    file: io::Result<OwnedFd>,
    unwritten: Vec<u8>,
    /// Why the unwritten text could not be written.
    error: Option<Errno>,
}

impl Sink {
    pub fn new(name: String, file: io::Result<OwnedFd>) -> Self {
        let sink = Self { name, file, unwritten: Vec::new(), error: None };
        if sink.file.is_err() {
            say(&sink.problem());
        }
        sink
    }

    pub fn of(stream: Stream) -> &'static Mutex<Self> {
        fn standard(name: &str, stream: impl AsFd) -> Mutex<Sink> {
            Sink::new(format!("the standard {name}"), stream.as_fd().try_clone_to_owned()).into()
        }
        static STDOUT: LazyLock<Mutex<Sink>> = LazyLock::new(|| standard("output", io::stdout()));
        static STDERR: LazyLock<Mutex<Sink>> = LazyLock::new(|| standard("error", io::stderr()));
        if stream == Stream::Stdout { &STDOUT } else { &STDERR }
    }

    /// Blocks while a pipe is full. This fails only if a pipe has no reader any more.
    pub fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        self.unwritten.extend_from_slice(lines);
        let mut written = 0;
        while let (Ok(file), rest @ [_, ..]) = (&self.file, &self.unwritten[written..]) {
            match rustix::io::write(file, rest) {
                Ok(count) => written += count,
                Err(Errno::INTR) => {}
                // Another process that shares the stream has made it non-blocking.
                Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(file, PollFlags::OUT)], None),
                Err(Errno::PIPE) => {
                    self.unwritten.clear();
                    return Err(Errno::PIPE.into());
                }
                Err(errno) => {
                    if self.error.replace(errno).is_none() {
                        say(&format!(
                            "{}. The job goes on, and the output is kept for another try",
                            self.problem()
                        ));
                    }
                    break;
                }
            }
        }
        self.unwritten.drain(..written);
        if self.unwritten.len() > KEPT_BYTES {
            self.give_up();
        }
        Ok(())
    }

    /// Makes a last try to write what has been kept.
    pub fn finish(&mut self) {
        if self.write(&[]).is_ok() && !self.unwritten.is_empty() {
            self.give_up();
        }
    }

    fn give_up(&mut self) {
        self.unwritten = Vec::new();
        LOSS.get_or_init(|| self.problem());
    }

    fn problem(&self) -> String {
        let why = self
            .file
            .as_ref()
            .err()
            .map(io::Error::to_string)
            .or(self.error.map(|it| it.to_string()));
        format!("cannot write {}: {}", self.name, why.unwrap_or_default())
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.finish();
    }
}

/// Why some output has been lost, if any has.
pub fn loss() -> Option<&'static str> {
    LOSS.get().map(String::as_str)
}

/// A line, and a sender that is dropped when the line has been written.
type Line = (String, Option<Sender<()>>);

/// Prints a line of the command's own. A thread does the writing, because the supervisor must go on
/// handling signals and failures while nobody reads the output.
pub fn say(text: &str) {
    enqueue((format!("ringfuse: {text}\n"), None));
}

/// Returns a channel that closes when all that has been said so far is written.
pub fn said() -> Receiver<()> {
    let (sender, written) = bounded(0);
    enqueue((String::new(), Some(sender)));
    written
}

fn enqueue(line: Line) {
    static QUEUE: LazyLock<Sender<Line>> = LazyLock::new(|| {
        let (sender, lines) = unbounded::<Line>();
        let write = move || {
            lines.iter().for_each(|(text, _written)| {
                drop(Sink::of(Stream::Stderr).lock().write(text.as_bytes()))
            })
        };
        drop(std::thread::Builder::new().spawn(write));
        sender
    });
    // If no thread could be started, this very line may say so.
    if let Err(unsent) = QUEUE.send(line) {
        let _ = rustix::io::write(io::stderr(), unsent.0.0.as_bytes());
    }
}
