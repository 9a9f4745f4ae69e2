//! Starting and stopping the membership thread, and taking each new generation from it.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};
use std::thread::{Builder, JoinHandle};

use crossbeam::channel::{Receiver, unbounded};
use parking_lot::Mutex;

use super::membership_thread::{self, Command, Shared};
use super::net::Discovery;
use crate::Communicator;
use crate::config::Settings;
use crate::engine::Engine;
use crate::error::{Error, Result, error};
use crate::sys::fork::ForkGuard;

/// Dropping the handle stops the thread, and this process then leaves the job.
pub(super) struct MembershipHandle {
    pub shared: Arc<Shared>,
    /// The number and the engine of each generation that has started.
    engines: Receiver<(u64, Arc<Engine>)>,
    thread: Mutex<Option<JoinHandle<Result<()>>>>,
    /// Why the thread has ended, once it has been joined.
    end_cause: OnceLock<Error>,
    fork_guard: ForkGuard,
}

impl MembershipHandle {
    pub fn start(discovery: Discovery, settings: Settings) -> Result<Self> {
        let failed =
            |why| error!(System, "cannot start the elastic job's membership thread: {why}");
        let (wake_sender, wake_receiver) = UnixStream::pair().map_err(failed)?;
        let shared = Arc::new(Shared::new(wake_sender));
        let (sender, engines) = unbounded();
        let theirs = shared.clone();
        let run =
            move || membership_thread::run(discovery, settings, theirs, wake_receiver, sender);
        let thread = Builder::new().name("ringfuse-paxos".to_owned()).spawn(run).map_err(failed)?;
        let thread = Mutex::new(Some(thread));
        let end_cause = OnceLock::new();
        Ok(Self { shared, engines, thread, end_cause, fork_guard: ForkGuard::here() })
    }

    /// Blocks until a generation has started that this method has not returned yet. Returns the
    /// number and the communicator of the newest one.
    pub fn next_generation(&self) -> Result<(u64, Communicator)> {
        let first = self.engines.recv().map_err(|_| self.stop())?;
        let (number, engine) = self.engines.try_iter().last().unwrap_or(first);
        Ok((number, Communicator::of_job(engine.clone(), engine.ranks.start)))
    }

    /// Stops the thread if it is still running, and returns why it has ended.
    pub fn stop(&self) -> Error {
        self.shared.send(Command::Stop);
        let cause = self.end_cause.get_or_init(|| {
            let cause = self.thread.lock().take().and_then(|thread| thread.join().ok()?.err());
            cause.unwrap_or_else(|| error!(System, "the elastic job's membership thread panicked"))
        });
        self.engines.try_iter().for_each(|(_, engine)| engine.abort("has left the job"));
        cause.clone()
    }
}

impl Drop for MembershipHandle {
    fn drop(&mut self) {
        if self.fork_guard.is_in_child() {
            // The thread does not exist in a forked child, where its handle may refer to another.
            std::mem::forget(self.thread.get_mut().take());
        } else {
            self.stop();
        }
    }
}
