//! Lets `ringfuse run` prove the death of a process to the processes of other hosts.
//!
//! A proof needs the dead process's [`StateFile`], which only its own host has. If no other rank
//! survives there, the launcher is the only witness. So each process also *deposits* its file with
//! the launcher. When the process dies, the launcher reads the file and sends its content to the other
//! hosts. There it passes a copy to each process, just as a neighbour of that process would have.

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::AsFd;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::address;
use super::state_file::StateFile;
use crate::elastic::consensus::{AcceptorState, PeerId};
use crate::sys::{Poller, unix};
use crate::transport::{Socket, is_refused};

fn address_of(launcher: &str) -> SocketAddr {
    unix::address(&format!("state files for {launcher}"))
}

/// A process's end of its deposit. If the socket closes without a byte, the process has died.
pub(super) struct Deposit(Socket);

impl Deposit {
    /// Fails if the launcher takes no deposits, as in a job on one host.
    pub fn new(launcher: &str, file: &StateFile, poller: &Arc<Poller>) -> io::Result<Self> {
        let socket = Socket::connect_unix(&address_of(launcher), poller)?;
        unix::send_file(&socket, file.0.as_fd())?;
        Ok(Self(socket))
    }

    /// For a process that tells the others itself that it leaves. A late proof could reach the next
    /// job of the same processes, which would take it for news of their own job.
    pub fn withdraw(self) {
        let _ = self.0.write(&[IoSlice::new(&[0])]);
    }
}

/// Says that a process has certainly ended, and what its last state was.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ProofOfDeath(PeerId, AcceptorState);

/// The launcher's end of the deposits on its host.
pub(crate) struct DeathWatch {
    listener: UnixListener,
    /// The connections on which the file has not arrived yet.
    awaiting_file: Vec<UnixStream>,
    deposits: Vec<(UnixStream, StateFile)>,
}

impl DeathWatch {
    /// `launcher` is the value of `RINGFUSE_LAUNCHER`.
    pub fn bind(launcher: &str) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&address_of(launcher))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, awaiting_file: Vec::new(), deposits: Vec::new() })
    }

    /// Returns a proof for each process of this host that has died since the last call.
    pub fn poll(&mut self) -> Vec<ProofOfDeath> {
        self.accept();
        let mut proofs = Vec::new();
        self.deposits.retain(|(socket, file)| match check(socket, file) {
            Ok(proof) => {
                proofs.extend(proof);
                false
            }
            Err(why) => why.kind() == ErrorKind::WouldBlock,
        });
        proofs
    }

    /// Passes a proof from another host to each process of this host.
    pub fn deliver(&mut self, ProofOfDeath(dead, state): &ProofOfDeath) {
        // A process may have started and become a member since the last poll.
        self.accept();
        let Ok(copy) = StateFile::new(*dead).and_then(|file| file.write(state).map(|()| file))
        else {
            return;
        };
        for owner in self.deposits.iter().filter_map(|(_, file)| file.owner().ok()) {
            // A process that cannot be reached has ended too.
            if let Ok(socket) = unix::connect(&address::of_peer(owner))
                && unix::peer_is_same_user(&socket)
            {
                let _ = unix::send_file(&socket, copy.0.as_fd());
            }
        }
    }

    fn accept(&mut self) {
        while let Ok((socket, _)) = self.listener.accept() {
            if unix::peer_is_same_user(&socket) && socket.set_nonblocking(true).is_ok() {
                self.awaiting_file.push(socket);
            }
        }
        self.deposits.extend(StateFile::receive_from(&mut self.awaiting_file));
    }
}

/// Fails with `WouldBlock` while the process runs. Returns `None` if it has withdrawn its deposit.
fn check(socket: &UnixStream, file: &StateFile) -> io::Result<Option<ProofOfDeath>> {
    if rustix::io::read(socket, &mut [0])? > 0 {
        return Ok(None);
    }
    // This is the same test of death as among neighbours.
    let owner = file.owner()?;
    match unix::connect(&address::of_peer(owner)) {
        Err(why) if is_refused(&why) => Ok(Some(ProofOfDeath(owner, file.read()?))),
        _ => Err(ErrorKind::WouldBlock.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_proof_reaches_a_process_that_has_started_since_the_last_poll() {
        let new_id = || PeerId(u128::from_le_bytes(crate::sys::random().unwrap()));
        let newcomer = new_id();
        let dead = new_id();
        let launcher = new_id().0.to_string();
        let mut watch = DeathWatch::bind(&launcher).unwrap();
        let listener = UnixListener::bind_addr(&address::of_peer(newcomer)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let poller = Arc::new(Poller::new(Duration::MAX).unwrap());
        let _deposit =
            Deposit::new(&launcher, &StateFile::new(newcomer).unwrap(), &poller).unwrap();

        watch.deliver(&ProofOfDeath(dead, AcceptorState::default()));

        let (socket, _) = listener.accept().expect("the proof has been delivered");
        let file = StateFile(unix::receive_file(&socket).unwrap().into());
        assert_eq!(file.owner().unwrap().0, dead.0);
    }
}
