//! Receiving messages, and proving the deaths of processes on this host.
//!
//! Each process listens on a local socket that is named after its id. When it connects to another
//! process of its host, it first passes its [`StateFile`]. If the kernel later refuses a connection
//! to the first process's socket, that process is certainly dead, and its file has its last state.

use std::collections::BTreeMap;
use std::task::{Context, Poll};
use std::time::Duration;

use super::address;
use super::state_file::StateFile;
use crate::bootstrap::framed::FramedConn;
use crate::bootstrap::listen::poll_same_user;
use crate::elastic::consensus::{Event, PeerId};
use crate::sys::unix;
use crate::transport::{AuthListener, Link, Listener, Socket, is_refused};

/// How often a process whose connections have closed is probed. A probe wakes a living process,
/// which might probe back, so without this limit the two could keep each other busy.
const PROBE_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Inbound {
    pub local_listeners: Vec<Listener>,
    pub tcp_listeners: Vec<AuthListener<()>>,
    /// Local connections on which the state file has not arrived yet.
    awaiting_file: Vec<Socket>,
    /// Each connection has the id of its sender, if the sender is on this host.
    connections: Vec<(Option<PeerId>, FramedConn)>,
    state_files: BTreeMap<PeerId, StateFile>,
    next_probe: Duration,
}

impl Inbound {
    /// Returns the messages that have arrived, and then the deaths that have been proven.
    pub fn poll(&mut self, context: &mut Context<'_>, now: Duration) -> Vec<Event> {
        self.accept(context);
        let mut events = Vec::new();
        self.connections.retain_mut(|(_, connection)| {
            connection.progress();
            events.extend(std::iter::from_fn(|| connection.take()).flatten().map(Event::Message));
            !connection.is_closed()
        });
        if now >= self.next_probe {
            self.next_probe = now + PROBE_INTERVAL;
            let dead = self.state_files.extract_if(.., |&id, _| {
                !self.connections.iter().any(|(sender, _)| *sender == Some(id))
                    && unix::connect(&address::of_peer(id)).is_err_and(|why| is_refused(&why))
            });
            events.extend(dead.filter_map(|(id, file)| Some(Event::Death(id, file.read().ok()?))));
        }
        events
    }

    /// Errors are ignored: a connection that cannot be accepted counts as a lost message.
    fn accept(&mut self, context: &mut Context<'_>) {
        for listener in &mut self.tcp_listeners {
            while let Poll::Ready(Ok(((), accepted))) = listener.poll_accept(context) {
                let Some((socket, session)) = accepted.reply(&()) else { continue };
                let link = Link::single(socket, session);
                self.connections.push((None, FramedConn::new(link, String::new())));
            }
        }
        for listener in &self.local_listeners {
            while let Poll::Ready(Ok(socket)) = poll_same_user(listener) {
                self.awaiting_file.push(socket);
            }
        }
        for (socket, file) in StateFile::receive_from(&mut self.awaiting_file) {
            if let Ok(owner) = file.owner() {
                self.state_files.insert(owner, file);
                self.connections
                    .push((Some(owner), FramedConn::new(Link::Socket(socket), String::new())));
            }
        }
    }
}
