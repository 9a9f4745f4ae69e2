//! How the event loop serves the member's TCP links, and what it concludes from their outages.

use std::time::Duration;

use super::EventLoop;
use crate::transport::{FuturePoller, TcpPeers, data_link_error};

pub(super) struct ServedNetwork {
    tcp: TcpPeers,
    futures: FuturePoller,
    last_tick: Duration,
    has_warned: bool,
}

impl ServedNetwork {
    pub fn new(tcp: TcpPeers) -> Self {
        Self { tcp, futures: FuturePoller::new(), last_tick: Duration::ZERO, has_warned: false }
    }
}

impl EventLoop {
    /// Returns whether anything has moved.
    pub(super) fn serve_network(&mut self) -> bool {
        let Some(ServedNetwork { tcp, futures, has_warned, .. }) = &mut self.network else {
            return false;
        };
        let (result, moved) = futures.run(|context| tcp.network.progress(context));
        // Any stranger's connection can cause this. If the job needs the connection, its link times out.
        if let Err(why) = result
            && !std::mem::replace(has_warned, true)
        {
            let who = tcp.layout.describe(tcp.me);
            self.warnings.push(format!("{who} cannot accept a connection, and tries again: {why}"));
        }
        moved
    }

    pub(super) fn tick_network(&mut self, now: Duration) {
        let Some(ServedNetwork { tcp, last_tick, .. }) = &mut self.network else { return };
        let stuck = tcp.network.handle_tick(now - std::mem::replace(last_tick, now));
        for (index, _) in self.control.iter().enumerate().filter(|(_, link)| link.is_interrupted())
        {
            self.node.handle_link_interrupted(index, now);
        }
        if let Some((mut ends, why)) = stuck {
            ends.sort_by_key(|&rank| tcp.layout.member_of(rank) != tcp.me);
            let cause = data_link_error(&tcp.layout, ends, &why);
            self.handle_result(Err(cause), now);
        }
    }

    /// Returns whether the peers have got all the data that this member has sent. It must stay until
    /// then, because it may have to send some of that again.
    pub(super) fn settle_network(&self) -> bool {
        self.network.as_ref().is_none_or(|it| it.tcp.network.settle())
    }

    pub(super) fn longest_network_sleep(&self) -> Duration {
        self.network.as_ref().map_or(Duration::MAX, |it| it.tcp.network.longest_sleep())
    }
}
