//! One rank's data links to all other ranks.
//!
//! A link to another host is made when an algorithm first needs it. So in a job that runs only ring
//! algorithms, each rank has two such links, however large the job is.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use proto::Rank;

use super::{
    AuthListener, Credential, ExternalTransport, Identity, Link, Purpose, ShmLink, Step, dial,
    drive,
};
use crate::error::{Error, Result, error};
use crate::sys::Poller;

/// For each rank of the job, the link to that rank, if the link has been made.
pub(crate) type Links = Vec<Option<Link>>;

/// Names a rank in an error message: `rank 3 (node-b, pid 4711)`.
type Describe = Box<dyn Fn(Rank) -> String + Send + Sync>;

/// What one rank needs in order to make TCP links to the others.
pub(crate) struct TcpPeers {
    pub acceptor: AuthListener,
    /// Where each rank of the job listens.
    pub addresses: Vec<SocketAddr>,
    pub credential: Credential,
    pub poller: Arc<Poller>,
}

/// What carries data between hosts.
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
    describe: Describe,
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
        describe: Describe,
    ) -> Self {
        Self { me, links, network, round_trip, describe, external_peers: Vec::new() }
    }

    /// Makes those links to `peers` that do not exist yet. Each peer must ask for this rank too.
    ///
    /// This cannot deadlock. The higher rank of each pair dials, and a rank finishes dialling
    /// before it accepts. So a rank that dials waits only for lower ranks, and the lowest waits for
    /// none.
    pub async fn connect(&mut self, peers: impl Iterator<Item = Rank> + Clone) -> Result<()> {
        let &mut Self { me, ref mut links, ref mut network, ref describe, .. } = self;
        let tcp = match network {
            None => return Ok(()),
            Some(NetTransport::Tcp(tcp)) => tcp,
            Some(NetTransport::External(transport)) => {
                for peer in peers.filter(|&peer| peer != me) {
                    links[peer].get_or_insert_with(|| {
                        self.external_peers.push(peer);
                        Link::External(transport.clone().link(me, peer))
                    });
                }
                return Ok(());
            }
        };
        for peer in peers.clone().filter(|&peer| peer < me) {
            if links[peer].is_none() {
                let identity = Identity { from: me, to: peer, purpose: Purpose::Data };
                let address = tcp.addresses[peer];
                let socket = dial(address, &tcp.poller, &tcp.credential, identity).await;
                let socket = socket.map_err(|why| {
                    let [ours, theirs] = [me, peer].map(describe);
                    error!(PeerLost, "{ours} cannot connect to {theirs} at {address}: {why}")
                })?;
                tcp.poller.monitor_reachability(&socket, Some([me, peer]));
                links[peer] = Some(Link::Socket(socket));
            }
        }
        let failed = |why| error!(System, "{} cannot accept a connection: {why}", describe(me));
        for peer in peers.filter(|&peer| peer > me) {
            while links[peer].is_none() {
                let (dialer, socket) = tcp.acceptor.accept().await.map_err(failed)?;
                // The dialer need not be one of `peers`. It may already be running a later batch.
                if dialer.purpose == Purpose::Data
                    && let Some(link) = links.get_mut(dialer.from)
                {
                    tcp.poller.monitor_reachability(&socket, Some([me, dialer.from]));
                    link.get_or_insert(Link::Socket(socket));
                }
            }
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

    /// Waits until every byte that was written will arrive without further help from this process.
    /// Only an external transport can make this wait.
    pub async fn flush(&mut self) -> Result<()> {
        drive(|| {
            let is_flushed = |&peer: &Rank| match &mut self.links[peer] {
                Some(Link::External(link)) => link.is_flushed(),
                _ => true,
            };
            Ok(Step::new(self.external_peers.iter().all(is_flushed), false))
        })
        .await
    }

    fn link(&mut self, peer: Rank) -> &mut Link {
        self.links[peer].as_mut().expect("an algorithm connects before it moves data")
    }

    fn broken(&self, peer: Rank, why: &io::Error) -> Error {
        let [ours, theirs] = [self.me, peer].map(&self.describe);
        error!(PeerLost, "{ours} has lost its connection to {theirs}: {why}")
    }
}
