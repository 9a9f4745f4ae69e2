//! Links whose bytes MPI carries, so that data between hosts uses the cluster's fabric.
//!
//! One thread, the *MPI thread*, makes all the MPI calls of a running job. A link copies its stream
//! of bytes into messages that own their buffers, so MPI never holds a caller's memory. A receive
//! is posted only for bytes that are certain to arrive. So no receive is ever cancelled, and the
//! MPI thread can sleep for most of the time in which no transfer is posted.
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
use mpi::traits::{Communicator, Source};
use proto::{Layout, Rank};

use super::lifecycle;
use crate::bootstrap::rendezvous_config::StartTransport;
use crate::transport::{ExternalLink, ExternalTransport, Notifier};

const MESSAGE_BYTES: usize = 64 << 10;
/// How many messages a link may have in flight in each direction.
const DEPTH: usize = 16;
/// When no transfer has finished for this long, the MPI thread sleeps between calls of `MPI_Test`.
const SPIN: Duration = Duration::from_millis(1);
/// The longest time between two calls of MPI while no transfer is posted.
const IDLE_INTERVAL: Duration = Duration::from_millis(50);

/// An MPI communicator of all members that nothing else uses. MPI runs at `MPI_THREAD_MULTIPLE`.
pub(crate) struct MpiWorld(ManuallyDrop<SimpleCommunicator>);

// SAFETY: at `MPI_THREAD_MULTIPLE`, any thread may use a communicator.
unsafe impl Send for MpiWorld {}

impl MpiWorld {
    /// Returns the function that starts the transport, or the reason why MPI cannot carry data.
    pub fn transport(world: SimpleCommunicator) -> Result<StartTransport, String> {
        if mpi::environment::threading_support() != mpi::Threading::Multiple {
            return Err("MPI runs below MPI_THREAD_MULTIPLE".to_owned());
        }
        lifecycle::watch_for_finalize();
        let world = Self(ManuallyDrop::new(world));
        Ok(Box::new(|layout, notifier| {
            let (transfers, inbox) = unbounded();
            let thread = Some(lifecycle::spawn(move || run(world, &inbox, &notifier))?);
            Ok(Arc::new(MpiTransport { layout, transfers: Some(transfers), thread }))
        }))
    }
}

impl Drop for MpiWorld {
    fn drop(&mut self) {
        if !mpi::environment::is_finalized() {
            // SAFETY: the communicator is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// Identifies one direction of one link to MPI.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Envelope {
    /// The peer's rank in the MPI communicator.
    member: c_int,
    /// Tells apart the pairs of ranks, when members serve more than one rank.
    tag: c_int,
    is_send: bool,
}

/// One send or receive for the MPI thread to post.
struct Transfer {
    envelope: Envelope,
    /// The bytes to send, or an empty buffer with capacity for the bytes to receive.
    bytes: Vec<u8>,
    /// Returns `bytes` to the link when MPI has finished with them.
    done: Sender<Vec<u8>>,
}

/// Owns the MPI thread, which ends when the last link has been dropped.
struct MpiTransport {
    layout: Arc<Layout>,
    transfers: Option<Sender<Transfer>>,
    thread: Option<JoinHandle<()>>,
}

impl ExternalTransport for MpiTransport {
    fn link(self: Arc<Self>, me: Rank, peer: Rank) -> Box<dyn ExternalLink> {
        let ranks_of = |rank| &self.layout.members()[self.layout.member_of(rank)].ranks;
        let member = self.layout.member_of(peer) as c_int;
        let [outgoing, incoming] = [(me, peer), (peer, me)].map(|(from, to)| {
            let tag = (from - ranks_of(from).start) * ranks_of(to).len() + to - ranks_of(to).start;
            let envelope = Envelope { member, tag: tag as c_int, is_send: from == me };
            let (done, finished) = unbounded();
            Direction { transport: self.clone(), envelope, done, finished, in_flight: 0 }
        });
        Box::new(MpiLink { outgoing, incoming, received: io::Cursor::default() })
    }
}

impl Drop for MpiTransport {
    fn drop(&mut self) {
        self.transfers = None;
        self.thread.take().map(JoinHandle::join);
    }
}

/// The body of the MPI thread. It notifies the member whenever transfers have finished.
fn run(world: MpiWorld, inbox: &Receiver<Transfer>, notifier: &Notifier) {
    let mut posted = BTreeMap::<Envelope, VecDeque<(ffi::MPI_Request, Transfer)>>::new();
    let mut last_moved = Instant::now();
    loop {
        let timeout = match last_moved.elapsed() {
            waited if posted.is_empty() => waited.clamp(SPIN, IDLE_INTERVAL),
            waited if waited < SPIN => Duration::ZERO,
            waited => (waited / 16).min(SPIN),
        };
        match inbox.recv_timeout(timeout) {
            Ok(mut transfer) => {
                let request = post(&world, &mut transfer);
                posted.entry(transfer.envelope).or_default().push_back((request, transfer));
                last_moved = Instant::now();
                continue;
            }
            Err(RecvTimeoutError::Timeout) if posted.is_empty() => {
                make_progress(&world);
                continue;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        // MPI matches the messages of one envelope in order, but may finish them in another order.
        // Testing only the oldest one keeps the stream in order.
        let mut moved = false;
        posted.retain(|_, queue| {
            while let Some((_, transfer)) = queue.pop_front_if(test) {
                let _ = transfer.done.send(transfer.bytes);
                moved = true;
            }
            !queue.is_empty()
        });
        if moved {
            notifier.notify(false);
            last_moved = Instant::now();
        } else {
            std::thread::yield_now();
        }
    }
    if !posted.is_empty() {
        // The job has failed. MPI may still use these buffers at any time, so they are never freed.
        std::mem::forget((posted, world));
    }
}

/// Lets MPI do its own work. A send can finish here while a part of it, or an acknowledgement that
/// the peer needs, is still in the library, which sends it only during a later call.
fn make_progress(world: &MpiWorld) {
    lifecycle::unless_finalizing(|| _ = world.0.any_process().immediate_probe());
}

/// Starts a transfer. MPI aborts the process on an error, so there is no return code to check.
fn post(world: &MpiWorld, transfer: &mut Transfer) -> ffi::MPI_Request {
    let Transfer { envelope: Envelope { member, tag, is_send }, ref mut bytes, .. } = *transfer;
    let world = world.0.as_raw();
    let mut request = MaybeUninit::uninit();
    // SAFETY: the counts are within the buffer, which is not moved, used or freed until the
    // request has finished. Both calls initialise `request`.
    unsafe {
        let data = bytes.as_mut_ptr().cast();
        let byte = ffi::RSMPI_UINT8_T;
        let request = request.as_mut_ptr();
        if is_send {
            ffi::MPI_Isend(data, bytes.len() as c_int, byte, member, tag, world, request);
        } else {
            ffi::MPI_Irecv(data, bytes.capacity() as c_int, byte, member, tag, world, request);
        }
        request.read()
    }
}

/// Whether the transfer has finished. A finished receive gets the length of the message that
/// arrived.
fn test((request, transfer): &mut (ffi::MPI_Request, Transfer)) -> bool {
    let mut is_finished = 0;
    let mut count = 0;
    let mut status = MaybeUninit::zeroed();
    // SAFETY: the request is active. A finished receive has written `count` bytes to the buffer.
    unsafe {
        ffi::MPI_Test(request, &mut is_finished, status.as_mut_ptr());
        if is_finished != 0 && !transfer.envelope.is_send {
            ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut count);
            transfer.bytes.set_len(count as usize);
        }
    }
    is_finished != 0
}

/// The sending half or the receiving half of a link.
struct Direction {
    transport: Arc<MpiTransport>,
    envelope: Envelope,
    done: Sender<Vec<u8>>,
    finished: Receiver<Vec<u8>>,
    in_flight: usize,
}

impl Direction {
    fn post(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        self.in_flight += 1;
        let transfer = Transfer { envelope: self.envelope, bytes, done: self.done.clone() };
        let sent = self.transport.transfers.as_ref().and_then(|sender| sender.send(transfer).ok());
        sent.ok_or_else(|| io::Error::other("the thread that runs MPI has ended"))
    }

    /// Returns the buffer of the oldest transfer, if that transfer has finished.
    fn take(&mut self) -> Option<Vec<u8>> {
        let buffer = self.finished.try_recv().ok()?;
        self.in_flight -= 1;
        Some(buffer)
    }
}

struct MpiLink {
    outgoing: Direction,
    incoming: Direction,
    /// The latest message, and how much of it `read` has returned.
    received: io::Cursor<Vec<u8>>,
}

impl ExternalLink for MpiLink {
    fn is_flushed(&mut self) -> bool {
        while self.outgoing.take().is_some() {}
        self.outgoing.in_flight == 0
    }

    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.is_flushed() && self.outgoing.in_flight == DEPTH {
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
        self.outgoing.post(bytes)?;
        Ok(len)
    }

    fn read(&mut self, parts: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        if self.received.position() < self.received.get_ref().len() as u64 {
            return self.received.read_vectored(parts);
        }
        let wanted: usize = parts.iter().take(1024).map(|part| part.len()).sum();
        while self.incoming.in_flight < wanted.div_ceil(MESSAGE_BYTES).min(DEPTH) {
            self.incoming.post(Vec::with_capacity(MESSAGE_BYTES))?;
        }
        let Some(bytes) = self.incoming.take() else { return Ok(0) };
        self.received = io::Cursor::new(bytes);
        self.received.read_vectored(parts)
    }
}
