//! A wrapper around NCCL's C API that hides its raw handles. Only the NCCL thread uses the
//! communicators, so they are neither `Send` nor `Sync`.
//!
//! Communicators are non-blocking: a call returns at once, and NCCL finishes it in the background.
//! A thread that was blocked in NCCL could not abort the communicator when a peer dies.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::rc::Rc;

use nccl_sys::*;
use proto::{Rank, RankSet};

use super::rank_device::RankDevice;
use crate::error::{Error, ErrorKind, Result, error};

/// The first release in which an abort can be part of a group.
const GROUPED_ABORT: Version = Version(2_22_00);

/// The element type and the operator of a reduction.
#[derive(Clone, Copy)]
pub(crate) struct Reducer(pub ncclDataType_t, pub ncclRedOp_t);

/// A function of NCCL that moves data. A root or a peer is a rank's number in the NCCL communicator.
#[derive(Clone, Copy)]
pub(crate) enum NcclFunction {
    AllReduce(Reducer),
    ReduceScatter(Reducer),
    /// Has the root.
    Reduce(Reducer, usize),
    AllGather,
    /// Has the root.
    Broadcast(usize),
    /// Has the peer. It ignores the call's `to`.
    Send(usize),
    /// Has the peer. It ignores the call's `from`.
    Receive(usize),
}

/// One rank's arguments for one call of NCCL. `from` and `to` are device addresses.
pub(crate) struct NcclCall {
    pub function: NcclFunction,
    pub from: u64,
    pub to: u64,
    /// A number of elements if the function reduces, and otherwise of bytes. As in NCCL, it is the
    /// size of one rank's part for `ReduceScatter` and `AllGather`.
    pub count: usize,
}

/// The loaded library.
#[derive(Clone, Copy)]
pub(crate) struct Nccl(Library);

impl Nccl {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        // SAFETY: the path is NCCL's usual name, or a file that the user has said is NCCL.
        unsafe { Library::open(path) }.map(Self)
    }

    pub fn version(&self) -> Version {
        self.0.version()
    }

    /// Whether NCCL's kernels directly access the buffers of other ranks in the same process, even if
    /// those buffers were not registered with NCCL.
    pub fn accesses_peer_buffers(&self) -> bool {
        self.0.version() < Version(2_23_00)
    }

    /// Whether `ncclAllReduce` can corrupt data. Before 2.18.3 the algorithms Tree and CollNet can, and
    /// no other function uses them.
    pub fn has_faulty_allreduce(&self) -> bool {
        self.0.version() < Version(2_18_03)
    }

    /// Whether communicators can be aborted while more than one of them has kernels or a group in
    /// progress. Before 2.22, an abort waits for the kernels of the communicators that come after it.
    /// From 2.22 to 2.26, it hangs if another communicator's group is still running in the background.
    pub fn can_abort_several_busy_comms(&self) -> bool {
        self.0.version() >= Version(2_27_00)
    }

    /// Makes the id of a new communicator. This process must stay alive until all ranks have used it.
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: the call writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.0.ncclGetUniqueId)(&mut id) })?;
        Ok(id.internal.into())
    }

    /// Runs `calls` between `ncclGroupStart` and `ncclGroupEnd`, so that NCCL starts them together.
    ///
    /// Their kernels are on the streams only once all their communicators are
    /// [ready](LocalComm::is_ready). After an error, those communicators can only be aborted.
    pub fn group(&self, calls: impl FnOnce(&Group<'_>) -> Result<()>) -> Result<()> {
        // SAFETY: the function takes no arguments.
        self.check("ncclGroupStart", unsafe { (self.0.ncclGroupStart)() })?;
        let group = Group(self);
        calls(&group)?;
        std::mem::forget(group);
        // SAFETY: this thread has started a group, and `Group` will not end it any more.
        self.check("ncclGroupEnd", unsafe { (self.0.ncclGroupEnd)() })
    }

    /// Aborts the communicators. Their kernels exit, and leave undefined values in their outputs.
    ///
    /// The aborts form one group if NCCL allows that, because an abort by itself could wait forever
    /// for a kernel of the next communicator. With an older NCCL they are made in the order given.
    pub fn abort(&self, comms: Vec<LocalComm>) {
        if self.0.version() >= GROUPED_ABORT && !comms.is_empty() {
            let _ = self.group(|_| {
                drop(comms);
                Ok(())
            });
        }
    }

    fn check(&self, what: &str, result: ncclResult_t) -> Result<()> {
        if result == ncclSuccess || result == ncclInProgress {
            return Ok(());
        }
        // SAFETY: both functions return a C string that NCCL owns, and the second ignores its argument.
        let [name, detail] = unsafe {
            [(self.0.ncclGetErrorString)(result), (self.0.ncclGetLastError)(null_mut())]
                .map(|text: *const c_char| CStr::from_ptr(text).to_string_lossy())
        };
        // NCCL's sockets report a rank that has died as one of these two errors.
        let is_remote = result == ncclRemoteError || result == ncclSystemError;
        let kind = if is_remote { ErrorKind::PeerLost } else { ErrorKind::Device };
        Err(Error::new(kind, format!("{what} has failed: {name}. {detail}").trim_end()))
    }
}

/// An NCCL group that is open on this thread. A method that must be called inside a group takes one
/// as an argument. Dropping it ends the group, which is what happens after an error or a panic.
pub(crate) struct Group<'a>(&'a Nccl);

impl Drop for Group<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread has started a group.
        unsafe { (self.0.0.ncclGroupEnd)() };
    }
}

/// One local rank's `ncclComm_t`. Dropping it aborts the communicator.
pub(crate) struct LocalComm {
    /// The rank in the job, which is not its number in the communicator.
    pub rank: Rank,
    pub device: Rc<RankDevice>,
    nccl: Nccl,
    /// It is boxed because NCCL's background thread may write to it again while it initialises.
    handle: Box<Cell<ncclComm_t>>,
}

impl LocalComm {
    /// The communicator cannot be used before [`init`](Self::init).
    pub fn new(nccl: Nccl, rank: Rank, device: Rc<RankDevice>) -> Self {
        Self { rank, device, nccl, handle: Box::new(Cell::new(null_mut())) }
    }

    /// Starts to connect to the other `ranks`. The group may contain only calls of this method.
    pub fn init(&self, _: &Group<'_>, id: &[u8], ranks: &RankSet) -> Result<()> {
        let internal = id.try_into().map_err(|_| error!(System, "an NCCL id is malformed"))?;
        let id = ncclUniqueId { internal };
        let handle = self.handle.as_ptr();
        let (rank, size) = (ranks.position(self.rank) as c_int, ranks.len() as c_int);
        let mut config = ncclConfig_t::default();
        config.blocking = 0;
        self.device.make_current()?;
        // SAFETY: the handle outlives the communicator, and NCCL copies the other arguments.
        let result =
            unsafe { (self.nccl.0.ncclCommInitRankConfig)(handle, size, id, rank, &mut config) };
        self.nccl.check("ncclCommInitRankConfig", result)
    }

    /// Whether NCCL has finished its background work for the last group. This also returns any error
    /// that the communicator has had since, such as one in a running kernel.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the handle is valid or null, and NCCL returns an error for null.
        let result = unsafe { (self.nccl.0.ncclCommGetAsyncError)(self.handle.get(), &mut state) };
        self.nccl.check("ncclCommGetAsyncError", result)?;
        self.nccl.check("NCCL", state)?;
        if state == ncclInProgress {
            return Ok(false);
        }
        // NCCL 2.19 to 2.25 keep a finished group in thread-local variables until the next call on one
        // of its communicators, and crash if another communicator is used first. This is such a call.
        // SAFETY: the handle is valid, and the call writes one integer.
        let result = unsafe { (self.nccl.0.ncclCommCount)(self.handle.get(), &mut 0) };
        self.nccl.check("ncclCommCount", result)?;
        Ok(true)
    }

    /// Adds `call` to the group. NCCL will run it on the stream of `self.device`.
    ///
    /// # Safety
    ///
    /// The call's memory must be on this communicator's device, and must stay allocated until the
    /// stream has run the call.
    pub unsafe fn enqueue(&self, _: &Group<'_>, call: &NcclCall) -> Result<()> {
        use NcclFunction::*;
        let api = &self.nccl.0;
        let comm = self.handle.get();
        let stream = self.device.stream.0.cu_stream().cast();
        let from = call.from as *const c_void;
        let to = call.to as *mut c_void;
        let count = call.count;
        // For a communicator of one rank, NCCL acts at once, on whichever device is current.
        self.device.make_current()?;
        // SAFETY: the caller guarantees that the memory is valid.
        let result = unsafe {
            match call.function {
                AllReduce(Reducer(dtype, op)) => {
                    (api.ncclAllReduce)(from, to, count, dtype, op, comm, stream)
                }
                ReduceScatter(Reducer(dtype, op)) => {
                    (api.ncclReduceScatter)(from, to, count, dtype, op, comm, stream)
                }
                Reduce(Reducer(dtype, op), root) => {
                    (api.ncclReduce)(from, to, count, dtype, op, root as c_int, comm, stream)
                }
                AllGather => (api.ncclAllGather)(from, to, count, ncclUint8, comm, stream),
                Broadcast(root) => {
                    (api.ncclBroadcast)(from, to, count, ncclUint8, root as c_int, comm, stream)
                }
                Send(peer) => (api.ncclSend)(from, count, ncclUint8, peer as c_int, comm, stream),
                Receive(peer) => (api.ncclRecv)(to, count, ncclUint8, peer as c_int, comm, stream),
            }
        };
        self.nccl.check("an NCCL collective", result)
    }

    /// Every rank of the communicator calls this once, after its last collective.
    pub fn finalize(&self, _: &Group<'_>) -> Result<()> {
        // SAFETY: the handle is valid.
        let result = unsafe { (self.nccl.0.ncclCommFinalize)(self.handle.get()) };
        self.nccl.check("ncclCommFinalize", result)
    }

    /// The communicator must have been finalised, and must be ready again.
    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is valid. It is set to null here, so that `drop` does not abort it.
        let result = unsafe { (self.nccl.0.ncclCommDestroy)(self.handle.replace(null_mut())) };
        self.nccl.check("ncclCommDestroy", result)
    }
}

impl Drop for LocalComm {
    fn drop(&mut self) {
        if !self.handle.get().is_null() {
            // SAFETY: the handle is valid, and no other thread of ringfuse can be using it.
            unsafe { (self.nccl.0.ncclCommAbort)(self.handle.get()) };
        }
    }
}
