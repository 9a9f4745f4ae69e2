//! The supervisor's end of a connection to an agent, which the system's ssh carries.
//!
//! Only the path of `ringfuse` goes on the command line. The program, its arguments and its
//! environment, with the secret, travel on the agent's standard input, where no shell reads them.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded, unbounded};
use rustix::process::{Pid, Signal, kill_process};

use super::arguments::Arguments;
use super::messages::{self, Command, Event, GREETING_START, Setup, Stream, TimedReader};
use super::output::{self, LineWriter, OutputFormat};
use super::sink::say;
use super::{input, logins, process_tree, thread};
use crate::cli::error::Result;

/// `ringfuse` itself may need these in order to start, so they go on the command line.
const START_VARIABLES: [&str; 3] = ["LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH"];

/// How to reach any host of the job.
#[derive(Clone)]
pub struct RemoteShell {
    /// The words before the host's name.
    command: Vec<OsString>,
    /// The line that the host's shell runs.
    line: OsString,
    /// Where `ringfuse` must be on each host.
    path: String,
    pub setup: Setup,
    pub format: OutputFormat,
    pub connect_timeout: Duration,
    is_verbose: bool,
}

impl RemoteShell {
    /// `ringfuse` is the command that starts ringfuse on this host.
    pub fn new(
        arguments: &Arguments,
        ringfuse: &[OsString],
        setup: Setup,
        format: OutputFormat,
        connect_timeout: Duration,
    ) -> Result<Self> {
        let words = shlex::split(&arguments.remote_shell).filter(|words| !words.is_empty());
        let words = words.ok_or("--remote-shell must be a command, with all quotes closed")?;
        let mut command: Vec<OsString> = words.into_iter().map(Into::into).collect();
        if Path::new(&command[0]).file_name() == Some(OsStr::new("ssh")) {
            // Many hosts cannot share a terminal for questions. A master connection would outlive the
            // job, and a forwarded port can belong to only one connection. ssh refuses our command if
            // the configuration has one of its own.
            let options = [
                "BatchMode=yes",
                "ControlMaster=no",
                "ClearAllForwardings=yes",
                "RemoteCommand=none",
            ];
            command.push("-T".into());
            command.extend(options.into_iter().flat_map(|option| ["-o".into(), option.into()]));
        }
        if let Some(port) = arguments.ssh_port {
            command.extend(["-p".into(), port.to_string().into()]);
        }
        if let Some(file) = &arguments.ssh_identity_file {
            command.extend(["-i".into(), file.into()]);
        }

        let mut words: Vec<OsString> = vec!["exec".into(), "env".into()];
        for (name, value) in &setup.environment {
            if START_VARIABLES.iter().any(|wanted| name == wanted) {
                words.push([name, OsStr::new("="), value].into_iter().collect());
            }
        }
        for path in ringfuse {
            words.push(std::path::absolute(path)?.into());
        }
        let path = words.last().expect("there is a command").display().to_string();
        words.extend(["run".into(), "--agent".into()]);
        let line =
            OsString::from_vec(shlex::bytes::try_join(words.iter().map(|it| it.as_bytes()))?);
        Ok(Self {
            command,
            line,
            path,
            setup,
            format,
            connect_timeout,
            is_verbose: arguments.verbose,
        })
    }

    /// Starts an agent on `host`. Its events go to `send`, and the last one is `Closed` or `LoginDropped`.
    pub fn connect(&self, host: &str, send: impl Fn(Event) + Send + 'static) -> Result<Connection> {
        let [(stdin, to_agent), (from_agent, stdout), (errors, stderr)] =
            [io::pipe()?, io::pipe()?, io::pipe()?];
        let mut command = std::process::Command::new(&self.command[0]);
        command.args(&self.command[1..]).arg(host).arg(&self.line);
        if self.is_verbose {
            say(&format!("reaching {host} with {command:?}"));
        }
        // In a process group of its own, ssh survives Ctrl-C, and so the ranks get their grace period.
        command.stdin(stdin).stdout(stdout).stderr(stderr).process_group(0);
        process_tree::signal_when_orphaned(&mut command, Signal::KILL);
        let child =
            command.spawn().map_err(|why| format!("cannot start {:?}: {why}", self.command[0]))?;

        let (commands, queued) = unbounded();
        let (input, queued_input) = bounded(0);
        let (input_taken, may_send_input) = unbounded();
        let (greeted, was_greeted) = bounded(1);
        let setup = self.setup.clone();
        let reader = Reader {
            host: host.to_owned(),
            path: self.path.clone(),
            format: self.format.clone(),
            peer_timeout: setup.peer_timeout,
            greeted,
            input_taken,
        };
        let from_agent = TimedReader { pipe: from_agent, timeout: self.connect_timeout };
        thread::spawn(move || reader.run(from_agent, errors, send))?;
        let keeps_input_open = input.clone();
        thread::spawn(move || {
            let mut to_agent = to_agent;
            let _keeps_input_open = keeps_input_open;
            // Nothing is sent before the greeting, since a login script might read it.
            was_greeted.recv().map_err(io::Error::other)?;
            messages::write(&mut to_agent, &setup)?;
            messages::write_all(to_agent, &queued, &queued_input, setup.peer_timeout)
        })?;
        let input = Some((input, may_send_input));
        Ok(Connection { pid: Some(Pid::from_child(&child)), commands: Some(commands), input })
    }
}

pub struct Connection {
    /// ssh's process, until it has been reaped.
    pid: Option<Pid>,
    commands: Option<Sender<Command>>,
    input: Option<(Sender<Command>, Receiver<()>)>,
}

impl Connection {
    pub fn send(&mut self, command: Command) {
        if let Command::Start { rank: 0, .. } = command
            && let Some((to_agent, taken)) = self.input.take()
            && let Err(why) = input::forward(to_agent.clone(), taken)
        {
            say(&format!("rank 0 gets no standard input: {why}"));
            let _ = to_agent.send_timeout(Command::Input(Vec::new()), Duration::from_secs(1));
        }
        // If the connection has broken, its reader reports that.
        self.commands.iter().zip([command]).for_each(|(queue, command)| drop(queue.send(command)));
    }

    /// Tells the agent to kill what is left on its host, and to exit.
    pub fn close(&mut self) {
        self.commands = None;
    }

    /// Must be told of each child that has been reaped, whose pid may then go to another process.
    pub fn on_child_exit(&mut self, pid: Pid) {
        if self.pid == Some(pid) {
            self.pid = None;
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.pid.map(|pid| kill_process(pid, Signal::KILL));
    }
}

/// Prints ssh's standard error, and keeps its start, which says why a login has failed.
struct ErrorPrinter {
    to: LineWriter,
    start: Vec<u8>,
}

impl Write for ErrorPrinter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const KEPT_BYTES: usize = 16 << 10;
        self.start.extend(bytes.iter().take(KEPT_BYTES - self.start.len()));
        self.to.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.to.flush()
    }
}

/// The thread that receives what an agent sends.
struct Reader {
    host: String,
    path: String,
    format: OutputFormat,
    peer_timeout: Duration,
    greeted: Sender<()>,
    input_taken: Sender<()>,
}

type FromAgent = BufReader<TimedReader<PipeReader>>;

impl Reader {
    /// `errors` is ssh's standard error, which also carries that of the agent.
    fn run(self, from: TimedReader<PipeReader>, errors: PipeReader, send: impl Fn(Event)) {
        let has_ended = Arc::new(AtomicBool::new(false));
        let mut printer = ErrorPrinter { to: self.tagged_stderr(), start: Vec::new() };
        let forwarder = {
            let has_ended = has_ended.clone();
            thread::spawn(move || {
                let _ = output::forward(errors, &mut printer, &has_ended);
                printer.start
            })
        };
        let forwarder = match forwarder {
            Ok(forwarder) => forwarder,
            Err(why) => return send(Event::Closed(why.to_string())),
        };
        let mut from = BufReader::new(from);
        let ended = self.read_greeting(&mut from).map(|()| self.read_events(&mut from, &send));
        // ssh's own explanation is printed before ours.
        has_ended.store(true, Release);
        let errors = forwarder.join().unwrap_or_default();
        send(match ended {
            Err(_) if logins::is_dropped(&String::from_utf8_lossy(&errors)) => Event::LoginDropped,
            Ok(why) | Err(why) => Event::Closed(why),
        });
    }

    fn tagged_stderr(&self) -> LineWriter {
        LineWriter::new(Stream::Stderr, format!("[{}] ", self.host))
    }

    fn read_greeting(&self, from: &mut FromAgent) -> Result<(), String> {
        let Self { host, path, .. } = self;
        loop {
            let mut line = Vec::new();
            match from.by_ref().take(1 << 16).read_until(b'\n', &mut line) {
                Err(why) if why.kind() == ErrorKind::TimedOut => {
                    return Err("it has not answered within the start timeout".to_owned());
                }
                Ok(0) | Err(_) => {
                    return Err(format!(
                        "ringfuse has not started there. Check that `ssh {host} true` works without \
                         a question, and that the host has {path}"
                    ));
                }
                Ok(_) => {}
            }
            let line = String::from_utf8_lossy(&line);
            if line == messages::greeting() {
                from.get_mut().timeout = self.peer_timeout;
                return self.greeted.send(()).map_err(|why| why.to_string());
            } else if let Some(theirs) = line.strip_prefix(GREETING_START) {
                let ours = env!("CARGO_PKG_VERSION");
                return Err(format!("it has ringfuse {}, and this host has {ours}", theirs.trim()));
            } else if line != "\n" {
                let _ = self.tagged_stderr().write_all(line.as_bytes());
            }
        }
    }

    /// Returns why no more events come.
    fn read_events(&self, from: &mut FromAgent, send: &impl Fn(Event)) -> String {
        let mut outputs = BTreeMap::new();
        loop {
            match messages::read(from) {
                Ok(Event::Output { rank, stream, bytes }) => {
                    let open = || self.format.open(rank, stream);
                    let output = outputs.entry((rank, stream)).or_insert_with(open);
                    if bytes.is_empty() {
                        outputs.remove(&(rank, stream));
                    } else if let Err(why) = output.write_all(&bytes) {
                        return format!("its output cannot be printed: {why}");
                    }
                }
                Ok(Event::InputTaken) => _ = self.input_taken.send(()),
                Ok(Event::Closed(why)) => return why,
                Ok(event) => send(event),
                Err(why) if why.kind() == ErrorKind::TimedOut => {
                    let time = humantime::format_duration(self.peer_timeout);
                    return format!("it has been silent for {time} (RINGFUSE_PEER_TIMEOUT)");
                }
                Err(why) if why.kind() == ErrorKind::UnexpectedEof => {
                    return "the connection to it has closed".to_owned();
                }
                Err(why) => return format!("the connection to it has failed: {why}"),
            }
        }
    }
}
