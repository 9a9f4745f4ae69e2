//! The engine's event loop. Each pass takes in what is new, lets the protocol decide, sends the
//! protocol's messages, and moves some data.

mod decisions;
mod driven;
mod ending;
mod room;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use proto::{
    Activity, Backlog, Event, Message, Node, Policy, Rank, RankReport, RankSet, SetId, failure,
};
use sync::Ended;

use super::backoff::Backoff;
use super::clock::Clock;
use super::command::Command;
use super::control_link::{ControlLink, Incoming};
use super::detached::Detached;
use super::device::{DeviceExecutor, DeviceStatus};
use super::executor::Executor;
use super::inbox::Inbox;
use super::metrics::Metrics;
use super::open_operations::{OpenBucket, OpenOperation};
use super::postponed::{Postponed, Statement};
use super::reporter::Reporter;
use super::served_network::ServedNetwork;
use super::status_server::StatusServer;
use super::timeline_recorder::{SharedTimeline, TimelineRecorder};
use super::unnegotiated::{UnnegotiatedCall, UnnegotiatedPath};
use super::watchdog::Watchdog;
use super::{DeviceBackend, SetState};
use crate::bootstrap::Connections;
use crate::collective::HostBackend;
use crate::config::Settings;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{BackgroundPoller, Poller};
use crate::telemetry::{Stats, WarningQueue};
use crate::transport::{Listener, Notifier, WakeSocket};

/// A data link usually breaks because some rank has failed, perhaps a third one. The link's error is
/// deferred for this long, so that the control links can bring the first cause. Two members may notice
/// a frozen rank up to two ticks apart.
const LINK_ERROR_DELAY: Duration = Duration::from_secs(1);
/// A caller that has waited this long for a decision counts as blocked.
const BLOCKED_AFTER: Duration = Duration::from_millis(500);
/// A long run of submissions is sent in parts, so that the coordinator can start on the first part.
const COMMANDS_PER_PASS: usize = 128;

/// What the event loop shares with the threads that are not driving it.
pub(super) struct SharedState {
    pub inbox: Inbox,
    pub detached: Vec<(Rank, Arc<Detached>)>,
    /// One for each of this member's ranks.
    pub stats: Vec<Arc<Mutex<Stats>>>,
    pub timeline: SharedTimeline,
    pub notifier: Notifier,
    pub background_poller: BackgroundPoller,
    /// `None` in a build that has no device backend.
    pub devices: Option<Arc<dyn DeviceBackend>>,
}

pub(super) struct EventLoop {
    shared: Arc<SharedState>,
    node: Node,
    /// `None` if all members share memory. Sockets then bring only wake-ups and deaths, so a pass need
    /// not poll them.
    network: Option<ServedNetwork>,
    /// In the order of the node's neighbours.
    control: Vec<ControlLink>,
    /// One for each of this member's ranks, in order.
    executors: Vec<Executor>,
    devices: Option<Box<dyn DeviceExecutor>>,
    postponed: Postponed,
    /// `None` unless all members share memory, and each serves one rank.
    unnegotiated: Option<UnnegotiatedPath>,
    recorder: TimelineRecorder,
    watchdog: Watchdog,
    reporter: Reporter,
    status: StatusServer,
    job_id: String,
    poller: Arc<Poller>,
    wake_socket: Arc<WakeSocket>,
    clock: Clock,
    backoff: Backoff,
    first_rank: Rank,
    /// See [`Connections::claim`].
    _claim: Option<Listener>,
    /// Whether a driving caller has made the background thread sleep through news.
    is_background_suspended: bool,
    must_suspend_background: bool,
    is_caller_driving: bool,
    /// This member's ranks that have not left the job.
    active_ranks: RankSet,
    /// The error of a data link, and the time at which it becomes the job's error.
    deferred_error: Option<(Error, Duration)>,
    /// This is dropped last, because that may take a moment.
    warnings: WarningQueue,
}

impl EventLoop {
    pub fn new(
        connections: Connections,
        shared: Arc<SharedState>,
        policy: Policy,
        settings: &Settings,
    ) -> Self {
        let Connections { layout, me, mut control, meshes, heap, notifier, .. } = connections;
        let ranks = layout.members()[me].ranks.clone();
        let executor = |((rank, mesh), stats)| {
            let metrics = Metrics::new(rank, Arc::clone(stats), connections.job_start);
            let host = HostBackend::new(layout.clone(), rank, mesh, heap.clone());
            Executor::new(rank, host, metrics, settings.send_buffer)
        };
        let has_slot_gather = connections.tcp.is_none() && layout.members().len() == layout.size();
        let node = Node::new(layout.clone(), me, policy);
        control.sort_by_key(|(member, _)| *member);
        assert!(node.neighbours().eq(control.iter().map(|(member, _)| *member)));
        let job_id = connections.job_id;
        let sender = shared.clone();
        let send = move |command| {
            sender.inbox.push(command);
            sender.notifier.notify(true);
        };
        Self {
            node,
            network: connections.tcp.map(ServedNetwork::new),
            watchdog: Watchdog::new(layout.clone(), policy),
            reporter: Reporter::new(settings.stack_source, send),
            status: StatusServer::new(
                job_id.clone(),
                layout.clone(),
                me,
                connections.job_start,
                &connections.poller,
            ),
            job_id,
            control: control.into_iter().map(|(_, link)| ControlLink::new(link)).collect(),
            executors: ranks.clone().zip(meshes).zip(&shared.stats).map(executor).collect(),
            unnegotiated: has_slot_gather.then(|| {
                UnnegotiatedPath::new(notifier.segment.slot_gather(me), me, layout.size())
            }),
            devices: shared.devices.clone().map(|it| it.executor(layout, me, policy, notifier)),
            postponed: Postponed::default(),
            recorder: TimelineRecorder::new(shared.timeline.clone()),
            shared,
            poller: connections.poller,
            wake_socket: connections.wake_socket,
            clock: Clock::new(policy.tick()),
            backoff: Backoff::new(connections.cores_per_rank),
            first_rank: ranks.start,
            _claim: connections.claim,
            is_background_suspended: false,
            must_suspend_background: false,
            is_caller_driving: false,
            active_ranks: RankSet::range(ranks),
            deferred_error: None,
            warnings: WarningQueue::default(),
        }
    }

    /// Returns whether the call has its result. A call that finds a tick due or the timeline recording is
    /// negotiated, because only a pass of the loop takes care of those.
    pub fn run_unnegotiated(&mut self, set: &SetState, call: &mut UnnegotiatedCall<'_>) -> bool {
        let start = Instant::now();
        let is_free = self.is_idle()
            && !self.node.has_set_failed(set.id)
            && self.shared.inbox.would_be_next(set, call.descriptor);
        let (Some(unnegotiated), [executor]) = (&mut self.unnegotiated, &mut self.executors[..])
        else {
            return false;
        };
        if !is_free || executor.metrics.is_recording || self.clock.is_tick_due_at(start) {
            unnegotiated.slot_gather.decline();
            return false;
        }
        self.backoff.avoid_busy_cpu(&self.shared.notifier);
        let Some(bytes) = unnegotiated.run(call, &self.backoff) else { return false };
        self.node.note_unnegotiated(call.descriptor, self.clock.now());
        executor.metrics.add_unnegotiated(call.descriptor, bytes, start);
        true
    }

    /// One pass of the loop. Returns whether it found any work.
    fn pass(&mut self) -> Result<bool, Ended> {
        let (now, is_tick_due) = self.clock.read();
        if self.network.is_some() || is_tick_due {
            self.poll_sockets(Duration::ZERO);
        }
        // Messages come first, because requests that piled up while this member slept are older than
        // its own.
        let mut moved = self.receive(now);
        if is_tick_due {
            self.shared.inbox.handle_tick();
        }
        moved |= self.take_commands(now);
        if is_tick_due {
            self.tick(now);
        }
        if let Some((cause, _)) = self.deferred_error.take_if(|(_, due)| now >= *due) {
            self.node.abort(cause.0);
        }
        if let Some(result) = self.devices.as_mut().map(|it| it.progress(&mut self.node, now)) {
            moved |= self.handle_result(result, now);
        }
        let devices = self.device_status();
        self.postponed.release(devices.decided_ahead, &mut self.node, now);
        // A caller that waits adds nothing to a batch, so holding one back would only keep it from running
        // ahead of its device.
        let device_backlog = if self.is_caller_driving { 0 } else { devices.backlog };
        self.node.flush(Backlog {
            decisions: [self.host_backlog(), device_backlog],
            has_requests: self.executors.iter().any(Executor::has_requests),
        });
        self.recorder.collect(&mut self.executors, &mut self.node);
        if self.active_ranks.is_empty()
            && self.is_idle()
            && !devices.is_needed
            && self.network.as_ref().is_none_or(ServedNetwork::settle)
        {
            self.node.retire();
        }
        self.transmit();
        // This system call comes after the caller's request has left, which it would otherwise delay.
        if std::mem::take(&mut self.must_suspend_background) {
            self.suspend_background();
        }
        while let Some(event) = self.node.poll_event() {
            moved = true;
            self.handle_event(event)?;
        }
        moved |= self.recorder.drain(&self.executors, &mut self.node);
        let ended_device_tasks = self.device_status().ended;
        for index in 0..self.executors.len() {
            let result = self.executors[index].progress(&self.shared.inbox, ended_device_tasks);
            moved |= self.handle_result(result, now);
            let devices = self.devices.as_deref_mut().map(|devices| devices as _);
            moved |= self.executors[index].copy_sends(&self.shared.inbox, devices);
        }
        Ok(moved | self.serve_network())
    }

    /// Reads the control links. Returns whether anything has come that more may soon follow, which is
    /// not so for a heartbeat.
    fn receive(&mut self, now: Duration) -> bool {
        let mut moved = false;
        for (index, link) in self.control.iter_mut().enumerate() {
            link.receive(|incoming| {
                moved |= !matches!(
                    incoming,
                    Incoming::Message(
                        Message::Heartbeat
                            | Message::Blocked(_)
                            | Message::Awaits(..)
                            | Message::NoRoom(_)
                    )
                );
                match incoming {
                    Incoming::Message(message) => self.node.handle_message(index, message, now),
                    Incoming::Invalid(why) => self.node.handle_bad_message(index, &why),
                    Incoming::Closed => self.node.handle_link_closed(index, now),
                    Incoming::Down => self.node.handle_link_down(index),
                }
            });
        }
        moved
    }

    fn take_commands(&mut self, now: Duration) -> bool {
        let mut moved = false;
        let submitted_at = self.clock.moment();
        for command in std::iter::from_fn(|| self.shared.inbox.pop()).take(COMMANDS_PER_PASS) {
            moved = true;
            let statement = match command {
                Command::Submit(request, operation) => {
                    let descriptor = request.descriptor.clone();
                    let open = OpenOperation { operation, descriptor, submitted_at };
                    self.executors[request.rank - self.first_rank].open(open);
                    Statement::Request(request)
                }
                Command::SubmitBucket(request, operations) => {
                    let descriptor = request.descriptor.clone();
                    let open = OpenBucket { operations, descriptor, submitted_at };
                    self.executors[request.rank - self.first_rank].open_bucket(open);
                    Statement::Request(request)
                }
                Command::Vote(vote) => Statement::Vote(vote),
                // Leaving the job covers every process set, and no message may follow the goodbye.
                Command::Leave(rank, ..) if !self.active_ranks.contains(rank) => continue,
                Command::Leave(rank, set, cause) => {
                    if set == SetId::WORLD {
                        self.active_ranks = self.active_ranks.difference(&RankSet::single(rank));
                    }
                    Statement::Leave(rank, set, cause)
                }
                Command::LaunchedAhead(key) => {
                    self.postponed.note_launch(key);
                    continue;
                }
                Command::Abort(cause) => {
                    self.node.abort(cause.0);
                    continue;
                }
                Command::Record(stopped) => {
                    self.node.record(stopped.is_none());
                    self.recorder.waiter = stopped;
                    continue;
                }
                Command::Stacks(stacks) => {
                    self.reporter.handle_stacks(stacks, &mut self.node, &mut self.warnings, now);
                    continue;
                }
            };
            self.postponed.send(statement, &mut self.node, now);
        }
        moved
    }

    fn tick(&mut self, now: Duration) {
        let long_ago = self.clock.moment().checked_sub(BLOCKED_AFTER);
        let long_ago = long_ago.filter(|_| self.device_status().backlog == 0);
        for executor in &mut self.executors {
            executor.metrics.handle_tick();
            if long_ago.is_some_and(|moment| executor.is_blocked_since(moment)) {
                self.node.blocked(executor.rank, now);
            }
            if let Some(key) = long_ago.and_then(|moment| executor.awaited_transfer(moment)) {
                self.node.awaits(executor.rank, key, now);
            }
        }
        self.check_room(now);
        if let Some(result) = self.network.as_mut().map(|it| it.handle_tick(now)) {
            self.handle_result(result.map(|()| false), now);
        }
        for index in (0..self.control.len()).filter(|&index| self.control[index].is_interrupted()) {
            self.node.handle_link_interrupted(index, now);
        }
        self.node.handle_tick(now);
        for overdue in self.executors.iter().filter_map(|it| it.overdue(now)) {
            self.node.report_overdue(overdue.into(), now);
        }
        let result = self.watchdog.check(&mut self.executors, &mut self.node, now);
        self.handle_result(result.map(|()| false), now);
    }

    /// Takes the result of an executor's progress, and returns whether the executor did any work. An
    /// error fails the job, at once or after [`LINK_ERROR_DELAY`].
    fn handle_result(&mut self, result: Result<bool>, now: Duration) -> bool {
        match result {
            Ok(moved) => return moved,
            Err(cause) if cause.kind() == ErrorKind::PeerLost => {
                self.deferred_error.get_or_insert((cause, now + LINK_ERROR_DELAY));
            }
            Err(cause) => self.node.abort(cause.0),
        }
        true
    }

    /// Sends the node's messages. All messages for one neighbour go in one write.
    fn transmit(&mut self) {
        while let Some(transmit) = self.node.poll_transmit() {
            self.control[transmit.link].enqueue(transmit.message, transmit.urgent);
        }
        self.control.iter_mut().for_each(ControlLink::flush);
    }

    fn handle_event(&mut self, event: Event) -> Result<(), Ended> {
        match event {
            Event::Decided(decision) => {
                self.assign(decision).unwrap_or_else(|why| self.node.reject_decision(why))
            }
            Event::Verdict(verdict) => self.shared.inbox.handle_verdict(&verdict),
            Event::Warning(text) => self.warnings.push(text),
            Event::Asked(query) => {
                self.reporter.answer(query, self.reports(), &mut self.node, self.clock.now())
            }
            Event::Answered(number, report) => self.status.forward(number, report),
            Event::Record(on) => self.recorder.switch(on, &mut self.executors),
            Event::Traced(trace) => self.recorder.write(trace),
            Event::Failed(cause) => return Err(self.handle_failure(Error(cause))),
            Event::Finished => return Err(self.finish()),
        }
        Ok(())
    }

    fn reports(&self) -> Vec<RankReport> {
        let report = |executor: &Executor| {
            let report = executor.report();
            let activity = match report.activity {
                _ if executor.is_idle() && !self.active_ranks.contains(report.rank) => {
                    Activity::Exited
                }
                Activity::Computing if self.device_status().backlog > 0 => Activity::Transferring,
                activity => activity,
            };
            RankReport { activity, ..report }
        };
        self.executors.iter().map(report).collect()
    }

    /// Waits at most `timeout` for news on a socket.
    fn poll_sockets(&mut self, timeout: Duration) {
        if let Err(why) = self.poller.poll(timeout) {
            self.abort_for_poller(&why);
        }
        self.wake_socket.drain();
        self.status.serve(&mut self.node);
    }

    /// Returns whether anything has moved.
    fn serve_network(&mut self) -> bool {
        self.network.as_mut().is_some_and(|network| network.progress(&mut self.warnings))
    }

    /// While a caller drives, news would wake the background thread only for it to find the lock taken.
    fn suspend_background(&mut self) {
        self.is_background_suspended =
            self.is_background_suspended || self.shared.background_poller.suspend(true).is_ok();
    }

    /// Fails the job, in the next pass, because of a system call that should always work.
    fn abort_for_poller(&mut self, why: &std::io::Error) {
        let rank = self.first_rank;
        self.node.abort(failure!(System, "rank {rank} cannot wait for its sockets: {why}"));
    }

    fn host_backlog(&self) -> usize {
        self.executors.iter().map(Executor::backlog).max().unwrap_or(0)
    }

    fn device_status(&self) -> DeviceStatus {
        self.devices.as_ref().map(|devices| devices.status()).unwrap_or_default()
    }

    fn is_idle(&self) -> bool {
        self.executors.iter().all(Executor::is_idle) && self.device_status().backlog == 0
    }

    fn is_flushed(&self) -> bool {
        self.control.iter().all(ControlLink::is_flushed)
    }
}
