//! One rank's communicator, and the kernels that it launches.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use crate::controls::{add_to_digest, count, deadlock, deadlock_timeout, get, require, wait_for};
use crate::memory::{self, POISON};
use crate::server::{self, Hello, Id, Signature};
use crate::stream::{KERNELS, Mark, Stream, current_device, is_nccl_thread, lock_driver};

pub const SUCCESS: u32 = 0;
pub const SYSTEM_ERROR: u32 = 2;
pub const INTERNAL_ERROR: u32 = 3;
pub const REMOTE_ERROR: u32 = 6;
pub const IN_PROGRESS: u32 = 7;

/// A communicator has two connections to its server. The host waits on one, and kernels on the other.
pub const HOST: usize = 0;
const KERNEL: usize = 1;

/// The latest NCCL kernel of each device. Kernels of different communicators never run on one device at
/// the same time, because a real GPU might not have room for both.
static LATEST_KERNEL: Mutex<BTreeMap<usize, (Id, Arc<Mark>)>> = Mutex::new(BTreeMap::new());

/// For each communicator, how many of its ranks are in this process and have not been closed.
static OPEN_RANKS: Mutex<BTreeMap<Id, usize>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Default)]
pub struct Call {
    pub signature: Signature,
    pub send: Range<usize>,
    pub receive: Range<usize>,
}

pub struct Comm {
    id: Id,
    pub rank: usize,
    pub size: usize,
    pub device: usize,
    pub is_blocking: bool,
    pub state: AtomicU32,
    pub is_in_group: AtomicBool,
    pub is_finalized: AtomicBool,
    /// Whether the communicator has been aborted or destroyed.
    pub is_gone: AtomicBool,
    /// Whether NCCL has also freed it. Between the two, other threads may still be using a blocking one.
    pub is_freed: AtomicBool,
    /// Each graph that has captured one of its kernels has a reference.
    graphs: Arc<()>,
    /// The kinds of call that have been made, with their peers. As in NCCL, the first call of each kind
    /// has to connect, and so waits for its peers on the host.
    pub connected: Mutex<HashSet<(u32, u32)>>,
    links: [UnixStream; 2],
}

impl Comm {
    pub fn new(id: Id, rank: usize, size: usize, is_blocking: bool) -> io::Result<Self> {
        let connect = |channel| server::connect(&id, Hello { rank, size, channel });
        let (state, is_in_group, is_finalized, is_gone, is_freed, graphs, connected) =
            Default::default();
        let (device, links) = (current_device(), [connect(HOST)?, connect(KERNEL)?]);
        *OPEN_RANKS.lock().unwrap().entry(id).or_default() += 1;
        Ok(Self {
            id,
            rank,
            size,
            device,
            is_blocking,
            state,
            is_in_group,
            is_finalized,
            is_gone,
            is_freed,
            graphs,
            connected,
            links,
        })
    }

    /// Returns whether this was the communicator's last rank in the process. Only that one frees memory.
    pub fn close(&self) -> bool {
        self.is_gone.store(true, SeqCst);
        self.links.iter().for_each(|link| drop(link.shutdown(Shutdown::Both)));
        let mut open = OPEN_RANKS.lock().unwrap();
        let ranks = open.get_mut(&self.id).unwrap();
        *ranks -= 1;
        *ranks == 0
    }

    pub fn check_is_alive(&self) {
        let has_ended = if self.is_blocking { &self.is_freed } else { &self.is_gone };
        require(!has_ended.load(SeqCst), "a communicator is used after its end");
    }

    /// See `commDestroySync` in NCCL's `init.cc`.
    pub fn wait_for_graphs(&self) {
        wait_for("the end of a communicator waits for that of a graph", || {
            (Arc::strong_count(&self.graphs) == 1).then_some(())
        });
    }

    pub fn send_calls(&self, channel: usize, calls: &[Call]) {
        for (index, call) in calls.iter().enumerate() {
            let data = memory::access(call.send.start, call.send.len(), self.device);
            // If the server has gone, `receive_results` will notice.
            let _ = server::write(&self.links[channel], call.signature, index, data);
        }
    }

    /// Returns whether all results came, which they do unless a rank has gone. `who` describes the wait
    /// if it turns out to be a deadlock.
    pub fn receive_results(&self, channel: usize, calls: &[Call], who: &str) -> bool {
        let link = &self.links[channel];
        link.set_read_timeout(Some(deadlock_timeout())).unwrap();
        calls.iter().all(|_| match server::read(link) {
            Ok((header, data)) => {
                self.output(&calls[header.index]).copy_from_slice(&data);
                true
            }
            Err(why) if why.kind() == ErrorKind::WouldBlock => deadlock(who),
            Err(_) => false,
        })
    }

    fn output(&self, call: &Call) -> &'static mut [u8] {
        memory::access(call.receive.start, call.receive.len(), self.device)
    }

    /// Behaves like a wait for a peer that has gone, which ends only when the communicator is aborted.
    pub fn wait_for_lost_peer(&self) {
        if get("dead peer") == 1 {
            self.state.store(REMOTE_ERROR, SeqCst);
        }
        self.spin_while(|| true);
    }

    pub fn spin_while(&self, condition: impl Fn() -> bool) {
        wait_for("a kernel spins and nobody aborts it", || {
            (self.is_gone.load(SeqCst) || !condition()).then_some(())
        });
    }

    pub fn launch(&'static self, stream: &Stream, calls: Vec<Call>) {
        if !is_nccl_thread() && self.is_blocking {
            count("nccl kernels of other threads");
        }
        let graph = self.graphs.clone();
        stream.queue_or_capture(move |stream| {
            let _ = &graph;
            self.queue_kernel(stream, calls.clone());
        });
    }

    fn queue_kernel(&'static self, stream: &Stream, calls: Vec<Call>) {
        let _driver = lock_driver();
        let has_run = stream.count_kernel();
        KERNELS.fetch_add(1, SeqCst);
        count("nccl kernels");
        for call in &calls {
            count("nccl calls");
            add_to_digest(format!("order {}", self.device), call.signature);
        }
        let end = Arc::new(Mark::default());
        let before = LATEST_KERNEL.lock().unwrap().insert(self.device, (self.id, end.clone()));
        stream.push_for_group(move || {
            if let Some((_, before)) = before.filter(|(id, _)| *id != self.id) {
                before.wait("a kernel waits for that of another communicator");
            }
            self.run(&calls);
            count("nccl kernels ended");
            KERNELS.fetch_sub(1, SeqCst);
            has_run();
            end.reach();
        });
    }

    fn run(&self, calls: &[Call]) {
        count("nccl kernels started");
        self.spin_while(|| get("spin") != 0);
        if get("fault") != 0 {
            self.state.store(INTERNAL_ERROR, SeqCst);
        } else {
            self.send_calls(KERNEL, calls);
            if self.receive_results(KERNEL, calls, "a kernel waits for those of its peers") {
                return;
            }
            if get("dead peer") != 2 {
                self.wait_for_lost_peer();
            }
        }
        calls.iter().for_each(|call| self.output(call).fill(POISON));
    }
}
