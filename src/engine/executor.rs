//! One rank's operations, from their request to their result. Decisions on the host are carried out
//! one at a time, in the order in which they came.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::pin::Pin;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::inbox::Inbox;
use super::{Operation, Reply};
use crate::backend::{Host, Operands};
use crate::error::{Error, Result};
use crate::protocol::{Batch, Key, Rank, Verdict};
use crate::transport::Progress;

type Finished = (Box<Host>, SmallVec<[Operands; 1]>, Result<()>);

enum Step {
    Run(Batch),
    /// It waits for this many of the member's tasks on devices, so that a barrier or a join also
    /// vouches for the operations that nobody has waited for on the host.
    Settle(Verdict, u64),
}

pub(super) struct Executor {
    pub rank: Rank,
    /// Operations whose turn has not come, the oldest of each key first.
    open: HashMap<Key, (Operation, VecDeque<Operation>)>,
    steps: VecDeque<Step>,
    /// The operations of the running batch, and then those of the steps.
    decided: VecDeque<Operation>,
    /// `None` while the running batch has it, and for good after a batch has failed.
    host: Option<Box<Host>>,
    /// It holds buffers of `decided`, so it must be dropped before those are finished.
    batch: Option<Pin<Box<dyn Future<Output = Finished> + Send>>>,
    progress: Progress,
}

impl Executor {
    pub fn new(rank: Rank, host: Host) -> Self {
        let (open, steps, decided) = Default::default();
        let (host, progress) = (Some(Box::new(host)), Progress::new());
        Self { rank, open, steps, decided, host, batch: None, progress }
    }

    pub fn open(&mut self, key: Key, operation: Operation) {
        match self.open.entry(key) {
            Entry::Occupied(mut entry) => entry.get_mut().1.push_back(operation),
            Entry::Vacant(entry) => drop(entry.insert((operation, VecDeque::new()))),
        }
    }

    /// The operation that a decision on this key answers.
    pub fn take(&mut self, key: &Key) -> Operation {
        let (key, (first, mut later)) =
            self.open.remove_entry(key).expect("a decision answers a request");
        if let Some(next) = later.pop_front() {
            self.open.insert(key, (next, later));
        }
        first
    }

    pub fn run(&mut self, batch: Batch) {
        for item in &batch.items {
            let operation = self.take(&item.descriptor.key);
            self.decided.push_back(operation);
        }
        self.steps.push_back(Step::Run(batch));
    }

    pub fn settle(&mut self, key: &Key, verdict: Verdict, device_tasks: u64) {
        let operation = self.take(key);
        self.decided.push_back(operation);
        self.steps.push_back(Step::Settle(verdict, device_tasks));
    }

    /// How many decisions have not been carried out.
    pub fn backlog(&self) -> usize {
        self.steps.len() + usize::from(self.host.is_none())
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
        result?;
        self.host = Some(host);
        for Operands { buffers, outputs } in operands {
            drop(buffers);
            self.finish_next(inbox, Ok(Reply::Outputs(outputs)));
        }
        Ok(true)
    }

    /// Ends every operation with `cause`. Peers never touch a caller's memory, so with the batch
    /// gone nothing does.
    pub fn fail(&mut self, inbox: &Inbox, cause: &Error) {
        self.batch = None;
        let open =
            self.open.drain().flat_map(|(_, (first, later))| std::iter::once(first).chain(later));
        for operation in self.decided.drain(..).chain(open) {
            inbox.finish(operation, Err(cause.clone()));
        }
    }

    fn start_next(&mut self, inbox: &Inbox, ended_device_tasks: u64) -> bool {
        let may_start = |step: &mut Step| {
            self.host.is_some()
                && !matches!(*step, Step::Settle(_, tasks) if tasks > ended_device_tasks)
        };
        match self.steps.pop_front_if(may_start) {
            None => return false,
            Some(Step::Settle(verdict, _)) => {
                let result = match verdict {
                    Verdict::Released => Ok(Reply::Outputs(Vec::new())),
                    Verdict::Joined { last } => Ok(Reply::Joined { last }),
                    Verdict::SetMade(id) => Ok(Reply::SetMade(id)),
                    Verdict::Failed(error) => Err(error),
                };
                self.finish_next(inbox, result);
            }
            Some(Step::Run(batch)) => {
                let operations = self.decided.range_mut(..batch.items.len());
                let mut operands: SmallVec<_> =
                    operations.map(|operation| std::mem::take(&mut operation.operands)).collect();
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
        inbox.finish(self.decided.pop_front().expect("a step has its operations"), result);
    }
}
