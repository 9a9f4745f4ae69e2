//! The rendezvous, where the ranks of a job find each other.
//!
//! Every rank connects to rank 0 and registers. Once all ranks have registered, rank 0 passes
//! messages between them, and so they can gather what they need in order to make their links.
//! Heartbeats on these connections show when a rank dies or freezes during the start-up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use proto::{NETWORK_FAULT, Rank, RankSet, closed_after_silence};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::framed::{Frame, FramedConn};
use super::listen::{RendezvousListener, dial_rank_0};
use super::network::Route;
use super::wait::{Deadline, sleep, until};
use super::{RendezvousAddress, RendezvousConfig};
use crate::config::Settings;
use crate::error::{Error, Result, error};
use crate::sys::{self, Poller};
use crate::transport::Socket;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The longest interval between two heartbeats.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// How long rank 0 keeps listening after a failure, to tell the cause to ranks that arrive late.
const LATE_RANK_WAIT: Duration = Duration::from_millis(600);
/// How much longer than the start timeout a rank waits for rank 0 to say which ranks are missing.
const GRACE: Duration = Duration::from_secs(5);

/// The first message from each end of a connection. Its format must never change, so that any two
/// versions of ringfuse can tell that they differ.
#[derive(Clone, Serialize, Deserialize)]
struct Registration {
    version: String,
    /// See [`RendezvousConfig::run`].
    run: Option<String>,
    rank: Rank,
    size: usize,
    /// The sender as error messages name it: `rank 3 (node-b, pid 4711)`.
    who: String,
    /// How much longer the sender will wait for the job to start. Rank 0 gives up when the first
    /// rank would give up, so that every rank learns which ranks are missing.
    timeout: Duration,
}

/// One rank's end of the rendezvous.
pub(super) struct Rendezvous {
    pub poller: Arc<Poller>,
    own: Registration,
    peer_timeout: Duration,
    /// Rank 0 has a connection to each rank that has registered. The others have one, to rank 0.
    peers: RefCell<BTreeMap<Rank, FramedConn>>,
    /// Set on rank 0 once it has received every rank's last message. A rank may then disconnect.
    is_ending: Cell<bool>,
    /// Rank 0's listener, until all ranks have registered, and the connections that have not
    /// registered yet.
    listener: RefCell<Option<(RendezvousListener, Vec<FramedConn>)>>,
}

impl Rendezvous {
    pub fn new(config: &RendezvousConfig, settings: &Settings, poller: Arc<Poller>) -> Self {
        let rank = config.rank;
        let size = config.size;
        let run = config.run.clone();
        let who = format!("rank {rank} ({}, pid {})", sys::hostname(), std::process::id());
        let timeout = settings.start_timeout;
        let own = Registration { version: VERSION.into(), run, rank, size, who, timeout };
        Self {
            poller,
            own,
            peer_timeout: settings.peer_timeout,
            peers: RefCell::default(),
            is_ending: Cell::new(false),
            listener: RefCell::default(),
        }
    }

    /// Runs `work`, and meanwhile moves the messages and heartbeats of all connections. Fails if
    /// another rank reports a failure, dies or stops answering.
    ///
    /// The other methods that send or receive make progress only when `work` calls them.
    pub async fn supervise<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        let mut last_heartbeat = Instant::now();
        poll_fn(|context| {
            let passed = Some(last_heartbeat.elapsed()).filter(|&time| time >= self.heartbeat());
            for peer in self.peers.borrow_mut().values_mut() {
                if let Some(passed) = passed {
                    // A long gap means that this process was suspended, which is not the peer's
                    // fault.
                    peer.silent_for += passed.min(2 * HEARTBEAT);
                    peer.send_heartbeat();
                }
                peer.progress();
            }
            last_heartbeat += passed.unwrap_or_default();
            match work.as_mut().poll(context) {
                Poll::Pending => self.failure().map_or(Poll::Pending, |why| Poll::Ready(Err(why))),
                ready => ready,
            }
        })
        .await
    }

    /// Returns the most likely first cause, if some rank has failed. A rank that has disconnected
    /// without a message comes first, because a rank that reports a failure may only be reacting.
    fn failure(&self) -> Option<Error> {
        let peers = self.peers.borrow();
        let timeout = self.peer_timeout;
        let has_died =
            |peer: &&FramedConn| peer.is_closed && peer.failure.is_none() && !self.is_ending.get();
        if let Some(FramedConn { who, silent_for, .. }) = peers.values().find(has_died) {
            return Some(match closed_after_silence(who, *silent_for, timeout) {
                Some(text) => error!(Startup, "{text}, or the network to it {NETWORK_FAULT}"),
                None => error!(Startup, "{who} has crashed or exited while the job was starting"),
            });
        }
        peers.values().find_map(|peer @ FramedConn { who, .. }| match &peer.failure {
            None if !peer.is_closed && peer.silent_for > timeout => Some(error!(
                Startup,
                "{who} has been unresponsive for {timeout:?} (RINGFUSE_PEER_TIMEOUT) while the job \
                 was starting: the process is stopped or starved, or the network to it {NETWORK_FAULT}"
            )),
            failure => failure.clone(),
        })
    }

    /// Waits until all ranks have registered, and returns this rank's route.
    pub async fn open(&self, address: &mut RendezvousAddress) -> Result<Route> {
        let Registration { rank, size, timeout, .. } = self.own;
        let deadline = Deadline::after(timeout);
        if size == 1 {
            return Ok(Route::LOOPBACK);
        } else if rank == 0 {
            let (listener, route) = RendezvousListener::open(address, size, &self.poller)?;
            self.listener.replace(Some((listener, Vec::new())));
            // This closes the listener before any rank is told to go on. Otherwise a quick rank
            // could start its next job at the same address, and register with this one.
            self.accept_ranks(deadline).await?;
            self.send_to_all(&());
            return Ok(route);
        }
        let (socket, route) = dial_rank_0(rank, address, &self.poller, deadline).await?;
        self.peers.borrow_mut().insert(0, FramedConn::new(socket, "rank 0".to_owned()));
        self.send(0, &Registration { timeout: deadline.remaining(), ..self.own.clone() });
        let answer = async {
            let Registration { who, .. } = self.receive(0).await?;
            self.with_peer(0, |peer| peer.who = who);
            // Rank 0 sends this when all ranks have registered.
            self.receive::<()>(0).await?;
            Ok(route)
        };
        let late = || Err(error!(Startup, "rank 0 did not answer within RINGFUSE_START_TIMEOUT"));
        let deadline = Deadline::after(deadline.remaining().saturating_add(GRACE));
        deadline.bound(answer).await.unwrap_or_else(late)
    }

    /// Returns every rank's value, in rank order. `is_last` marks the final allgather, after which
    /// a rank that disconnects has not failed.
    pub async fn allgather<T: Serialize + DeserializeOwned>(
        &self,
        own: T,
        is_last: bool,
    ) -> Result<Vec<T>> {
        if self.own.rank != 0 {
            self.send(0, &own);
            return self.receive(0).await;
        }
        let mut all = vec![own];
        for rank in 1..self.own.size {
            all.push(self.receive(rank).await?);
        }
        self.is_ending.set(is_last);
        self.send_to_all(&all);
        if is_last {
            until(|| self.peers.borrow().values().all(FramedConn::is_flushed)).await;
            // This wait must be short: the other engines have started, and expect rank 0's
            // heartbeats.
            let are_closed = || self.peers.borrow().values().all(|peer| peer.is_closed);
            Deadline::after(self.heartbeat()).bound(until(are_closed)).await;
        }
        Ok(all)
    }

    /// Ends the rendezvous, and returns the connections that rank 0 must keep open. If rank 0
    /// closed a connection first, the kernel could reset it before it has delivered the last
    /// message.
    pub fn take_open_sockets(&self) -> Vec<Socket> {
        let peers = self.peers.take().into_values();
        peers.filter(|peer| self.own.rank == 0 && !peer.is_closed).map(|peer| peer.socket).collect()
    }

    /// Sends `value` to `rank`. Either this rank or `rank` must be rank 0.
    pub fn send<T: Serialize>(&self, rank: Rank, value: &T) {
        self.with_peer(rank, |peer| peer.send(Frame::of(value)));
    }

    /// Receives the next message from `rank`. Either this rank or `rank` must be rank 0.
    pub async fn receive<T: DeserializeOwned>(&self, rank: Rank) -> Result<T> {
        poll_fn(|_| self.with_peer(rank, FramedConn::take).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Returns `result`, but delays an error for a moment. A link usually fails because some rank
    /// has died. The delay lets [`supervise`](Self::supervise) report that death in place of the
    /// error.
    pub async fn or_first_cause<T>(&self, result: Result<T>) -> Result<T> {
        if result.is_err() {
            sleep(2 * HEARTBEAT).await;
        }
        result
    }

    /// Tells the ranks that are still connected why this rank gives up.
    pub fn abort(&self, cause: &Error) {
        self.peers.borrow_mut().values_mut().for_each(|peer| peer.send_failure(cause));
    }

    /// On rank 0, tells `cause` to the ranks that arrive within [`LATE_RANK_WAIT`]. They would
    /// otherwise look for rank 0 until their start timeout.
    pub async fn refuse_late_ranks(&self, cause: &Error) {
        let Some((mut listener, mut late)) = self.listener.take() else { return };
        let expected = (self.own.size - 1).saturating_sub(self.peers.borrow().len());
        late.iter_mut().for_each(|peer| peer.send_failure(cause));
        let refuse = poll_fn(|context| {
            while let Poll::Ready(Ok(socket)) = listener.poll_accept(context) {
                late.push_mut(FramedConn::new(socket, String::new())).send_failure(cause);
            }
            late.iter_mut().for_each(FramedConn::progress);
            let are_told = late.len() >= expected && late.iter().all(FramedConn::is_flushed);
            if are_told { Poll::Ready(()) } else { Poll::Pending }
        });
        Deadline::after(LATE_RANK_WAIT).bound(refuse).await;
    }

    /// The interval between heartbeats, which is shorter under a short peer timeout.
    fn heartbeat(&self) -> Duration {
        HEARTBEAT.min(self.peer_timeout / 8)
    }

    fn with_peer<T>(&self, rank: Rank, call: impl FnOnce(&mut FramedConn) -> T) -> T {
        call(self.peers.borrow_mut().get_mut(&rank).expect("the rank has registered"))
    }

    fn send_to_all<T: Serialize>(&self, value: &T) {
        let frame = Frame::of(value);
        self.peers.borrow_mut().values_mut().for_each(|peer| peer.send(frame.clone()));
    }

    /// On rank 0, accepts connections until every rank has registered, and closes the listener.
    async fn accept_ranks(&self, mut deadline: Deadline) -> Result<()> {
        let size = self.own.size;
        let failed = |why| error!(Startup, "rank 0 cannot accept a connection: {why}");
        poll_fn(|context| {
            let mut listener = self.listener.borrow_mut();
            let (listener, unregistered) = listener.as_mut().expect("rank 0 is listening");
            while let Poll::Ready(socket) = listener.poll_accept(context) {
                let peer = FramedConn::new(socket.map_err(failed)?, String::new());
                unregistered.push_mut(peer).send(Frame::of(&self.own));
            }
            unregistered.iter_mut().for_each(FramedConn::progress);
            for mut peer in unregistered.extract_if(.., |peer| peer.has_message() || peer.is_closed)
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
