//! Takes the stacks of the interpreter's threads, even while one of them keeps the GIL.
//!
//! Only the signal handler of Python's `faulthandler` can do that through a public interface. So that
//! handler is registered for a real-time signal, which the asking thread then sends to itself. No
//! system call of the program is interrupted.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::channel;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfuse::erased::Stacks;

/// A thread that runs Python code gives up the GIL within 5 ms. One that keeps it for this long is almost
/// certainly in native code, where its frames stand still. They are then read without the GIL, as
/// `faulthandler`'s own watchdog always reads them.
const GIL_TIMEOUT: Duration = Duration::from_millis(200);

static HANDLER: Mutex<Option<Handler>> = Mutex::new(None);
static IS_WAITING_FOR_GIL: AtomicBool = AtomicBool::new(false);

struct Handler {
    pid: u32,
    signal: i32,
    /// The address of `faulthandler`'s function. The program may replace it.
    function: usize,
    /// Where the handler writes.
    file: File,
    /// The thread that has started the job, as the handler names it.
    training_thread: String,
    /// Files below these paths belong to Python and its packages, and not to the user's program.
    libraries: Vec<String>,
}

/// Prepares this process to give its stacks. Without a free signal or `memfd_create`, it gives none.
#[pyfunction]
pub fn offer_stacks(py: Python<'_>, thread: u64, libraries: Vec<String>) -> PyResult<()> {
    let pid = std::process::id();
    if HANDLER.try_lock().is_none_or(|handler| handler.as_ref().is_some_and(|it| it.pid == pid)) {
        return Ok(());
    }
    let is_free = |&signal: &i32| [libc::SIG_DFL, libc::SIG_IGN].contains(&function_of(signal));
    // Tools tend to take the first and the last real-time signals.
    let Some(signal) = (libc::SIGRTMIN() + 8..libc::SIGRTMAX() - 8).rev().find(is_free) else {
        return Ok(());
    };
    // SAFETY: the name is a C string, and the new descriptor has no other owner. Ignoring a signal that
    // had no handler is harmless. It is what Python restores when it ends, so a late signal kills nothing.
    let file = unsafe {
        let descriptor @ 0.. = libc::memfd_create(c"ringfuse-stacks".as_ptr(), libc::MFD_CLOEXEC)
        else {
            return Ok(());
        };
        libc::signal(signal, libc::SIG_IGN);
        File::from_raw_fd(descriptor)
    };
    py.import("faulthandler")?.call_method1("register", (signal, file.as_raw_fd(), true))?;
    let (function, training_thread) = (function_of(signal), format!("{thread:016x}"));
    *HANDLER.lock() = Some(Handler { pid, signal, function, file, training_thread, libraries });
    Ok(())
}

pub fn take() -> Option<Stacks> {
    let handler = HANDLER.lock();
    let handler = handler.as_ref().filter(|it| function_of(it.signal) == it.function)?;
    // A second thread takes the GIL if it can, and holds it until `_release` is dropped.
    let ((held, is_held), (_release, released)) = (channel(), channel::<()>());
    if !IS_WAITING_FOR_GIL.swap(true, Relaxed) {
        let hold = move || {
            Python::try_attach(|_| {
                IS_WAITING_FOR_GIL.store(false, Relaxed);
                let _ = held.send(()).map(|()| released.recv());
            })
        };
        std::thread::Builder::new()
            .spawn(hold)
            .inspect_err(|_| IS_WAITING_FOR_GIL.store(false, Relaxed))
            .ok()?;
        // If the thread has ended without the GIL, the interpreter is shutting down.
        if is_held.recv_timeout(GIL_TIMEOUT) == Err(std::sync::mpsc::RecvTimeoutError::Disconnected)
        {
            IS_WAITING_FOR_GIL.store(false, Relaxed);
            return None;
        }
    }
    handler.describe(&handler.dump().ok()?)
}

impl Handler {
    fn dump(&self) -> std::io::Result<String> {
        let (mut file, mut text) = (&self.file, String::new());
        file.set_len(0).and_then(|()| file.rewind())?;
        // SAFETY: the set is initialised before it is used, and the signal has `faulthandler`'s handler.
        unsafe {
            let mut signals = std::mem::zeroed();
            libc::sigemptyset(&mut signals);
            libc::sigaddset(&mut signals, self.signal);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, std::ptr::null_mut());
            libc::raise(self.signal);
        }
        file.rewind().and_then(|()| file.read_to_string(&mut text)).map(|_| text)
    }

    /// In the dump, each thread has a title and then a line such as `File "a.py", line 3 in f` for each frame.
    /// The result has the training thread first, and leaves out the threads of ringfuse.
    fn describe(&self, dump: &str) -> Option<Stacks> {
        let frame = |line: &str| {
            let (file, place) = line.trim().strip_prefix("File \"")?.rsplit_once("\", line ")?;
            Some(format!("{file}:{place}"))
        };
        let mut threads: Vec<(bool, Vec<_>)> = (dump.split("\n\n"))
            .map(|text| {
                (text.contains(&self.training_thread), text.lines().filter_map(frame).collect())
            })
            .collect();
        threads.retain(|(_, frames)| {
            frames.first().is_some_and(|it| !it.contains("/ringfuse/_log.py:"))
        });
        threads.sort_by_key(|(is_training, _)| !is_training);
        // That thread is missing if it has ended, or if the process has over 100 threads.
        let frames = threads.first().filter(|it| it.0).map_or(&[][..], |it| &it.1);
        let is_users = |frame: &&String| {
            !frame.starts_with("<frozen") && !self.libraries.iter().any(|it| frame.starts_with(it))
        };
        let line = frames.iter().find(is_users).or(frames.first()).cloned();
        let describe = |(is_training, frames): &(bool, Vec<String>)| {
            let title =
                if *is_training { "The thread that started the job" } else { "Another thread" };
            format!("  {title}, innermost call first:\n    {}", frames.join("\n    "))
        };
        Some(Stacks { line, text: threads.iter().map(describe).collect::<Vec<_>>().join("\n") })
    }
}

/// The function that handles the signal, or `SIG_DFL` or `SIG_IGN`.
fn function_of(signal: i32) -> usize {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}
