//! The rendezvous, where the ranks of a job find each other.
//!
//! Every rank connects to rank 0 and registers. Once all ranks have registered, rank 0 passes
//! messages between them, and so they can gather what they need in order to make their links.
//! Heartbeats on these connections show when a rank dies or freezes during the start-up.

mod opening;
mod registration;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use proto::{NETWORK_FAULT, Rank, closed_after_silence, link_down};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::registration::Registration;
use super::RendezvousConfig;
use super::framed::{Frame, FramedConn, bad_message};
use super::listen::{JobKey, RendezvousListener};
use super::network::Route;
use super::wait::{Deadline, sleep, until};
use crate::config::Settings;
use crate::error::{Error, Result, error};
use crate::sys::Poller;
use crate::transport::Network;

/// The longest interval between two heartbeats.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// One rank's end of the rendezvous.
pub(super) struct Rendezvous<'a> {
    pub poller: Arc<Poller>,
    own: Registration,
    settings: &'a Settings,
    /// It is known once rank 0 has answered.
    key: OnceCell<JobKey>,
    network: OnceCell<Network>,
    /// Rank 0 has a connection to each rank that has registered. The others have one, to rank 0.
    peers: RefCell<BTreeMap<Rank, FramedConn>>,
    /// Set on rank 0 once it has received every rank's last message. A rank may then disconnect.
    is_ending: Cell<bool>,
    /// Rank 0's listener, until all ranks have registered, and the connections that have not
    /// registered yet.
    listener: RefCell<Option<(RendezvousListener, Vec<FramedConn>)>>,
}

impl<'a> Rendezvous<'a> {
    pub fn new(config: &RendezvousConfig, settings: &'a Settings, poller: Arc<Poller>) -> Self {
        Self {
            poller,
            own: Registration::new(config, settings.start_timeout),
            settings,
            key: OnceCell::new(),
            network: OnceCell::new(),
            peers: RefCell::default(),
            is_ending: Cell::new(false),
            listener: RefCell::default(),
        }
    }

    /// Returns this member's network. Unless that has been started before, it listens at `route`.
    pub fn start_network(&self, route: Route) -> Result<Network> {
        let Registration { rank, size, .. } = self.own;
        if let Some(network) = self.network.get() {
            return Ok(network.clone());
        }
        let failed = |why| error!(Startup, "rank {rank} cannot listen on a TCP port: {why}");
        let port = route.listen(0, &self.poller).map_err(failed)?;
        let key = *self.key.get().expect("rank 0 has answered");
        let network = Network::new(port, key, rank, size, self.settings);
        Ok(self.network.get_or_init(|| network).clone())
    }

    fn serve_network(&self, context: &mut Context<'_>) -> Result<()> {
        let result = self.network.get().map_or(Ok(()), |network| network.progress(context));
        result.map_err(|why| error!(Startup, "{} cannot accept a connection: {why}", self.own.who))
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
            last_heartbeat += passed.unwrap_or_default();
            // A long gap means that this process was suspended, which is not the peers' fault.
            let passed = passed.map(|time| time.min(2 * HEARTBEAT));
            if let Some((network, passed)) = self.network.get().zip(passed) {
                network.handle_tick(passed);
            }
            for peer in self.peers.borrow_mut().values_mut() {
                if let Some(passed) = passed {
                    peer.note_silence(passed);
                    peer.send_heartbeat();
                }
                peer.progress();
            }
            if let Poll::Ready(result) = work.as_mut().poll(context) {
                return Poll::Ready(result);
            }
            self.serve_network(context)?;
            self.failure().map_or(Poll::Pending, |why| Poll::Ready(Err(why)))
        })
        .await
    }

    /// Returns the most likely first cause, if some rank has failed. A rank that has disconnected
    /// without a message comes first, because a rank that reports a failure may only be reacting.
    fn failure(&self) -> Option<Error> {
        let peers = self.peers.borrow();
        let timeout = self.settings.peer_timeout;
        let mut unexplained =
            peers.values().filter(|it| it.failure.is_none() && !self.is_ending.get());
        if let Some((peer, why)) = unexplained.find_map(|peer| Some((peer, peer.end.as_ref()?))) {
            let who = &peer.who;
            return Some(match (why.kind(), closed_after_silence(who, peer.silent_for, timeout)) {
                (ErrorKind::TimedOut, _) => {
                    error!(Startup, "{} ({why})", link_down(&self.own.who, who))
                }
                (_, Some(text)) => error!(Startup, "{text}, or the network to it {NETWORK_FAULT}"),
                (_, None) => error!(
                    Startup,
                    "{who} has crashed or exited while the job was starting ({why})"
                ),
            });
        }
        peers.values().find_map(|peer @ FramedConn { who, .. }| match &peer.failure {
            None if !peer.is_closed() && peer.unresponsive_for > timeout => Some(error!(
                Startup,
                "{who} has been unresponsive for {timeout:?} (RINGFUSE_PEER_TIMEOUT) while the job \
                 was starting: the process is stopped or starved, or the network to it {NETWORK_FAULT}"
            )),
            failure => failure.clone(),
        })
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
            let all: Vec<T> = self.receive(0).await?;
            return if all.len() == self.own.size { Ok(all) } else { Err(bad_message("rank 0")) };
        }
        let mut all = vec![own];
        for rank in 1..self.own.size {
            all.push(self.receive(rank).await?);
        }
        self.is_ending.set(is_last);
        self.send_to_all(&all);
        if is_last {
            until(|| self.peers.borrow().values().all(FramedConn::is_flushed)).await;
        }
        Ok(all)
    }

    /// Ends the rendezvous, and waits a moment for its last messages to arrive. It is for a member whose
    /// network no engine will serve.
    pub async fn close(&self) {
        self.peers.take();
        let Some(network) = self.network.get() else { return };
        let settled = poll_fn(|context| {
            let is_over = self.serve_network(context).is_err() || network.settle();
            if is_over { Poll::Ready(()) } else { Poll::Pending }
        });
        Deadline::after(2 * HEARTBEAT).bound(settled).await;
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

    /// The interval between heartbeats, which is shorter under a short peer timeout.
    fn heartbeat(&self) -> Duration {
        HEARTBEAT.min(self.settings.peer_timeout / 8)
    }

    fn with_peer<T>(&self, rank: Rank, call: impl FnOnce(&mut FramedConn) -> T) -> T {
        call(self.peers.borrow_mut().get_mut(&rank).expect("the rank has registered"))
    }

    fn send_to_all<T: Serialize>(&self, value: &T) {
        let frame = Frame::of(value);
        self.peers.borrow_mut().values_mut().for_each(|peer| peer.send(frame.clone()));
    }
}
