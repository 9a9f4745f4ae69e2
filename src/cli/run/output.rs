//! Passing on a rank's output, a whole line at a time, with the rank in front.

use std::io::{self, PipeReader, Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// A longer line is broken, so that a rank which never ends its line cannot fill the memory.
const LINE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;

/// Copies until the pipe closes. A process that a rank left behind may hold it open, so once
/// `ranks_ended` is set this stops after what is already in the pipe.
pub fn forward(
    mut from: PipeReader,
    mut to: impl Write,
    tag: &str,
    ranks_ended: &AtomicBool,
) -> io::Result<()> {
    let mut unfinished = Vec::new();
    let mut buffer = vec![0; READ_BYTES];
    let mut remaining = None;
    loop {
        if remaining.is_none() && ranks_ended.load(Acquire) {
            remaining = Some(rustix::io::ioctl_fionread(&from)? as usize);
        }
        if remaining == Some(0) {
            break;
        }
        let patience = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
        if rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&from, PollFlags::IN)], Some(&patience))
        })? == 0
        {
            continue;
        }
        let count = from.read(&mut buffer)?;
        if count == 0 {
            break;
        }
        remaining = remaining.map(|remaining| remaining.saturating_sub(count));
        unfinished.extend_from_slice(&buffer[..count]);
        to.write_all(&take_lines(&mut unfinished, tag))?;
        to.flush()?;
    }
    if !unfinished.is_empty() {
        unfinished.push(b'\n');
    }
    to.write_all(&take_lines(&mut unfinished, tag))
}

/// Removes the finished lines from `text` and returns them tagged. A lone carriage return ends a
/// line too, so that progress bars move.
fn take_lines(text: &mut Vec<u8>, tag: &str) -> Vec<u8> {
    if text.len() > LINE_BYTES && !text.contains(&b'\n') {
        text.push(b'\n');
    }
    let (mut tagged, mut start) = (Vec::new(), 0);
    for (index, &byte) in text.iter().enumerate() {
        if byte == b'\n'
            || (byte == b'\r' && text.get(index + 1).is_some_and(|&next| next != b'\n'))
        {
            tagged.extend_from_slice(tag.as_bytes());
            tagged.extend_from_slice(&text[start..=index]);
            start = index + 1;
        }
    }
    text.drain(..start);
    tagged
}
