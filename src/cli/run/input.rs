//! Copies the command's standard input to a rank 0 on another host.

use std::io::{self, IsTerminal, Read};
use std::sync::OnceLock;

use crossbeam::channel::{Receiver, Sender, bounded, select};

use super::messages::Command;
use super::thread;

const PART_BYTES: usize = 64 << 10;

/// Starts a thread that sends the input one part at a time, and then an empty part. `taken` tells when
/// rank 0 has taken a part, and closes with the connection.
pub fn forward(to: Sender<Command>, taken: Receiver<()>) -> io::Result<()> {
    let parts = parts()?;
    thread::spawn(move || {
        loop {
            let part = select! {
                recv(parts) -> part => part.unwrap_or_default(),
                recv(taken) -> _ => return,
            };
            let is_last = part.is_empty();
            if to.send(Command::Input(part)).is_err() || is_last || taken.recv().is_err() {
                return;
            }
        }
    })?;
    Ok(())
}

/// A channel that closes at the end of the input. All connections share it, because a read cannot be
/// cancelled: a reader of a connection that has ended would swallow the next part.
fn parts() -> io::Result<&'static Receiver<Vec<u8>>> {
    static PARTS: OnceLock<Receiver<Vec<u8>>> = OnceLock::new();
    if let Some(parts) = PARTS.get() {
        return Ok(parts);
    }
    let (sender, parts) = bounded(0);
    // Reading a terminal would suspend a job that runs in the background.
    if !io::stdin().is_terminal() {
        thread::spawn(move || {
            let mut buffer = vec![0; PART_BYTES];
            while let Ok(count @ 1..) = io::stdin().read(&mut buffer)
                && sender.send(buffer[..count].to_vec()).is_ok()
            {}
        })?;
    }
    Ok(PARTS.get_or_init(|| parts))
}
