//! Learns which calls of one rank repeat.
//!
//! A call *repeats* if it has lately come after the same call as now, and if the program has then waited for
//! its launch before making another call. So there is nothing to fuse it with, and the other ranks are very
//! likely to make it too.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::Mutex;
use proto::{Batch, Descriptor, Divisor, Item, Kind, Name, RankArgs, Signature};

use crate::engine::DeviceCall;

/// How often in a row a call must have come in that way.
const RUNS_TO_LEARN: u32 = 2;
/// A history that has more calls than this begins anew.
const MOST_CALLS: usize = 4096;

/// The earlier uses of one call, after one other call and with the same arguments.
pub(crate) struct Repeat {
    /// Keeps the address in use by which the history finds the call.
    _descriptor: Arc<Descriptor>,
    args: RankArgs,
    runs: AtomicU32,
    /// The batch that the call gets if all ranks make it as they did before.
    batch: Mutex<Option<Arc<Batch>>>,
}

impl Repeat {
    /// The batch to launch ahead, if the call repeats.
    pub fn batch(&self) -> Option<Arc<Batch>> {
        self.batch.lock().clone().filter(|_| self.runs.load(Relaxed) >= RUNS_TO_LEARN)
    }

    pub fn count_run(&self) {
        self.runs.store(RUNS_TO_LEARN.min(self.runs.load(Relaxed) + 1), Relaxed);
    }

    /// Says that a use of the call has been irregular.
    pub fn forget(&self) {
        self.runs.store(0, Relaxed);
    }

    /// Takes the decision on a use of the call.
    pub fn learn(&self, batch: &Batch, item: &Item) {
        let mut known = self.batch.lock();
        if batch.contributors != batch.set {
            *known = None;
        } else if known.as_ref().is_none_or(|it| it.nccl_comm != batch.nccl_comm) {
            if known.is_some() {
                self.forget();
            }
            *known = Some(batch.ahead(item).into());
        }
    }
}

#[derive(Default)]
pub(super) struct History {
    /// By the addresses of the call before and of the call itself. A communicator reuses its descriptors.
    calls: HashMap<[usize; 2], Arc<Repeat>>,
    latest: usize,
}

impl History {
    /// Takes the rank's next call. `None` if that is not of a kind that can be launched ahead.
    pub fn add(&mut self, call: &DeviceCall<'_>, has_all_outputs: bool) -> Option<Arc<Repeat>> {
        let address = Arc::as_ptr(call.descriptor).addr();
        let pair = [std::mem::replace(&mut self.latest, address), address];
        if !is_predictable(call, has_all_outputs) {
            return None;
        }
        if let Some(known) = self.calls.get(&pair).filter(|it| it.args == *call.args) {
            return Some(known.clone());
        }
        if self.calls.len() >= MOST_CALLS {
            self.calls.clear();
        }
        let new = Arc::new(Repeat {
            _descriptor: call.descriptor.clone(),
            args: call.args.clone(),
            runs: 0.into(),
            batch: Mutex::new(None),
        });
        self.calls.insert(pair, new.clone());
        Some(new)
    }
}

/// Whether the call matches by order, and this rank's kernels follow from its own arguments.
fn is_predictable(call: &DeviceCall<'_>, has_all_outputs: bool) -> bool {
    let Signature::Tensors { kind, .. } = &call.descriptor.signature else { return false };
    let has_memory = kind.keeps_shape() || has_all_outputs;
    let is_fit = match kind {
        // Under these options, the arithmetic depends on which ranks have joined.
        Kind::Allreduce(options) | Kind::Reducescatter(options) | Kind::Reduce { options, .. } => {
            options.divisor == Divisor::Size && !options.op.is_bitwise()
        }
        Kind::Broadcast { .. } => true,
        Kind::Allgather | Kind::Alltoall => call.knows_rows,
        _ => false,
    };
    call.descriptor.key.name == Name::Unnamed && has_memory && is_fit
}
