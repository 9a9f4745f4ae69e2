//! Finding the ranks that share this host, and sharing memory with them.
//!
//! Names and addresses prove nothing: hosts share names, and containers share kernels. Two ranks
//! are on one host if one can connect to the other's abstract socket.

use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::door::poll_same_user;
use crate::linux::{self, Heap, Mapping, Poller, unix};
use crate::protocol::{Layout, MemberId, Rank};
use crate::transport::{Bell, Chime, Link, Listener, Segment, ShmLink, Socket, Step, drive};

/// Random bytes that name a member's local sockets.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Token(pub [u8; 32]);

impl Token {
    fn address(self, socket: &str) -> SocketAddr {
        unix::address(&format!("{socket} {:?}", self.0))
    }
}

/// This member's local sockets, which exist before it tells anyone its token.
pub(super) struct Presence {
    pub token: Token,
    chime: Arc<Chime>,
    listener: Listener,
}

/// This member's side of its host's shared memory.
pub(super) struct Neighbourhood {
    pub chime: Arc<Chime>,
    pub bell: Bell,
    pub control: Vec<(MemberId, Link)>,
    /// For each of this member's ranks, an entry for each rank of the job.
    pub data: Vec<Vec<Option<Link>>>,
    pub heap: Option<Arc<Heap>>,
}

/// Sandboxes may forbid shared memory.
pub(super) fn can_share_memory() -> io::Result<()> {
    // What the queues of a large host take.
    Mapping::check_file_size(1 << 30)?;
    Segment::map(Segment::create_file(1, 1)?, 1, 1).map(drop)
}

/// The lowest member on this host, given the tokens of all members below this one.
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

impl Presence {
    pub fn new(poller: &Arc<Poller>) -> io::Result<Self> {
        let token = Token(linux::random()?);
        let listener =
            Listener::new(UnixListener::bind_addr(&token.address("host"))?.into(), poller)?;
        Ok(Self { token, chime: Arc::new(Chime::bind(&token.address("bell"), poller)?), listener })
    }

    /// `tokens` has an entry for each member of the job.
    pub async fn share_memory(
        self,
        layout: &Layout,
        me: MemberId,
        tokens: &[Token],
        poller: &Arc<Poller>,
    ) -> io::Result<Neighbourhood> {
        let neighbours: Vec<MemberId> = layout.neighbours(me).collect();
        let ranks: Vec<Rank> = layout.neighbouring_ranks(me).collect();
        let index_of = |member| {
            neighbours
                .binary_search(&member)
                .map_err(|_| io::Error::other("a rank of another host connected"))
        };
        let mut lifelines = Vec::new();
        let file = if neighbours[0] != me {
            let leader =
                Socket::new(unix::connect(&tokens[neighbours[0]].address("host"))?, poller)?;
            if !unix::peer_is_same_user(&leader) {
                return Err(io::Error::other("another user has taken the leader's socket"));
            }
            leader.write_all(&(me as u32).to_le_bytes()).await?;
            let file = receive_file(&leader).await?;
            lifelines.push((0, leader));
            Some(file)
        } else if neighbours.len() > 1 {
            let file = Segment::create_file(neighbours.len(), ranks.len())?;
            while lifelines.len() < neighbours.len() - 1 {
                let socket = poll_fn(|_| poll_same_user(&self.listener)).await?;
                let mut member = [0; 4];
                if socket.read_exact(&mut member).await.is_err() {
                    continue; // only `find_host`, which closes at once
                }
                unix::send_file(&socket, file.as_fd())?;
                lifelines.push((index_of(u32::from_le_bytes(member) as usize)?, socket));
            }
            Some(file)
        } else {
            None
        };
        let segment = Arc::new(match &file {
            Some(file) => Segment::map(file, neighbours.len(), ranks.len())?,
            None => Segment::alone(ranks.len())?,
        });

        let own = index_of(me)?;
        let bell = |index: usize| {
            Bell::new(
                segment.clone(),
                index,
                tokens[neighbours[index]].address("bell"),
                self.chime.clone(),
            )
        };
        let control = lifelines
            .into_iter()
            .map(|(index, lifeline)| {
                (
                    neighbours[index],
                    Link::Shm(ShmLink::control(&segment, own, index, bell(index), lifeline)),
                )
            })
            .collect();
        let mut data = Vec::new();
        for (from, _) in ranks.iter().enumerate().filter(|(_, rank)| layout.member_of(**rank) == me)
        {
            let mut links: Vec<Option<Link>> = (0..layout.size()).map(|_| None).collect();
            for (to, &rank) in ranks.iter().enumerate().filter(|(to, _)| *to != from) {
                let bell = bell(index_of(layout.member_of(rank))?);
                links[rank] = Some(Link::Shm(ShmLink::data(&segment, from, to, bell)));
            }
            data.push(links);
        }
        let heap = file.map(|file| Arc::new(Heap::new(file, own)));
        Ok(Neighbourhood { bell: bell(own), chime: self.chime, control, data, heap })
    }
}

async fn receive_file(socket: &Socket) -> io::Result<OwnedFd> {
    let mut file = None;
    drive(|| match unix::receive_file(socket) {
        Err(why) if why.kind() == io::ErrorKind::WouldBlock => Ok::<_, io::Error>(Step::Blocked),
        received => {
            file = Some(received?);
            Ok(Step::Done)
        }
    })
    .await?;
    Ok(file.expect("the step ends with a file"))
}
