//! A process's testament, in anonymous memory that the others of its host hold too, so that it
//! outlives the process however that ends.
//!
//! The file has a header and two slots. A new testament goes into the spare slot, and then one small
//! write, which a kill cannot tear, points the header at it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::protocol::succession::{PeerId, Testament};

/// Far more than the two rosters of a testament take. The file is sparse.
const SLOT_BYTES: u64 = 4 << 20;

/// The owner, where the testament starts, and its length.
type Header = [u128; 3];

pub(super) struct Will(File);

impl Will {
    pub fn new(owner: PeerId) -> io::Result<Self> {
        let will = Self(memfd_create("ringfuse-will", MemfdFlags::CLOEXEC)?.into());
        will.0.write_all_at(bytemuck::bytes_of::<Header>(&[owner.0, 0, 0]), 0)?;
        will.write(&Testament::default())?;
        Ok(will)
    }

    pub fn write(&self, testament: &Testament) -> io::Result<()> {
        let [owner, used, _] = self.header()?;
        let start = if used == SLOT_BYTES.into() { 2 * SLOT_BYTES } else { SLOT_BYTES };
        let bytes = postcard::to_stdvec(testament).map_err(io::Error::other)?;
        self.0.write_all_at(&bytes, start)?;
        let header: Header = [owner, start.into(), bytes.len() as u128];
        self.0.write_all_at(bytemuck::bytes_of(&header), 0)
    }

    pub fn owner(&self) -> io::Result<PeerId> {
        Ok(PeerId(self.header()?[0]))
    }

    /// Only once its owner has ended.
    pub fn read(&self) -> io::Result<Testament> {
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
}

impl From<OwnedFd> for Will {
    fn from(file: OwnedFd) -> Self {
        Self(file.into())
    }
}

impl AsFd for Will {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
