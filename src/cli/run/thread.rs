//! Starts the command's threads. That fails at a limit on processes, such as `ulimit -u`.

use std::io;
use std::thread::{Builder, JoinHandle};

pub fn spawn<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    Builder::new()
        .spawn(body)
        .map_err(|why| io::Error::other(format!("cannot start a thread: {why}")))
}
