//! How the event loop serves the member's TCP links, and what it concludes from their outages.

use std::time::Duration;

use proto::{failure, link_down};

use super::EventLoop;
use crate::error::error;
use crate::transport::{FuturePoller, TcpPeers};

pub(super) struct ServedNetwork {
    tcp: TcpPeers,
    poller: FuturePoller,
    last_tick: Duration,
}

impl ServedNetwork {
    pub fn new(tcp: TcpPeers) -> Self {
        Self { tcp, poller: FuturePoller::new(), last_tick: Duration::ZERO }
    }
}

impl EventLoop {
    /// Returns whether anything has moved.
    pub(super) fn serve_network(&mut self) -> bool {
        let Some(ServedNetwork { tcp, poller, .. }) = &self.network else { return false };
        let (result, moved) = poller.run(|context| tcp.network.progress(context));
        if let Err(why) = &result {
            let who = tcp.layout.describe(tcp.me);
            self.node.abort(failure!(System, "{who} cannot accept a connection: {why}"));
        }
        moved || result.is_err()
    }

    pub(super) fn tick_network(&mut self, now: Duration) {
        let Some(ServedNetwork { tcp, last_tick, .. }) = &mut self.network else { return };
        let stuck = tcp.network.handle_tick(now - std::mem::replace(last_tick, now));
        for (index, _) in self.control.iter().enumerate().filter(|(_, link)| link.is_interrupted())
        {
            self.node.handle_link_interrupted(index, now);
        }
        if let Some(mut ends) = stuck {
            ends.sort_by_key(|&rank| tcp.layout.member_of(rank) != tcp.me);
            let [ours, theirs] = ends.map(|rank| tcp.layout.describe_rank(rank));
            self.handle_result(Err(error!(PeerLost, "{}", link_down(&ours, &theirs))), now);
        }
    }

    /// Returns whether the peers have got all the data that this member has sent. It must stay until
    /// then, because it may have to send some of that again.
    pub(super) fn finish_network(&self) -> bool {
        self.network.as_ref().is_none_or(|it| it.tcp.network.finish())
    }

    pub(super) fn longest_network_sleep(&self) -> Duration {
        self.network.as_ref().map_or(Duration::MAX, |it| it.tcp.network.longest_sleep())
    }
}
