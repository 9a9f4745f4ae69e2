//! Starting processes with a deadline, for tests whose ranks are processes.
//!
//! Such a test needs no separate program for its ranks. [`rank_program`] gives a command line that
//! starts the test binary again, which then runs one closure of the same test.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Instant;

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use super::DEADLINE;

/// This variable is set in each process that a test starts, and tells it to act as a rank.
const IS_RANK: &str = "TEST_IS_RANK";

/// Returns a command line that runs `body` in a new process.
///
/// A test must call this before it does anything else. The new process runs the same test from its
/// start, and when it reaches this call, it runs `body` and exits.
pub fn rank_program<F: FnOnce() -> ringfuse::Result<()>>(body: F) -> Vec<String> {
    if std::env::var_os(IS_RANK).is_some() {
        let result = body().inspect_err(|error| eprintln!("error: {error}"));
        std::process::exit(result.is_err().into());
    }
    // The name of a closure's type is `crate::module::test::{{closure}}`, which names the test.
    let path = std::any::type_name::<F>().split_once("::").unwrap().1;
    let test = path.strip_suffix("::{{closure}}").expect("the body is a closure within a test");
    let this = std::env::current_exe().unwrap().to_str().unwrap().to_owned();
    [&this, test, "--exact", "--nocapture", "--quiet"].map(str::to_owned).into()
}

/// How a process ended, and what it printed.
#[derive(Debug)]
pub struct Outcome {
    /// The exit code, or `None` if a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }
}

/// Runs the command to its end, and fails the test if that takes longer than the [`DEADLINE`].
///
/// It also waits for every process that has inherited the command's stdout or stderr.
pub fn finish(command: &mut Command) -> Outcome {
    command.env(IS_RANK, "1").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let pipes: [Box<dyn Read + Send>; 2] =
        [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
    let readers = pipes.map(|pipe| {
        let (sender, text) = channel();
        std::thread::spawn(move || sender.send(std::io::read_to_string(pipe).unwrap()));
        text
    });
    let [stdout, stderr] = readers.map(|text| {
        text.recv_timeout(DEADLINE).unwrap_or_else(|_| {
            child.kill().unwrap();
            panic!("{command:?} hangs");
        })
    });
    Outcome { code: child.wait().unwrap().code(), stdout, stderr }
}

/// A process whose output the test reads while it runs. Dropping this value kills the process.
pub struct Running {
    child: Child,
    /// The unread lines of stdout and stderr, each with the time at which it arrived.
    lines: Receiver<(Instant, String)>,
    /// The lines that the test has read so far.
    pub seen: Vec<(Instant, String)>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let (output, end) = std::io::pipe().unwrap();
        command.env(IS_RANK, "1").stdin(Stdio::null()).stdout(end.try_clone().unwrap()).stderr(end);
        let child = command.spawn().unwrap();
        // `command` holds the writing end of the pipe, and would keep the reader from seeing its end.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            BufReader::new(output)
                .lines()
                .try_for_each(|line| sender.send((Instant::now(), line.unwrap())))
        });
        Self { child, lines, seen: Vec::new() }
    }

    /// Starts `program` as one rank of a job, with `settings` as further environment variables.
    pub fn rank(program: &[String], rank: usize, size: usize, settings: &[(&str, &str)]) -> Self {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).envs(settings.iter().copied());
        Self::start(
            command.env("RINGFUSE_RANK", rank.to_string()).env("RINGFUSE_SIZE", size.to_string()),
        )
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal to the process. Until [`finish`](Self::finish) reaps the process, its id
    /// cannot pass to another one.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Freezes the process, and returns when all its threads have stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    /// Reads up to the next line that contains `phrase`. Returns `None` if the output ends first,
    /// which happens when the process and all that inherited its output have ended.
    #[track_caller]
    pub fn wait_for(&mut self, phrase: &str) -> Option<(Instant, String)> {
        let deadline = Instant::now() + DEADLINE;
        loop {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) if self.seen.push_mut(line.clone()).1.contains(phrase) => {
                    return Some(line);
                }
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected) => return None,
                Err(RecvTimeoutError::Timeout) => panic!("it hangs after:\n{}", self.output()),
            }
        }
    }

    /// Like [`wait_for`](Self::wait_for), but fails the test if the output ends first.
    #[track_caller]
    pub fn expect(&mut self, phrase: &str) -> String {
        let line = self.wait_for(phrase);
        line.unwrap_or_else(|| panic!("{phrase:?} is missing from:\n{}", self.output())).1
    }

    /// The lines that the test has read so far, as one text.
    pub fn output(&self) -> String {
        self.seen.iter().map(|(_, line)| &line[..]).collect::<Vec<_>>().join("\n")
    }

    /// Reads the output to its end, and returns the exit code of the process.
    #[track_caller]
    pub fn finish(&mut self) -> Option<i32> {
        while self.wait_for("").is_some() {}
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
