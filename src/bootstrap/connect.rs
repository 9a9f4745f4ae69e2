//! Makes a member's links. It takes three allgathers through the rendezvous:
//!
//! 1. The members gather their [`MemberInfo`], and check that their settings agree.
//! 2. They gather their hosts and TCP ports. Each member then makes its control links and its
//!    shared-memory links. Data links over TCP are made later, when an algorithm needs them.
//! 3. They agree on the start time of the job, which also shows that all of them are connected.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proto::{Layout, MemberId, RankSet};

use super::member_info::{self, MemberInfo};
use super::network::Route;
use super::rendezvous::Rendezvous;
use super::shared_memory::{LocalSockets, find_host};
use super::wait::{Deadline, block_on, unless};
use super::{RankKind, RendezvousAddress, RendezvousConfig, check_rank, clock_sync, listen};
use crate::config::{Settings, Transport};
use crate::error::{Error, Result, error};
use crate::sys::{Heap, Poller};
use crate::transport::{
    AuthListener, Credential, Identity, Link, Listener, Mesh, NetTransport, Notifier, Purpose,
    Socket, TcpPeers, WakeSocket, dial,
};

/// Everything that an engine needs in order to talk to the other members.
pub(crate) struct Connections {
    pub layout: Arc<Layout>,
    pub me: MemberId,
    pub poller: Arc<Poller>,
    /// Receives this member's wake-ups.
    pub wake_socket: Arc<WakeSocket>,
    /// Wakes this member.
    pub notifier: Notifier,
    /// The control links to this member's parent and children, in no particular order.
    pub control: Vec<(MemberId, Link)>,
    /// The data links of each of this member's ranks.
    pub meshes: Vec<Mesh>,
    /// Whether some members of the job share no memory, and so are linked by TCP.
    pub spans_hosts: bool,
    /// How many whole cores each rank on this machine has. It is 0 if ranks outnumber cores.
    pub cores_per_rank: usize,
    /// The start of the job, which is the same moment on all members.
    pub job_start: Instant,
    /// Holds shared buffers. It is `None` if this member shares memory with no other member.
    pub heap: Option<Arc<Heap>>,
    /// What carries data to the ranks that share no memory with this member.
    pub network_transport: Transport,
    /// A short text that is the same on all members, and tells this job from others.
    pub job_id: String,
    /// Rank 0's stall warning time and stall timeout, which all members follow.
    pub stall_times: [Duration; 2],
    pub held: HeldSockets,
}

/// Sockets that carry nothing, but that must stay open for as long as the member runs.
pub(crate) struct HeldSockets {
    /// See [`listen::claim_rank`].
    _claim: Option<Listener>,
    /// See [`Rendezvous::take_open_sockets`].
    _rendezvous: Vec<Socket>,
}

/// Connects a member that serves `ranks` ranks. Blocks until all members are connected, or fails
/// within about the start timeout.
///
/// The job's ranks can be numbered only once all members have said how many they serve. Until then,
/// in `config` and in error messages, "rank" means the number of a member.
pub(crate) fn connect(
    mut config: RendezvousConfig,
    ranks: usize,
    settings: &Settings,
) -> Result<Connections> {
    let me = config.rank;
    // Member 0 has a connection with every member, and a second one with each member of its host.
    crate::sys::allow_open_files(if me == 0 { 2 * config.size } else { 0 });
    let poller = Arc::new(Poller::new(settings.peer_timeout).map_err(link_error(me))?);
    let rendezvous = Rendezvous::new(&config, settings, poller.clone());
    let is_elastic = matches!(config.rank_kind, RankKind::Generation(_));
    let (claim, cancelled) = match &config.rank_kind {
        RankKind::Processes => (listen::claim_rank(&config, &poller)?, Arc::default()),
        RankKind::Threads(cancelled) | RankKind::Generation(cancelled) => (None, cancelled.clone()),
    };
    let start = async {
        let route = rendezvous.open(&mut config.address).await?;
        let linking = link_members(config, ranks, settings, &rendezvous, route, claim);
        Deadline::after(settings.start_timeout).bound(linking).await.unwrap_or_else(|| {
            Err(error!(
                Startup,
                "all ranks started, but rank {me} was not connected to them within \
                 RINGFUSE_START_TIMEOUT. Check for a firewall, or set RINGFUSE_INTERFACE"
            ))
        })
    };
    let start = unless(rendezvous.supervise(start), || cancelled.get().cloned());
    block_on(&poller, start).map_err(link_error(me)).flatten().flatten().inspect_err(|cause| {
        rendezvous.abort(cause);
        if !is_elastic {
            let _ = block_on(&poller, rendezvous.refuse_late_ranks(cause));
        }
    })
}

/// Runs the three allgathers, after all members have reached the rendezvous.
async fn link_members(
    RendezvousConfig { rank: me, address, mpi, .. }: RendezvousConfig,
    ranks: usize,
    settings: &Settings,
    rendezvous: &Rendezvous,
    route: Route,
    claim: Option<Listener>,
) -> Result<Connections> {
    let poller = &rendezvous.poller;
    let failed = &link_error(me);
    let (secret, route) = match (address, &settings.interface) {
        (RendezvousAddress::Host { .. }, _) => (None, Ok(route)),
        (RendezvousAddress::Network { secret, .. }, None) => (Some(secret), Ok(route)),
        (RendezvousAddress::Network { secret, .. }, Some(name)) => (Some(secret), route.via(name)),
    };

    let sockets = LocalSockets::bind(poller).map_err(failed)?;
    let info = MemberInfo::new(ranks, sockets.token, mpi.as_ref().err().cloned(), settings);
    let members = rendezvous.allgather(info, false).await?;
    member_info::check_settings(&members)?;
    let size = members.iter().map(|member| member.ranks).sum();
    check_rank(0, size)?;
    let sharing = member_info::sharing(&members, settings.transport, me)?;
    let network_transport = member_info::network_transport(&members, settings.transport)?;

    let tokens: Vec<_> = members.iter().map(|member| member.token).collect();
    let host = find_host(&tokens[..me]).map_err(failed)?;
    let route = route?;
    let may_need_tcp = members.len() > 1 && (secret.is_some() || sharing.len() < members.len());
    let listener_count = if may_need_tcp { ranks } else { 0 };
    let listeners = (0..listener_count).map(|_| route.listen(0, poller));
    let (listeners, endpoints): (Vec<_>, Vec<_>) =
        listeners.collect::<io::Result<_>>().map_err(failed)?;
    let (hosts, endpoints): (Vec<_>, Vec<_>) =
        rendezvous.allgather((host, endpoints), false).await?.into_iter().unzip();
    let layout = Arc::new(member_info::layout(&members, &hosts, &sharing));
    let remote: RankSet = (0..size).filter(|&rank| layout.leader_of(rank) != 0).collect();
    let spans_hosts = !remote.is_empty();
    if settings.transport == Transport::Shm && spans_hosts {
        let problem = format!("{remote} {} not on rank 0's host", remote.verb("is", "are"));
        return Err(error!(Config, "RINGFUSE_TRANSPORT is shm, but {problem}"));
    }

    // Member 0's token is new in each job and each generation, so this key is of no use in another.
    let credential = Credential::new(&secret.unwrap_or_default()).within(&tokens[0].0);
    let own_ranks = layout.members()[me].ranks.clone();
    let addresses: Vec<_> = endpoints.iter().flatten().map(|&at| route.resolve(at)).collect();
    let tcp_peers = |(rank, listener)| TcpPeers {
        acceptor: AuthListener::new(listener, credential.clone(), rank, size),
        addresses: addresses.clone(),
        credential: credential.clone(),
        poller: poller.clone(),
    };
    let mut tcp: Vec<_> = if spans_hosts {
        own_ranks.clone().zip(listeners).map(tcp_peers).collect()
    } else {
        drop(listeners);
        Vec::new()
    };
    let links = async {
        let mut links = sockets.share_memory(&layout, me, &tokens).await.map_err(failed)?;
        if let Some(tcp) = tcp.first_mut()
            && layout.members()[me].leader == me
        {
            links.control.extend(link_leaders(&layout, me, tcp).await?);
        }
        Ok(links)
    };
    let links = rendezvous.or_first_cause(links.await).await?;
    let (job_start, round_trip) = clock_sync::job_start(rendezvous, &layout, me).await?;

    let networks: Vec<_> = match mpi {
        Ok(start) if spans_hosts && network_transport == Transport::Mpi => {
            let mpi = start(layout.clone(), links.notifier.clone()).map_err(failed)?;
            (0..ranks).map(|_| NetTransport::External(mpi.clone())).collect()
        }
        _ => tcp.into_iter().map(NetTransport::Tcp).collect(),
    };
    let mut networks = networks.into_iter();
    let mesh = |(rank, links)| {
        let layout = layout.clone();
        let describe = Box::new(move |rank| layout.describe_rank(rank));
        Mesh::new(rank, links, networks.next(), round_trip, describe)
    };
    Ok(Connections {
        meshes: own_ranks.zip(links.data).map(mesh).collect(),
        layout,
        me,
        poller: poller.clone(),
        wake_socket: links.notifier.sender.clone(),
        notifier: links.notifier,
        control: links.control,
        spans_hosts,
        cores_per_rank: member_info::cores_per_rank(&members, me),
        job_start,
        heap: links.heap,
        network_transport,
        job_id: blake3::Hash::from(blake3::derive_key("ringfuse job id", &tokens[0].0)).to_hex()
            [..8]
            .to_owned(),
        stall_times: members[0].stall_times,
        held: HeldSockets { _claim: claim, _rendezvous: rendezvous.take_open_sockets() },
    })
}

/// Makes this leader's control links to the leaders of other hosts. It dials its parent in the
/// control tree, and accepts a connection from each child that is a leader.
async fn link_leaders(
    layout: &Layout,
    me: MemberId,
    tcp: &mut TcpPeers,
) -> Result<Vec<(MemberId, Link)>> {
    let mut links = Vec::new();
    if let Some(parent) = layout.parent(me) {
        let to = layout.members()[parent].ranks.start;
        let identity = Identity { from: me, to, purpose: Purpose::Control };
        let socket = dial(tcp.addresses[to], &tcp.poller, &tcp.credential, identity).await;
        let socket = socket.map_err(|why| {
            let [ours, theirs] = [me, parent].map(|member| layout.describe(member));
            error!(Startup, "{ours} cannot connect to {theirs} at {}: {why}", tcp.addresses[to])
        })?;
        links.push((parent, Link::Socket(socket)));
    }
    let mut awaited: BTreeSet<MemberId> =
        layout.children(me).filter(|&child| layout.members()[child].leader == child).collect();
    while !awaited.is_empty() {
        let (identity, socket) = tcp.acceptor.accept().await.map_err(link_error(me))?;
        if identity.purpose == Purpose::Control && awaited.remove(&identity.from) {
            links.push((identity.from, Link::Socket(socket)));
        }
    }
    Ok(links)
}

fn link_error(rank: MemberId) -> impl Fn(io::Error) -> Error {
    move |why| error!(Startup, "rank {rank} cannot set up its links: {why}")
}
