//! One rank's data links to all other ranks.
//!
//! A link to another host is made when an algorithm first needs it. So in a job that runs only ring
//! algorithms, each rank has two such links, however large the job is.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use proto::{Layout, MemberId, Rank};

use super::{ExternalTransport, Link, LinkId, Network, Peer, ShmLink, Step, drive};
use crate::error::{Error, Result, error};

/// For each rank of the job, the link to that rank, if the link has been made.
pub(crate) type Links = Vec<Option<Link>>;

/// What a member needs in order to make TCP links to the others.
#[derive(Clone)]
pub(crate) struct TcpPeers {
    pub network: Network,
    pub layout: Arc<Layout>,
    pub me: MemberId,
    /// Where each member of the job listens.
    pub addresses: Arc<[SocketAddr]>,
}

impl TcpPeers {
    /// Opens the link `id` to `member`, which must open it too.
    pub async fn open(&self, id: LinkId, member: MemberId) -> io::Result<Link> {
        let peer = Peer { member, address: self.addresses[member] };
        let members = self.layout.members();
        if members[member].host == members[self.me].host {
            self.network.open_within_host(id, peer).await
        } else {
            Ok(Link::Tcp(self.network.open(id, peer)))
        }
    }
}

/// What carries data between hosts.
#[derive(Clone)]
pub(crate) enum NetTransport {
    Tcp(TcpPeers),
    External(Arc<dyn ExternalTransport>),
}

pub(crate) struct Mesh {
    me: Rank,
    links: Links,
    /// It is `None` if all ranks of the job share memory.
    network: Option<NetTransport>,
    /// Roughly the longest round trip between two hosts. All ranks of the job have the same value.
    pub round_trip: Duration,
    layout: Arc<Layout>,
    /// The ranks to which there is a [`Link::External`].
    external_peers: Vec<Rank>,
}

impl Mesh {
    /// `links` must already hold a link to each rank that shares memory with `me`.
    pub fn new(
        me: Rank,
        links: Links,
        network: Option<NetTransport>,
        round_trip: Duration,
        layout: Arc<Layout>,
    ) -> Self {
        Self { me, links, network, round_trip, layout, external_peers: Vec::new() }
    }

    /// Makes those links to `peers` that do not exist yet. Each peer must ask for this rank too.
    ///
    /// This cannot deadlock. It waits only for the TCP link from a higher rank of this host, and the
    /// highest rank waits for none.
    pub async fn connect(&mut self, peers: impl Iterator<Item = Rank>) -> Result<()> {
        let me = self.me;
        for peer in peers.filter(|&peer| peer != me) {
            self.links[peer] = Some(match (&self.links[peer], &self.network) {
                (Some(_), _) | (_, None) => continue,
                (None, Some(NetTransport::Tcp(tcp))) => {
                    let id = LinkId::Data([me.min(peer), me.max(peer)]);
                    let link = tcp.open(id, self.layout.member_of(peer));
                    // This future is large and rare, and would be part of the future of every batch.
                    match Box::pin(link).await {
                        Ok(link) => link,
                        Err(why) => return Err(self.broken(peer, &why)),
                    }
                }
                (None, Some(NetTransport::External(transport))) => {
                    self.external_peers.push(peer);
                    Link::External(transport.clone().link(me, peer))
                }
            });
        }
        Ok(())
    }

    /// See [`Link::write`].
    pub fn write(&mut self, peer: Rank, bytes: &[IoSlice<'_>]) -> Result<usize> {
        self.link(peer).write(bytes, false).map_err(|why| self.broken(peer, &why))
    }

    /// See [`Link::read`].
    pub fn read(&mut self, peer: Rank, bytes: &mut [IoSliceMut<'_>]) -> Result<usize> {
        self.link(peer).read(bytes).map_err(|why| self.broken(peer, &why))
    }

    /// Returns the links to `peers`, which must be other ranks of this host, in ascending order.
    pub fn shm_links(
        &mut self,
        peers: impl Iterator<Item = Rank>,
    ) -> impl Iterator<Item = &mut ShmLink> {
        let mut links = self.links.iter_mut();
        let mut passed = 0;
        peers.map(move |peer| match links.nth(peer - std::mem::replace(&mut passed, peer + 1)) {
            Some(Some(Link::Shm(link))) => link,
            _ => panic!("rank {peer} is not on this host"),
        })
    }

    /// Removes the link to a rank of this host, so that the caller can use that link and the mesh
    /// at the same time. The caller must put it back with
    /// [`return_shm_link`](Self::return_shm_link).
    pub fn take_shm_link(&mut self, peer: Rank) -> ShmLink {
        match self.links[peer].take() {
            Some(Link::Shm(link)) => link,
            _ => panic!("rank {peer} is not on this host"),
        }
    }

    pub fn return_shm_link(&mut self, peer: Rank, link: ShmLink) {
        self.links[peer] = Some(Link::Shm(link));
    }

    /// Waits until an external transport has taken every byte that was written.
    pub async fn flush(&mut self) -> Result<()> {
        drive(|| {
            let is_flushed = |&peer: &Rank| self.links[peer].as_mut().is_none_or(Link::settle);
            Ok(Step::new(self.external_peers.iter().all(is_flushed), false))
        })
        .await
    }

    fn link(&mut self, peer: Rank) -> &mut Link {
        self.links[peer].as_mut().expect("an algorithm connects before it moves data")
    }

    fn broken(&self, peer: Rank, why: &io::Error) -> Error {
        data_link_error(&self.layout, [self.me, peer], why)
    }
}

/// `ends` are this process's rank and then the peer.
pub(crate) fn data_link_error(layout: &Layout, ends: [Rank; 2], why: &io::Error) -> Error {
    let [ours, theirs] = ends.map(|rank| layout.describe_rank(rank));
    match why.kind() {
        ErrorKind::TimedOut => error!(PeerLost, "{} ({why})", proto::link_down(&ours, &theirs)),
        _ => error!(PeerLost, "{theirs} has ended, or a firewall refuses {ours} ({why})"),
    }
}
