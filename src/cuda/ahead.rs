//! Launches a repeated call from its caller's thread, *ahead* of its decision.
//!
//! That happens only where the caller would otherwise block until the decision. The call is negotiated
//! all the same, in the background, and the NCCL thread then *adopts* the batch in place of launching it.
//! `docs/architecture.md` shows from these conditions that the batch has its place in the global order:
//!
//! 1. The call matches by order, and its [history](super::history) says that it repeats.
//! 2. The member has nothing else that has yet to be launched. Each such thing holds a [`Ticket`].
//! 3. The member's latest batch had the same NCCL communicator, which is called its *lane*.
//! 4. Every local rank is in the lane and has made the call, and is waiting for it or belongs to this thread.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use parking_lot::Mutex;
use proto::{Batch, Key, LaunchMode, NcclCommId, Rank};
use smallvec::SmallVec;

use super::device::ContextGuard;
use super::device::nccl_wrapper::{LocalComm, Nccl};
use super::history::{History, Repeat};
use super::launch::{Launched, Launches, Part};
use super::stream_sync::StreamSync;
use super::ticket::{Ticket, Tickets};
use crate::collective::outputs_of;
use crate::engine::{Completion, DeviceCall, DeviceLaunch, DeviceOperands, Reply};
use crate::error::{Error, Result, error};

/// A member has one. No method waits for a device or a peer while it holds the state's lock.
#[derive(Default)]
pub(super) struct Ahead {
    state: Mutex<State>,
    /// They are given out only under the state's lock.
    tickets: Tickets,
    adopted: AtomicU64,
}

#[derive(Default)]
struct State {
    ranks: BTreeMap<Rank, (History, Option<Latest>)>,
    lane: Option<Lane>,
    /// The batches that wait for their adoption, oldest first.
    launched: VecDeque<Unadopted>,
    /// How many batches callers have begun to launch, and whether the last is still being launched.
    begun: u64,
    is_launching: bool,
    has_stopped: bool,
}

#[derive(Clone)]
pub(super) struct Lane {
    pub nccl: Nccl,
    pub id: NcclCommId,
    pub comms: Arc<[LocalComm]>,
}

/// A rank's latest call, if it has a history. The references are weak, so that they keep no buffer alive.
struct Latest {
    repeat: Arc<Repeat>,
    /// `None` unless the request has said that the call may be launched ahead.
    batch: Option<Arc<Batch>>,
    launch: Weak<Completion<Arc<dyn DeviceOperands>>>,
    completion: Weak<Completion>,
    thread: ThreadId,
    is_awaited: bool,
}

/// One local rank's operation in a batch that is launched ahead.
struct Claimed {
    operation: Arc<StreamSync>,
    launch: DeviceLaunch,
    _buffers: Option<Arc<Completion>>,
}

struct Unadopted {
    batch: Arc<Batch>,
    operations: SmallVec<[Claimed; 1]>,
    outcome: Result<Launched>,
}

impl Ahead {
    pub fn ticket(&self) -> Ticket {
        self.new_ticket(&self.state.lock())
    }

    /// Keeps callers from launching while the ticket lives. `None` if a batch waits for its adoption.
    pub fn ticket_if_all_adopted(&self) -> Option<Ticket> {
        let state = self.state.lock();
        (state.begun == self.adopted()).then(|| self.new_ticket(&state))
    }

    fn new_ticket(&self, _: &State) -> Ticket {
        self.tickets.give_out()
    }

    /// How many batches callers have begun to launch.
    pub fn begun(&self) -> u64 {
        self.state.lock().begun
    }

    pub fn adopted(&self) -> u64 {
        self.adopted.load(SeqCst)
    }

    pub fn is_launching(&self) -> bool {
        self.state.lock().is_launching
    }

    /// Lets no more launches begin. Returns whether a batch waits for its adoption.
    pub fn stop(&self) -> bool {
        let mut state = self.state.lock();
        state.has_stopped = true;
        state.begun > self.adopted()
    }

    /// With `None`, callers launch nothing until the NCCL thread has launched another batch.
    pub fn set_lane(&self, lane: Option<Lane>) {
        let _earlier = std::mem::replace(&mut self.state.lock().lane, lane);
    }

    /// Gives an operation its ticket. Unless it `may_go_ahead`, the member learns nothing from it.
    pub fn admit(&self, call: &DeviceCall<'_>, may_go_ahead: bool) -> LaunchMode {
        let launch = call.operation.launch.as_ref().expect("its tensors are on a device");
        let operation = StreamSync::of(launch);
        let state = &mut *self.state.lock();
        *operation.ticket.lock() = Some(self.new_ticket(state));
        let (history, latest) = state.ranks.entry(call.rank).or_default();
        if let Some(earlier) = latest.take().filter(|it| !it.is_awaited) {
            earlier.repeat.forget();
        }
        let Some(repeat) = history
            .add(call, operation.has_all_outputs())
            .filter(|_| may_go_ahead && !operation.is_captured)
        else {
            return if operation.is_captured {
                LaunchMode::Captured
            } else {
                LaunchMode::Negotiated
            };
        };
        let batch = operation.repeat.get_or_init(|| repeat.clone()).batch();
        let mode = if batch.is_some() { LaunchMode::Ahead } else { LaunchMode::Negotiated };
        let completion = call.operation.completion.as_ref().expect("a call has a completion");
        *latest = Some(Latest {
            repeat,
            batch,
            launch: Arc::downgrade(launch),
            completion: Arc::downgrade(completion),
            thread: thread::current().id(),
            is_awaited: false,
        });
        mode
    }

    /// Does what `DeviceBackend::launch_ahead` describes. If the launch fails, so does its adoption.
    pub fn launch(
        &self,
        launches: &Arc<Launches>,
        rank: Rank,
        launch: &DeviceLaunch,
        announce: &dyn Fn(&Key),
    ) {
        let mut operations = SmallVec::new();
        let mut state = self.state.lock();
        let Some(batch) = state.note_wait(rank, launch).filter(|_| launches.has_room()) else {
            return;
        };
        let Some(lock) = launches.lock.try_lock() else { return };
        let Some(lane) = state.claim(&batch, self.tickets.count(), &mut operations) else {
            // These may be the last references, and no destructor of the program's may run under the locks.
            return drop((state, lock));
        };
        announce(&batch.items[0].descriptor.key);
        drop(state);

        let _context = ContextGuard::new();
        let parts =
            lane.comms.iter().zip(&operations).map(|(comm, Claimed { operation, .. })| Part {
                comm,
                operations: std::slice::from_ref(operation),
                addresses: operation.addresses(),
                outputs: vec![outputs_of(&batch, &batch.items[0], comm.rank).collect()],
            });
        let outcome =
            launches.launch(&lock, lane.nccl, &batch, parts.collect(), || lane.wait_for_nccl());
        drop(lane);
        if outcome.is_ok() {
            operations.iter().for_each(|it| it.launch.complete(Ok(Reply::DONE)));
        }
        let mut state = self.state.lock();
        state.launched.push_back(Unadopted { batch, operations, outcome });
        state.is_launching = false;
    }

    /// Whether a caller has launched the batch whose first local operation this is.
    pub fn has_launched(&self, operation: &Arc<StreamSync>) -> bool {
        let state = self.state.lock();
        state.launched.front().is_some_and(|it| Arc::ptr_eq(&it.operations[0].operation, operation))
    }

    /// Takes over the oldest batch that a caller has launched, for which this is the decision.
    pub fn adopt(&self, decided: &Batch) -> Result<Launched> {
        let mut state = self.state.lock();
        let oldest = state.launched.front().expect("a caller has launched it");
        // After an error the batch stays, and keeps its buffers alive.
        oldest.outcome.as_ref().map_err(Clone::clone)?;
        if !is_same_launch(&oldest.batch, decided, state.ranks.keys().copied()) {
            return Err(unlike_earlier_uses());
        }
        let oldest = state.launched.pop_front().expect("it has just been seen");
        self.adopted.fetch_add(1, SeqCst);
        drop(state);
        oldest.outcome
    }

    /// Keeps operations that have failed from being launched. Returns false if a caller has done that already.
    pub fn withdraw(&self, operations: &[Arc<StreamSync>]) -> bool {
        let _state = self.state.lock();
        let mut is_in_time = true;
        for operation in operations {
            operation.repeat.get().inspect(|repeat| repeat.forget());
            is_in_time &= operation.ticket.lock().take().is_some();
        }
        is_in_time
    }

    /// Gives up the buffers of the batches that were never adopted. The devices must be idle.
    pub fn clear(&self) {
        let _unadopted = std::mem::take(&mut self.state.lock().launched);
        self.set_lane(None);
    }
}

/// The error for a decision that differs from what a caller has launched.
pub(super) fn unlike_earlier_uses() -> Error {
    error!(
        Mismatch,
        "a call was launched as in its earlier uses, but another rank has joined, or has changed its GPU or its \
         number of rows. {REMEDY}"
    )
}

pub(super) const REMEDY: &str =
    "To have a call on GPUs checked before its launch, give it a name, or set RINGFUSE_PLANS=off";

impl State {
    /// Returns the batch to launch, if this is the rank's latest call and it may go ahead.
    fn note_wait(&mut self, rank: Rank, launch: &DeviceLaunch) -> Option<Arc<Batch>> {
        let latest = self.ranks.get_mut(&rank)?.1.as_mut();
        let latest = latest.filter(|it| std::ptr::eq(it.launch.as_ptr(), Arc::as_ptr(launch)))?;
        if !std::mem::replace(&mut latest.is_awaited, true) {
            latest.repeat.count_run();
        }
        latest.batch.clone().filter(|_| !launch.is_done())
    }

    /// Checks the conditions, and collects the operations of the lane's local ranks. On success it has taken
    /// their tickets.
    fn claim(
        &mut self,
        batch: &Batch,
        tickets: usize,
        operations: &mut SmallVec<[Claimed; 1]>,
    ) -> Option<Lane> {
        let comm = batch.nccl_comm.as_ref()?.id;
        let lane = self.lane.as_ref().filter(|it| it.id == comm && it.comms.len() == tickets)?;
        let thread = thread::current().id();
        for local in lane.comms.iter() {
            let latest = self.ranks.get(&local.rank)?.1.as_ref()?;
            let own = latest.batch.as_deref()?;
            let is_same = std::ptr::eq(own, batch) || is_same_batch(own, batch);
            let launch = latest.launch.upgrade()?;
            let operation = StreamSync::of(&launch);
            let has_ticket = operation.ticket.lock().is_some();
            operations.push(Claimed { operation, launch, _buffers: latest.completion.upgrade() });
            if self.has_stopped
                || !(is_same && has_ticket && (latest.is_awaited || latest.thread == thread))
            {
                return None;
            }
        }
        operations.iter().for_each(|it| drop(it.operation.ticket.lock().take()));
        self.begun += 1;
        self.is_launching = true;
        Some(lane.clone())
    }
}

impl Lane {
    /// This waits only if a file of settings has made NCCL's communicators non-blocking.
    fn wait_for_nccl(&self) -> Result<()> {
        for comm in self.comms.iter() {
            while !comm.is_ready()? {
                thread::yield_now();
            }
        }
        Ok(())
    }
}

fn is_same_batch(a: &Batch, b: &Batch) -> bool {
    let (first, second) = (&a.items[0], &b.items[0]);
    a.nccl_comm == b.nccl_comm && first.descriptor == second.descriptor && first.rows == second.rows
}

/// Whether the `local` ranks would have queued the same kernels for the `decided` batch.
fn is_same_launch(launched: &Batch, decided: &Batch, local: impl Iterator<Item = Rank>) -> bool {
    let (ours, theirs, set) = (&launched.items[0], &decided.items[0], &decided.set);
    let gets_same_rows = |rank| {
        (0..ours.signature().1.len()).all(|tensor| {
            let [ours, theirs] =
                [ours, theirs].map(|it| it.rows_to(set.position(rank), set.len(), tensor));
            ours.eq(theirs)
        })
    };
    decided.launch == LaunchMode::Ahead
        && decided.nccl_comm == launched.nccl_comm
        && local.filter(|&rank| set.contains(rank)).all(gets_same_rows)
}
