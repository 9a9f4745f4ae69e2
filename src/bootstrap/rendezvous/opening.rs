//! The start of the rendezvous: each rank reaches rank 0 and registers, until all ranks are there.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use proto::RankSet;

use super::Rendezvous;
use super::registration::{Registration, VERSION};
use crate::bootstrap::RendezvousAddress;
use crate::bootstrap::framed::{Frame, FramedConn};
use crate::bootstrap::listen::{Dialled, RendezvousListener, Welcome, dial_rank_0};
use crate::bootstrap::network::Route;
use crate::bootstrap::wait::Deadline;
use crate::error::{Error, Result, error};
use crate::sys;
use crate::transport::{Link, LinkId, Network, Peer};

/// How long rank 0 keeps listening after a failure, to tell the cause to ranks that arrive late.
const LATE_RANK_WAIT: Duration = Duration::from_millis(600);
/// How much longer than the start timeout a rank waits for rank 0 to say which ranks are missing.
const GRACE: Duration = Duration::from_secs(5);

impl Rendezvous<'_> {
    /// Waits until all ranks have registered, and returns this rank's route.
    pub async fn open(&self, address: &mut RendezvousAddress) -> Result<Route> {
        let Registration { rank, size, timeout, .. } = self.own;
        let deadline = Deadline::after(timeout);
        if size == 1 {
            return Ok(Route::LOOPBACK);
        } else if rank == 0 {
            let key = random()?;
            self.key.get_or_init(|| key);
            let start = |route| self.start_network_early(route);
            let (listener, route) =
                RendezvousListener::open(address, size, key, &self.poller, start)?;
            self.listener.replace(Some((listener, Vec::new())));
            // This closes the listener before any rank is told to go on. Otherwise a quick rank
            // could start its next job at the same address, and register with this one.
            self.accept_ranks(deadline).await?;
            self.send_to_all(&key);
            return Ok(route);
        }
        let (link, route) = match dial_rank_0(rank, address, &self.poller, deadline).await? {
            Dialled::OnThisHost(socket) => (Link::Socket(socket), Route::LOOPBACK),
            Dialled::OverTcp(Welcome { key, endpoint }, route) => {
                self.key.get_or_init(|| key);
                let id = LinkId::Rendezvous(u64::from_le_bytes(random()?));
                let peer = Peer { member: 0, address: route.resolve(endpoint) };
                (Link::Tcp(self.start_network_early(route)?.open(id, peer)), route)
            }
        };
        self.peers.borrow_mut().insert(0, FramedConn::new(link, "rank 0".to_owned()));
        self.send(0, &Registration { timeout: deadline.remaining(), ..self.own.clone() });
        let answer = async {
            let Registration { who, .. } = self.receive(0).await?;
            self.with_peer(0, |peer| peer.who = who);
            // Rank 0 sends this when all ranks have registered.
            let key = self.receive(0).await?;
            self.key.get_or_init(|| key);
            Ok(route)
        };
        let late = || Err(error!(Startup, "rank 0 did not answer within RINGFUSE_START_TIMEOUT"));
        let deadline = Deadline::after(deadline.remaining().saturating_add(GRACE));
        deadline.bound(answer).await.unwrap_or_else(late)
    }

    /// A wrong `RINGFUSE_INTERFACE` is ignored here. It is reported later, when all ranks can be told.
    fn start_network_early(&self, route: Route) -> Result<Network> {
        self.start_network(route.via(self.settings.interface.as_deref()).unwrap_or(route))
    }

    /// On rank 0, tells `cause` to the ranks that arrive within [`LATE_RANK_WAIT`]. They would
    /// otherwise look for rank 0 until their start timeout.
    pub async fn refuse_late_ranks(&self, cause: &Error) {
        let Some((mut listener, mut late)) = self.listener.take() else { return };
        let expected = (self.own.size - 1).saturating_sub(self.peers.borrow().len());
        late.iter_mut().for_each(|peer| peer.send_failure(cause));
        let refuse = poll_fn(|context| {
            while let Poll::Ready(Ok(link)) = listener.poll_accept(context) {
                late.push_mut(FramedConn::new(link, String::new())).send_failure(cause);
            }
            late.iter_mut().for_each(FramedConn::progress);
            let are_told = late.len() >= expected && late.iter().all(FramedConn::is_flushed);
            if are_told || self.serve_network(context).is_err() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        Deadline::after(LATE_RANK_WAIT).bound(refuse).await;
    }

    /// On rank 0, accepts connections until every rank has registered, and closes the listener.
    async fn accept_ranks(&self, mut deadline: Deadline) -> Result<()> {
        let size = self.own.size;
        let failed = |why| error!(Startup, "rank 0 cannot accept a connection: {why}");
        poll_fn(|context| {
            let mut listener = self.listener.borrow_mut();
            let (listener, unregistered) = listener.as_mut().expect("rank 0 is listening");
            while let Poll::Ready(link) = listener.poll_accept(context) {
                let peer = FramedConn::new(link.map_err(failed)?, String::new());
                unregistered.push_mut(peer).send(Frame::of(&self.own));
            }
            unregistered.iter_mut().for_each(FramedConn::progress);
            for mut peer in
                unregistered.extract_if(.., |peer| peer.has_message() || peer.is_closed())
            {
                if let Some(Ok(registration)) = peer.take() {
                    self.register(registration, peer, &mut deadline)?;
                }
            }
            let peers = self.peers.borrow();
            if peers.len() == size - 1 {
                return Poll::Ready(Ok(()));
            } else if !deadline.has_passed() {
                return Poll::Pending;
            }
            let missing: RankSet = (1..size).filter(|rank| !peers.contains_key(rank)).collect();
            let their = missing.verb("its", "their");
            Poll::Ready(Err(error!(
                Startup,
                "{missing} of {size} did not start within RINGFUSE_START_TIMEOUT. Look at {their} \
                 output, and check that all ranks have the same coordinator and secret, or the \
                 same job name"
            )))
        })
        .await?;
        let full = error!(Startup, "other processes are already all {size} ranks of this job");
        let (_, mut unregistered) = self.listener.take().expect("rank 0 is listening");
        unregistered.iter_mut().for_each(|peer| peer.send_failure(&full));
        Ok(())
    }

    /// Adds a rank to the job, and brings `deadline` forward if that rank would give up sooner.
    ///
    /// A process of another run, or a second process for one rank, is refused and the job goes on.
    /// A rank with another version or another size fails the job.
    fn register(
        &self,
        Registration { version, run, rank, size, who, timeout }: Registration,
        mut peer: FramedConn,
        deadline: &mut Deadline,
    ) -> Result<()> {
        let mut peers = self.peers.borrow_mut();
        if run != self.own.run {
            let [theirs, ours] =
                [&run, &self.own.run].map(|run| run.as_deref().unwrap_or_default());
            let why =
                error!(Startup, "{who} belongs to the job {theirs:?}, but rank 0 to {ours:?}");
            peer.send_failure(&why);
            return Ok(());
        } else if rank == 0 || peers.contains_key(&rank) {
            peer.send_failure(&error!(
                Startup,
                "another process is already rank {rank} of this job"
            ));
            return Ok(());
        }
        // The rank is added before the checks below, so that it is told if one of them fails.
        peers.entry(rank).or_insert(peer).who = who;
        *deadline = Deadline::after(deadline.remaining().min(timeout));
        let ours = self.own.size;
        if version != VERSION {
            Err(error!(Config, "rank 0 runs ringfuse {VERSION} but rank {rank} runs {version}"))
        } else if size != ours || rank >= size {
            Err(error!(
                Config,
                "rank 0 is in a job of {ours} ranks but rank {rank} in one of {size}"
            ))
        } else {
            Ok(())
        }
    }
}

fn random<const N: usize>() -> Result<[u8; N]> {
    sys::random().map_err(|why| error!(System, "cannot make a key: {why}"))
}
