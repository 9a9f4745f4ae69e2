//! What the kernel knows about a TCP connection, and an option that rustix does not offer.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use super::socket_option;

/// Whether the kernel has had to repeat a packet or a keepalive probe, and still has no answer.
pub(super) fn is_unanswered(socket: RawFd) -> bool {
    // `tcp_info` starts with the state, the congestion state, and these two counts.
    let info = socket_option::<[u8; 4]>(socket, libc::IPPROTO_TCP, libc::TCP_INFO);
    let [_, _, retransmissions, probes] = info.unwrap_or_default();
    retransmissions > 0 || probes > 0
}

/// It is zero if the kernel does not say, as before Linux 4.6.
pub(crate) fn shortest_round_trip(socket: RawFd) -> Duration {
    /// Where `tcp_info` has `tcpi_min_rtt`, in words of 32 bits.
    const INDEX: usize = 37;
    let info = socket_option::<[u32; INDEX + 1]>(socket, libc::IPPROTO_TCP, libc::TCP_INFO);
    let microseconds = info.map(|info| info[INDEX]).filter(|&time| time != u32::MAX);
    Duration::from_micros(microseconds.unwrap_or(0).into())
}

/// Sets `TCP_NOTSENT_LOWAT`. A kernel that refuses it costs only speed.
#[allow(unsafe_code)]
pub(crate) fn limit_unsent(socket: BorrowedFd<'_>, bytes: i32) {
    let (level, name) = (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT);
    let length = size_of_val(&bytes) as libc::socklen_t;
    // SAFETY: the kernel reads `length` bytes from `bytes`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const bytes).cast(), length) };
}
