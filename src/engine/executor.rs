//! One rank's operations, from their request to their result. Decisions on the host are carried out
//! one at a time, in the order in which they came.

use std::collections::VecDeque;
use std::collections::hash_map;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::inbox::Inbox;
use super::ledger::{Entry, Ledger};
use super::{Operation, Reply};
use crate::backend::{Host, Operands};
use crate::error::{Error, Result};
use crate::protocol::{Batch, Descriptor, Key, Rank, Verdict};
use crate::transport::Progress;

type Finished = (Box<Host>, SmallVec<[Operands; 1]>, Result<()>);

/// An operation, and when it was submitted.
pub(super) type Open = (Operation, Instant);

enum Step {
    Run(Box<Batch>, Entry),
    /// It waits for this many of the member's tasks on devices, so that a barrier or a join also
    /// vouches for the operations that nobody has waited for on the host.
    Settle(Verdict, u64, Entry),
}

pub(super) struct Executor {
    pub rank: Rank,
    pub ledger: Ledger,
    /// Operations whose turn has not come, the oldest of each key first.
    open: HashMap<Key, (Open, VecDeque<Open>)>,
    steps: VecDeque<Step>,
    /// The operations of the running batch, and then those of the steps.
    decided: VecDeque<Open>,
    /// `None` while the running batch has it, and for good after a batch has failed.
    host: Option<Box<Host>>,
    /// It holds buffers of `decided`, so it must be dropped before those are finished.
    batch: Option<Pin<Box<dyn Future<Output = Finished> + Send>>>,
    entry: Option<Entry>,
    /// The host of a failed batch. Closing its links now would give the peers a second cause.
    wreck: Option<Box<Host>>,
    progress: Progress,
}

impl Executor {
    pub fn new(rank: Rank, host: Host, ledger: Ledger) -> Self {
        let (open, steps, decided) = Default::default();
        let (host, progress) = (Some(Box::new(host)), Progress::new());
        Self {
            rank,
            ledger,
            open,
            steps,
            decided,
            host,
            batch: None,
            entry: None,
            wreck: None,
            progress,
        }
    }

    pub fn open(&mut self, key: Key, operation: Open) {
        match self.open.entry(key) {
            hash_map::Entry::Occupied(mut entry) => entry.get_mut().1.push_back(operation),
            hash_map::Entry::Vacant(entry) => drop(entry.insert((operation, VecDeque::new()))),
        }
    }

    /// The operation that a decision on this key answers.
    fn take(&mut self, key: &Key) -> Open {
        let (key, (first, mut later)) =
            self.open.remove_entry(key).expect("a decision answers a request");
        if let Some(next) = later.pop_front() {
            self.open.insert(key, (next, later));
        }
        first
    }

    pub fn run(&mut self, batch: Box<Batch>, now: Instant) {
        let entry = self.accept(&batch, now);
        self.steps.push_back(Step::Run(batch, entry));
    }

    /// Gives up the operations of a batch that runs on devices.
    #[cfg(feature = "cuda")]
    pub fn hand_over(
        &mut self,
        batch: &Batch,
        now: Instant,
    ) -> (Entry, impl Iterator<Item = Operation>) {
        let (first, entry) = (self.decided.len(), self.accept(batch, now));
        (entry, self.decided.drain(first..).map(|(operation, _)| operation))
    }

    fn accept(&mut self, batch: &Batch, now: Instant) -> Entry {
        let first = self.decided.len();
        for item in &batch.items {
            let operation = self.take(&item.descriptor.key);
            self.decided.push_back(operation);
        }
        let operations = batch.items.iter().zip(self.decided.range(first..));
        let operations = operations.map(|(item, (_, at))| (&item.descriptor, *at, item.last));
        self.ledger.open(Some(batch.bytes), operations, now)
    }

    pub fn settle(
        &mut self,
        descriptor: &Arc<Descriptor>,
        verdict: Verdict,
        last: Rank,
        device_tasks: u64,
        now: Instant,
    ) {
        let operation = self.take(&descriptor.key);
        let entry = self.ledger.open(None, std::iter::once((descriptor, operation.1, last)), now);
        self.decided.push_back(operation);
        self.steps.push_back(Step::Settle(verdict, device_tasks, entry));
    }

    /// How many decisions have not been carried out.
    pub fn backlog(&self) -> usize {
        self.steps.len() + usize::from(self.host.is_none())
    }

    /// Whether a caller waits for an operation that was submitted before `moment` and has had no
    /// decision, while nothing moves.
    pub fn is_blocked_since(&self, moment: Instant) -> bool {
        let mut open =
            self.open.values().flat_map(|(first, later)| std::iter::once(first).chain(later));
        self.decided.is_empty()
            && open.any(|(operation, at)| *at <= moment && operation.is_awaited())
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.decided.is_empty()
    }

    /// Does a bounded amount of work, and returns whether there was any. After an error nothing
    /// more runs, and the operations wait for [`fail`](Self::fail).
    pub fn advance(&mut self, inbox: &Inbox, ended_device_tasks: u64) -> Result<bool> {
        let started = self.start_next(inbox, ended_device_tasks);
        let Some(batch) = &mut self.batch else { return Ok(started) };
        let (host, operands, result) = match self.progress.poll(batch.as_mut()) {
            Ok(finished) => finished,
            Err(moved) => return Ok(started || moved),
        };
        self.batch = None;
        if let Err(cause) = result {
            self.wreck = Some(host);
            return Err(cause);
        }
        self.host = Some(host);
        self.ledger.close(self.entry.take().expect("a batch has an entry"));
        for Operands { buffers, outputs } in operands {
            drop(buffers);
            self.finish_next(inbox, Ok(Reply::Outputs(outputs)));
        }
        Ok(true)
    }

    /// Ends every operation with `cause`. Afterwards nothing touches a caller's memory.
    #[allow(unsafe_code)]
    pub fn fail(&mut self, inbox: &Inbox, cause: &Error) {
        self.batch = None;
        let open =
            self.open.drain().flat_map(|(_, (first, later))| std::iter::once(first).chain(later));
        for (operation, _) in self.decided.drain(..).chain(open) {
            // SAFETY: the batch is gone.
            unsafe { operation.withdraw() };
            inbox.finish(operation, Err(cause.clone()));
        }
    }

    fn start_next(&mut self, inbox: &Inbox, ended_device_tasks: u64) -> bool {
        let may_start = |step: &mut Step| {
            self.host.is_some()
                && !matches!(*step, Step::Settle(_, tasks, _) if tasks > ended_device_tasks)
        };
        match self.steps.pop_front_if(may_start) {
            None => return false,
            Some(Step::Settle(verdict, _, entry)) => {
                self.ledger.close(entry);
                let result = match verdict {
                    Verdict::Released => Ok(Reply::Outputs(Vec::new())),
                    Verdict::Joined { last } => Ok(Reply::Joined { last }),
                    Verdict::SetMade(id) => Ok(Reply::SetMade(id)),
                    Verdict::Failed(error) => Err(error),
                };
                self.finish_next(inbox, result);
            }
            Some(Step::Run(batch, entry)) => {
                self.entry = Some(entry);
                let operations = self.decided.range_mut(..batch.items.len());
                let mut operands: SmallVec<_> = operations
                    .map(|(operation, _)| std::mem::take(&mut operation.operands))
                    .collect();
                let mut host = self.host.take().expect("checked above");
                self.batch = Some(Box::pin(async move {
                    let result = host.run(&batch, &mut operands).await;
                    (host, operands, result)
                }));
            }
        }
        true
    }

    fn finish_next(&mut self, inbox: &Inbox, result: Result<Reply>) {
        inbox.finish(self.decided.pop_front().expect("a step has its operations").0, result);
    }
}
