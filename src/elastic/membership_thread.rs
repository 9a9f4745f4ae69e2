//! The membership thread, which connects the consensus to the network and the clock.
//!
//! Each process of an elastic job has one such thread. It takes part in the vote on each new
//! generation and starts that generation's engine, whatever the training loop is doing meanwhile.

use std::future::poll_fn;
use std::io::IoSliceMut;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::thread::JoinHandle;
use std::time::Duration;

use crossbeam::channel::Sender;
use crossbeam::queue::SegQueue;
use proto::{RankSet, limits};
use rustix::net::SendFlags;

use super::consensus::{Consensus, Generation, Rules};
use super::net::{Discovery, PeerNet};
use crate::bootstrap::{Deadline, block_on};
use crate::config::Settings;
use crate::engine::{Clock, Driver, Engine, Held, JobScope};
use crate::error::{Error, Result, error};
use crate::telemetry::{LauncherClient, LauncherReport, WarningQueue};
use crate::transport::Socket;

/// The clock advances by at most twice this between two readings. A longer gap means that this
/// process was suspended, and that time must not count as silence of the others.
const TICK: Duration = Duration::from_millis(250);
/// How long a process that leaves waits for its last messages to be sent.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(300);
/// The engines of a generation get the peer timeout to connect, but at least this long.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// When this many generations in a row fail to connect, the cause is not a lost rank.
const MAX_FAILED_STARTS: usize = 20;

pub(super) enum Command {
    /// The generation with this number needs a successor.
    EndGeneration(u64),
    /// The engine of the generation with this number has started, or has failed to.
    EngineStarted(u64, Result<Arc<Engine>>),
    SetWorkDone(bool),
    Stop,
}

/// What the membership thread shares with the other threads of its process.
pub(super) struct Shared {
    pub has_newcomers: AtomicBool,
    pub is_founder: AtomicBool,
    /// How many generations have had other members than the generation before.
    pub member_changes: AtomicU64,
    held: Held,
    commands: SegQueue<Command>,
    /// A byte on this socket wakes the thread.
    wake: UnixStream,
}

impl Shared {
    pub fn new(wake: UnixStream) -> Self {
        Self {
            has_newcomers: AtomicBool::new(false),
            is_founder: AtomicBool::new(false),
            member_changes: AtomicU64::default(),
            held: Held::default(),
            commands: SegQueue::new(),
            wake,
        }
    }

    pub fn send(&self, command: Command) {
        self.commands.push(command);
        // This fails if the thread has ended, or if the socket is so full that it will wake anyway.
        let _ = rustix::net::send(&self.wake, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
    }
}

struct MembershipThread {
    discovery: Discovery,
    settings: Settings,
    shared: Arc<Shared>,
    engines: Sender<(u64, Arc<Engine>)>,
    consensus: Consensus,
    net: PeerNet,
    is_work_done: bool,
    /// The newest generation of which this process is a member.
    generation: Option<Arc<Generation>>,
    /// The thread that is starting that generation's engine, and the cell that cancels the start.
    starting: Option<(JoinHandle<()>, Arc<OnceLock<Error>>)>,
    failed_starts: usize,
    engine: Weak<Engine>,
    /// The driver of the newest engine that has started, even if that engine has ended.
    driver: Weak<Driver>,
    warnings: WarningQueue,
}

/// The body of the thread. It always ends with an error, which says why this process has no further
/// part in the job.
pub(super) fn run(
    discovery: Discovery,
    settings: Settings,
    shared: Arc<Shared>,
    wake: UnixStream,
    engines: Sender<(u64, Arc<Engine>)>,
) -> Result<()> {
    let net = PeerNet::listen(&discovery, &settings)?;
    let poller = net.poller.clone();
    let mut clock = Clock::new(TICK);
    let mut wake = Socket::new(wake.into(), &poller).map_err(system_error)?;
    let version = ("ringfuse's version".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
    let rules = Rules {
        min_ranks: settings.min_ranks.unwrap_or(1),
        initial_size: discovery.initial_size,
        seeds: discovery.seed_names(),
        start_timeout: settings.start_timeout,
        peer_timeout: settings.peer_timeout,
        shared_settings: [vec![version], settings.shared()].concat(),
    };
    let mut thread = MembershipThread {
        consensus: Consensus::new(net.me.clone(), rules),
        discovery,
        settings,
        shared,
        engines,
        net,
        is_work_done: false,
        generation: None,
        starting: None,
        failed_starts: 0,
        engine: Weak::new(),
        driver: Weak::new(),
        warnings: WarningQueue::default(),
    };
    let until_error = poll_fn(|context| {
        let outcome = thread.progress(context, &mut wake, clock.read().0);
        outcome.err().map_or(Poll::Pending, Poll::Ready)
    });
    let cause = block_on(&poller, until_error).unwrap_or_else(system_error);
    thread.leave(&cause, clock.read().0);
    Err(cause)
}

impl MembershipThread {
    /// One pass of the event loop. An error ends the thread.
    fn progress(&mut self, cx: &mut Context<'_>, wake: &mut Socket, now: Duration) -> Result<()> {
        // This thread would go on voting for a rank whose training loop hangs, so the process must leave.
        if let Some(cause) = self.driver.upgrade().and_then(|driver| driver.hang().cloned()) {
            return Err(error!(
                PeerLost,
                "this rank has hung and is no longer a member, because {cause}"
            ));
        }
        for event in self.net.poll(cx, now) {
            match event {
                Ok(event) => self.consensus.handle(event, now),
                Err(cause) if self.generation.is_none() => return Err(cause),
                // A member does not depend on what listens at the seed addresses.
                Err(_) => {}
            }
        }
        while wake.read(&mut [IoSliceMut::new(&mut [0; 64])]).map_err(system_error)? > 0 {}
        while let Some(command) = self.shared.commands.pop() {
            self.execute(command, now)?;
        }
        // Until the engines are connected, they cannot notice a death themselves.
        if let Some(generation) = self.generation.as_ref()
            && self.starting.is_some()
            && self.consensus.has_lost_member()
        {
            self.consensus.end_generation(generation.id.number, now);
        }
        // The next generation may need a member that has taken over the seed address of a lost one.
        if self.net.me.is_hidden && self.consensus.is_voting() {
            self.net.listen_at_seed(true);
        }
        self.consensus.set_hidden(self.net.me.is_hidden);
        self.consensus.handle_tick(now);
        self.send_messages()?;

        let has_room = self.generation.iter().any(|it| it.members.len() < limits::ELASTIC_RANKS);
        self.shared.has_newcomers.store(has_room && self.consensus.has_candidates(), Relaxed);
        while let Some(outcome) = self.consensus.poll_outcome() {
            let generation = outcome.inspect_err(|cause| self.end_engine(cause))?;
            self.start_generation(generation)?;
        }
        Ok(())
    }

    /// Tells the others that this process leaves, and aborts any engine that nobody will take.
    fn leave(&mut self, cause: &Error, now: Duration) {
        self.cancel_start(cause);
        self.consensus.leave(self.is_work_done);
        if self.send_messages().is_ok() {
            let poller = self.net.poller.clone();
            let flushed = poll_fn(|context| {
                self.net.poll(context, now);
                if self.net.is_flushed() { Poll::Ready(()) } else { Poll::Pending }
            });
            if let Ok(Some(())) = block_on(&poller, Deadline::after(FLUSH_TIMEOUT).bound(flushed)) {
                self.net.withdraw_deposit();
            }
        }
        while let Some(command) = self.shared.commands.pop() {
            if let Command::EngineStarted(_, Ok(engine)) = command {
                engine.abort("has left the job");
            }
        }
    }

    /// Records the acceptor's state first, so that no process ever hears of an unrecorded vote.
    fn send_messages(&mut self) -> Result<()> {
        self.net.record(self.consensus.acceptor_state(self.is_work_done)).map_err(system_error)?;
        while let Some((to, message)) = self.consensus.poll_message() {
            self.net.send(&to, &message);
        }
        Ok(())
    }

    fn execute(&mut self, command: Command, now: Duration) -> Result<()> {
        let newest = self.generation.as_ref().map(|generation| generation.id.number);
        match command {
            Command::EndGeneration(number) => self.consensus.end_generation(number, now),
            Command::EngineStarted(number, outcome) if Some(number) != newest => {
                if let Ok(engine) = &outcome {
                    engine.supersede(superseded(number));
                }
            }
            Command::EngineStarted(number, Ok(engine)) => {
                // The start is over, so this only joins its thread.
                self.cancel_start(&superseded(number));
                self.driver = Arc::downgrade(&engine.driver);
                self.engine = Arc::downgrade(&engine);
                self.failed_starts = 0;
                let members = self.generation.iter().flat_map(|generation| &generation.members);
                let ranks = members.filter_map(|member| member.launcher_rank).collect();
                let launcher = LauncherClient::of(&self.settings);
                launcher.send(LauncherReport::Members(number, ranks));
                launcher.send(LauncherReport::Started(number));
                let _ = self.engines.send((number, engine));
            }
            Command::EngineStarted(number, Err(cause)) => {
                self.cancel_start(&cause);
                self.failed_starts += 1;
                if self.failed_starts == MAX_FAILED_STARTS {
                    return Err(cause);
                }
                self.consensus.end_generation(number, now);
            }
            Command::SetWorkDone(is_done) => self.is_work_done = is_done,
            Command::Stop => return Err(error!(Closed, "this rank has left the job")),
        }
        Ok(())
    }

    /// Ends the previous generation's engine, and starts the new one on a thread of its own. The
    /// start blocks, and the consensus must go on meanwhile in case another member is lost.
    fn start_generation(&mut self, generation: Arc<Generation>) -> Result<()> {
        let number = generation.id.number;
        let rank = generation.rank_of(self.net.me.id).expect("this process is a member");
        if let Some(before) = self.generation.replace(generation.clone()) {
            self.shared
                .member_changes
                .fetch_add((before.members != generation.members).into(), Relaxed);
            let cause = superseded(before.id.number);
            self.cancel_start(&cause);
            self.end_engine(&cause);
            // Only the lowest rank that was in both generations reports the change.
            if generation.members.iter().position(|member| before.has(member.id)) == Some(rank) {
                self.warnings.push(describe_change(&before, &generation));
            }
        }
        self.shared.is_founder.fetch_or(number == 0, Relaxed);
        self.net.enter(&generation);
        LauncherClient::of(&self.settings).send(LauncherReport::Admitted(number));

        let mut settings = self.settings.clone();
        let connect_timeout = settings.peer_timeout.max(MIN_CONNECT_TIMEOUT);
        settings.start_timeout = settings.start_timeout.min(connect_timeout);
        if let Some(path) = settings.timeline.as_mut()
            && number > 0
        {
            path.set_extension(format!("{number}.json"));
        }
        let cancel = Arc::new(OnceLock::new());
        let shared = self.shared.clone();
        let id = format!("{:x}", generation.id.job.0);
        let job = JobScope { id, generation: number, held: shared.held.clone() };
        let rendezvous = self.discovery.rendezvous(&generation, rank, cancel.clone());
        let thread =
            std::thread::Builder::new().name("ringfuse-start".to_owned()).spawn(move || {
                let engine = crate::api::start_engine(rendezvous, &settings, Vec::new());
                let engine = engine.inspect(|engine| engine.set_job(job));
                shared.send(Command::EngineStarted(number, engine));
            });
        self.starting = Some((thread.map_err(system_error)?, cancel));
        Ok(())
    }

    /// Returns once no engine is starting any more.
    fn cancel_start(&mut self, cause: &Error) {
        if let Some((thread, cancel)) = self.starting.take() {
            cancel.get_or_init(|| cause.clone());
            let _ = thread.join();
        }
    }

    /// Fails all operations of the running engine, if there is one, with `cause`.
    fn end_engine(&mut self, cause: &Error) {
        if let Some(engine) = std::mem::take(&mut self.engine).upgrade() {
            engine.supersede(cause.clone());
        }
    }
}

fn superseded(number: u64) -> Error {
    error!(
        Superseded,
        "generation {number} of the job has ended, so its communicator and process sets cannot be \
         used any more. Make process sets anew in each generation"
    )
}

/// The warning that tells the user which ranks the job has lost and gained.
fn describe_change(before: &Generation, after: &Generation) -> String {
    let number = after.id.number;
    let size = after.members.len();
    let mut text = format!("the job goes on as generation {number}, of size {size}");
    let sides = [("lost", &before.members, after), ("gained", &after.members, before)];
    for (verb, members, other) in sides {
        let ranks: RankSet = (0..members.len()).filter(|&at| !other.has(members[at].id)).collect();
        if !ranks.is_empty() {
            text += &format!("; it has {verb} {ranks}");
        }
        if let Some(rank) = ranks.nth(0)
            && ranks.len() == 1
        {
            text += &format!(" ({})", members[rank].description);
        }
    }
    text
}

fn system_error(why: std::io::Error) -> Error {
    error!(System, "the elastic job's membership thread has failed: {why}")
}
