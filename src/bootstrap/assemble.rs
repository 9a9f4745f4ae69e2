//! From a meeting to a member's links, in three exchanges: who everyone is, where everyone is,
//! and that everyone is connected.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::host::{Neighbourhood, Presence, Token, can_share_memory, find_host};
use super::network::Route;
use super::rendezvous::Rendezvous;
use super::wait::{Deadline, block_on, unless};
use super::{Company, Meeting, Venue, check_rank, clocks, door};
use crate::config::{Settings, Transport};
use crate::error::{Error, Result, error};
use crate::linux::{self, Heap, Poller, cpus};
use crate::protocol::{Layout, Member, MemberId, RankSet};
use crate::transport::{
    Acceptor, Bell, Carrier, Chime, Courier, Credential, Identity, Link, Listener, Mesh, MpiWorld,
    Purpose, Socket, TcpPeers, dial,
};
use crate::warning::warn;

/// Everything that an engine needs to talk to the others.
pub(crate) struct Wiring {
    pub layout: Arc<Layout>,
    pub me: MemberId,
    pub poller: Arc<Poller>,
    pub chime: Arc<Chime>,
    pub bell: Bell,
    /// To the parent and the children, in no order.
    pub control: Vec<(MemberId, Link)>,
    /// One for each of this member's ranks.
    pub meshes: Vec<Mesh>,
    /// Whether any link of the job is a TCP connection.
    pub spans_hosts: bool,
    /// Whole cores for each rank on this machine: 0 if ranks outnumber cores.
    pub cores_per_rank: usize,
    /// The start of the job, which is the same moment on all members.
    pub origin: Instant,
    pub heap: Option<Arc<Heap>>,
    pub far_transport: Transport,
    pub held: HeldSockets,
}

/// Sockets that nobody uses, but that must stay open for as long as the member runs.
pub(crate) struct HeldSockets {
    /// Keeps other processes of this host from starting as this one.
    _claim: Option<Listener>,
    _unfinished: Vec<Socket>,
}

#[derive(Serialize, Deserialize)]
struct Hello {
    hostname: String,
    pid: u32,
    ranks: usize,
    cpus: Vec<u16>,
    token: Token,
    /// Why this rank cannot share memory, if it cannot.
    no_shared_memory: Option<String>,
    /// Why MPI cannot carry its data, if it cannot.
    no_mpi: Option<String>,
    settings: Vec<(String, String)>,
}

/// Blocks until all members are connected, or fails within about the start timeout. This one
/// serves `ranks` ranks. Until those are numbered, a member's own number is called its rank.
pub(crate) fn connect(meeting: Meeting, ranks: usize, settings: &Settings) -> Result<Wiring> {
    let me = meeting.rank;
    let poller = Arc::new(Poller::new(settings.peer_timeout).map_err(failed(me))?);
    let rendezvous = Rendezvous::new(&meeting, settings);
    let is_contested = meeting.size > 1 && matches!(meeting.company, Company::Processes);
    let claim = if is_contested { door::claim(me, &meeting.venue, &poller)? } else { None };
    let Meeting { venue, mpi, company, .. } = meeting;
    let secret = match &venue {
        Venue::Host { .. } => None,
        Venue::Network { secret, .. } => Some(secret.clone()),
    };
    let start = async {
        let (rendezvous, poller) = (&rendezvous, &poller);
        let route = rendezvous.open(venue, poller).await?;
        let assembly =
            Assembly { me, ranks, settings, poller, rendezvous, route, secret, mpi, claim };
        Deadline::after(settings.start_timeout).bound(assembly.run()).await.unwrap_or_else(|| {
            Err(error!(
                Startup,
                "all ranks started, but rank {me} was not connected to them within \
                 RINGFUSE_START_TIMEOUT. Check for a firewall, or set RINGFUSE_INTERFACE"
            ))
        })
    };
    let start = unless(rendezvous.supervise(start), || match &company {
        Company::Processes => None,
        Company::Threads(cause) | Company::Generation(cause) => cause.get().cloned(),
    });
    block_on(&poller, start).map_err(failed(me)).flatten().flatten().inspect_err(|cause| {
        rendezvous.give_up(cause);
        if !matches!(company, Company::Generation(_)) {
            let _ = block_on(&poller, rendezvous.tell_latecomers(cause));
        }
    })
}

struct Assembly<'a> {
    me: MemberId,
    ranks: usize,
    settings: &'a Settings,
    poller: &'a Arc<Poller>,
    rendezvous: &'a Rendezvous,
    route: Route,
    /// `None` if the ranks met on one host.
    secret: Option<Vec<u8>>,
    mpi: Result<MpiWorld, String>,
    claim: Option<Listener>,
}

impl Assembly<'_> {
    async fn run(self) -> Result<Wiring> {
        let Self { me, settings, poller, rendezvous, .. } = self;
        let presence = Presence::new(poller).map_err(failed(me))?;
        let hellos = rendezvous.allgather(self.hello(presence.token), false).await?;
        check_agreement(&hellos)?;
        let size = hellos.iter().map(|hello| hello.ranks).sum();
        check_rank(0, size)?;

        let (sharing, far_transport) = (self.sharing(&hellos)?, self.far_transport(&hellos)?);
        let tokens: Vec<Token> = hellos.iter().map(|hello| hello.token).collect();
        let host = find_host(&tokens[..me]).map_err(failed(me))?;
        let route = match &settings.interface {
            Some(interface) if self.secret.is_some() => self.route.through(interface)?,
            _ => self.route,
        };
        let may_need_tcp =
            hellos.len() > 1 && (self.secret.is_some() || sharing.len() < hellos.len());
        let listen =
            (0..if may_need_tcp { self.ranks } else { 0 }).map(|_| route.listen(0, poller));
        let (listeners, endpoints): (Vec<_>, Vec<_>) =
            listen.collect::<io::Result<_>>().map_err(failed(me))?;
        let places = rendezvous.allgather((host, endpoints), false).await?;

        let (mut leaders, mut next) = (BTreeMap::new(), 0);
        let members = hellos.iter().zip(&places).enumerate().map(|(id, (hello, &(host, _)))| {
            let leader = if sharing.contains(id) { *leaders.entry(host).or_insert(id) } else { id };
            let first = next;
            next += hello.ranks;
            Member {
                ranks: first..next,
                host,
                leader,
                hostname: hello.hostname.clone(),
                pid: hello.pid,
            }
        });
        let layout = Arc::new(Layout::new(members.collect()));
        let elsewhere: RankSet =
            (0..layout.size()).filter(|&rank| layout.leader_of(rank) != 0).collect();
        if settings.transport == Transport::Shm && !elsewhere.is_empty() {
            let verb = elsewhere.verb("is", "are");
            return Err(error!(
                Config,
                "RINGFUSE_TRANSPORT is shm, but {elsewhere} {verb} not on rank 0's host"
            ));
        }
        // Rank 0's token is new for each job and each generation of it, and binds the key to them.
        let credential =
            Credential::new(self.secret.as_deref().unwrap_or_default()).within(&hellos[0].token.0);
        let own = layout.members()[me].ranks.clone();
        let endpoints = places.iter().flat_map(|(_, endpoints)| endpoints);
        let addresses: Vec<_> = endpoints.map(|&endpoint| route.resolve(endpoint)).collect();
        let peers = |(rank, listener)| TcpPeers {
            acceptor: Acceptor::new(listener, credential.clone(), rank, size),
            addresses: addresses.clone(),
            credential: credential.clone(),
            poller: poller.clone(),
        };
        let mut tcp: Vec<_> =
            own.clone().zip(listeners).filter(|_| !elsewhere.is_empty()).map(peers).collect();

        let links = async {
            let mut neighbourhood =
                presence.share_memory(&layout, me, &tokens, poller).await.map_err(failed(me))?;
            if let Some(tcp) = tcp.first_mut().filter(|_| layout.members()[me].leader == me) {
                link_hosts(&layout, me, tcp, &mut neighbourhood.control).await?;
            }
            Ok(neighbourhood)
        };
        let Neighbourhood { chime, bell, control, data, heap } =
            rendezvous.or_first_cause(links.await).await?;
        let origin = clocks::origin(rendezvous, &layout, me).await?;
        let (spans_hosts, cores_per_rank) = (!elsewhere.is_empty(), cores_per_rank(&hellos, me));
        let carriers: Vec<_> = match self.mpi {
            Ok(world) if spans_hosts && far_transport == Transport::Mpi => {
                let courier = Arc::new(Courier::start(world, bell.clone()).map_err(failed(me))?);
                own.clone().map(|_| Carrier::Mpi(courier.clone())).collect()
            }
            _ => tcp.into_iter().map(Carrier::Tcp).collect(),
        };
        let mut carriers = carriers.into_iter();
        let mesh = |(rank, links)| Mesh::new(layout.clone(), rank, links, carriers.next());
        let meshes = own.zip(data).map(mesh).collect();
        Ok(Wiring {
            layout,
            me,
            poller: poller.clone(),
            chime,
            bell,
            control,
            meshes,
            spans_hosts,
            cores_per_rank,
            origin,
            heap,
            far_transport,
            held: HeldSockets { _claim: self.claim, _unfinished: rendezvous.take_unfinished() },
        })
    }

    fn hello(&self, token: Token) -> Hello {
        Hello {
            hostname: linux::hostname(),
            pid: std::process::id(),
            ranks: self.ranks,
            cpus: cpus::allowed(),
            token,
            no_shared_memory: can_share_memory().err().map(|why| why.to_string()),
            no_mpi: self.mpi.as_ref().err().cloned(),
            settings: self.settings.shared(),
        }
    }

    fn far_transport(&self, hellos: &[Hello]) -> Result<Transport> {
        let unable = hellos
            .iter()
            .enumerate()
            .find_map(|(rank, hello)| Some((rank, hello.no_mpi.as_ref()?)));
        match (self.settings.transport, unable) {
            (Transport::Mpi, Some((rank, why))) => Err(error!(
                Config,
                "RINGFUSE_TRANSPORT is mpi, but rank {rank} cannot use it: {why}"
            )),
            (Transport::Auto | Transport::Mpi, None) => Ok(Transport::Mpi),
            _ => Ok(Transport::Tcp),
        }
    }

    /// The ranks that share memory with the others on their host.
    fn sharing(&self, hellos: &[Hello]) -> Result<RankSet> {
        if matches!(self.settings.transport, Transport::Tcp | Transport::Mpi) {
            return Ok(RankSet::default());
        }
        let unable: RankSet =
            (0..hellos.len()).filter(|&rank| hellos[rank].no_shared_memory.is_some()).collect();
        if let Some(why) = hellos
            .iter()
            .find_map(|hello| hello.no_shared_memory.as_ref())
            .filter(|_| hellos.len() > 1)
        {
            if self.settings.transport == Transport::Shm {
                return Err(error!(
                    Config,
                    "RINGFUSE_TRANSPORT is shm, but {unable} cannot share memory: {why}"
                ));
            } else if self.me == 0 {
                warn(&format!(
                    "{unable} cannot share memory and will use the network, which is slower: {why}"
                ));
            }
        }
        Ok(RankSet::range(0..hellos.len()).difference(&unable))
    }
}

/// Makes the control links between this leader and those above and below it.
async fn link_hosts(
    layout: &Layout,
    me: MemberId,
    tcp: &mut TcpPeers,
    control: &mut Vec<(MemberId, Link)>,
) -> Result<()> {
    if let Some(parent) = layout.parent(me) {
        let to = layout.members()[parent].ranks.start;
        let (identity, address) =
            (Identity { from: me, to, purpose: Purpose::Control }, tcp.addresses[to]);
        let socket =
            dial(address, &tcp.poller, &tcp.credential, identity).await.map_err(|why| {
                let [from, to] = [me, parent].map(|member| layout.describe(member));
                error!(Startup, "{from} cannot connect to {to} at {address}: {why}")
            })?;
        control.push((parent, Link::Socket(socket)));
    }
    let mut awaited: BTreeSet<MemberId> =
        layout.children(me).filter(|&child| layout.members()[child].leader == child).collect();
    while !awaited.is_empty() {
        let (identity, socket) = tcp.acceptor.accept().await.map_err(failed(me))?;
        if identity.purpose == Purpose::Control && awaited.remove(&identity.from) {
            control.push((identity.from, Link::Socket(socket)));
        }
    }
    Ok(())
}

fn check_agreement(hellos: &[Hello]) -> Result<()> {
    for (index, (variable, ours)) in hellos[0].settings.iter().enumerate() {
        let value =
            |rank: usize| hellos[rank].settings.get(index).map_or("unset", |(_, value)| value);
        if let Some(theirs) = (0..hellos.len()).map(value).find(|value| value != ours) {
            let having = |wanted: &str| {
                (0..hellos.len()).filter(|&rank| value(rank) == wanted).collect::<RankSet>()
            };
            return Err(error!(
                Config,
                "{variable} must be the same on all ranks, but it is {ours} on {} and {theirs} on {}",
                having(ours),
                having(theirs)
            ));
        }
    }
    Ok(())
}

/// Ranks may each be pinned to a core of their own, so this counts the cores of all of them. The
/// host's name is a good enough guide here, where a mistake costs only speed.
fn cores_per_rank(hellos: &[Hello], me: MemberId) -> usize {
    let here = hellos.iter().filter(|hello| hello.hostname == hellos[me].hostname);
    here.clone().flat_map(|hello| &hello.cpus).collect::<BTreeSet<_>>().len() / here.count()
}

fn failed(rank: MemberId) -> impl Fn(io::Error) -> Error {
    move |why| error!(Startup, "rank {rank} cannot set up its links: {why}")
}
