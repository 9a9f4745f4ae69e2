//! Takes the stacks of the interpreter's threads. Frames change and are freed at any time unless the
//! reader has the GIL, so a process in which a thread keeps the GIL gives no stacks.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringfuse::erased::Stacks;

/// A thread that runs Python code gives up the GIL within 5 ms. `ringfuse status` waits a little longer
/// than this for its answer.
const GIL_TIMEOUT: Duration = Duration::from_millis(500);
/// A reader that has been given up goes on waiting for the GIL, so there must not be ever more of them.
const MOST_READERS: usize = 8;
const MOST_FRAMES: usize = 100;

/// The lock is taken only under the GIL.
static PROGRAM: Mutex<Option<Arc<Program>>> = Mutex::new(None);
static READERS: AtomicUsize = AtomicUsize::new(0);

struct Program {
    /// The thread that has started the job.
    training_thread: u64,
    /// Files in these folders belong to Python and its packages, and not to the user's program.
    libraries: Vec<PathBuf>,
}

struct Frame {
    file: PathBuf,
    /// For example `/home/me/train.py:42 in load_batch`.
    text: String,
}

/// Prepares this process to give its stacks.
#[pyfunction]
pub fn offer_stacks(thread: u64, libraries: Vec<PathBuf>) {
    PROGRAM.lock().get_or_insert(Program { training_thread: thread, libraries }.into());
}

/// For a forked child, which has none of its parent's threads.
pub fn forget_threads() {
    *PROGRAM.lock() = None;
    READERS.store(0, Relaxed);
}

pub fn take() -> Option<Stacks> {
    if READERS.load(Relaxed) >= MOST_READERS {
        return Some(unreadable());
    }
    let (sender, stacks) = channel();
    let read = move || {
        READERS.fetch_add(1, Relaxed);
        let stacks = Python::try_attach(|py| {
            let program = PROGRAM.lock().clone()?;
            Some(program.describe(read_threads(py).ok()?))
        });
        READERS.fetch_sub(1, Relaxed);
        let _ = sender.send(stacks.flatten());
    };
    std::thread::Builder::new().spawn(read).ok()?;
    match stacks.recv_timeout(GIL_TIMEOUT) {
        Ok(stacks) => stacks,
        Err(RecvTimeoutError::Timeout) => Some(unreadable()),
        Err(RecvTimeoutError::Disconnected) => None,
    }
}

fn unreadable() -> Stacks {
    let line = "an unknown line, because a thread keeps the GIL";
    let text = format!("  At {line}. Try `py-spy dump --pid {}`", std::process::id());
    Stacks { line: Some(line.into()), text }
}

/// Each thread's id with its frames, the innermost first.
///
/// The collector is off meanwhile. It would run the program's destructors, which may release the GIL, and
/// within `_current_frames` it can deadlock Python 3.11.
fn read_threads(py: Python<'_>) -> PyResult<Vec<(u64, Vec<Frame>)>> {
    let (sys, gc) = (py.import("sys")?, py.import("gc")?);
    let was_enabled = gc.call_method0("isenabled")?.is_truthy()?;
    gc.call_method0("disable")?;
    let threads = sys.call_method0("_current_frames").and_then(|threads| {
        let threads = threads.cast_into::<PyDict>()?;
        threads.iter().map(|(id, frame)| Ok((id.extract()?, read_frames(frame)?))).collect()
    });
    if was_enabled {
        gc.call_method0("enable")?;
    }
    threads
}

fn read_frames(mut frame: Bound<'_, PyAny>) -> PyResult<Vec<Frame>> {
    let mut frames = Vec::new();
    while !frame.is_none() && frames.len() < MOST_FRAMES {
        let code = frame.getattr("f_code")?;
        let file: PathBuf = code.getattr("co_filename")?.extract()?;
        let (line, function) = (frame.getattr("f_lineno")?, code.getattr("co_name")?);
        frames.push(Frame { text: format!("{}:{line} in {function}", file.display()), file });
        frame = frame.getattr("f_back")?;
    }
    Ok(frames)
}

impl Program {
    /// The result has the training thread first, and leaves out the threads of ringfuse.
    fn describe(&self, mut threads: Vec<(u64, Vec<Frame>)>) -> Stacks {
        let is_ours = |frame: &Frame| frame.file.ends_with("ringfuse/_log.py");
        threads.retain(|(_, frames)| !frames.first().is_none_or(is_ours));
        threads.sort_by_key(|(id, _)| *id != self.training_thread);
        let training = threads.first().filter(|(id, _)| *id == self.training_thread);
        let frames = training.map_or(&[][..], |(_, frames)| frames);
        let is_users = |frame: &&Frame| {
            !frame.text.starts_with("<frozen")
                && !self.libraries.iter().any(|folder| frame.file.starts_with(folder))
        };
        let line = frames.iter().find(is_users).or(frames.first()).map(|it| it.text.clone());
        let describe = |(id, frames): &(u64, Vec<Frame>)| {
            let is_training = *id == self.training_thread;
            let title =
                if is_training { "The thread that started the job" } else { "Another thread" };
            let frames: Vec<_> = frames.iter().map(|frame| &frame.text[..]).collect();
            format!("  {title}, innermost call first:\n    {}", frames.join("\n    "))
        };
        Stacks { line, text: threads.iter().map(describe).collect::<Vec<_>>().join("\n") }
    }
}
