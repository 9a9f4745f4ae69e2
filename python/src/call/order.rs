//! The calls of a communicator that keeps order, as the groups of MPI and NCCL do.
//!
//! Such a communicator knows all its calls that are not settled. So no error is lost, even if the program
//! drops a call's handle.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use ringfuse::erased::Kind;

use super::handle::{Handle, Place, Unsettled};
use super::numbering::Numbering;
use super::request::Operation;
use super::told::Told;
use super::turns::Turns;
use super::unawaited;
use crate::waiting::Deadline;

pub struct Order {
    pub told: Arc<Told>,
    /// Without this, the ranks have the numbers that they have in the process set.
    pub numbering: Option<Numbering>,
    pub turns: Arc<Turns>,
    collectives: Arc<Unsettled>,
    transfers: Arc<Unsettled>,
    /// For a group's order on the host, the collectives of its order on GPUs.
    on_gpus: Option<Arc<Unsettled>>,
    count: AtomicU64,
    /// For each queue that has had a deferred call, the number of the latest.
    deferred: Mutex<HashMap<QueueKey, u64>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum QueueKey {
    Collectives,
    Sends {
        to: usize,
        tag: u64,
    },
    /// A receive from any rank competes with all others of its tag.
    Receives {
        tag: u64,
    },
}

/// Calls that match by their order, and must therefore reach the engine in it.
pub struct Queue<'a> {
    order: &'a Order,
    key: QueueKey,
}

impl Queue<'_> {
    fn calls(&self) -> &Arc<Unsettled> {
        match self.key {
            QueueKey::Collectives => &self.order.collectives,
            _ => &self.order.transfers,
        }
    }

    /// Whether a new call would have no earlier one to wait for, and no later one would depend on it.
    pub fn is_settled(&self) -> bool {
        self.key == QueueKey::Collectives && self.calls().lock().is_empty()
    }

    /// The call that a new one must queue behind.
    pub fn latest_deferred(&self, py: Python<'_>) -> Option<Py<Handle>> {
        let number = *self.order.deferred.lock().get(&self.key)?;
        let call = self.calls().lock().get(&number)?.clone_ref(py);
        call.get().deferral().map(|_| call)
    }

    pub fn next_place(&self) -> Place {
        let turns = (self.key == QueueKey::Collectives).then(|| self.order.turns.clone());
        Place { calls: self.calls().clone(), number: self.order.count.fetch_add(1, Relaxed), turns }
    }

    pub fn add(&self, call: &Bound<'_, Handle>) {
        let Some(Place { calls, number, .. }) = &call.get().place else { return };
        calls.lock().insert(*number, call.clone().unbind());
        if call.get().deferral().is_some() {
            let mut deferred = self.order.deferred.lock();
            let transfers = self.order.transfers.lock();
            deferred.retain(|key, it| *key == QueueKey::Collectives || transfers.contains_key(it));
            deferred.insert(self.key, *number);
        }
    }
}

impl Order {
    /// `members` has the job's number of each rank.
    pub fn new(members: &[usize], told: Arc<Told>, on_gpus: Option<&Self>) -> Self {
        Self {
            told,
            numbering: Numbering::of(members),
            turns: Arc::default(),
            collectives: Arc::default(),
            transfers: Arc::default(),
            on_gpus: on_gpus.map(|order| order.collectives.clone()),
            count: AtomicU64::new(0),
            deferred: Mutex::default(),
        }
    }

    pub(super) fn queue_of(&self, operation: &Operation) -> Queue<'_> {
        let key = match operation.transfer() {
            Some(Kind::Send { to, tag }) => QueueKey::Sends { to, tag },
            Some(Kind::Receive { tag, .. }) => QueueKey::Receives { tag },
            _ => QueueKey::Collectives,
        };
        Queue { order: self, key }
    }

    pub(super) fn calls_on_gpus(&self, py: Python<'_>) -> Option<Vec<Py<Handle>>> {
        self.on_gpus.as_ref().map(|calls| list(py, calls))
    }

    /// Waits for the collectives' end and for the transfers' submission, and raises an error of which the
    /// program knows nothing.
    pub fn finish(&self, py: Python<'_>, timeout: Duration) -> PyResult<()> {
        for call in list(py, &self.collectives) {
            call.get().ends_by(py, Deadline::NEVER)?;
        }
        for call in list(py, &self.transfers) {
            call.get().limit_deferral(timeout);
            call.get().wait_for_submission(py)?;
        }
        let failed = self.failed_unnoticed(py)?;
        failed.iter().try_for_each(|call| call.get().raise_unreported_error(py))
    }

    /// Makes every call time out at once.
    pub fn abort(&self, py: Python<'_>) {
        for call in self.all(py) {
            call.get().time_out_after(py, Duration::ZERO);
            call.get().mark_reported();
        }
    }

    pub fn limit_deferrals(&self, py: Python<'_>, time: Duration) {
        for call in self.all(py) {
            call.get().limit_deferral(time);
        }
    }

    /// Makes the process's exit fail if a call has failed unnoticed, or does so before then. The exit
    /// status is not known yet, so this must not wait for other ranks.
    pub fn check_at_exit(&self, py: Python<'_>) -> PyResult<()> {
        for call in self.failed_unnoticed(py)? {
            if let Some(failure) = call.get().failure() {
                unawaited::add_error(failure.message(py));
            }
        }
        for call in list(py, &self.collectives).iter().map(Py::get) {
            if let Some(progress) = call.progress_to_end()
                && !(self.told.knows_of_lost_ranks() || call.is_reported())
            {
                unawaited::add_running(progress);
            }
        }
        Ok(())
    }

    /// A program that knows of one call's failure for a lost rank expects that of its other calls. And a
    /// receive that is still open when its peer leaves has done no harm.
    fn failed_unnoticed(&self, py: Python<'_>) -> PyResult<Vec<Py<Handle>>> {
        let mut failed = Vec::new();
        for (calls, is_expected) in
            [(&self.collectives, self.told.knows_of_lost_ranks()), (&self.transfers, true)]
        {
            for call in list(py, calls) {
                call.get().is_over(py)?;
                if let Some(failure) = call.get().failure()
                    && !(is_expected && failure.is_about_ranks())
                    && !call.get().is_reported()
                {
                    failed.push(call);
                }
            }
        }
        Ok(failed)
    }

    fn all(&self, py: Python<'_>) -> impl Iterator<Item = Py<Handle>> {
        list(py, &self.collectives).into_iter().chain(list(py, &self.transfers))
    }
}

fn list(py: Python<'_>, calls: &Unsettled) -> Vec<Py<Handle>> {
    calls.lock().values().map(|call| call.clone_ref(py)).collect()
}
