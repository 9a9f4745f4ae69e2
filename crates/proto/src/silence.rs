//! What errors say about a peer whose heartbeats have stopped, at start-up and in a running job.

use std::time::Duration;

/// Ends a sentence that begins with "the network".
pub const NETWORK_FAULT: &str = "is down or loses large packets (check the MTU)";

/// Describes a link between hosts that has not come back in time. Both ends may be alive.
pub fn link_down(ours: &str, theirs: &str) -> String {
    format!(
        "{theirs} has been unreachable from {ours} for RINGFUSE_PEER_TIMEOUT: its host or container \
         is gone, or the network between them {NETWORK_FAULT}"
    )
}

/// Describes a peer that has closed its connection, if the peer had missed several heartbeats by then.
/// Such a peer need not have crashed. It may have sent its reason, behind data that is stuck in the network.
pub fn closed_after_silence(
    who: &str,
    silence: Duration,
    peer_timeout: Duration,
) -> Option<String> {
    (silence > Duration::from_secs(1).min(peer_timeout / 2)).then(|| {
        format!(
            "{who} has closed its connection after {:.1} s of silence: the process has crashed, or was \
             stopped or starved",
            silence.as_secs_f64()
        )
    })
}
