//! One rank's data links to all others. Links to other hosts are made when an algorithm first needs
//! them, so a job that only runs rings has two for each rank, however large it is.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::sync::Arc;

use super::{Acceptor, Courier, Credential, Identity, Link, Purpose, ShmLink, Step, dial, drive};
use crate::error::{Error, Result, error};
use crate::linux::Poller;
use crate::protocol::{Layout, Rank};

/// What it takes to reach the ranks on other hosts.
pub(crate) struct TcpPeers {
    pub acceptor: Acceptor,
    pub addresses: Vec<SocketAddr>,
    pub credential: Credential,
    pub poller: Arc<Poller>,
}

/// What carries data between hosts.
pub(crate) enum Carrier {
    Tcp(TcpPeers),
    Mpi(Arc<Courier>),
}

pub(crate) struct Mesh {
    layout: Arc<Layout>,
    me: Rank,
    links: Vec<Option<Link>>,
    carrier: Option<Carrier>,
    /// The peers that have MPI links.
    couriered: Vec<Rank>,
}

impl Mesh {
    /// `links` has an entry for each rank, and a link to each neighbour on this host.
    pub fn new(
        layout: Arc<Layout>,
        me: Rank,
        links: Vec<Option<Link>>,
        carrier: Option<Carrier>,
    ) -> Self {
        Self { layout, me, links, carrier, couriered: Vec::new() }
    }

    /// Makes the links to `peers` that do not exist yet. Each peer must ask for this rank too.
    ///
    /// The higher rank of a pair dials. A rank finishes dialling before it accepts, so it waits
    /// only for lower ranks, and the lowest waits for none.
    pub async fn connect(&mut self, peers: impl Iterator<Item = Rank> + Clone) -> Result<()> {
        let Self { layout, me, links, carrier, couriered } = self;
        let tcp = match carrier {
            None => return Ok(()),
            Some(Carrier::Tcp(tcp)) => tcp,
            Some(Carrier::Mpi(courier)) => {
                for peer in peers.filter(|peer| peer != me) {
                    links[peer].get_or_insert_with(|| {
                        couriered.push(peer);
                        Link::Mpi(courier.link(layout, *me, peer))
                    });
                }
                return Ok(());
            }
        };
        for peer in peers.clone().filter(|peer| peer < me) {
            if links[peer].is_none() {
                let identity = Identity { from: *me, to: peer, purpose: Purpose::Data };
                let socket =
                    dial(tcp.addresses[peer], &tcp.poller, &tcp.credential, identity).await;
                let socket = socket.map_err(|why| {
                    let [from, to] = [*me, peer].map(|rank| layout.describe_rank(rank));
                    error!(
                        PeerLost,
                        "{from} cannot connect to {to} at {}: {why}", tcp.addresses[peer]
                    )
                })?;
                links[peer] = Some(Link::Socket(socket));
            }
        }
        for peer in peers.filter(|peer| peer > me) {
            while links[peer].is_none() {
                let accepted = tcp.acceptor.accept().await;
                let (identity, socket) = accepted.map_err(|why| {
                    error!(
                        System,
                        "{} cannot accept a connection: {why}",
                        layout.describe_rank(*me)
                    )
                })?;
                // It may come from a rank that is already at a later batch.
                if let (Purpose::Data, Some(link @ None)) =
                    (identity.purpose, links.get_mut(identity.from))
                {
                    *link = Some(Link::Socket(socket));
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

    /// The links to `peers`, which are other ranks of this host in rising order.
    pub fn shm_links(
        &mut self,
        peers: impl Iterator<Item = Rank>,
    ) -> impl Iterator<Item = &mut ShmLink> {
        let (mut links, mut passed) = (self.links.iter_mut(), 0);
        peers.map(move |peer| match links.nth(peer - std::mem::replace(&mut passed, peer + 1)) {
            Some(Some(Link::Shm(link))) => link,
            _ => panic!("rank {peer} is not on this host"),
        })
    }

    /// Lets the links within the host be used beside the others, until they are returned.
    pub fn take_shm_link(&mut self, peer: Rank) -> ShmLink {
        match self.links[peer].take() {
            Some(Link::Shm(link)) => link,
            _ => panic!("rank {peer} is not on this host"),
        }
    }

    pub fn return_shm_link(&mut self, peer: Rank, link: ShmLink) {
        self.links[peer] = Some(Link::Shm(link));
    }

    /// Waits until nothing that was written needs this process any more. Only MPI ever does.
    pub async fn flush(&mut self) -> Result<()> {
        drive(|| {
            let is_flushed = |&peer: &Rank| match &mut self.links[peer] {
                Some(Link::Mpi(link)) => link.is_flushed(),
                _ => true,
            };
            Ok(Step::new(self.couriered.iter().all(is_flushed), false))
        })
        .await
    }

    fn link(&mut self, peer: Rank) -> &mut Link {
        self.links[peer].as_mut().expect("an algorithm connects before it moves data")
    }

    fn broken(&self, peer: Rank, why: &io::Error) -> Error {
        let [ours, theirs] = [self.me, peer].map(|rank| self.layout.describe_rank(rank));
        error!(PeerLost, "{ours} has lost its connection to {theirs}: {why}")
    }
}
