//! Starting programs with a deadline, and turning a test's closure into one.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;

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
