//! What differs between NCCL's releases. The setting `nccl version` selects the release, and each rule
//! names the place in NCCL's source that it follows.

use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;

use crate::comm::Comm;
use crate::controls::{deadlock, get_or, require};

/// The last group that this thread has left to a background thread. Before 2.27, NCCL keeps that group
/// in thread-local variables until some call joins the background thread.
#[derive(Default)]
struct BackgroundGroup {
    comms: Vec<&'static Comm>,
    has_kernels: bool,
}

thread_local! {
    static UNJOINED: RefCell<BackgroundGroup> = RefCell::default();
}

pub fn version() -> u64 {
    get_or("nccl version", 2_30_07)
}

/// Whether a communicator connects in its first collective, rather than when it is created. See
/// `runtimeConn` in `init.cc`.
pub fn connects_lazily() -> bool {
    version() >= 2_22_00 && std::env::var_os("NCCL_RUNTIME_CONNECT").is_none_or(|it| it != "0")
}

/// Before 2.23, a non-blocking group of collectives runs inside `ncclGroupEnd`, on the caller's thread.
/// See `ncclGroupEndInternal` in `group.cc`.
pub fn runs_collectives_in_background() -> bool {
    version() >= 2_23_00
}

/// Before 2.18.3, the algorithms Tree and CollNet can corrupt data, as that release's notes say. Only an
/// allreduce uses them. See `ncclTopoTuneModel` in `tuning.cc`.
pub fn on_allreduce() {
    require(version() >= 2_18_03, "this NCCL's allreduce can corrupt data");
}

/// Before 2.22, an abort frees its memory at once, even inside a group. See `ncclCommAbort` in `init.cc`.
pub fn groups_aborts() -> bool {
    version() >= 2_22_00
}

pub fn on_background_group(comms: Vec<&'static Comm>, has_kernels: bool) {
    UNJOINED.set(BackgroundGroup { comms, has_kernels });
}

/// `ncclCommEnsureReady` in `init.cc`, with which most functions of a communicator begin.
pub fn join_group_of(comm: &Comm) {
    UNJOINED.with_borrow_mut(|group| {
        if group.comms.iter().any(|it| std::ptr::eq(*it, comm)) {
            *group = BackgroundGroup::default();
        }
    });
}

/// `ncclCommGetAsyncError` joins the background thread only from 2.26 on.
pub fn on_polled_success(comm: &Comm) {
    if version() >= 2_26_00 {
        join_group_of(comm);
    }
}

/// From 2.19 to 2.25, an unjoined group leaves `ncclGroupCommHead` pointing to a list that ends in the
/// address 1. The next group of another communicator walks that list.
pub fn on_call_in_group(comm: &Comm) {
    join_group_of(comm);
    let crashes =
        (2_19_00..2_26_00).contains(&version()) && UNJOINED.with_borrow(|it| it.has_kernels);
    require(
        !crashes,
        "this NCCL would crash: the last group of another communicator has not been joined",
    );
}

/// From 2.22 to 2.26, an abort appends its job to the list that a running background group polls, and
/// that group then waits forever for the job. See `asyncJobLaunch` in `group.cc`.
pub fn on_abort(comm: &Comm) {
    join_group_of(comm);
    let is_running =
        UNJOINED.with_borrow(|group| group.comms.iter().any(|it| it.is_in_group.load(SeqCst)));
    if (2_22_00..2_27_00).contains(&version()) && is_running {
        deadlock("a communicator is aborted while the group of another one is running");
    }
}
