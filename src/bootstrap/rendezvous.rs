//! The star of connections through which ranks exchange their details before the job exists.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::door::{Door, reach};
use super::line::{Frame, Line};
use super::network::Route;
use super::wait::{Deadline, sleep};
use super::{Meeting, Venue};
use crate::config::Settings;
use crate::error::{Error, Result, error};
use crate::linux::{self, Poller};
use crate::protocol::{Rank, RankSet};
use crate::transport::Socket;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const HEARTBEAT: Duration = Duration::from_millis(250);
/// How long rank 0 stays after a failure, for ranks that would otherwise look for it in vain.
const LATECOMERS: Duration = Duration::from_millis(600);
/// How much longer than the start timeout a rank waits for rank 0 to say who is missing.
const GRACE: Duration = Duration::from_secs(5);

/// Each end's first message. Its format must never change, so that any two versions can tell that
/// they differ.
#[derive(Clone, Serialize, Deserialize)]
struct Ticket {
    version: String,
    /// What tells this run from an earlier one at the same address, if anything does.
    run: Option<String>,
    rank: Rank,
    size: usize,
    /// The rank with its host and pid.
    who: String,
    /// Rank 0 gives up when the first rank would, so that all learn who is missing.
    patience: Duration,
}

pub(super) struct Rendezvous {
    ticket: Ticket,
    peer_timeout: Duration,
    /// On rank 0, each other rank that has come, in order once all have. On the others, rank 0.
    lines: RefCell<Vec<(Rank, Line)>>,
    /// Rank 0 has heard the last of everyone, and they may hang up.
    is_ending: Cell<bool>,
    /// Rank 0's, until all have come, with the connections whose tickets have not.
    lobby: RefCell<Option<(Door, Vec<Line>)>>,
}

impl Rendezvous {
    pub fn new(meeting: &Meeting, settings: &Settings) -> Self {
        let (rank, size, run) = (meeting.rank, meeting.size, meeting.run.clone());
        let who = format!("rank {rank} ({}, pid {})", linux::hostname(), std::process::id());
        let ticket = Ticket {
            version: VERSION.into(),
            run,
            rank,
            size,
            who,
            patience: settings.start_timeout,
        };
        let (lines, is_ending, lobby) = Default::default();
        Self { ticket, peer_timeout: settings.peer_timeout, lines, is_ending, lobby }
    }

    /// Runs `work`, which makes all the other calls. Meanwhile it keeps the lines going, and fails
    /// if a rank gives up, dies or falls silent.
    pub async fn supervise<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let interval = self.beat();
        let (mut work, mut last_beat) = (pin!(work), Instant::now());
        poll_fn(|context| {
            // Time for which this process stood still is no one else's silence.
            let passed = Some(last_beat.elapsed()).filter(|&passed| passed >= interval);
            for (_, line) in &mut *self.lines.borrow_mut() {
                if let Some(passed) = passed {
                    line.silence += passed.min(2 * HEARTBEAT);
                    line.beat();
                }
                line.pump();
            }
            last_beat += passed.unwrap_or_default();
            match work.as_mut().poll(context) {
                Poll::Pending => {
                    self.trouble().map_or(Poll::Pending, |cause| Poll::Ready(Err(cause)))
                }
                ready => ready,
            }
        })
        .await
    }

    /// A rank that has gone without a word is more likely the cause than one that has given up.
    fn trouble(&self) -> Option<Error> {
        let lines = self.lines.borrow();
        let mut lines = lines.iter().map(|(_, line)| line);
        let is_gone =
            |line: &&Line| line.is_closed && line.failure.is_none() && !self.is_ending.get();
        if let Some(Line { who, .. }) = lines.clone().find(is_gone) {
            return Some(error!(Startup, "{who} has crashed or exited while the job was starting"));
        }
        let timeout = self.peer_timeout;
        lines.find_map(|line @ Line { who, .. }| {
            line.failure.clone().or_else(|| {
                (!line.is_closed && line.silence > timeout).then(|| error!(
                    Startup,
                    "{who} has been unresponsive for {timeout:?} (RINGFUSE_PEER_TIMEOUT) while the job \
                     was starting: the process is stopped or starved, or the network to it is down"
                ))
            })
        })
    }

    /// Waits until all ranks are here.
    pub async fn open(&self, venue: Venue, poller: &Arc<Poller>) -> Result<Route> {
        let Ticket { rank, size, patience, .. } = self.ticket;
        let deadline = Deadline::after(patience);
        if size == 1 {
            return Ok(Route::LOOPBACK);
        } else if rank == 0 {
            let (door, route) = Door::open(venue, size, poller)?;
            // The door closes before anyone is answered, so the next job of these processes
            // cannot walk into this one.
            self.lobby.replace(Some((door, Vec::new())));
            self.admit(deadline).await?;
            self.announce(&());
            return Ok(route);
        }
        let (socket, route) = reach(rank, &venue, poller, deadline).await?;
        let mut line = Line::new(socket, "rank 0".to_owned());
        line.send(Frame::of(&Ticket { patience: deadline.remaining(), ..self.ticket.clone() }));
        self.lines.borrow_mut().push((0, line));
        let answer = async {
            let Ticket { who, .. } = self.receive(0).await?;
            self.lines.borrow_mut()[0].1.who = who;
            self.receive(0).await
        };
        let late = || Err(error!(Startup, "rank 0 did not answer within RINGFUSE_START_TIMEOUT"));
        let answer =
            Deadline::after(deadline.remaining().saturating_add(GRACE)).bound(answer).await;
        answer.unwrap_or_else(late).map(|()| route)
    }

    /// Every rank's value, in rank order. After the one that `is_last`, ranks may hang up.
    pub async fn allgather<T: Serialize + DeserializeOwned>(
        &self,
        own: T,
        is_last: bool,
    ) -> Result<Vec<T>> {
        if self.ticket.rank != 0 {
            self.announce(&own);
            return self.receive(0).await;
        }
        let mut all = vec![own];
        for rank in 1..self.ticket.size {
            all.push(self.receive(rank).await?);
        }
        self.is_ending.set(is_last);
        self.announce(&all);
        if is_last {
            self.until_all(Line::is_flushed).await;
            // Only briefly: the others' engines have started, and expect to hear from rank 0's.
            Deadline::after(self.beat()).bound(self.until_all(|line| line.is_closed)).await;
        }
        Ok(all)
    }

    /// The connections that rank 0 must keep open: hanging up first could reset one that has yet to
    /// deliver the last message.
    pub fn take_unfinished(&self) -> Vec<Socket> {
        let lines = self.lines.take().into_iter().filter(|_| self.ticket.rank == 0);
        lines.filter(|(_, line)| !line.is_closed).map(|(_, line)| line.into_socket()).collect()
    }

    async fn until_all(&self, holds: impl Fn(&Line) -> bool) {
        let all = || self.lines.borrow().iter().all(|(_, line)| holds(line));
        poll_fn(|_| if all() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    fn beat(&self) -> Duration {
        HEARTBEAT.min(self.peer_timeout / 8)
    }

    /// Sends `value` to `rank`. One of the two is rank 0.
    pub fn send<T: Serialize>(&self, rank: Rank, value: &T) {
        self.lines.borrow_mut()[rank.saturating_sub(1)].1.send(Frame::of(value));
    }

    pub async fn receive<T: DeserializeOwned>(&self, rank: Rank) -> Result<T> {
        let take = || self.lines.borrow_mut()[rank.saturating_sub(1)].1.take();
        poll_fn(|_| take().map_or(Poll::Pending, Poll::Ready)).await
    }

    /// Passes on the result of work with other ranks. An error there is usually the echo of a
    /// rank's death, so rank 0 first gets a moment to say whose.
    pub async fn or_first_cause<T>(&self, result: Result<T>) -> Result<T> {
        if result.is_err() {
            sleep(2 * HEARTBEAT).await;
        }
        result
    }

    /// Tells the ranks that can still be told why this one gives up.
    pub fn give_up(&self, cause: &Error) {
        self.lines.borrow_mut().iter_mut().for_each(|(_, line)| line.refuse(cause));
    }

    /// Tells those that come in the next moments too.
    pub async fn tell_latecomers(&self, cause: &Error) {
        let Some((mut door, mut late)) = self.lobby.take() else { return };
        let (expected, mut told) =
            ((self.ticket.size - 1).saturating_sub(self.lines.borrow().len()), 0);
        let tell = poll_fn(|context| {
            while let Poll::Ready(Ok(socket)) = door.poll_accept(context) {
                late.push(Line::new(socket, String::new()));
            }
            late[told..].iter_mut().for_each(|line| line.refuse(cause));
            late.iter_mut().for_each(Line::pump);
            told = late.len();
            let are_told = told >= expected && late.iter().all(Line::is_flushed);
            if are_told { Poll::Ready(()) } else { Poll::Pending }
        });
        Deadline::after(LATECOMERS).bound(tell).await;
    }

    fn announce<T: Serialize>(&self, value: &T) {
        let frame = Frame::of(value);
        self.lines.borrow_mut().iter_mut().for_each(|(_, line)| line.send(frame.clone()));
    }

    async fn admit(&self, mut deadline: Deadline) -> Result<()> {
        let (size, mut arrived) = (self.ticket.size, RankSet::single(0));
        poll_fn(|context| {
            let mut lobby = self.lobby.borrow_mut();
            let (door, lobby) = lobby.as_mut().expect("the door is open");
            while let Poll::Ready(socket) = door.poll_accept(context) {
                let socket = socket.map_err(|why| error!(Startup, "rank 0 cannot accept a connection: {why}"))?;
                lobby.push_mut(Line::new(socket, String::new())).send(Frame::of(&self.ticket));
            }
            lobby.iter_mut().for_each(Line::pump);
            for mut line in lobby.extract_if(.., |line| line.has_message() || line.is_closed) {
                if let Some(Ok(ticket)) = line.take()
                    && let Some(patience) = self.check_in(ticket, line, &mut arrived)?
                {
                    deadline = Deadline::after(deadline.remaining().min(patience));
                }
            }
            let missing = RankSet::range(0..size).difference(&arrived);
            match deadline.has_passed() {
                _ if missing.is_empty() => Poll::Ready(Ok(())),
                false => Poll::Pending,
                true => Poll::Ready(Err(error!(
                    Startup,
                    "{missing} of {size} did not start within RINGFUSE_START_TIMEOUT. Look at {} output, \
                     and check that all ranks have the same coordinator and secret, or the same job name",
                    missing.verb("its", "their"),
                ))),
            }
        })
        .await?;
        let full = error!(Startup, "other processes are already all {size} ranks of this job");
        self.lobby
            .take()
            .into_iter()
            .flat_map(|(_, lobby)| lobby)
            .for_each(|mut line| line.refuse(&full));
        self.lines.borrow_mut().sort_by_key(|(rank, _)| *rank);
        Ok(())
    }

    /// Returns the rank's patience, unless it is turned away and the job goes on without it.
    fn check_in(
        &self,
        ticket: Ticket,
        mut line: Line,
        arrived: &mut RankSet,
    ) -> Result<Option<Duration>> {
        let (Ticket { version, run, rank, size, who, patience }, ours) = (ticket, &self.ticket);
        if run != ours.run {
            let [theirs, ours] = [&run, &ours.run].map(|run| run.as_deref().unwrap_or_default());
            line.refuse(&error!(
                Startup,
                "{who} belongs to the job {theirs:?}, but rank 0 to {ours:?}"
            ));
            return Ok(None);
        } else if arrived.contains(rank) {
            line.refuse(&error!(Startup, "another process is already rank {rank} of this job"));
            return Ok(None);
        }
        line.who = who;
        self.lines.borrow_mut().push((rank, line));
        if version != VERSION {
            Err(error!(Config, "rank 0 runs ringfuse {VERSION} but rank {rank} runs {version}"))
        } else if size != ours.size || rank >= size {
            Err(error!(
                Config,
                "rank 0 is in a job of {} ranks but rank {rank} in one of {size}", ours.size
            ))
        } else {
            arrived.insert(rank);
            Ok(Some(patience))
        }
    }
}
