//! One turn of the engine: take in what is new, let the protocol decide, send, and move data.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::clock::Clock;
use super::control::{ControlLink, Incoming};
use super::executor::Executor;
use super::inbox::{Command, Inbox};
use crate::backend::Host;
use crate::bootstrap::Wiring;
use crate::error::{Error, ErrorKind, Result, error};
use crate::linux::Poller;
use crate::protocol::{Event, Node, Policy, Rank, SetId};
use crate::transport::{Chime, Rest};
use crate::warning::warn;

/// With this many batches in hand, the coordinator lets the next ones fill up.
const BATCHES_AHEAD: usize = 2;
/// A data link usually breaks because some rank has failed, perhaps a third one. The control links
/// get this long to bring that first cause.
const GRACE: Duration = Duration::from_millis(300);
/// Callers that submit without pause must not keep a turn from getting further.
const COMMANDS_PER_TURN: usize = 4096;

/// The member has finished, or the job has failed. All operations have their results.
pub(super) struct Ended;

pub(super) struct Core {
    node: Node,
    /// In the order of the node's neighbours.
    control: Vec<ControlLink>,
    executor: Executor,
    poller: Arc<Poller>,
    chime: Arc<Chime>,
    clock: Clock,
    rank: Rank,
    /// If not, sockets bring only wake-ups and deaths, and a turn need not ask the kernel.
    spans_hosts: bool,
    has_left: bool,
    /// A data link's error, and when it becomes the job's.
    suspicion: Option<(Error, Duration)>,
}

impl Core {
    pub fn new(wiring: Wiring, policy: Policy) -> Self {
        let Wiring { layout, me, poller, chime, mut control, mesh, spans_hosts, .. } = wiring;
        let rank = layout.members()[me].ranks.start;
        let node = Node::new(layout.clone(), me, policy);
        control.sort_by_key(|(member, _)| *member);
        assert!(node.neighbours().eq(control.iter().map(|(member, _)| *member)));
        Self {
            node,
            control: control.into_iter().map(|(_, link)| ControlLink::new(link)).collect(),
            executor: Executor::new(Host::new(layout, rank, mesh)),
            poller,
            chime,
            clock: Clock::new(policy.tick()),
            rank,
            spans_hosts,
            has_left: false,
            suspicion: None,
        }
    }

    /// Does a bounded amount of work and returns whether there was any. If there was none, there
    /// is none until the doorbell rings, a socket has news or a tick is due.
    ///
    /// This never unwinds: a blocking caller must not return while its buffer is still in use.
    pub fn turn(&mut self, inbox: &Inbox) -> Result<bool, Ended> {
        catch_unwind(AssertUnwindSafe(|| self.try_turn(inbox))).unwrap_or_else(|_| {
            let cause = error!(System, "the engine of rank {} panicked", self.rank);
            let _ = catch_unwind(AssertUnwindSafe(|| {
                self.node.abort(cause.clone());
                self.transmit()
            }));
            Err(self.fail(inbox, &cause))
        })
    }

    /// Waits at most `timeout` for news on a socket.
    pub fn poll_sockets(&mut self, timeout: Duration) {
        if let Err(why) = self.poller.poll(timeout) {
            self.break_down(&why);
        }
        self.chime.drain();
    }

    /// Fails the job, at the next turn, over a system call that should always work.
    pub fn break_down(&mut self, why: &std::io::Error) {
        self.node.abort(error!(System, "rank {} cannot wait for its sockets: {why}", self.rank));
    }

    /// How lightly the engine must sleep.
    pub fn rest(&self) -> Rest {
        let idle = self.executor.is_idle()
            && !self.has_left
            && self.control.iter().all(ControlLink::is_flushed);
        if idle { Rest::Idle } else { Rest::Waiting }
    }

    pub fn is_moving_data(&self) -> bool {
        self.executor.backlog() > 0
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    pub fn until_tick(&self) -> Duration {
        self.clock.until_tick()
    }

    fn try_turn(&mut self, inbox: &Inbox) -> Result<bool, Ended> {
        let (now, tick) = self.clock.read();
        if self.spans_hosts || tick {
            self.poll_sockets(Duration::ZERO);
        }
        let mut moved = self.take_commands(inbox, now) | self.receive(now);
        if tick {
            self.node.handle_tick(now);
        }
        if let Some((cause, _)) = self.suspicion.take_if(|(_, due)| now >= *due) {
            self.node.abort(cause);
        }
        self.node.flush(self.executor.backlog() >= BATCHES_AHEAD);
        if self.has_left && self.executor.is_idle() {
            self.node.retire();
        }
        moved |= self.transmit();
        while let Some(event) = self.node.poll_event() {
            moved = true;
            match event {
                Event::Decided(decision) => self.executor.enqueue(decision),
                Event::Warning(text) => warn(&text),
                Event::Failed(cause) => {
                    self.linger();
                    return Err(self.fail(inbox, &cause));
                }
                Event::Finished => return Err(Ended),
            }
        }
        match self.executor.advance(inbox) {
            Ok(advanced) => return Ok(moved || advanced),
            Err(cause) if cause.kind() == ErrorKind::PeerLost => {
                self.suspicion = Some((cause, now + GRACE))
            }
            Err(cause) => self.node.abort(cause),
        }
        Ok(true)
    }

    fn take_commands(&mut self, inbox: &Inbox, now: Duration) -> bool {
        let mut moved = false;
        for command in std::iter::from_fn(|| inbox.pop()).take(COMMANDS_PER_TURN) {
            moved = true;
            match command {
                Command::Submit(request, operation) => {
                    self.executor.open(request.descriptor.key.clone(), operation);
                    self.node.submit(request, now);
                }
                // Leaving the job covers every process set, and nothing may follow the goodbye.
                Command::Leave(_) if self.has_left => {}
                Command::Leave(set) => {
                    self.has_left = set == SetId::WORLD;
                    self.node.leave(self.rank, set, now);
                }
                Command::Abort(cause) => self.node.abort(cause),
            }
        }
        moved
    }

    fn receive(&mut self, now: Duration) -> bool {
        let mut moved = false;
        for (index, link) in self.control.iter_mut().enumerate() {
            moved |= link.receive(|incoming| match incoming {
                Incoming::Message(message) => self.node.handle_message(index, message, now),
                Incoming::Garbage(why) => self.node.handle_garbage(index, &why),
                Incoming::Closed => self.node.handle_link_closed(index),
            });
        }
        moved
    }

    /// All that a turn has for one neighbour goes in one write.
    fn transmit(&mut self) -> bool {
        while let Some(transmit) = self.node.poll_transmit() {
            self.control[transmit.link].enqueue(transmit.message, transmit.urgent);
        }
        self.control.iter_mut().fold(false, |moved, link| moved | link.flush())
    }

    /// Gives the cause of a failure a moment to get out from behind earlier messages.
    fn linger(&mut self) {
        let deadline = Instant::now() + GRACE;
        while !self.control.iter().all(ControlLink::is_flushed) && Instant::now() < deadline {
            self.poll_sockets(Duration::from_millis(1));
            self.transmit();
        }
    }

    fn fail(&mut self, inbox: &Inbox, cause: &Error) -> Ended {
        inbox.fail(cause);
        self.executor.fail(inbox, cause);
        Ended
    }
}
