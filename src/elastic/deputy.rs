//! Where the rules of succession meet IO. The agent's thread agrees with the others on each new
//! generation and starts its engine, whatever the training loop is doing meanwhile.

use std::future::poll_fn;
use std::io::IoSliceMut;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::agent::{Channels, Order};
use crate::bootstrap::elastic::{Mail, Post, Whereabouts};
use crate::bootstrap::{Deadline, block_on};
use crate::config::Settings;
use crate::engine::Engine;
use crate::error::{Error, Result, error};
use crate::protocol::succession::{Roster, Succession, Terms, Verdict};
use crate::protocol::{RankSet, limits};
use crate::report::{Launcher, Report};
use crate::transport::Socket;
use crate::warning::warn;

/// A longer gap between two turns means that this process stood still, which is nobody's silence.
const LONGEST_TURN: Duration = Duration::from_millis(500);
/// How long the farewell may take to get out.
const LINGER: Duration = Duration::from_millis(300);
/// The engines of a generation get the peer timeout to connect, but at least this.
const TIME_TO_CONNECT: Duration = Duration::from_secs(10);
/// When this many generations in a row fail to connect, the cause is not a lost rank.
const ATTEMPTS: usize = 20;

pub(super) struct Deputy {
    whereabouts: Whereabouts,
    settings: Settings,
    channels: Channels,
    ear: Socket,
    launcher: Launcher,
    rules: Succession,
    post: Post,
    is_work_done: bool,
    roster: Option<Arc<Roster>>,
    /// The thread that connects the newest generation's engine, and what calls it off.
    start: Option<(JoinHandle<()>, Arc<OnceLock<Error>>)>,
    failed_starts: usize,
    engine: Weak<Engine>,
    now: Duration,
    last_turn: Instant,
}

impl Deputy {
    pub fn new(
        whereabouts: Whereabouts,
        settings: Settings,
        channels: Channels,
        ear: UnixStream,
    ) -> Result<Self> {
        let post = Post::open(&whereabouts, &settings)?;
        let version = ("ringfuse's version".to_owned(), env!("CARGO_PKG_VERSION").to_owned());
        let terms = Terms {
            min_ranks: settings.min_ranks.unwrap_or(1),
            founders: whereabouts.founders,
            search: whereabouts.search_time().min(settings.start_timeout / 2),
            start_timeout: settings.start_timeout,
            peer_timeout: settings.peer_timeout,
            shared: [vec![version], settings.shared()].concat(),
        };
        Ok(Self {
            ear: Socket::new(ear.into(), &post.poller).map_err(broken)?,
            launcher: Launcher::of(&settings),
            rules: Succession::new(post.me.clone(), terms),
            whereabouts,
            settings,
            channels,
            post,
            is_work_done: false,
            roster: None,
            start: None,
            failed_starts: 0,
            engine: Weak::new(),
            now: Duration::ZERO,
            last_turn: Instant::now(),
        })
    }

    /// Returns why this process has no further part in the job.
    pub fn serve(mut self) -> Error {
        let poller = self.post.poller.clone();
        let turns = poll_fn(|context| self.turn(context).err().map_or(Poll::Pending, Poll::Ready));
        let cause = block_on(&poller, turns).unwrap_or_else(broken);
        self.call_off(&cause);
        self.rules.leave(self.is_work_done);
        if self.send().is_ok() {
            let flushed = poll_fn(|context| {
                self.post.collect(context, self.now);
                if self.post.is_flushed() { Poll::Ready(()) } else { Poll::Pending }
            });
            let _ = block_on(&poller, Deadline::after(LINGER).bound(flushed));
        }
        for order in self.channels.orders.try_iter() {
            if let Order::Connected(_, Ok(engine)) = order {
                engine.abort("has left the job");
            }
        }
        cause
    }

    fn turn(&mut self, context: &mut Context<'_>) -> Result<()> {
        let last_turn = std::mem::replace(&mut self.last_turn, Instant::now());
        self.now += (self.last_turn - last_turn).min(LONGEST_TURN);
        let now = self.now;
        for mail in self.post.collect(context, now) {
            match mail {
                Mail::Letter(letter) => self.rules.handle_letter(letter, now),
                Mail::Death(id, testament) => self.rules.handle_death(id, testament, now),
                Mail::Refusal(id) => self.rules.handle_refusal(id, now),
                Mail::Rejection(cause) if self.roster.is_none() => return Err(cause),
                Mail::Rejection(_) => {}
            }
        }
        while self.ear.read(&mut [IoSliceMut::new(&mut [0; 64])]).map_err(broken)? > 0 {}
        while let Ok(order) = self.channels.orders.try_recv() {
            self.obey(order)?;
        }
        // Until the engines are connected, they cannot notice a death themselves.
        if let Some(roster) = self.roster.as_ref().filter(|_| self.start.is_some())
            && self.rules.has_lost_member()
        {
            self.rules.end_generation(roster.generation, now);
        }
        self.rules.handle_tick(now);
        self.send()?;

        let has_room =
            self.roster.as_ref().is_some_and(|it| it.members.len() < limits::ELASTIC_RANKS);
        self.channels.flags.has_newcomers.store(has_room && self.rules.has_newcomers(), Relaxed);
        while let Some(verdict) = self.rules.poll_verdict() {
            match verdict {
                Verdict::Begin(roster) => self.begin(roster)?,
                Verdict::Over(cause) => {
                    self.engine.upgrade().inspect(|engine| engine.supersede(cause.clone()));
                    return Err(cause);
                }
            }
        }
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        self.post.record(self.rules.testament(self.is_work_done)).map_err(broken)?;
        while let Some((to, letter)) = self.rules.poll_letter() {
            self.post.send(&to, &letter);
        }
        Ok(())
    }

    fn obey(&mut self, order: Order) -> Result<()> {
        let newest = self.roster.as_ref().map(|roster| roster.generation);
        match order {
            Order::End(generation) => self.rules.end_generation(generation, self.now),
            Order::Connected(generation, outcome) if Some(generation) != newest => {
                outcome.iter().for_each(|engine| engine.supersede(superseded(generation)));
            }
            Order::Connected(generation, Ok(engine)) => {
                self.call_off(&superseded(generation));
                (self.engine, self.failed_starts) = (Arc::downgrade(&engine), 0);
                self.launcher.tell(Report::Started(generation));
                let _ = self.channels.engines.send((generation, engine));
            }
            Order::Connected(generation, Err(cause)) => {
                self.call_off(&cause);
                self.failed_starts += 1;
                if self.failed_starts == ATTEMPTS {
                    return Err(cause);
                }
                self.rules.end_generation(generation, self.now);
            }
            Order::WorkDone(is_done) => self.is_work_done = is_done,
            Order::Stop => return Err(error!(Closed, "this rank has left the job")),
        }
        Ok(())
    }

    fn begin(&mut self, roster: Arc<Roster>) -> Result<()> {
        let generation = roster.generation;
        let rank = roster.rank_of(self.post.me.id).expect("this process is a member");
        if let Some(before) = self.roster.replace(roster.clone()) {
            let cause = superseded(before.generation);
            self.call_off(&cause);
            std::mem::take(&mut self.engine).upgrade().inspect(|engine| engine.supersede(cause));
            if roster.members.iter().position(|member| before.has(member.id)) == Some(rank) {
                warn(&describe_change(&before, &roster));
            }
        }
        self.channels.flags.is_founder.fetch_or(generation == 0, Relaxed);
        self.post.enter(&roster);
        self.launcher.tell(Report::Admitted(generation));

        let mut settings = Settings { launcher: None, ..self.settings.clone() };
        settings.start_timeout =
            settings.start_timeout.min(settings.peer_timeout.max(TIME_TO_CONNECT));
        if let Some(path) = settings.timeline.as_mut().filter(|_| generation > 0) {
            path.set_extension(format!("{generation}.json"));
        }
        let (called_off, intercom) = (Arc::new(OnceLock::new()), self.channels.intercom.clone());
        let meeting = self.whereabouts.meeting(&roster, rank, called_off.clone());
        let connect = move || {
            intercom
                .order(Order::Connected(generation, Engine::start(meeting, &settings, Vec::new())));
        };
        let thread = std::thread::Builder::new().name("ringfuse-start".to_owned()).spawn(connect);
        self.start = Some((thread.map_err(broken)?, called_off));
        Ok(())
    }

    /// Returns when no engine is connecting.
    fn call_off(&mut self, cause: &Error) {
        if let Some((thread, called_off)) = self.start.take() {
            called_off.get_or_init(|| cause.clone());
            let _ = thread.join();
        }
    }
}

fn superseded(generation: u64) -> Error {
    error!(
        Superseded,
        "generation {generation} of the job has ended, and its communicator and process sets with \
         it. Make process sets anew in each generation"
    )
}

fn describe_change(before: &Roster, after: &Roster) -> String {
    let only_in = |roster: &Roster, other: &Roster, verb: &str| {
        let members = roster.members.iter().enumerate();
        let ranks: RankSet =
            members.filter(|(_, it)| !other.has(it.id)).map(|(rank, _)| rank).collect();
        match ranks.nth(0) {
            None => String::new(),
            Some(rank) if ranks.len() == 1 => {
                format!("; it has {verb} {ranks} ({})", roster.members[rank].who)
            }
            Some(_) => format!("; it has {verb} {ranks}"),
        }
    };
    format!(
        "the job goes on as generation {}, of size {}{}{}",
        after.generation,
        after.members.len(),
        only_in(before, after, "lost"),
        only_in(after, before, "gained")
    )
}

fn broken(why: std::io::Error) -> Error {
    error!(System, "the thread of an elastic job has failed: {why}")
}
