//! Asks all members of this host at once, and collects what they and the other hosts answer in time.

use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use proto::{Checked, CoordinatorReport, Layout, Rank, RankReports};

use crate::bootstrap::framed::{Frame, FramedConn};
use crate::bootstrap::{Deadline, block_on};
use crate::cli::error::Result;
use crate::sys::{self, Poller, unix};
use crate::telemetry::status::{
    JobDescription, StatusAddress, StatusReply, StatusRequest, VERSION,
};
use crate::transport::{Link, Socket};

/// A rank that has not answered after this time counts as silent. Taking stacks may take longer.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(700);
const STACKS_TIMEOUT: Duration = Duration::from_secs(2);

/// What is known about one job.
#[derive(Default)]
pub struct Job {
    pub id: String,
    /// The version of ringfuse that the job runs. It is asked only if this command has the same.
    pub version: String,
    /// The members on this host, each with its pid if that is visible from here.
    pub local_members: BTreeMap<usize, Option<u32>>,
    /// This and the following fields are empty if no member has answered.
    pub layout: Option<Layout>,
    pub command: String,
    pub age: Duration,
    pub reports: RankReports,
    /// `None` if rank 0 has not answered.
    pub coordinator: Option<CoordinatorReport>,
    connections: Vec<FramedConn>,
}

/// Returns the jobs whose ids start with `wanted`.
pub fn ask(wanted: &str, wants_stacks: bool) -> Result<Vec<Job>> {
    let deadline = Deadline::after(if wants_stacks { STACKS_TIMEOUT } else { ANSWER_TIMEOUT });
    let addresses =
        StatusAddress::all().map_err(|why| format!("cannot list the sockets in /proc: {why}"))?;
    let addresses: BTreeSet<_> =
        addresses.into_iter().filter(|it| it.job.starts_with(wanted)).collect();
    sys::allow_open_files(addresses.len());
    let poller = Arc::new(Poller::new(Duration::MAX)?);
    let mut jobs = BTreeMap::<_, Job>::new();
    for address in addresses {
        let socket = match Socket::connect_unix(&address.socket_address()?, &poller) {
            Ok(socket) => Some(socket),
            // A member that has long been frozen has no room for further connections.
            Err(why) if why.kind() == std::io::ErrorKind::WouldBlock => None,
            Err(why) if why.raw_os_error() == Some(libc::EMFILE) => return Err(why.into()),
            // The member has just ended, or the name belongs to another user.
            Err(_) => continue,
        };
        let job = jobs.entry(address.job.clone()).or_default();
        job.id = address.job;
        job.version = address.version;
        job.local_members.insert(address.member, socket.as_ref().and_then(unix::peer_pid));
        if let Some(socket) = socket
            && job.version == VERSION
        {
            let connection =
                job.connections.push_mut(FramedConn::new(Link::Socket(socket), String::new()));
            connection.send(Frame::of(&StatusRequest { wants_stacks }));
        }
    }
    let answers = poll_fn(|_| {
        jobs.values_mut().try_for_each(Job::receive)?;
        if jobs.values().all(Job::is_complete) { Poll::Ready(Ok(())) } else { Poll::Pending }
    });
    block_on(&poller, deadline.bound(answers))?.unwrap_or(Ok::<_, String>(()))?;
    // If all of a job's members have hung up without an answer, the job has just ended.
    let is_running =
        |job: &Job| job.layout.is_some() || job.connections.is_empty() || !job.is_complete();
    Ok(jobs.into_values().filter(is_running).collect())
}

impl Job {
    pub fn has_exited(&self, rank: Rank) -> bool {
        self.coordinator.as_ref().is_some_and(|it| it.exited.contains(rank))
    }

    fn receive(&mut self) -> Result<(), String> {
        for index in 0..self.connections.len() {
            self.connections[index].progress();
            while let Some(reply) = self.connections[index].take() {
                let added = reply.or(Err("it cannot be decoded")).and_then(|reply| self.add(reply));
                added.map_err(|why| {
                    format!("a rank of job {} sent a bad message: {why}", self.id)
                })?;
            }
        }
        Ok(())
    }

    /// Takes in a reply, unless it has a rank or a member that the job lacks.
    pub(super) fn add(&mut self, reply: StatusReply) -> Checked {
        match (reply, &self.layout) {
            (StatusReply::Job(JobDescription { command, age, members }), None) => {
                let has_local = self.local_members.keys().all(|&member| member < members.len());
                let layout = Layout::checked(members).filter(|_| has_local);
                self.layout = Some(layout.ok_or("no job has such members")?);
                self.command = command;
                self.age = age;
            }
            (StatusReply::Job(_), Some(_)) => {}
            (StatusReply::Report(report), Some(layout)) if report.is_plausible(layout.size()) => {
                self.coordinator = self.coordinator.take().or(report.coordinator);
                self.reports.extend(report.ranks.into_iter().map(|it| (it.rank, it)));
            }
            (StatusReply::Report(_), _) => return Err("its report does not fit the job"),
        }
        Ok(())
    }

    fn is_complete(&self) -> bool {
        let is_known = |rank| self.reports.contains_key(&rank) || self.has_exited(rank);
        self.layout.as_ref().is_some_and(|layout| (0..layout.size()).all(is_known))
            || self.connections.iter().all(|connection| connection.is_closed())
    }
}
