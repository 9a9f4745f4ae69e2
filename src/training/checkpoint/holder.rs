//! A process that holds [claims](super::claim), and how it shows other jobs that it is running.
//!
//! On its own host it has a socket, which the kernel closes when it dies. For other hosts, a thread sets
//! the modification time of each claim's file once in each heartbeat.

use std::collections::HashMap;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::engine::JobScope;
use crate::sys::fork::{ForkGuard, close_in_children};
use crate::sys::{hostname, unix};

pub(super) const HEARTBEAT: Duration = Duration::from_secs(1);
/// After this long without a heartbeat, a job on another host may take a folder over.
pub(super) const LEASE: Duration = Duration::from_secs(20);
/// The modification time of a claim whose holder has left its job.
pub(super) const ENDED: SystemTime = SystemTime::UNIX_EPOCH;

/// What the file of a claim says.
#[derive(Serialize, Deserialize)]
pub(super) struct Claim {
    pub job: String,
    pub generation: u64,
    pub holder: u64,
    /// The holder's host name and pid, for error messages.
    pub process: String,
    /// See [`this_host`].
    host: Option<String>,
    /// The device and the inode of the folder on that host. A copy of the folder has a copy of the claim.
    folder: Option<[u64; 2]>,
    lease_seconds: u64,
}

impl Claim {
    /// `None` if the file is gone, or has not been written yet.
    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(path).ok()?).ok()
    }

    pub fn lease(&self) -> Duration {
        Duration::from_secs(self.lease_seconds)
    }

    /// Whether the holder is running and has claimed `root`, or `None` if this host cannot tell.
    pub fn is_running_on_this_host(&self, root: &Path) -> Option<bool> {
        this_host().filter(|host| self.host.as_ref() == Some(host))?;
        if self.folder? != identity(root)? {
            return Some(false);
        }
        match UnixDatagram::unbound().ok()?.connect_addr(&address(self.holder)) {
            Ok(()) => Some(true),
            Err(why) => (why.kind() == io::ErrorKind::ConnectionRefused).then_some(false),
        }
    }
}

/// One process's part in the claims of one job. Dropping it ends its claims.
pub(super) struct Holder {
    pub id: u64,
    /// For each folder, the number of its newest checkpoint when this process last opened it or saved to
    /// it. The number is 0 if there was none.
    seen: Mutex<HashMap<PathBuf, u64>>,
    /// `None` until the first claim.
    heartbeat: Mutex<Option<(Sender<PathBuf>, JoinHandle<()>)>>,
    fork_guard: ForkGuard,
}

impl Holder {
    pub fn of(job: &JobScope) -> &Self {
        let new = || Self {
            id: RandomState::new().hash_one(std::process::id()),
            seen: Mutex::default(),
            heartbeat: Mutex::default(),
            fork_guard: ForkGuard::here(),
        };
        job.held.get_or_init(|| Box::new(new())).downcast_ref().expect("a job holds nothing else")
    }

    pub fn newest_seen(&self, root: &Path) -> Option<u64> {
        self.seen.lock().get(&std::path::absolute(root).ok()?).copied()
    }

    pub fn record_newest(&self, root: &Path, number: u64) {
        self.seen.lock().extend(std::path::absolute(root).map(|root| (root, number)));
    }

    pub fn claim(&self, job: &JobScope, root: &Path) -> Claim {
        Claim {
            job: job.id.clone(),
            generation: job.generation,
            holder: self.id,
            process: format!("{}, pid {}", hostname(), std::process::id()),
            host: this_host(),
            folder: identity(root),
            lease_seconds: LEASE.as_secs(),
        }
    }

    /// Opens the socket and starts the thread, if that has not happened yet. Returns where to send the
    /// path of a new claim.
    pub fn heartbeat(&self) -> io::Result<Sender<PathBuf>> {
        let mut heartbeat = self.heartbeat.lock();
        if let Some((sender, _)) = &*heartbeat {
            return Ok(sender.clone());
        }
        let (id, socket, (sender, new_claims)) = (self.id, Socket::bind(self.id)?, channel());
        let thread =
            std::thread::Builder::new().name("ringfuse-claims".into()).spawn(move || {
                beat(id, &new_claims);
                drop(socket);
            })?;
        *heartbeat = Some((sender.clone(), thread));
        Ok(sender)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let heartbeat = self.heartbeat.get_mut().take();
        if self.fork_guard.is_in_child() {
            // The thread does not exist in a forked child, and the claims stay the parent's.
            std::mem::forget(heartbeat);
        } else if let Some((sender, thread)) = heartbeat {
            drop(sender);
            let _ = thread.join();
        }
    }
}

/// Keeps the claims of `holder` alive until the channel closes, and then marks them as ended.
fn beat(holder: u64, new_claims: &Receiver<PathBuf>) {
    // Returns whether the claim is still there. Any other failure may pass by the next heartbeat.
    let touch = |path: &Path, time| match Claim::read(path) {
        Some(claim) if claim.holder == holder => {
            let _ = File::options().write(true).open(path).and_then(|it| it.set_modified(time));
            true
        }
        Some(_) => false,
        None => path.try_exists().unwrap_or(true),
    };
    let mut paths = Vec::new();
    loop {
        match new_claims.recv_timeout(HEARTBEAT) {
            Err(RecvTimeoutError::Disconnected) => break,
            new => paths.extend(new),
        }
        paths.retain(|path| touch(path, SystemTime::now()));
    }
    for path in paths {
        touch(&path, ENDED);
    }
}

/// A socket that only exists. Forked children close it, so it ends with this process.
struct Socket(UnixDatagram);

impl Socket {
    fn bind(holder: u64) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&address(holder))?;
        close_in_children(socket.as_raw_fd(), true);
        Ok(Self(socket))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        close_in_children(self.0.as_raw_fd(), false);
    }
}

fn address(holder: u64) -> SocketAddr {
    unix::address(&format!("holder of claims {holder}"))
}

fn identity(folder: &Path) -> Option<[u64; 2]> {
    fs::metadata(folder).ok().map(|it| [it.dev(), it.ino()])
}

/// A text that is equal for two processes only if they can find each other's sockets: they have one
/// kernel, one network namespace and one user.
fn this_host() -> Option<String> {
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let network = fs::read_link("/proc/thread-self/ns/net").ok()?;
    let user = rustix::process::geteuid().as_raw();
    Some(format!("{} {} {} {user}", hostname(), kernel.trim(), network.display()))
}
