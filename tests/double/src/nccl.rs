//! NCCL's functions, and the checks of their arguments.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::SeqCst;

use crate::arithmetic::size_of_type;
use crate::comm::{Call, Comm, IN_PROGRESS, INTERNAL_ERROR, REMOTE_ERROR, SUCCESS, SYSTEM_ERROR};
use crate::controls::{count, get, require};
use crate::server::{self, Id, Signature, kind};
use crate::stream::{Stream, check_resource_change, current_device};
use crate::{group, memory, releases};

#[repr(C)]
struct UniqueId(Id);

/// The first fields of `ncclConfig_t`. The double reads no others.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
}

type Handle = &'static Comm;

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)+) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> $result $body
    )+};
}

functions! {
    fn ncclGetVersion(version: &mut i32) -> u32 {
        *version = releases::version() as i32;
        SUCCESS
    }
    fn ncclGetErrorString(result: u32) -> *const c_char {
        match result {
            INTERNAL_ERROR => c"internal error",
            REMOTE_ERROR => c"remote process exited or there was a network error",
            _ => c"unhandled system error",
        }
        .as_ptr()
    }
    fn ncclGetLastError(_comm: usize) -> *const c_char {
        if get("full shm") != 0 { c"Error while creating shared memory segment" } else { c"" }.as_ptr()
    }
    fn ncclGetUniqueId(id: &mut UniqueId) -> u32 {
        id.0 = server::start();
        SUCCESS
    }
    fn ncclCommInitRankConfig(handle: &mut MaybeUninit<Handle>, size: i32, id: UniqueId, rank: i32, config: &Config) -> u32 {
        require((config.size, config.magic, config.version) == (48, 0xcafe_beef, 2_18_00), "a config is malformed");
        require((0..size).contains(&rank), "a rank is out of range");
        check_resource_change("ncclCommInitRankConfig");
        count("communicators");
        if get("full shm") != 0 {
            return SYSTEM_ERROR;
        }
        match Comm::new(id.0, rank as usize, size as usize, config.blocking != 0) {
            Ok(comm) => group::sync_hosts(handle.write(Box::leak(Box::new(comm))), kind::INIT),
            Err(_) => SYSTEM_ERROR,
        }
    }
    fn ncclCommGetAsyncError(comm: Handle, state: &mut u32) -> u32 {
        comm.check_is_alive();
        *state = comm.state.load(SeqCst);
        if *state == SUCCESS {
            releases::on_polled_success(comm);
        }
        SUCCESS
    }
    fn ncclCommCount(comm: Handle, size: &mut i32) -> u32 {
        comm.check_is_alive();
        let state = comm.state.load(SeqCst);
        require(state != IN_PROGRESS, "a communicator is used while another call on it is in progress");
        releases::join_group_of(comm);
        *size = comm.size as i32;
        state
    }
    fn ncclCommFinalize(comm: Handle) -> u32 {
        require(get("shut down") == 0, "a communicator is finalised after CUDA's exit handlers have run");
        require(!comm.is_finalized.swap(true, SeqCst), "a communicator is finalised twice");
        comm.wait_for_graphs();
        group::sync_hosts(comm, kind::FINALIZE)
    }
    fn ncclCommDestroy(comm: Handle) -> u32 {
        let is_quiet = comm.is_finalized.load(SeqCst) && comm.state.load(SeqCst) == SUCCESS;
        require(is_quiet, "a communicator is destroyed before it has been finalised");
        check_resource_change("ncclCommDestroy");
        count("destroyed");
        comm.close();
        comm.is_freed.store(true, SeqCst);
        SUCCESS
    }
    fn ncclCommAbort(comm: Handle) -> u32 {
        group::abort(comm)
    }
    fn ncclGroupStart() -> u32 {
        group::start();
        SUCCESS
    }
    fn ncclGroupEnd() -> u32 {
        group::end()
    }

    fn ncclAllReduce(send: usize, receive: usize, count: usize, dtype: u32, op: u32, comm: Handle, stream: usize) -> u32 {
        releases::on_allreduce();
        issue(comm, stream, Signature { count, kind: kind::ALL_REDUCE, dtype, op, peer: 0 }, send, receive)
    }
    fn ncclReduceScatter(send: usize, receive: usize, count: usize, dtype: u32, op: u32, comm: Handle, stream: usize) -> u32 {
        issue(comm, stream, Signature { count, kind: kind::REDUCE_SCATTER, dtype, op, peer: 0 }, send, receive)
    }
    fn ncclReduce(send: usize, receive: usize, count: usize, dtype: u32, op: u32, peer: u32, comm: Handle, stream: usize) -> u32 {
        issue(comm, stream, Signature { count, kind: kind::REDUCE, dtype, op, peer }, send, receive)
    }
    fn ncclAllGather(send: usize, receive: usize, count: usize, dtype: u32, comm: Handle, stream: usize) -> u32 {
        issue(comm, stream, Signature { count, kind: kind::ALL_GATHER, dtype, op: 0, peer: 0 }, send, receive)
    }
    fn ncclBroadcast(send: usize, receive: usize, count: usize, dtype: u32, peer: u32, comm: Handle, stream: usize) -> u32 {
        issue(comm, stream, Signature { count, kind: kind::BROADCAST, dtype, op: 0, peer }, send, receive)
    }
    fn ncclSend(send: usize, count: usize, dtype: u32, peer: u32, comm: Handle, stream: usize) -> u32 {
        issue(comm, stream, Signature { count, kind: kind::SEND, dtype, op: 0, peer }, send, 0)
    }
    fn ncclRecv(receive: usize, count: usize, dtype: u32, peer: u32, comm: Handle, stream: usize) -> u32 {
        issue(comm, stream, Signature { count, kind: kind::RECEIVE, dtype, op: 0, peer }, 0, receive)
    }
}

fn issue(comm: Handle, stream: usize, signature: Signature, send: usize, receive: usize) -> u32 {
    let (stream, size) = (Stream::of(stream), size_of_type(signature.dtype));
    require(stream.device == comm.device, "a stream of another device is used");
    require(
        comm.size > 1 || current_device() == comm.device,
        "a lone rank's device is not current",
    );
    require((signature.peer as usize) < comm.size, "a root or peer is out of range");
    require(!comm.is_finalized.load(SeqCst), "a communicator is used after its end");
    let (bytes, is_root) = (signature.count * size, signature.peer as usize == comm.rank);
    // The sizes of the two buffers, and the address of the receive buffer if the call is in place.
    let (sent, received, in_place) = match signature.kind {
        kind::REDUCE_SCATTER => (bytes * comm.size, bytes, send + comm.rank * bytes),
        kind::ALL_GATHER => (bytes, bytes * comm.size, send.wrapping_sub(comm.rank * bytes)),
        kind::REDUCE if !is_root => (bytes, 0, send),
        kind::BROADCAST if !is_root => (0, bytes, send),
        kind::SEND => (bytes, 0, send),
        kind::RECEIVE => (0, bytes, send),
        _ => (bytes, bytes, send),
    };
    let call = Call { signature, send: send..send + sent, receive: receive..receive + received };
    let overlaps = call.send.start.max(call.receive.start) < call.send.end.min(call.receive.end);
    require(!overlaps || receive == in_place, "the buffers of a call overlap");
    for range in [&call.send, &call.receive].into_iter().filter(|range| !range.is_empty()) {
        require(range.start.is_multiple_of(size), "a buffer is misaligned");
        memory::access(range.start, range.len(), comm.device);
    }
    if bytes == 0 && !matches!(signature.kind, kind::SEND | kind::RECEIVE) {
        return SUCCESS;
    }
    group::call(comm, stream, call)
}
