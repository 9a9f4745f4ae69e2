//! Unix sockets with abstract names.
//!
//! An abstract name is not a file, and it disappears when its socket is closed. It can be reached
//! only from the same network namespace, so ringfuse treats a network namespace as a host.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg,
    socket_with,
};

/// Returns the name of this user's socket for `purpose`. The text is hashed, so any length will do.
pub(crate) fn address(purpose: &str) -> SocketAddr {
    let user = rustix::process::geteuid().as_raw();
    let digest = blake3::hash(purpose.as_bytes()).to_hex();
    SocketAddr::from_abstract_name(format!("ringfuse/{user}/{}", &digest[..32]))
        .expect("the name is short")
}

/// Connects without blocking. Fails with `WouldBlock` while the listener's backlog is full.
pub(crate) fn connect(address: &SocketAddr) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    let name = address.as_abstract_name().expect("made by `address`");
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name)?)?;
    Ok(socket)
}

/// Any user can bind or connect to an abstract name, so both ends of a connection must check this.
pub(crate) fn peer_is_same_user(socket: impl AsFd) -> bool {
    peer(socket.as_fd().as_raw_fd())
        .is_some_and(|(_, uid)| uid == rustix::process::geteuid().as_raw())
}

pub(crate) fn peer_pid(socket: impl AsFd) -> Option<u32> {
    inherited_peer(socket.as_fd().as_raw_fd()).map(|pid| pid as u32)
}

/// Returns the pid of the process that made the other end of an inherited socket. `descriptor` may
/// be any number. The result is `None` if it is no socket, or if that process is not visible from
/// here.
pub(crate) fn inherited_peer(descriptor: i32) -> Option<i32> {
    peer(descriptor).map(|(pid, _)| pid).filter(|&pid| pid != 0)
}

/// Whether `descriptor`, which may be any number, is a Unix stream socket whose other end another
/// process has made.
pub(crate) fn leads_to_another_process(descriptor: i32) -> bool {
    let option = |name| super::socket_option::<i32>(descriptor, libc::SOL_SOCKET, name);
    option(libc::SO_DOMAIN) == Some(libc::AF_UNIX)
        && option(libc::SO_TYPE) == Some(libc::SOCK_STREAM)
        && peer(descriptor).is_some_and(|(pid, _)| pid as u32 != std::process::id())
}

/// Returns the pid and the uid of a socket's other end. The pid is 0 for a process in another PID
/// namespace, such as another container of a pod. rustix's `socket_peercred` cannot hold that.
fn peer(descriptor: i32) -> Option<(i32, u32)> {
    let [pid, uid, _gid]: [u32; 3] =
        super::socket_option(descriptor, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
    Some((pid as i32, uid))
}

/// Passes a copy of the descriptor `file` to the process at the other end of `socket`.
pub(crate) fn send_file(socket: impl AsFd, file: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let files = [file];
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives what [`send_file`] has sent. Fails with `WouldBlock` if nothing has arrived yet.
pub(crate) fn receive_file(socket: impl AsFd) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| {
        io::Error::other(
            "no shared memory arrived: the sender has exited, or too many files are open",
        )
    })
}
