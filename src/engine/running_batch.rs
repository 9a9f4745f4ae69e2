//! The future of the batch that an executor is running. Each batch reuses the memory of the one before.

use std::pin::Pin;

use proto::Batch;

use crate::collective::{HostBackend, Operands};
use crate::error::Result;

/// What a batch holds while it runs, and gives back with its result.
pub(super) struct Lent {
    pub host: Box<HostBackend>,
    pub operands: Vec<Operands>,
}

type Running<'a> = Pin<&'a mut (dyn Future<Output = (Lent, Result<()>)> + Send)>;

/// This is a trait only because the type of the future has no name.
pub(super) trait RunningBatch: Send {
    fn start(&mut self, batch: Batch, lent: Lent);
    /// `None` if no batch is running.
    fn future(&mut self) -> Option<Running<'_>>;
    fn is_running(&self) -> bool;
    /// Drops the future, and with it the callers' memory.
    fn clear(&mut self);
}

pub(super) fn none() -> Box<dyn RunningBatch> {
    Box::new(Place { run, future: Box::pin(None) })
}

async fn run(batch: Batch, mut lent: Lent) -> (Lent, Result<()>) {
    let result = lent.host.run(&batch, &mut lent.operands).await;
    (lent, result)
}

struct Place<F> {
    run: fn(Batch, Lent) -> F,
    future: Pin<Box<Option<F>>>,
}

impl<F: Future<Output = (Lent, Result<()>)> + Send> RunningBatch for Place<F> {
    fn start(&mut self, batch: Batch, lent: Lent) {
        self.future.set(Some((self.run)(batch, lent)));
    }

    fn future(&mut self) -> Option<Running<'_>> {
        Some(self.future.as_mut().as_pin_mut()?)
    }

    fn is_running(&self) -> bool {
        self.future.is_some()
    }

    fn clear(&mut self) {
        self.future.set(None);
    }
}
