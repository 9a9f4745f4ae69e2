//! NCCL groups. Nothing happens until the outermost group ends. Its kernels are then launched one device
//! after another, so other threads can act in between.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::comm::{Call, Comm, HOST, IN_PROGRESS, INTERNAL_ERROR, SUCCESS};
use crate::controls::{HOOK, count, get, random_delay, require, wait_for};
use crate::releases;
use crate::server::{Signature, kind};
use crate::stream::{KERNELS, Stream};

/// The calls of a group that belong to one communicator.
struct CommCalls {
    comm: &'static Comm,
    /// The steps in which the host waits for its peers before anything is launched, such as connecting.
    host_syncs: Vec<Call>,
    launch: Option<(Arc<Stream>, Vec<Call>)>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    parts: Vec<CommCalls>,
    /// Each with whether it was the last rank of its communicator in this process.
    aborted: Vec<(&'static Comm, bool)>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

pub fn start() {
    GROUP.with_borrow_mut(|group| group.depth += 1);
}

/// A call outside a group is a group of its own.
fn add(change: impl FnOnce(&mut Group)) -> u32 {
    start();
    GROUP.with_borrow_mut(change);
    end()
}

impl Group {
    fn part(&mut self, comm: &'static Comm) -> &mut CommCalls {
        comm.check_is_alive();
        releases::on_call_in_group(comm);
        if self.parts.iter().all(|part| !std::ptr::eq(part.comm, comm)) {
            let is_busy = comm.is_in_group.swap(true, SeqCst);
            require(!is_busy, "a communicator is used while another call on it is in progress");
            self.parts.push(CommCalls { comm, host_syncs: Vec::new(), launch: None });
        }
        self.parts.iter_mut().find(|part| std::ptr::eq(part.comm, comm)).unwrap()
    }
}

fn host_sync(kind: u32, peer: u32) -> Call {
    Call { signature: Signature { kind, peer, ..Signature::default() }, ..Call::default() }
}

/// Adds a step to the group in which the host waits for all its peers.
pub fn sync_hosts(comm: &'static Comm, kind: u32) -> u32 {
    add(|group| group.part(comm).host_syncs.push(host_sync(kind, 0)))
}

pub fn call(comm: &'static Comm, stream: Arc<Stream>, call: Call) -> u32 {
    add(|group| {
        let always_waits = group.depth == 1 && get("strict") != 0;
        let part = group.part(comm);
        let Signature { kind, peer, .. } = call.signature;
        let route = if matches!(kind, kind::SEND | kind::RECEIVE) {
            (kind, peer)
        } else {
            (kind::CONNECT, 0)
        };
        // Every release may make a blocking communicator wait, so that is the worst case to assume.
        let is_lazy = route.0 != kind::CONNECT || comm.is_blocking || releases::connects_lazily();
        if is_lazy && comm.connected.lock().unwrap().insert(route) || always_waits {
            part.host_syncs.push(host_sync(route.0, route.1));
        }
        let (first, calls) = part.launch.get_or_insert_with(|| (stream.clone(), Vec::new()));
        require(
            Arc::ptr_eq(first, &stream),
            "the double takes one stream for a communicator's group",
        );
        calls.push(call);
    })
}

pub fn abort(comm: &'static Comm) -> u32 {
    require(!comm.is_gone.load(SeqCst), "a communicator is used after its end");
    count("aborts");
    releases::on_abort(comm);
    let frees_memory = comm.close();
    if releases::groups_aborts() {
        return add(|group| group.aborted.push((comm, frees_memory)));
    }
    free_aborted((comm, frees_memory));
    SUCCESS
}

/// Freeing memory waits for the kernels of all communicators.
fn free_aborted((comm, frees_memory): (&Comm, bool)) {
    let is_in_use = comm.is_blocking && comm.is_in_group.load(SeqCst);
    require(!is_in_use, "an abort frees a communicator while another thread is in a call on it");
    comm.is_freed.store(true, SeqCst);
    if !frees_memory {
        return;
    }
    comm.wait_for_graphs();
    let is_quiet = || KERNELS.load(SeqCst) == 0 && !comm.is_in_group.load(SeqCst);
    wait_for("an abort waits for another communicator's kernel", || is_quiet().then_some(()));
}

pub fn end() -> u32 {
    let Some(Group { parts, aborted, .. }) = GROUP.with_borrow_mut(|group| {
        require(group.depth > 0, "a group ends that has not started");
        group.depth -= 1;
        (group.depth == 0).then(|| std::mem::take(group))
    }) else {
        return SUCCESS;
    };
    aborted.into_iter().for_each(free_aborted);
    let Some(is_blocking) = parts.first().map(|part| part.comm.is_blocking) else { return SUCCESS };
    require(
        parts.iter().all(|part| part.comm.is_blocking == is_blocking),
        "a group is only partly blocking",
    );
    let inits = parts
        .iter()
        .flat_map(|part| &part.host_syncs)
        .any(|call| call.signature.kind == kind::INIT);
    require(
        !inits || parts.iter().all(|part| part.launch.is_none()),
        "an init shares a group with a collective",
    );
    count("groups");
    if is_blocking {
        parts[0].comm.spin_while(|| get("spin in groups") != 0);
        return if run_group(parts) { SUCCESS } else { INTERNAL_ERROR };
    }
    for CommCalls { comm, launch, .. } in &parts {
        let _ = comm.state.compare_exchange(SUCCESS, IN_PROGRESS, SeqCst, SeqCst);
        launch.iter().for_each(|(stream, _)| stream.is_reserved.store(true, SeqCst));
    }
    let mut host_syncs = parts.iter().flat_map(|part| &part.host_syncs);
    let has_only_collectives = host_syncs.all(|call| call.signature.kind == kind::CONNECT);
    if has_only_collectives && !releases::runs_collectives_in_background() {
        run_group(parts);
        return SUCCESS;
    }
    let has_kernels = parts.iter().any(|part| part.launch.is_some());
    releases::on_background_group(parts.iter().map(|part| part.comm).collect(), has_kernels);
    std::thread::spawn(|| {
        count("background groups");
        parts[0].comm.spin_while(|| get("spin in groups") != 0);
        random_delay();
        run_group(parts);
    });
    IN_PROGRESS
}

/// Returns false if a communicator has been aborted.
fn run_group(mut parts: Vec<CommCalls>) -> bool {
    parts.iter().for_each(|part| part.comm.send_calls(HOST, &part.host_syncs));
    for CommCalls { comm, host_syncs, .. } in &parts {
        if !comm.receive_results(HOST, host_syncs, "a call of NCCL waits on the host for its peers")
        {
            comm.wait_for_lost_peer();
        }
    }
    for CommCalls { comm, launch, .. } in &mut parts {
        if let Some((stream, calls)) = launch.as_mut().filter(|_| !comm.is_gone.load(SeqCst)) {
            comm.launch(stream, std::mem::take(calls));
            let hook = *HOOK.lock().unwrap();
            hook.inspect(|hook| hook());
        }
    }
    let is_whole = parts.iter().all(|part| !part.comm.is_gone.load(SeqCst));
    for CommCalls { comm, launch, .. } in parts {
        launch.inspect(|(stream, _)| stream.is_reserved.store(false, SeqCst));
        comm.is_in_group.store(false, SeqCst);
        let _ = comm.state.compare_exchange(IN_PROGRESS, SUCCESS, SeqCst, SeqCst);
    }
    is_whole
}
