//! A client of version 1 of the Process Management Interface, which the mpirun of MPICH and of Intel
//! MPI offer, and `srun --mpi=pmi2` too. It passes lines of `name=value` on an inherited socket.
//!
//! A process has one such connection. It may be initialised only once, and finalising closes it.
//! The program's own MPI library may want the connection later. So this module finalises only at
//! exit, and puts a [`relay`] in the socket's place, through which an MPI library can take over.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::SendFlags;

use super::failure::Failure;
use super::round::{Round, key};
use crate::bootstrap::wait::Deadline;
use crate::sys::fork::ForkGuard;
use crate::sys::unix;
use crate::telemetry::warn;

const INIT: &str = "cmd=init pmi_version=1 pmi_subversion=1";
/// Far more than any launcher allows for a line.
const LINE_BYTES: u64 = 64 << 10;
/// How long an exiting process waits for the launcher to confirm that it has finalised.
const FINALIZE_TIMEOUT: Duration = Duration::from_secs(5);

/// This is a static because the connection belongs to the process, however many jobs it runs.
static STATE: Mutex<State> = Mutex::new(State::Unused);

enum State {
    Unused,
    Open(Client),
    /// The connection cannot be used any more, for this reason.
    Closed(&'static str),
}

struct Client {
    launcher: BufReader<UnixStream>,
    rounds: usize,
    fork_guard: ForkGuard,
}

/// Returns the values of the round's sources. `socket` is the value of `PMI_FD`.
pub(super) fn run(socket: RawFd, round: Round, deadline: Deadline) -> Result<Vec<String>, Failure> {
    let failed = |why: io::Error| match why.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => Failure::TimedOut,
        _ => Failure::Unusable(format!("its PMI connection has failed: {why}")),
    };
    let mut state = STATE.lock();
    // After a failure, an answer may still be on its way, and would be taken for that of the next
    // request. So the client goes back into the state only after a success.
    let broken = State::Closed("an earlier use of its PMI connection has failed");
    let mut client = match std::mem::replace(&mut *state, broken) {
        State::Unused => Client::connect(socket, deadline).map_err(failed)?,
        State::Open(client) if client.fork_guard.is_in_child() => {
            return Err(Failure::Unusable("its PMI connection is that of a parent process".into()));
        }
        State::Open(client) => client,
        State::Closed(why) => {
            *state = State::Closed(why);
            return Err(Failure::Unusable(why.to_owned()));
        }
    };
    let values = client.run(round, deadline).map_err(failed)?;
    *state = State::Open(client);
    Ok(values)
}

impl Client {
    fn connect(socket: RawFd, deadline: Deadline) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let launcher = BufReader::new(replace_inherited(socket, &theirs)?);
        let mut client = Self { launcher, rounds: 0, fork_guard: ForkGuard::here() };
        let welcome = client.request(INIT, "response_to_init", deadline)?;
        let thread = std::thread::Builder::new().name("ringfuse-pmi".to_owned());
        thread.spawn(move || drop(relay(&ours, &welcome)))?;
        crate::sys::at_exit(finalize);
        Ok(client)
    }

    fn run(&mut self, round: Round, deadline: Deadline) -> io::Result<Vec<String>> {
        self.rounds += 1;
        let count = self.rounds;
        let answer = self.request("cmd=get_my_kvsname", "my_kvsname", deadline)?;
        let space = field(&answer, "kvsname")?;
        let place = |rank| format!("kvsname={space} key={}", key(count, rank));
        if let Some(value) = round.value {
            let put = format!("cmd=put {} value={value}", place(round.rank));
            self.request(&put, "put_result", deadline)?;
        }
        self.request("cmd=barrier_in", "barrier_out", deadline)?;
        let get = |rank| {
            let answer =
                self.request(&format!("cmd=get {}", place(rank)), "get_result", deadline)?;
            field(&answer, "value").map(str::to_owned)
        };
        round.sources.map(get).collect()
    }

    /// Sends one line, and returns the answer, which must be a success of the `expected` kind.
    fn request(&mut self, line: &str, expected: &str, deadline: Deadline) -> io::Result<String> {
        let socket = self.launcher.get_ref();
        socket.set_read_timeout(Some(deadline.remaining().max(Duration::from_millis(1))))?;
        send(socket, &format!("{line}\n"))?;
        let answer = read_line(&mut self.launcher)?;
        let kind = field(&answer, "cmd")?;
        let code = field(&answer, "rc").unwrap_or("0");
        if kind != expected || code != "0" {
            let problem = format!("expected {expected}, but got {kind} with the code {code}");
            return Err(io::Error::other(problem));
        }
        Ok(answer)
    }
}

/// Takes the inherited socket with the number `descriptor`, and gives that number to `substitute`.
///
/// The number comes from the environment, so it may be stale: a parent process or an MPI library
/// may have closed the socket, and the number may now belong to some other file of this process.
#[allow(unsafe_code)]
fn replace_inherited(descriptor: RawFd, substitute: &UnixStream) -> io::Result<UnixStream> {
    // SAFETY: this only reads a flag, and fails for a number that is not open.
    let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
    // A descriptor with `FD_CLOEXEC` cannot have been inherited.
    if flags != 0 || !unix::leads_to_another_process(descriptor) {
        return Err(io::Error::other(
            "PMI_FD is not open. A program between the launcher and this one has closed it, or MPI \
             has been finalised",
        ));
    }
    // SAFETY: the launcher has opened the descriptor for the process's PMI client, so no Rust value
    // owns it. `fcntl` returns a new descriptor, which nothing else owns either.
    unsafe {
        let copy = libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 3);
        if copy < 0 {
            return Err(io::Error::last_os_error());
        }
        let original = UnixStream::from(OwnedFd::from_raw_fd(copy));
        match libc::dup2(substitute.as_raw_fd(), descriptor) {
            0.. => original.set_nonblocking(false).map(|()| original),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

/// Waits for an MPI library to initialise PMI, and hands the connection over to it. Slurm would
/// never answer a second `init`, so this repeats the `welcome` with which the first was answered.
fn relay(library: &UnixStream, welcome: &str) -> io::Result<()> {
    let mut requests = BufReader::new(library);
    if field(&read_line(&mut requests)?, "pmi_version")? != "1" {
        warn(
            "this program's MPI library needs version 2 of PMI, and ringfuse has chosen version 1. \
             Initialise MPI before ringfuse",
        );
        return send(library, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=-1\n");
    }
    let closed = State::Closed("an MPI library has taken over its PMI connection");
    let State::Open(mut client) = std::mem::replace(&mut *STATE.lock(), closed) else {
        return Ok(());
    };
    let launcher = client.launcher.get_ref().try_clone()?;
    launcher.set_read_timeout(None)?;
    send(library, welcome)?;
    // Whole lines are passed on, because Slurm takes the bytes of one read for one request.
    let copy = |from: &mut dyn BufRead, to: &UnixStream| {
        while read_line(from).and_then(|line| send(to, &line)).is_ok() {}
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, || {
            copy(&mut client.launcher, library);
            let _ = library.shutdown(Shutdown::Both);
        })?;
        copy(&mut requests, &launcher);
        launcher.shutdown(Shutdown::Both)
    })
}

/// mpirun kills the other ranks if a process exits without this.
extern "C" fn finalize() {
    if let Some(mut state) = STATE.try_lock()
        && let State::Open(client) = &mut *state
        && !client.fork_guard.is_in_child()
    {
        let _ = client.request("cmd=finalize", "finalize_ack", Deadline::after(FINALIZE_TIMEOUT));
    }
}

/// Unlike a plain write, this raises no SIGPIPE in a program that has not ignored that signal.
fn send(socket: &UnixStream, line: &str) -> io::Result<()> {
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        let send = || rustix::net::send(socket, rest, SendFlags::NOSIGNAL);
        rest = &rest[rustix::io::retry_on_intr(send)?..];
    }
    Ok(())
}

fn read_line(from: &mut dyn BufRead) -> io::Result<String> {
    let mut line = String::new();
    from.take(LINE_BYTES).read_line(&mut line)?;
    if line.ends_with('\n') {
        Ok(line)
    } else {
        Err(io::Error::other("the launcher has closed it"))
    }
}

fn field<'a>(line: &'a str, name: &str) -> io::Result<&'a str> {
    let value = line.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.ok_or_else(|| io::Error::other(format!("a line has no {name}")))
}
