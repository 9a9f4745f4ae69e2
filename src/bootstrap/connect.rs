//! Makes a member's links. It takes three allgathers through the rendezvous:
//!
//! 1. The members gather their [`MemberInfo`], and check that their settings agree.
//! 2. They gather their hosts and TCP ports. Each member then makes its control links and its
//!    shared-memory links. Data links over TCP are made later, when an algorithm needs them.
//! 3. They agree on the start time of the job, which also shows that all of them are connected.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proto::{Layout, MemberId, RankSet};

use super::framed::bad_message;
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
    Link, LinkId, Listener, Mesh, NetTransport, Network, Notifier, TcpPeers, WakeSocket,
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
    /// It is `None` if all members of the job share memory.
    pub tcp: Option<TcpPeers>,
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
    /// It must stay open for as long as the member runs. See [`listen::claim_rank`].
    pub claim: Option<Listener>,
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
    // A member may have a connection with every other, and a second one while a link is made again.
    crate::sys::allow_open_files(2 * config.size);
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
    let outcome = block_on(&poller, start).map_err(link_error(me)).flatten().flatten();
    if let Err(cause) = &outcome {
        rendezvous.abort(cause);
        if !is_elastic {
            let _ = block_on(&poller, rendezvous.refuse_late_ranks(cause));
        }
    }
    if !outcome.as_ref().is_ok_and(|connections| connections.tcp.is_some()) {
        let _ = block_on(&poller, rendezvous.close());
    }
    outcome
}

/// Runs the three allgathers, after all members have reached the rendezvous.
async fn link_members(
    RendezvousConfig { rank: me, address, mpi, .. }: RendezvousConfig,
    ranks: usize,
    settings: &Settings,
    rendezvous: &Rendezvous<'_>,
    route: Route,
    claim: Option<Listener>,
) -> Result<Connections> {
    let poller = &rendezvous.poller;
    let failed = &link_error(me);
    let is_over_tcp = matches!(address, RendezvousAddress::Network { .. });
    let route = route.via(settings.interface.as_deref().filter(|_| is_over_tcp));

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
    let may_need_tcp = members.len() > 1 && (is_over_tcp || sharing.len() < members.len());
    let network = may_need_tcp.then(|| rendezvous.start_network(route)).transpose()?;
    let endpoint = network.as_ref().map(Network::endpoint);
    let (hosts, endpoints): (Vec<_>, Vec<_>) =
        rendezvous.allgather((host, endpoint), false).await?.into_iter().unzip();
    let is_bad = |&id: &MemberId| hosts[id] > id || (may_need_tcp && endpoints[id].is_none());
    if let Some(id) = (0..members.len()).find(is_bad) {
        return Err(bad_message(&format!("rank {id}")));
    }
    let layout = Arc::new(member_info::layout(&members, &hosts, &sharing));
    let remote: RankSet = (0..size).filter(|&rank| layout.leader_of(rank) != 0).collect();
    let spans_hosts = !remote.is_empty();
    if settings.transport == Transport::Shm && spans_hosts {
        let problem = format!("{remote} {} not on rank 0's host", remote.verb("is", "are"));
        return Err(error!(Config, "RINGFUSE_TRANSPORT is shm, but {problem}"));
    }

    let own_ranks = layout.members()[me].ranks.clone();
    let tcp = network.filter(|_| spans_hosts).map(|network| TcpPeers {
        network,
        layout: layout.clone(),
        me,
        addresses: endpoints.iter().flatten().map(|&at| route.resolve(at)).collect(),
    });
    let links = async {
        let mut links = sockets.share_memory(&layout, me, &tokens).await.map_err(failed)?;
        if let Some(tcp) = tcp.as_ref().filter(|_| layout.members()[me].leader == me) {
            links.control.extend(link_leaders(tcp).await?);
        }
        Ok(links)
    };
    let links = rendezvous.or_first_cause(links.await).await?;
    let (job_start, round_trip) = clock_sync::job_start(rendezvous, &layout, me).await?;

    let transport = match mpi {
        Ok(start) if spans_hosts && network_transport == Transport::Mpi => {
            let mpi = start(layout.clone(), links.notifier.clone()).map_err(failed)?;
            Some(NetTransport::External(mpi))
        }
        _ => tcp.clone().map(NetTransport::Tcp),
    };
    let mesh =
        |(rank, links)| Mesh::new(rank, links, transport.clone(), round_trip, layout.clone());
    Ok(Connections {
        meshes: own_ranks.zip(links.data).map(mesh).collect(),
        layout,
        me,
        poller: poller.clone(),
        wake_socket: links.notifier.sender.clone(),
        notifier: links.notifier,
        control: links.control,
        tcp,
        cores_per_rank: member_info::cores_per_rank(&members, me),
        job_start,
        heap: links.heap,
        network_transport,
        job_id: blake3::Hash::from(blake3::derive_key("ringfuse job id", &tokens[0].0)).to_hex()
            [..8]
            .to_owned(),
        stall_times: members[0].stall_times,
        claim,
    })
}

/// Makes this leader's control links to the leaders of other hosts: to its parent in the control tree,
/// and to each child that is a leader.
async fn link_leaders(
    tcp @ &TcpPeers { ref layout, me, .. }: &TcpPeers,
) -> Result<Vec<(MemberId, Link)>> {
    let children = layout.children(me).filter(|&child| layout.members()[child].leader == child);
    let mut links = Vec::new();
    for member in layout.parent(me).into_iter().chain(children) {
        let failed = |why| {
            let [ours, theirs] = [me, member].map(|member| layout.describe(member));
            error!(Startup, "{ours} cannot connect to {theirs}: {why}")
        };
        let link = tcp.open(LinkId::Control(me.max(member)), member).await.map_err(failed)?;
        if let Link::Tcp(link) = &link {
            link.connected().await.map_err(failed)?;
        }
        links.push((member, link));
    }
    Ok(links)
}

fn link_error(rank: MemberId) -> impl Fn(io::Error) -> Error {
    move |why| error!(Startup, "rank {rank} cannot set up its links: {why}")
}
