//! Stands in for the `mpi` module in a build without that feature. None of these can exist.

use std::io::{self, IoSlice, IoSliceMut};

use super::Bell;
use crate::protocol::{Layout, Rank};

pub(crate) enum MpiWorld {}
pub(crate) enum Courier {}
pub(crate) enum MpiLink {}

impl Courier {
    pub fn start(world: MpiWorld, _: Bell) -> io::Result<Self> {
        match world {}
    }

    pub fn link(&self, _: &Layout, _: Rank, _: Rank) -> MpiLink {
        match *self {}
    }
}

impl MpiLink {
    pub fn is_flushed(&mut self) -> bool {
        match *self {}
    }

    pub fn write(&mut self, _: &[IoSlice<'_>]) -> io::Result<usize> {
        match *self {}
    }

    pub fn read(&mut self, _: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match *self {}
    }
}
