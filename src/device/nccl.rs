//! NCCL without raw handles.
//!
//! Communicators are non-blocking, because only then can the thread that launches also abort. They
//! are neither `Send` nor `Sync`, and every call on one takes a [`Group`].
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use nccl_sys::{
    Library, OpenError, Version, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclInProgress,
    ncclRedOp_t, ncclRemoteError, ncclResult_t, ncclSuccess, ncclSystemError, ncclUint8,
    ncclUniqueId,
};

use super::Lane;
use crate::error::{Error, ErrorKind, Result, error};

/// Before this release, an abort cannot be part of a group.
const GROUPED_ABORT: Version = Version(2_22_00);

/// The type and the function of a reduction.
#[derive(Clone, Copy)]
pub(crate) struct Reducer(pub ncclDataType_t, pub ncclRedOp_t);

/// One rank's side of a call, on device addresses. What is not reduced travels as bytes.
pub(crate) enum Call {
    AllReduce {
        at: u64,
        count: usize,
        reducer: Reducer,
    },
    /// `count` is what each rank gets.
    ReduceScatter {
        from: u64,
        to: u64,
        count: usize,
        reducer: Reducer,
    },
    Reduce {
        from: u64,
        to: u64,
        count: usize,
        reducer: Reducer,
        root: usize,
    },
    /// `bytes` is what each rank gives.
    AllGather {
        from: u64,
        to: u64,
        bytes: usize,
    },
    Broadcast {
        from: u64,
        to: u64,
        bytes: usize,
        root: usize,
    },
    Send {
        from: u64,
        bytes: usize,
        peer: usize,
    },
    Receive {
        to: u64,
        bytes: usize,
        peer: usize,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Nccl(Library);

impl Nccl {
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        // SAFETY: the path is NCCL's usual name, or what the user has said is NCCL.
        unsafe { Library::open(path) }.map(Self)
    }

    #[cfg(feature = "cli")]
    pub fn version(&self) -> Version {
        self.0.version()
    }

    /// Whether kernels use the unregistered buffers of other ranks of their process directly.
    pub fn reaches_into_peers(&self) -> bool {
        self.0.version() < Version(2_23_00)
    }

    /// This process must live until all ranks have used the id.
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: the call writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.0.ncclGetUniqueId)(&mut id) })?;
        Ok(id.internal.into())
    }

    /// Nothing that `calls` issues starts before it returns. It has reached the streams once all
    /// its communicators are [ready](Comm::is_ready). After an error they can only be aborted.
    pub fn group(&self, calls: impl FnOnce(&Group<'_>) -> Result<()>) -> Result<()> {
        // SAFETY: these take no arguments, and `Group` pairs them on this thread.
        self.check("ncclGroupStart", unsafe { (self.0.ncclGroupStart)() })?;
        let group = Group { nccl: self, is_open: Cell::new(true) };
        calls(&group)?;
        self.check("ncclGroupEnd", group.end())
    }

    /// Makes their kernels exit, leaving garbage. One at a time, the first could wait for good
    /// behind the kernel of another.
    pub fn abort(&self, comms: Vec<Comm>) {
        if self.0.version() >= GROUPED_ABORT && !comms.is_empty() {
            let _ = self.group(|_| {
                drop(comms);
                Ok(())
            });
        }
    }

    fn check(&self, call: &str, result: ncclResult_t) -> Result<()> {
        if result == ncclSuccess || result == ncclInProgress {
            return Ok(());
        }
        // SAFETY: both return a C string that NCCL keeps, and the second ignores its argument.
        let [name, detail] = unsafe {
            [(self.0.ncclGetErrorString)(result), (self.0.ncclGetLastError)(null_mut())]
                .map(|text: *const c_char| CStr::from_ptr(text).to_string_lossy())
        };
        // This is how NCCL's sockets see a rank that has died.
        let is_remote = result == ncclRemoteError || result == ncclSystemError;
        let kind = if is_remote { ErrorKind::PeerLost } else { ErrorKind::Device };
        Err(Error::new(kind, format!("{call} has failed: {name}. {detail}").trim_end()))
    }
}

/// Proof that an NCCL group is open on this thread.
pub(crate) struct Group<'a> {
    nccl: &'a Nccl,
    is_open: Cell<bool>,
}

impl Group<'_> {
    fn end(&self) -> ncclResult_t {
        self.is_open.set(false);
        // SAFETY: this thread has started a group.
        unsafe { (self.nccl.0.ncclGroupEnd)() }
    }
}

impl Drop for Group<'_> {
    fn drop(&mut self) {
        if self.is_open.get() {
            self.end();
        }
    }
}

/// One rank's communicator. Dropping it aborts it.
pub(crate) struct Comm {
    nccl: Nccl,
    /// Boxed, because NCCL's thread may store it again while it initialises.
    handle: Box<Cell<ncclComm_t>>,
}

impl Comm {
    pub fn new(nccl: Nccl) -> Self {
        Self { nccl, handle: Box::new(Cell::new(null_mut())) }
    }

    /// The group may hold nothing but such calls.
    pub fn init(
        &self,
        _: &Group<'_>,
        lane: &Lane,
        id: &[u8],
        rank: usize,
        size: usize,
    ) -> Result<()> {
        let internal = id.try_into().map_err(|_| error!(System, "an NCCL id is malformed"))?;
        let mut config = ncclConfig_t::default();
        config.blocking = 0;
        lane.enter()?;
        // SAFETY: the handle outlives the communicator, and NCCL copies the rest.
        let result = unsafe {
            (self.nccl.0.ncclCommInitRankConfig)(
                self.handle.as_ptr(),
                size as c_int,
                ncclUniqueId { internal },
                rank as c_int,
                &mut config,
            )
        };
        self.nccl.check("ncclCommInitRankConfig", result)
    }

    /// Whether the last group has been carried out. Fails if anything has, even later.
    pub fn is_ready(&self) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the handle is live, or null, which NCCL refuses.
        let result = unsafe { (self.nccl.0.ncclCommGetAsyncError)(self.handle.get(), &mut state) };
        self.nccl.check("ncclCommGetAsyncError", result)?;
        self.nccl.check("NCCL", state)?;
        Ok(state == ncclSuccess)
    }

    /// # Safety
    ///
    /// The call's memory must lie on the lane's device, which must be this communicator's, and stay
    /// there until the lane's stream has done the call.
    pub unsafe fn issue(&self, _: &Group<'_>, lane: &Lane, call: &Call) -> Result<()> {
        let (api, comm, stream) =
            (&self.nccl.0, self.handle.get(), lane.stream.0.cu_stream().cast());
        let at = |address: u64| address as *mut c_void;
        // A communicator of one rank works at once, on whichever device is current.
        lane.enter()?;
        // SAFETY: the caller vouches for the memory.
        let result = unsafe {
            match *call {
                Call::AllReduce { at: data, count, reducer: Reducer(dtype, op) } => {
                    (api.ncclAllReduce)(at(data), at(data), count, dtype, op, comm, stream)
                }
                Call::ReduceScatter { from, to, count, reducer: Reducer(dtype, op) } => {
                    (api.ncclReduceScatter)(at(from), at(to), count, dtype, op, comm, stream)
                }
                Call::Reduce { from, to, count, reducer: Reducer(dtype, op), root } => (api
                    .ncclReduce)(
                    at(from),
                    at(to),
                    count,
                    dtype,
                    op,
                    root as c_int,
                    comm,
                    stream,
                ),
                Call::AllGather { from, to, bytes } => {
                    (api.ncclAllGather)(at(from), at(to), bytes, ncclUint8, comm, stream)
                }
                Call::Broadcast { from, to, bytes, root } => (api.ncclBroadcast)(
                    at(from),
                    at(to),
                    bytes,
                    ncclUint8,
                    root as c_int,
                    comm,
                    stream,
                ),
                Call::Send { from, bytes, peer } => {
                    (api.ncclSend)(at(from), bytes, ncclUint8, peer as c_int, comm, stream)
                }
                Call::Receive { to, bytes, peer } => {
                    (api.ncclRecv)(at(to), bytes, ncclUint8, peer as c_int, comm, stream)
                }
            }
        };
        self.nccl.check("a collective of NCCL", result)
    }

    /// All ranks do this, once, after their last call.
    pub fn finalize(&self, _: &Group<'_>) -> Result<()> {
        // SAFETY: the handle is live.
        self.nccl
            .check("ncclCommFinalize", unsafe { (self.nccl.0.ncclCommFinalize)(self.handle.get()) })
    }

    /// For a communicator that has been finalised and is ready again.
    pub fn destroy(self) -> Result<()> {
        // SAFETY: the handle is live, and is forgotten here.
        let result = unsafe { (self.nccl.0.ncclCommDestroy)(self.handle.replace(null_mut())) };
        self.nccl.check("ncclCommDestroy", result)
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        if !self.handle.get().is_null() {
            // SAFETY: the handle is live, and no other thread of ours can be using it.
            unsafe { (self.nccl.0.ncclCommAbort)(self.handle.get()) };
        }
    }
}
