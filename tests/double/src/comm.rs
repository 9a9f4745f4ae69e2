//! One rank's communicator, and the kernels that it launches.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use crate::controls::{count, deadlock, get, note, patience, wait_for};
use crate::hub::{self, Caller, Id, Signature};
use crate::memory::{self, POISON};
use crate::stream::{KERNELS, Mark, Stream, current_device, lock_driver};

pub const SUCCESS: u32 = 0;
pub const SYSTEM_ERROR: u32 = 2;
pub const INTERNAL_ERROR: u32 = 3;
pub const REMOTE_ERROR: u32 = 6;
pub const IN_PROGRESS: u32 = 7;

pub const HOST: usize = 0;
const KERNEL: usize = 1;

/// The last kernel of each device. Only one communicator's can be resident there.
static RESIDENT: Mutex<BTreeMap<usize, (Id, Arc<Mark>)>> = Mutex::new(BTreeMap::new());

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
    /// Aborted or destroyed.
    pub is_gone: AtomicBool,
    /// The kinds of call that have been used, with their peers.
    pub connected: Mutex<HashSet<(u32, u32)>>,
    links: [UnixStream; 2],
}

impl Comm {
    pub fn new(id: Id, rank: usize, size: usize, is_blocking: bool) -> io::Result<Self> {
        let connect = |channel| hub::connect(&id, Caller { rank, size, channel });
        let (state, is_in_group, is_finalized, is_gone, connected) = Default::default();
        let (device, links) = (current_device(), [connect(HOST)?, connect(KERNEL)?]);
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
            connected,
            links,
        })
    }

    pub fn close(&self) {
        self.is_gone.store(true, SeqCst);
        self.links.iter().for_each(|link| drop(link.shutdown(Shutdown::Both)));
    }

    pub fn ask(&self, channel: usize, calls: &[Call]) {
        for (index, call) in calls.iter().enumerate() {
            let data = memory::access(call.send.start, call.send.len(), self.device);
            // If the hub has gone, reading tells.
            let _ = hub::write(&self.links[channel], call.signature, index, data);
        }
    }

    /// Returns whether all answers came, which they do unless a rank has gone.
    pub fn hear(&self, channel: usize, calls: &[Call], who: &str) -> bool {
        let link = &self.links[channel];
        link.set_read_timeout(Some(patience())).unwrap();
        calls.iter().all(|_| match hub::read(link) {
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

    /// What happens to a wait for a peer that has gone. Returns once the wait is over.
    pub fn miss_peer(&self) {
        if get("dead peer") == 1 {
            self.state.store(REMOTE_ERROR, SeqCst);
        }
        self.spin_while(|| true);
    }

    fn spin_while(&self, goes_on: impl Fn() -> bool) {
        wait_for("a kernel spins and nobody aborts it", || {
            (self.is_gone.load(SeqCst) || !goes_on()).then_some(())
        });
    }

    pub fn launch(&'static self, stream: &Stream, calls: Vec<Call>) {
        let _driver = lock_driver();
        KERNELS.fetch_add(1, SeqCst);
        count("nccl kernels");
        for call in &calls {
            count("nccl calls");
            note(format!("order {}", self.device), call.signature);
        }
        let end = Arc::new(Mark::default());
        let before = RESIDENT.lock().unwrap().insert(self.device, (self.id, end.clone()));
        stream.push_for_group(move || {
            if let Some((_, before)) = before.filter(|(id, _)| *id != self.id) {
                before.wait("a kernel waits for that of another communicator");
            }
            self.run(&calls);
            count("nccl kernels ended");
            KERNELS.fetch_sub(1, SeqCst);
            end.reach();
        });
    }

    fn run(&self, calls: &[Call]) {
        count("nccl kernels started");
        self.spin_while(|| get("spin") != 0);
        if get("fault") != 0 {
            self.state.store(INTERNAL_ERROR, SeqCst);
        } else {
            self.ask(KERNEL, calls);
            if self.hear(KERNEL, calls, "a kernel waits for those of its peers") {
                return;
            }
            if get("dead peer") != 2 {
                self.miss_peer();
            }
        }
        calls.iter().for_each(|call| self.output(call).fill(POISON));
    }
}
