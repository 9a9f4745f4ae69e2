//! Groups. Nothing happens before the outermost one ends, and then not atomically.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::comm::{Call, Comm, HOST, IN_PROGRESS, SUCCESS};
use crate::controls::{HOOK, count, dawdle, get, require, wait_for};
use crate::hub::{Signature, kind};
use crate::stream::{KERNELS, Stream};

/// What one communicator has been asked for.
struct Part {
    comm: &'static Comm,
    /// What the host must meet its peers for, before anything is launched.
    meetings: Vec<Call>,
    launch: Option<(Arc<Stream>, Vec<Call>)>,
}

#[derive(Default)]
struct Group {
    depth: usize,
    parts: Vec<Part>,
    aborted: Vec<&'static Comm>,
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
    fn part(&mut self, comm: &'static Comm) -> &mut Part {
        require(!comm.is_gone.load(SeqCst), "a communicator is used after its end");
        if self.parts.iter().all(|part| !std::ptr::eq(part.comm, comm)) {
            let is_busy = comm.is_in_group.swap(true, SeqCst);
            require(!is_busy, "a communicator is used while another call on it is in progress");
            self.parts.push(Part { comm, meetings: Vec::new(), launch: None });
        }
        self.parts.iter_mut().find(|part| std::ptr::eq(part.comm, comm)).unwrap()
    }
}

fn meeting(kind: u32, peer: u32) -> Call {
    Call { signature: Signature { kind, peer, ..Signature::default() }, ..Call::default() }
}

pub fn meet(comm: &'static Comm, kind: u32) -> u32 {
    add(|group| group.part(comm).meetings.push(meeting(kind, 0)))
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
        if comm.connected.lock().unwrap().insert(route) || always_waits {
            part.meetings.push(meeting(route.0, route.1));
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
    comm.close();
    add(|group| group.aborted.push(comm))
}

pub fn end() -> u32 {
    let Some(Group { parts, aborted, .. }) = GROUP.with_borrow_mut(|group| {
        require(group.depth > 0, "a group ends that has not started");
        group.depth -= 1;
        (group.depth == 0).then(|| std::mem::take(group))
    }) else {
        return SUCCESS;
    };
    if !aborted.is_empty() {
        // An abort frees memory, which waits for the kernels of all communicators.
        let is_quiet = || {
            KERNELS.load(SeqCst) == 0 && aborted.iter().all(|comm| !comm.is_in_group.load(SeqCst))
        };
        wait_for("an abort waits for another communicator's kernel", || is_quiet().then_some(()));
    }
    let Some(is_blocking) = parts.first().map(|part| part.comm.is_blocking) else { return SUCCESS };
    require(
        parts.iter().all(|part| part.comm.is_blocking == is_blocking),
        "a group is only partly blocking",
    );
    let inits =
        parts.iter().flat_map(|part| &part.meetings).any(|call| call.signature.kind == kind::INIT);
    require(
        !inits || parts.iter().all(|part| part.launch.is_none()),
        "an init shares a group with a collective",
    );
    for Part { comm, launch, .. } in &parts {
        let _ = comm.state.compare_exchange(SUCCESS, IN_PROGRESS, SeqCst, SeqCst);
        launch.iter().for_each(|(stream, _)| stream.is_reserved.store(true, SeqCst));
    }
    if is_blocking {
        carry_out(parts);
        return SUCCESS;
    }
    std::thread::spawn(|| {
        dawdle();
        carry_out(parts);
    });
    IN_PROGRESS
}

fn carry_out(mut parts: Vec<Part>) {
    parts.iter().for_each(|part| part.comm.ask(HOST, &part.meetings));
    for Part { comm, meetings, .. } in &parts {
        if !comm.hear(HOST, meetings, "a call of NCCL waits on the host for its peers") {
            comm.miss_peer();
        }
    }
    for Part { comm, launch, .. } in &mut parts {
        if let Some((stream, calls)) = launch.as_mut().filter(|_| !comm.is_gone.load(SeqCst)) {
            comm.launch(stream, std::mem::take(calls));
            let hook = *HOOK.lock().unwrap();
            hook.inspect(|hook| hook());
        }
    }
    for Part { comm, launch, .. } in parts {
        launch.inspect(|(stream, _)| stream.is_reserved.store(false, SeqCst));
        comm.is_in_group.store(false, SeqCst);
        let _ = comm.state.compare_exchange(IN_PROGRESS, SUCCESS, SeqCst, SeqCst);
    }
}
