//! Forwarding a rank's output one whole line at a time, with a tag such as `[3] ` in front.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::time::SystemTime;

use proto::Rank;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::messages::Stream;
use super::sink::Sink;

/// A longer line is split, so that a rank which never ends its line cannot fill the memory.
const LINE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
/// How often a quiet pipe's thread checks whether the writers have ended.
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// Copies until the pipe closes. A process that a rank has left behind may hold the pipe open, so
/// once `writers_ended` is set, this copies only what is already in the pipe.
pub fn forward(
    mut from: PipeReader,
    mut to: impl Write,
    writers_ended: &AtomicBool,
) -> io::Result<()> {
    let mut buffer = vec![0; READ_BYTES];
    let mut remaining = None;
    loop {
        if remaining.is_none() && writers_ended.load(Acquire) {
            remaining = Some(rustix::io::ioctl_fionread(&from)? as usize);
        }
        let wait = || poll(&mut [PollFd::new(&from, PollFlags::IN)], Some(&POLL_TIMEOUT));
        if remaining == Some(0) {
            return Ok(());
        } else if rustix::io::retry_on_intr(wait)? == 0 {
            continue;
        }
        let count @ 1.. = from.read(&mut buffer)? else { return Ok(()) };
        remaining = remaining.map(|remaining| remaining.saturating_sub(count));
        to.write_all(&buffer[..count])?;
    }
}

/// How the ranks' output is shown and kept.
#[derive(Clone)]
pub struct OutputFormat {
    pub has_tags: bool,
    pub has_timestamps: bool,
    pub folder: Option<PathBuf>,
    /// The number of digits of the job's highest rank.
    pub digits: usize,
}

impl OutputFormat {
    /// Whether the output needs no change, so that a local rank can write to ours directly.
    pub fn is_plain(&self) -> bool {
        !self.has_tags && !self.has_timestamps && self.folder.is_none()
    }

    pub fn open(&self, rank: Rank, stream: Stream) -> LineWriter {
        let tag = if self.has_tags { format!("[{rank:>0$}] ", self.digits) } else { String::new() };
        let mut writer = LineWriter::new(stream, tag);
        writer.has_timestamps = self.has_timestamps;
        writer.file = self.folder.as_ref().map(|folder| {
            let folder = folder.join(format!("rank.{rank:00$}", self.digits));
            let path = folder.join(if stream == Stream::Stdout { "stdout" } else { "stderr" });
            // A rank that starts again adds to its file, and so does a later job.
            let open = |()| File::options().append(true).create(true).open(&path);
            let file = std::fs::create_dir_all(folder).and_then(open);
            Sink::new(path.display().to_string(), file.map(Into::into))
        });
        writer
    }
}

/// Writes whole lines to one of this process's streams. Dropping it ends an unfinished line.
pub struct LineWriter {
    stream: Stream,
    tag: String,
    has_timestamps: bool,
    /// Gets a copy without tags.
    file: Option<Sink>,
    unfinished: Vec<u8>,
}

impl LineWriter {
    pub fn new(stream: Stream, tag: String) -> Self {
        Self { stream, tag, has_timestamps: false, file: None, unfinished: Vec::new() }
    }

    fn write_lines(&mut self) -> io::Result<()> {
        let now = || format!("{} ", humantime::format_rfc3339_millis(SystemTime::now()));
        let time = if self.has_timestamps { now() } else { String::new() };
        let lines = take_lines(&mut self.unfinished);
        let with = |prefix: &str| -> Vec<u8> {
            lines.iter().flat_map(|line| [prefix.as_bytes(), line]).collect::<Vec<_>>().concat()
        };
        if let Some(file) = &mut self.file {
            let _ = file.write(&with(&time));
        }
        Sink::of(self.stream).lock().write(&with(&format!("{time}{}", self.tag)))
    }
}

impl Write for LineWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.unfinished.extend_from_slice(bytes);
        self.write_lines()?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for LineWriter {
    fn drop(&mut self) {
        if !self.unfinished.is_empty() {
            let _ = self.write(b"\n");
        }
    }
}

/// Removes the finished lines from `text` and returns them. A lone carriage return ends a line too,
/// so that progress bars move.
fn take_lines(text: &mut Vec<u8>) -> Vec<Vec<u8>> {
    if text.len() > LINE_BYTES && !text.contains(&b'\n') {
        text.push(b'\n');
    }
    let mut lines = Vec::new();
    let mut start = 0;
    for (index, &byte) in text.iter().enumerate() {
        let is_lone_return = byte == b'\r' && text.get(index + 1).is_some_and(|&it| it != b'\n');
        if byte == b'\n' || is_lone_return {
            lines.push(text[start..=index].to_vec());
            start = index + 1;
        }
    }
    text.drain(..start);
    lines
}
