//! Counts what a member has yet to launch. A call goes [ahead](super::ahead) only if there is nothing else.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Default)]
pub(super) struct Tickets(Arc<AtomicUsize>);

/// Stands for something that will get a place in the global order of the member's devices, and has not been
/// launched yet: an operation, a join, or the end of an NCCL communicator.
pub(crate) struct Ticket(Arc<AtomicUsize>);

impl Tickets {
    pub fn give_out(&self) -> Ticket {
        self.0.fetch_add(1, SeqCst);
        Ticket(self.0.clone())
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
