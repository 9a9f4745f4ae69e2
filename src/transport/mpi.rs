//! Links that MPI carries, so that data between hosts takes the cluster's fabric.
//!
//! One thread, the *courier*, makes all of a job's MPI calls. A stream travels as messages in
//! buffers of its own, so MPI never holds a caller's memory. A receive is posted only for bytes
//! that are sure to come, so none is ever cancelled, and an idle courier sleeps.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;

use super::Bell;
use crate::protocol::{Layout, Rank};

const MESSAGE_BYTES: usize = 64 << 10;
/// How many messages a link may have under way in each direction.
const DEPTH: usize = 16;
/// After this long with nothing finished, the courier naps between its tests.
const SPIN: Duration = Duration::from_millis(1);

/// A communicator of all members that nothing else uses, from an MPI with `MPI_THREAD_MULTIPLE`.
pub(crate) struct MpiWorld(ManuallyDrop<SimpleCommunicator>);

// SAFETY: at that level of threading any thread may use a communicator.
unsafe impl Send for MpiWorld {}

impl MpiWorld {
    pub fn new(world: SimpleCommunicator) -> Result<Self, String> {
        match mpi::environment::threading_support() {
            mpi::Threading::Multiple => Ok(Self(ManuallyDrop::new(world))),
            _ => Err("MPI runs below MPI_THREAD_MULTIPLE".to_owned()),
        }
    }
}

impl Drop for MpiWorld {
    fn drop(&mut self) {
        if !mpi::environment::is_finalized() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// One direction of one link.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Lane {
    member: c_int,
    tag: c_int,
    is_outward: bool,
}

struct Parcel {
    lane: Lane,
    /// What to send, or room for what comes.
    bytes: Vec<u8>,
    /// Takes `bytes` once MPI has let go of them.
    back: Sender<Vec<u8>>,
}

pub(crate) struct Courier {
    parcels: Option<Sender<Parcel>>,
    thread: Option<JoinHandle<()>>,
}

impl Courier {
    /// `bell` rings for each message that is through.
    pub fn start(world: MpiWorld, bell: Bell) -> io::Result<Self> {
        let (parcels, inbox) = unbounded();
        let thread =
            std::thread::Builder::new().name("ringfuse-mpi".to_owned()).stack_size(8 << 20);
        let thread = thread.spawn(move || serve(world, &inbox, &bell))?;
        Ok(Self { parcels: Some(parcels), thread: Some(thread) })
    }

    pub fn link(self: &Arc<Self>, layout: &Layout, me: Rank, peer: Rank) -> MpiLink {
        let ranks_of = |rank| layout.members()[layout.member_of(rank)].ranks.clone();
        let way = |from: Rank, to: Rank| {
            let tag = (from - ranks_of(from).start) * ranks_of(to).len() + to - ranks_of(to).start;
            let member = layout.member_of(peer) as c_int;
            let (back, returned) = unbounded();
            let lane = Lane { member, tag: tag as c_int, is_outward: from == me };
            Way { courier: self.clone(), lane, back, returned, under_way: 0 }
        };
        MpiLink { outward: way(me, peer), inward: way(peer, me), arrived: io::Cursor::default() }
    }
}

impl Drop for Courier {
    fn drop(&mut self) {
        self.parcels = None;
        self.thread.take().map(JoinHandle::join);
    }
}

fn serve(world: MpiWorld, inbox: &Receiver<Parcel>, bell: &Bell) {
    let mut posted = BTreeMap::<Lane, VecDeque<(ffi::MPI_Request, Parcel)>>::new();
    let mut last_moved = Instant::now();
    loop {
        let nap = match last_moved.elapsed() {
            _ if posted.is_empty() => Duration::MAX,
            waited if waited < SPIN => Duration::ZERO,
            waited => (waited / 16).min(SPIN),
        };
        match inbox.recv_timeout(nap) {
            Ok(mut parcel) => {
                let request = post(&world, &mut parcel);
                posted.entry(parcel.lane).or_default().push_back((request, parcel));
                last_moved = Instant::now();
                continue;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        // A lane's messages are matched in order, but may finish out of it.
        let mut moved = false;
        posted.retain(|_, queue| {
            while let Some((_, parcel)) =
                queue.pop_front_if(|(request, parcel)| test(request, parcel))
            {
                let _ = parcel.back.send(parcel.bytes);
                moved = true;
            }
            !queue.is_empty()
        });
        if moved {
            bell.ring(false);
            last_moved = Instant::now();
        } else {
            std::thread::yield_now();
        }
    }
    if !posted.is_empty() {
        // The job has failed, and MPI may use these buffers at any time.
        std::mem::forget((posted, world));
    }
}

/// MPI ends the process over an error, so there are no results to check.
fn post(world: &MpiWorld, Parcel { lane, bytes, .. }: &mut Parcel) -> ffi::MPI_Request {
    let (Lane { member, tag, is_outward }, world) = (*lane, world.0.as_raw());
    let mut request = MaybeUninit::uninit();
    // SAFETY: the counts are within the buffer, which stays where it is and is left alone until the
    // request has finished, or for good. Both calls write a request.
    unsafe {
        let (data, byte, request) =
            (bytes.as_mut_ptr().cast(), ffi::RSMPI_UINT8_T, request.as_mut_ptr());
        if is_outward {
            ffi::MPI_Isend(data, bytes.len() as c_int, byte, member, tag, world, request);
        } else {
            ffi::MPI_Irecv(data, bytes.capacity() as c_int, byte, member, tag, world, request);
        }
        request.read()
    }
}

fn test(request: &mut ffi::MPI_Request, parcel: &mut Parcel) -> bool {
    let (mut is_finished, mut count, mut status) = (0, 0, MaybeUninit::zeroed());
    // SAFETY: the request is open. A finished receive has written `count` bytes of the capacity.
    unsafe {
        ffi::MPI_Test(request, &mut is_finished, status.as_mut_ptr());
        if is_finished != 0 && !parcel.lane.is_outward {
            ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut count);
            parcel.bytes.set_len(count as usize);
        }
    }
    is_finished != 0
}

struct Way {
    courier: Arc<Courier>,
    lane: Lane,
    back: Sender<Vec<u8>>,
    returned: Receiver<Vec<u8>>,
    under_way: usize,
}

impl Way {
    fn post(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.under_way += 1;
        let parcel = Parcel { lane: self.lane, bytes, back: self.back.clone() };
        let sent = self.courier.parcels.as_ref().and_then(|parcels| parcels.send(parcel).ok());
        sent.ok_or_else(|| io::Error::other("the thread that runs MPI has ended"))
    }

    fn take(&mut self) -> Option<Vec<u8>> {
        self.returned.try_recv().ok().inspect(|_| self.under_way -= 1)
    }
}

pub(crate) struct MpiLink {
    outward: Way,
    inward: Way,
    arrived: io::Cursor<Vec<u8>>,
}

impl MpiLink {
    /// Whether all that was written has left.
    pub fn is_flushed(&mut self) -> bool {
        while self.outward.take().is_some() {}
        self.outward.under_way == 0
    }

    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.is_flushed() && self.outward.under_way == DEPTH {
            return Ok(0);
        }
        let mut bytes = Vec::new();
        for part in parts {
            bytes.extend_from_slice(&part[..part.len().min(MESSAGE_BYTES - bytes.len())]);
            if bytes.len() == MESSAGE_BYTES {
                break;
            }
        }
        let len = bytes.len();
        self.outward.post(bytes).map(|()| len)
    }

    /// `parts` must have no more room than the peer will fill.
    pub fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if self.arrived.position() < self.arrived.get_ref().len() as u64 {
            return self.arrived.read_vectored(parts);
        }
        let wanted: usize = parts.iter().take(1024).map(|part| part.len()).sum();
        while self.inward.under_way < wanted.div_ceil(MESSAGE_BYTES).min(DEPTH) {
            self.inward.post(Vec::with_capacity(MESSAGE_BYTES))?;
        }
        let Some(bytes) = self.inward.take() else { return Ok(0) };
        self.arrived = io::Cursor::new(bytes);
        self.arrived.read_vectored(parts)
    }
}
