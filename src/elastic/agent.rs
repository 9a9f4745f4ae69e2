//! The thread that speaks for a process between generations, as the job sees it.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use std::thread::JoinHandle;

use crossbeam::channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use rustix::net::SendFlags;

use super::deputy::Deputy;
use crate::bootstrap::elastic::Whereabouts;
use crate::config::Settings;
use crate::engine::Engine;
use crate::error::{Error, Result, error};
use crate::linux::fork::Birthplace;

pub(super) enum Order {
    /// This generation needs a successor.
    End(u64),
    /// From the thread that has connected this generation's engine.
    Connected(u64, Result<Arc<Engine>>),
    WorkDone(bool),
    Stop,
}

/// Gives orders and wakes the thread for them.
#[derive(Clone)]
pub(super) struct Intercom {
    orders: Sender<Order>,
    bell: Arc<UnixStream>,
}

impl Intercom {
    pub fn order(&self, order: Order) {
        // A thread that has ended has left the reason among the news, and a full bell has rung.
        let _ = self.orders.send(order);
        let _ = rustix::net::send(&*self.bell, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}

/// The thread's ends of its channels.
pub(super) struct Channels {
    pub orders: Receiver<Order>,
    pub intercom: Intercom,
    pub engines: Sender<(u64, Arc<Engine>)>,
    pub flags: Arc<Flags>,
}

#[derive(Default)]
pub(super) struct Flags {
    pub has_newcomers: AtomicBool,
    pub is_founder: AtomicBool,
}

/// Dropping it stops the thread.
pub(super) struct Agent {
    pub intercom: Intercom,
    engines: Receiver<(u64, Arc<Engine>)>,
    pub flags: Arc<Flags>,
    thread: Mutex<Thread>,
    birthplace: Birthplace,
}

enum Thread {
    Running(JoinHandle<Error>),
    Ended(Error),
}

impl Agent {
    pub fn start(whereabouts: Whereabouts, settings: Settings) -> Result<Self> {
        let failed = |why| error!(System, "cannot start the thread of an elastic job: {why}");
        let ((orders, inbox), (outbox, engines)) = (unbounded(), unbounded());
        let (bell, ear) = UnixStream::pair().map_err(failed)?;
        let (intercom, flags) = (Intercom { orders, bell: bell.into() }, Arc::default());
        let channels = Channels {
            orders: inbox,
            intercom: intercom.clone(),
            engines: outbox,
            flags: Arc::clone(&flags),
        };
        let serve = move || {
            Deputy::new(whereabouts, settings, channels, ear).map_or_else(|why| why, Deputy::serve)
        };
        let thread = std::thread::Builder::new().name("ringfuse-agent".to_owned()).spawn(serve);
        let thread = Mutex::new(Thread::Running(thread.map_err(failed)?));
        Ok(Self { intercom, engines, flags, thread, birthplace: Birthplace::here() })
    }

    /// Blocks until there is a generation that has not been taken, and returns the newest.
    pub fn next_engine(&self) -> Result<(u64, Arc<Engine>)> {
        let first = self.engines.recv().map_err(|_| self.stop())?;
        Ok(self.engines.try_iter().last().unwrap_or(first))
    }

    /// Returns why the thread has ended.
    pub fn stop(&self) -> Error {
        self.intercom.order(Order::Stop);
        let mut thread = self.thread.lock();
        let panicked = error!(System, "the thread of an elastic job panicked");
        let cause = match std::mem::replace(&mut *thread, Thread::Ended(panicked.clone())) {
            Thread::Running(thread) => thread.join().unwrap_or(panicked),
            Thread::Ended(cause) => cause,
        };
        *thread = Thread::Ended(cause.clone());
        self.engines.try_iter().for_each(|(_, engine)| engine.abort("has left the job"));
        cause
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if self.birthplace.is_in_child() {
            // The thread does not exist here, and its handle may since have come to mean another.
            let ended = Thread::Ended(error!(Closed, "this process is a forked child"));
            std::mem::forget(std::mem::replace(self.thread.get_mut(), ended));
        } else {
            self.stop();
        }
    }
}
