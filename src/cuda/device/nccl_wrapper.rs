//! A wrapper around NCCL's C API that hides its raw handles.
//!
//! A call on a *blocking* communicator returns when its kernels are queued, and another thread aborts it if
//! a peer dies meanwhile. On a *non-blocking* one, NCCL starts a thread for each call, which takes several
//! times as long as the call itself. That is only for releases in which such an abort is not safe.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use nccl_sys::*;
use parking_lot::Mutex;
use proto::{Rank, RankSet};

use super::rank_device::RankDevice;
use super::stream::Stream;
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
pub(crate) struct Nccl {
    api: Library,
    /// Whether communicators are made in blocking mode.
    pub is_blocking: bool,
}

impl Nccl {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        // SAFETY: the path is NCCL's usual name, or a file that the user has said is NCCL.
        let api = unsafe { Library::open(path) }?;
        Ok(Self { api, is_blocking: api.version() >= Version(2_27_00) })
    }

    pub fn version(&self) -> Version {
        self.api.version()
    }

    /// Whether NCCL's kernels directly access the buffers of other ranks in the same process, even if
    /// those buffers were not registered with NCCL.
    pub fn accesses_peer_buffers(&self) -> bool {
        self.api.version() < Version(2_23_00)
    }

    /// Whether `ncclAllReduce` can corrupt data. Before 2.18.3 the algorithms Tree and CollNet can, and
    /// no other function uses them.
    pub fn has_faulty_allreduce(&self) -> bool {
        self.api.version() < Version(2_18_03)
    }

    /// Whether communicators can be aborted while more than one of them has kernels or a group in
    /// progress. Before 2.22, an abort waits for the kernels of the communicators that come after it.
    /// From 2.22 to 2.26, it hangs if another communicator's group is still running in the background.
    pub fn can_abort_several_busy_comms(&self) -> bool {
        self.api.version() >= Version(2_27_00)
    }

    /// Makes the id of a new communicator. This process must stay alive until all ranks have used it.
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: the call writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.api.ncclGetUniqueId)(&mut id) })?;
        Ok(id.internal.into())
    }

    /// Runs `calls` between `ncclGroupStart` and `ncclGroupEnd`, so that NCCL starts them together.
    ///
    /// Their kernels are on the streams only once all their communicators are
    /// [ready](LocalComm::is_ready). After an error, those communicators can only be aborted.
    pub fn group(&self, calls: impl FnOnce(&Group<'_>) -> Result<()>) -> Result<()> {
        // SAFETY: the function takes no arguments.
        self.check("ncclGroupStart", unsafe { (self.api.ncclGroupStart)() })?;
        let group = Group(self);
        calls(&group)?;
        std::mem::forget(group);
        // SAFETY: this thread has started a group, and `Group` will not end it any more.
        self.check("ncclGroupEnd", unsafe { (self.api.ncclGroupEnd)() })
    }

    /// Aborts communicators that no other thread is using. Their kernels exit, and leave undefined values in
    /// their outputs.
    ///
    /// The aborts form one group if NCCL allows that, because an abort by itself could wait forever
    /// for a kernel of the next communicator. With an older NCCL they are made in the order given.
    pub fn abort<'a>(&self, comms: impl Iterator<Item = &'a LocalComm>) {
        let abort_all = || comms.for_each(|comm| comm.handle.abort(self));
        if self.api.version() < GROUPED_ABORT {
            return abort_all();
        }
        let _ = self.group(|_| {
            abort_all();
            Ok(())
        });
    }

    /// Aborts blocking communicators in which other threads may be stuck. Those calls then fail.
    ///
    /// Within a group, an abort only sets flags, and NCCL frees the communicator at the group's end. That
    /// end comes once `wait_for_users` says that no thread is left in NCCL, and that none will call it again.
    pub fn interrupt(&self, handles: &Handles, mut wait_for_users: impl FnMut() -> bool) {
        let _ = self.group(|_| {
            let mut is_unused = false;
            loop {
                // A thread may still have begun to create a communicator.
                std::mem::take(&mut *handles.0.lock()).iter().for_each(|handle| handle.abort(self));
                if is_unused {
                    return Ok(());
                }
                is_unused = wait_for_users();
            }
        });
    }

    fn check(&self, what: &str, result: ncclResult_t) -> Result<()> {
        if result == ncclSuccess || result == ncclInProgress {
            return Ok(());
        }
        // SAFETY: both functions return a C string that NCCL owns, and the second ignores its argument.
        let [name, detail] = unsafe {
            [(self.api.ncclGetErrorString)(result), (self.api.ncclGetLastError)(null_mut())]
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
        unsafe { (self.0.api.ncclGroupEnd)() };
    }
}

/// An `ncclComm_t`.
#[derive(Default)]
struct Handle {
    /// NCCL's background thread may write to this again while it initialises the communicator.
    raw: AtomicPtr<c_void>,
    /// Whoever sets this aborts or destroys the communicator, or has chosen to leave it.
    is_ended: AtomicBool,
}

impl Handle {
    fn get(&self) -> ncclComm_t {
        self.raw.load(Relaxed)
    }

    fn abort(&self, nccl: &Nccl) {
        if !self.get().is_null() && !self.is_ended.swap(true, Relaxed) {
            // SAFETY: the handle is valid. No other thread is using it, or else this is within `interrupt`.
            unsafe { (nccl.api.ncclCommAbort)(self.get()) };
        }
    }
}

/// The communicators that a member has created, for a thread that must [interrupt](Nccl::interrupt) them.
#[derive(Default)]
pub(crate) struct Handles(Mutex<Vec<Arc<Handle>>>);

/// One local rank's communicator. One thread at a time may launch on it, and none after it has been aborted.
pub(crate) struct LocalComm {
    /// The rank in the job, which is not its number in the communicator.
    pub rank: Rank,
    pub device: Arc<RankDevice>,
    nccl: Nccl,
    handle: Arc<Handle>,
}

impl LocalComm {
    /// The communicator cannot be used before [`init`](Self::init).
    pub fn new(nccl: Nccl, rank: Rank, device: Arc<RankDevice>) -> Self {
        Self { rank, device, nccl, handle: Arc::default() }
    }

    /// Connects to the other `ranks` at the end of the group, which may contain only calls of this method.
    pub fn init(&self, _: &Group<'_>, id: &[u8], ranks: &RankSet, handles: &Handles) -> Result<()> {
        let internal = id.try_into().map_err(|_| error!(System, "an NCCL id is malformed"))?;
        let id = ncclUniqueId { internal };
        let handle = self.handle.raw.as_ptr();
        let (rank, size) = (ranks.position(self.rank) as c_int, ranks.len() as c_int);
        let mut config = ncclConfig_t::default();
        config.blocking = self.nccl.is_blocking.into();
        self.device.make_current()?;
        // SAFETY: the handle outlives the communicator, and NCCL copies the other arguments.
        let result =
            unsafe { (self.nccl.api.ncclCommInitRankConfig)(handle, size, id, rank, &mut config) };
        let mut handles = handles.0.lock();
        handles.retain(|handle| !handle.is_ended.load(Relaxed));
        handles.push(self.handle.clone());
        self.nccl.check("ncclCommInitRankConfig", result)
    }

    /// Whether NCCL has finished its background work for the last group. This also returns any error
    /// that the communicator has had since, such as one in a running kernel.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the handle is valid or null, and NCCL returns an error for null.
        let result =
            unsafe { (self.nccl.api.ncclCommGetAsyncError)(self.handle.get(), &mut state) };
        self.nccl.check("ncclCommGetAsyncError", result)?;
        self.nccl.check("NCCL", state)?;
        if state == ncclInProgress {
            return Ok(false);
        } else if self.nccl.is_blocking {
            return Ok(true);
        }
        // NCCL 2.19 to 2.25 keep a finished group in thread-local variables until the next call on one
        // of its communicators, and crash if another communicator is used first. This is such a call.
        // SAFETY: the handle is valid, and the call writes one integer.
        let result = unsafe { (self.nccl.api.ncclCommCount)(self.handle.get(), &mut 0) };
        self.nccl.check("ncclCommCount", result)?;
        Ok(true)
    }

    /// Adds `call` to the group. NCCL will run it on `stream`, which must belong to `self.device`.
    ///
    /// # Safety
    ///
    /// The call's memory must be on this communicator's device, and must stay allocated until the
    /// stream has run the call.
    pub unsafe fn enqueue(&self, _: &Group<'_>, call: &NcclCall, stream: &Stream) -> Result<()> {
        use NcclFunction::*;
        let api = &self.nccl.api;
        let comm = self.handle.get();
        let stream = stream.0.cu_stream().cast();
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
        let result = unsafe { (self.nccl.api.ncclCommFinalize)(self.handle.get()) };
        self.nccl.check("ncclCommFinalize", result)
    }

    /// Leaves the communicator and its device as they are until the process ends.
    pub fn leak(&self) {
        self.handle.is_ended.store(true, Relaxed);
        std::mem::forget(self.device.clone());
    }

    /// The communicator must have been finalised, and must be ready again.
    pub fn destroy(&self) -> Result<()> {
        if self.handle.is_ended.swap(true, Relaxed) {
            return Ok(());
        }
        // SAFETY: the handle is valid, and will not be aborted now.
        let result = unsafe { (self.nccl.api.ncclCommDestroy)(self.handle.get()) };
        self.nccl.check("ncclCommDestroy", result)
    }
}
