//! One rank's account of where its time went: its statistics, and its part of the timeline.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::protocol::{Descriptor, Name, Negotiation, Rank, Trace};
use crate::stats::Stats;

/// A decision that is being carried out.
pub(super) struct Entry {
    operations: usize,
    bytes: Option<usize>,
    /// It starts then, or when the entry before it ends.
    decided: Instant,
    trace: Option<Box<Trace>>,
}

pub(super) struct Ledger {
    rank: Rank,
    stats: Arc<Mutex<Stats>>,
    origin: Instant,
    open_entries: usize,
    /// When the last entry ended. Only the time since then has been spent on waiting alone.
    quiet_since: Instant,
    pub is_recording: bool,
    pub open_traces: usize,
    /// Finished, for the engine to pass on.
    pub traces: Vec<Trace>,
}

impl Ledger {
    pub fn new(rank: Rank, stats: Arc<Mutex<Stats>>, origin: Instant) -> Self {
        let (open_entries, is_recording, open_traces, traces) = Default::default();
        let quiet_since = origin;
        Self { rank, stats, origin, open_entries, quiet_since, is_recording, open_traces, traces }
    }

    /// `operations` gives each one's descriptor, when it was submitted, and who came last.
    pub fn open<'a>(
        &mut self,
        bytes: Option<usize>,
        operations: impl ExactSizeIterator<Item = (&'a Arc<Descriptor>, Instant, Rank)> + Clone,
        now: Instant,
    ) -> Entry {
        if self.open_entries == 0
            && let Some((descriptor, submitted, last)) = operations.clone().next()
            && descriptor.key.name != Name::Join
        {
            self.stats.lock().add_wait(last, now - submitted.max(self.quiet_since));
        }
        self.open_entries += 1;
        self.open_traces += usize::from(self.is_recording);
        let trace = self.is_recording.then(|| {
            let operations = operations.clone().map(|(descriptor, submitted, last)| Negotiation {
                descriptor: descriptor.clone(),
                submitted: self.time(submitted),
                last,
            });
            let (operations, decided) = (operations.collect(), self.time(now));
            Box::new(Trace { rank: self.rank, bytes, decided, started: 0, ended: 0, operations })
        });
        Entry { operations: operations.len(), bytes, decided: now, trace }
    }

    /// Comes before the operations' results, so that whoever has one finds it counted.
    pub fn close(&mut self, Entry { operations, bytes, decided, trace }: Entry) {
        let now = Instant::now();
        self.open_entries -= 1;
        let started = decided.max(std::mem::replace(&mut self.quiet_since, now));
        if let Some(bytes) = bytes {
            self.stats.lock().add_batch(operations, bytes, now - started);
        }
        if let Some(trace) = trace {
            self.open_traces -= 1;
            self.traces.push(Trace {
                started: self.time(started),
                ended: self.time(now),
                ..*trace
            });
        }
    }

    fn time(&self, moment: Instant) -> u64 {
        (moment - self.origin).as_nanos() as u64
    }
}
