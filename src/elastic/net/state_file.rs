//! A process's [`AcceptorState`], in an anonymous file in memory. The other processes of its host
//! hold the file open too, so the state outlives the process, however the process ends.
//!
//! The file has a header and two slots. A new state is written to the spare slot. Then one small
//! write, which a kill cannot interrupt halfway, points the header at that slot.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::elastic::consensus::{AcceptorState, PeerId};
use crate::sys::unix;

/// Far more than a state takes, which lists two generations at most. The file is sparse.
const SLOT_BYTES: u64 = 4 << 20;

/// The id of the file's owner, the offset of the state, and the length of the state.
type Header = [u128; 3];

pub(super) struct StateFile(pub File);

impl StateFile {
    pub fn new(owner: PeerId) -> io::Result<Self> {
        let file = Self(memfd_create("ringfuse-acceptor-state", MemfdFlags::CLOEXEC)?.into());
        file.set_header([owner.0, 0, 0])?;
        file.write(&AcceptorState::default())?;
        Ok(file)
    }

    /// Takes the sockets on which a file has arrived out of `sockets`, and returns each with its file.
    /// A socket that has closed or failed is dropped.
    pub fn receive_from<S: AsFd>(sockets: &mut Vec<S>) -> Vec<(S, Self)> {
        let mut received = Vec::new();
        for socket in std::mem::take(sockets) {
            match unix::receive_file(&socket) {
                Ok(file) => received.push((socket, Self(file.into()))),
                Err(why) if why.kind() == ErrorKind::WouldBlock => sockets.push(socket),
                Err(_) => {}
            }
        }
        received
    }

    pub fn write(&self, state: &AcceptorState) -> io::Result<()> {
        let [owner, used, _] = self.header()?;
        let start = if used == SLOT_BYTES.into() { 2 * SLOT_BYTES } else { SLOT_BYTES };
        let bytes = postcard::to_stdvec(state).map_err(io::Error::other)?;
        self.0.write_all_at(&bytes, start)?;
        self.set_header([owner, start.into(), bytes.len() as u128])
    }

    pub fn owner(&self) -> io::Result<PeerId> {
        Ok(PeerId(self.header()?[0]))
    }

    /// Call this only after the owner has ended. Until then it may be overwriting the slot.
    pub fn read(&self) -> io::Result<AcceptorState> {
        let [_, start, len] = self.header()?;
        let mut bytes = vec![0; len.min(SLOT_BYTES.into()) as usize];
        self.0.read_exact_at(&mut bytes, start as u64)?;
        postcard::from_bytes(&bytes).map_err(io::Error::other)
    }

    fn header(&self) -> io::Result<Header> {
        let mut header = Header::default();
        self.0.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0)?;
        Ok(header)
    }

    fn set_header(&self, header: Header) -> io::Result<()> {
        self.0.write_all_at(bytemuck::bytes_of(&header), 0)
    }
}
