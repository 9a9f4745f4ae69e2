//! This rank's operations, from their request to their result. Decisions are carried out one at a
//! time, in the order in which they came.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::pin::Pin;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::inbox::Inbox;
use super::{Operation, Reply};
use crate::backend::{Host, Operands};
use crate::error::{Error, Result};
use crate::protocol::{Decision, Key, Verdict};
use crate::transport::Progress;

type Finished = (Box<Host>, SmallVec<[Operands; 1]>, Result<()>);

pub(super) struct Executor {
    /// Operations whose turn has not come, the oldest of each key first.
    open: HashMap<Key, (Operation, VecDeque<Operation>)>,
    decisions: VecDeque<Decision>,
    /// `None` while the running batch has it, and for good after a batch has failed.
    host: Option<Box<Host>>,
    /// It holds the buffers of `running`, so it must be dropped before those are finished.
    batch: Option<Pin<Box<dyn Future<Output = Finished> + Send>>>,
    running: VecDeque<Operation>,
    progress: Progress,
}

impl Executor {
    pub fn new(host: Host) -> Self {
        let (open, decisions, running) = Default::default();
        Self {
            open,
            decisions,
            host: Some(Box::new(host)),
            batch: None,
            running,
            progress: Progress::new(),
        }
    }

    pub fn open(&mut self, key: Key, operation: Operation) {
        match self.open.entry(key) {
            Entry::Occupied(mut entry) => entry.get_mut().1.push_back(operation),
            Entry::Vacant(entry) => drop(entry.insert((operation, VecDeque::new()))),
        }
    }

    pub fn enqueue(&mut self, decision: Decision) {
        self.decisions.push_back(decision);
    }

    /// How many decisions have not been carried out.
    pub fn backlog(&self) -> usize {
        self.decisions.len() + usize::from(!self.running.is_empty())
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty() && self.backlog() == 0
    }

    /// Does a bounded amount of work, and returns whether there was any. After an error nothing
    /// more runs, and the operations wait for [`fail`](Self::fail).
    pub fn advance(&mut self, inbox: &Inbox) -> Result<bool> {
        let started = self.start_next(inbox);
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
            let operation = self.running.pop_front().expect("operands come from operations");
            inbox.finish(operation, Ok(Reply::Outputs(outputs)));
        }
        Ok(true)
    }

    /// Ends every operation with `cause`. Peers never touch a caller's memory, so with the batch
    /// gone nothing does.
    pub fn fail(&mut self, inbox: &Inbox, cause: &Error) {
        self.batch = None;
        let open =
            self.open.drain().flat_map(|(_, (first, later))| std::iter::once(first).chain(later));
        for operation in self.running.drain(..).chain(open) {
            inbox.finish(operation, Err(cause.clone()));
        }
    }

    fn start_next(&mut self, inbox: &Inbox) -> bool {
        if self.host.is_none() {
            return false;
        }
        match self.decisions.pop_front() {
            None => return false,
            Some(Decision::Settle { descriptor, verdict, .. }) => {
                let result = match verdict {
                    Verdict::Released => Ok(Reply::Outputs(Vec::new())),
                    Verdict::Joined { last } => Ok(Reply::Joined { last }),
                    Verdict::SetMade(id) => Ok(Reply::SetMade(id)),
                    Verdict::Failed(error) => Err(error),
                };
                inbox.finish(self.take(&descriptor.key), result);
            }
            Some(Decision::Run(batch)) => {
                let mut operands = SmallVec::with_capacity(batch.items.len());
                for item in &batch.items {
                    let mut operation = self.take(&item.descriptor.key);
                    operands.push(std::mem::take(&mut operation.operands));
                    self.running.push_back(operation);
                }
                let mut host = self.host.take().expect("checked above");
                self.batch = Some(Box::pin(async move {
                    let result = host.run(&batch, &mut operands).await;
                    (host, operands, result)
                }));
            }
        }
        true
    }

    fn take(&mut self, key: &Key) -> Operation {
        let (key, (first, mut later)) =
            self.open.remove_entry(key).expect("a decision answers a request");
        if let Some(next) = later.pop_front() {
            self.open.insert(key, (next, later));
        }
        first
    }
}
