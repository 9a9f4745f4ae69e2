//! The member's TCP links, as the event loop serves them.

use std::time::Duration;

use crate::error::Result;
use crate::telemetry::WarningQueue;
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

    /// Returns whether anything has moved.
    pub fn progress(&mut self, warnings: &mut WarningQueue) -> bool {
        let (result, moved) = self.futures.run(|context| self.tcp.network.progress(context));
        // Any stranger's connection can cause this. If the job needs the connection, its link times out.
        if let Err(why) = result
            && !std::mem::replace(&mut self.has_warned, true)
        {
            let who = self.tcp.layout.describe(self.tcp.me);
            warnings.push(format!("{who} cannot accept a connection, and tries again: {why}"));
        }
        moved
    }

    /// Fails if a data link cannot deliver what has been written to it.
    pub fn handle_tick(&mut self, now: Duration) -> Result<()> {
        let TcpPeers { network, layout, me, .. } = &self.tcp;
        let passed = now - std::mem::replace(&mut self.last_tick, now);
        let Some((mut ends, why)) = network.handle_tick(passed) else { return Ok(()) };
        ends.sort_by_key(|&rank| layout.member_of(rank) != *me);
        Err(data_link_error(layout, ends, &why))
    }

    /// Returns whether the peers have got all the data that this member has sent. It must stay until
    /// then, because it may have to send some of that again.
    pub fn settle(&self) -> bool {
        self.tcp.network.settle()
    }

    pub fn longest_sleep(&self) -> Duration {
        self.tcp.network.longest_sleep()
    }
}
