//! Starting programs with a deadline, and turning a test's closure into one.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};

use super::DEADLINE;

const IS_RANK: &str = "TEST_IS_RANK";

/// The command line that runs `body`. It must be the first thing that a test does: the command
/// runs the same test again, which then runs `body` here and exits.
pub fn rank_program<F: FnOnce() -> ringfuse::Result<()>>(body: F) -> Vec<String> {
    if std::env::var_os(IS_RANK).is_some() {
        let result = body().inspect_err(|error| eprintln!("error: {error}"));
        std::process::exit(result.is_err().into());
    }
    let path = std::any::type_name::<F>().split_once("::").unwrap().1;
    let test = path.strip_suffix("::{{closure}}").expect("the body is a closure within a test");
    let this = std::env::current_exe().unwrap().to_str().unwrap().to_owned();
    [&this, test, "--exact", "--nocapture", "--quiet"].map(str::to_owned).into()
}

#[derive(Debug)]
pub struct Outcome {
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

/// Returns once the command, and all processes that share its outputs, have ended.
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

/// A process that the test watches and signals. Dropping it kills it.
pub struct Running {
    child: Child,
    /// From both its outputs, each with the moment at which it came.
    lines: Receiver<(Instant, String)>,
    pub seen: Vec<(Instant, String)>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let (output, end) = std::io::pipe().unwrap();
        command.env(IS_RANK, "1").stdin(Stdio::null()).stdout(end.try_clone().unwrap()).stderr(end);
        let child = command.spawn().unwrap();
        // The command would keep the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            BufReader::new(output)
                .lines()
                .try_for_each(|line| sender.send((Instant::now(), line.unwrap())))
        });
        Self { child, lines, seen: Vec::new() }
    }

    /// `program` as one rank of a job that `settings` describe.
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

    /// It is reaped only when it is finished, so its id is still its own.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The next line that has `phrase`, or `None` once all who share the output have ended.
    #[track_caller]
    pub fn wait_for(&mut self, phrase: &str) -> Option<(Instant, String)> {
        loop {
            match self.lines.recv_timeout(DEADLINE) {
                Ok(line) if self.seen.push_mut(line.clone()).1.contains(phrase) => {
                    return Some(line);
                }
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected) => return None,
                Err(RecvTimeoutError::Timeout) => panic!("it hangs after:\n{}", self.output()),
            }
        }
    }

    #[track_caller]
    pub fn expect(&mut self, phrase: &str) -> String {
        let line = self.wait_for(phrase);
        line.unwrap_or_else(|| panic!("{phrase:?} is missing from:\n{}", self.output())).1
    }

    pub fn output(&self) -> String {
        self.seen.iter().map(|(_, line)| &line[..]).collect::<Vec<_>>().join("\n")
    }

    /// Its exit code, once it and all who share its output have ended.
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
