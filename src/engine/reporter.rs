//! Answers the queries of stall reports and of `ringfuse status`. Taking the program's stacks may block,
//! so a thread of its own does that, and the answer waits for the thread.

use std::sync::Arc;
use std::time::Duration;

use proto::{Activity, Node, Purpose, Query, RankReport, Report, long_wait};

use super::command::Command;
use crate::telemetry::{StackSource, Stacks, WarningQueue};

pub(super) struct Reporter {
    source: Option<StackSource>,
    /// Gives a command to the engine, from another thread.
    send: Arc<dyn Fn(Command) + Send + Sync>,
    /// The queries that wait for the stacks. The thread runs while there are any.
    waiting: Vec<(Query, Vec<RankReport>)>,
    /// The stacks that were last printed for a stall. A repeated warning does not repeat them.
    printed: String,
}

impl Reporter {
    pub fn new(
        source: Option<StackSource>,
        send: impl Fn(Command) + Send + Sync + 'static,
    ) -> Self {
        Self { source, send: Arc::new(send), waiting: Vec::new(), printed: String::new() }
    }

    /// `ranks` has the reports of this member's ranks, without their stacks.
    pub fn answer(&mut self, query: Query, ranks: Vec<RankReport>, node: &mut Node, now: Duration) {
        let needs_stacks = ranks.iter().any(|it| match &query.purpose {
            Purpose::Status { wants_stacks: true } => true,
            // The line is wanted only for a rank that may be holding the others up.
            Purpose::Status { .. } => {
                it.activity == Activity::Computing && it.idle >= long_wait(it.step) * 9 / 10
            }
            Purpose::Stall { missing } => missing.contains(it.rank),
        });
        if needs_stacks && (!self.waiting.is_empty() || self.start_thread()) {
            self.waiting.push((query, ranks));
        } else {
            node.answer(query.id, Report { ranks, coordinator: None }, now);
        }
    }

    /// Takes the result of the thread.
    pub fn handle_stacks(
        &mut self,
        stacks: Option<Stacks>,
        node: &mut Node,
        warnings: &mut WarningQueue,
        now: Duration,
    ) {
        for (query, mut ranks) in self.waiting.drain(..) {
            if let Some(Stacks { line, text }) = &stacks {
                ranks.iter_mut().for_each(|report| report.line.clone_from(line));
                match query.purpose {
                    Purpose::Status { wants_stacks } => {
                        ranks[0].stacks = wants_stacks.then(|| text.clone())
                    }
                    Purpose::Stall { .. } if self.printed == *text => {}
                    Purpose::Stall { .. } => {
                        self.printed.clone_from(text);
                        let rank = ranks[0].rank;
                        warnings.push(format!("other ranks are waiting for rank {rank}. Its threads stand here:\n{text}"));
                    }
                }
            }
            node.answer(query.id, Report { ranks, coordinator: None }, now);
        }
    }

    /// Returns whether stacks will come.
    fn start_thread(&self) -> bool {
        let thread = std::thread::Builder::new().name("ringfuse-stacks".to_owned());
        let send = self.send.clone();
        self.source.is_some_and(|take| thread.spawn(move || send(Command::Stacks(take()))).is_ok())
    }
}
