//! Unix sockets with abstract names. Such a name is no file, vanishes with its socket, and can be
//! reached only from the same network namespace, which is what ringfuse means by a host.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

use rustix::net::sockopt::socket_peercred;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType, recvmsg, sendmsg,
    socket_with,
};

/// The name of this user's socket for `purpose`, which may be of any length.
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

/// Abstract names have no permissions, so both ends of a connection check each other.
pub(crate) fn peer_is_same_user(socket: impl AsFd) -> bool {
    socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

pub(crate) fn peer_pid(socket: impl AsFd) -> Option<u32> {
    inherited_peer(socket.as_fd().as_raw_fd()).map(|pid| pid as u32)
}

/// The process that made the other end of the socket which this one inherited as `descriptor`.
#[allow(unsafe_code)]
pub(crate) fn inherited_peer(descriptor: i32) -> Option<i32> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `peer`, and refuses a number that is no socket.
    let status = unsafe {
        libc::getsockopt(
            descriptor,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    (status == 0 && peer.pid != 0).then_some(peer.pid)
}

pub(crate) fn send_file(socket: impl AsFd, file: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let files = [file];
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(crate) fn receive_file(socket: impl AsFd) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| {
        io::Error::other("no shared memory came: the sender has gone, or too many files are open")
    })
}
