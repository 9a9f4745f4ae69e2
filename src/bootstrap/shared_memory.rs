//! Finds the members that run on this host, and makes the shared-memory links to them.
//!
//! A host name or an address does not show that two members are on one host: different hosts may
//! have the same name, and containers with different names may share a kernel. So two members count
//! as being on one host if one of them can connect to the other's abstract Unix socket.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use proto::{Layout, MemberId, Rank};
use serde::{Deserialize, Serialize};

use super::listen::poll_same_user;
use crate::sys::{self, Heap, Mapping, Poller, unix};
use crate::transport::{Link, Links, Listener, Notifier, Segment, ShmLink, Socket, WakeSocket};

/// Random bytes from which the names of a member's Unix sockets are derived.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Token(pub [u8; 32]);

impl Token {
    fn address(self, socket: &str) -> SocketAddr {
        unix::address(&format!("{socket} {:?}", self.0))
    }
}

/// A member's Unix sockets. The member binds them before it tells its token to the others.
pub(super) struct LocalSockets {
    pub token: Token,
    wake_socket: Arc<WakeSocket>,
    listener: Listener,
    poller: Arc<Poller>,
}

/// A member's links to its neighbours, which are the members with which it shares memory.
pub(super) struct LocalLinks {
    /// Wakes this member.
    pub notifier: Notifier,
    pub control: Vec<(MemberId, Link)>,
    /// The data links of each of this member's ranks.
    pub data: Vec<Links>,
    pub heap: Option<Arc<Heap>>,
}

/// Fails if this process cannot share memory, for example because a sandbox forbids it.
pub(super) fn check_available() -> io::Result<()> {
    // The queues of a host with many ranks take this much.
    Mapping::check_file_size(1 << 30)?;
    Segment::map(Some(&Segment::create_file(1, 1)?), 1, 1).map(drop)
}

/// Returns the lowest member on this host, given the tokens of all members below this one.
pub(super) fn find_host(lower: &[Token]) -> io::Result<MemberId> {
    for (member, token) in lower.iter().enumerate() {
        match unix::connect(&token.address("host")) {
            Ok(socket) if unix::peer_is_same_user(&socket) => return Ok(member),
            Err(why) if why.kind() != io::ErrorKind::ConnectionRefused => return Err(why),
            _ => {}
        }
    }
    Ok(lower.len())
}

impl LocalSockets {
    pub fn bind(poller: &Arc<Poller>) -> io::Result<Self> {
        let token = Token(sys::random()?);
        let listener = Listener::unix(&token.address("host"), poller)?;
        let wake_socket = Arc::new(WakeSocket::bind(&token.address("notifier"), poller)?);
        Ok(Self { token, wake_socket, listener, poller: poller.clone() })
    }

    /// Maps the host's shared memory and makes the links in it. `tokens` holds each member's token.
    ///
    /// The leader creates the memory as an anonymous file. Each neighbour connects to the leader,
    /// sends its own number and receives the file. The connection then stays open, so that each end
    /// notices when the other end dies.
    pub async fn share_memory(
        self,
        layout: &Layout,
        me: MemberId,
        tokens: &[Token],
    ) -> io::Result<LocalLinks> {
        let neighbours: Vec<MemberId> = layout.neighbours(me).collect();
        let ranks: Vec<Rank> = layout.neighbouring_ranks(me).collect();
        let not_local = |_| io::Error::other("a rank of another host connected");
        let index_of = |member| neighbours.binary_search(&member).map_err(not_local);
        let mut file = None;
        let mut sockets = Vec::new();
        if neighbours[0] != me {
            let leader =
                Socket::connect_unix(&tokens[neighbours[0]].address("host"), &self.poller)?;
            leader.write_all(&(me as u32).to_le_bytes()).await?;
            let received = poll_fn(|_| match unix::receive_file(&leader) {
                Err(why) if why.kind() == io::ErrorKind::WouldBlock => Poll::Pending,
                received => Poll::Ready(received),
            });
            file = Some(received.await?);
            sockets.push((0, leader));
        } else if neighbours.len() > 1 {
            let file = file.insert(Segment::create_file(neighbours.len(), ranks.len())?);
            while sockets.len() < neighbours.len() - 1 {
                let socket = poll_fn(|_| poll_same_user(&self.listener)).await?;
                let mut member = [0; 4];
                // `find_host` connects to this socket too, and closes without sending anything.
                if socket.read_exact(&mut member).await.is_ok() {
                    unix::send_file(&socket, file.as_fd())?;
                    sockets.push((index_of(u32::from_le_bytes(member) as usize)?, socket));
                }
            }
        }
        let segment = Arc::new(Segment::map(file.as_ref(), neighbours.len(), ranks.len())?);

        let own = index_of(me)?;
        let notifier = |index: usize| {
            let address = tokens[neighbours[index]].address("notifier");
            Notifier { segment: segment.clone(), index, address, sender: self.wake_socket.clone() }
        };
        let control = sockets.into_iter().map(|(index, socket)| {
            let link = ShmLink::new(segment.control(own, index), notifier(index), Some(socket));
            (neighbours[index], Link::Shm(link))
        });
        let mut data = Vec::new();
        for from in (0..ranks.len()).filter(|&from| layout.member_of(ranks[from]) == me) {
            let links: &mut Links = data.push_mut((0..layout.size()).map(|_| None).collect());
            for (to, &rank) in ranks.iter().enumerate().filter(|(to, _)| *to != from) {
                let notifier = notifier(index_of(layout.member_of(rank))?);
                links[rank] = Some(Link::Shm(ShmLink::new(segment.data(from, to), notifier, None)));
            }
        }
        let heap = file.map(|file| Arc::new(Heap::new(file, own)));
        Ok(LocalLinks { notifier: notifier(own), control: control.collect(), data, heap })
    }
}
