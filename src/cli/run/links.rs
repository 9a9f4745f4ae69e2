//! The supervisor's way to each host: a direct one to its own, and a connection to every other.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::process::ExitStatus;
use std::thread::JoinHandle;

use crossbeam::channel::{Receiver, Sender, unbounded};
use rustix::process::Pid;

use super::clock;
use super::hosts::{Host, HostId};
use super::local_ranks::{LocalRanks, OpenOutput};
use super::logins::{Logins, MAX_TRIES};
use super::messages::{Command, Event, Setup};
use super::ssh::{Connection, RemoteShell};
use crate::cli::error::Result;

pub struct Links {
    remote_shell: RemoteShell,
    logins: Logins,
    connections: BTreeMap<HostId, Connection>,
    sender: Sender<(HostId, Event)>,
    /// The events of the other hosts.
    pub remote_events: Receiver<(HostId, Event)>,
    local_id: Option<HostId>,
    /// This exists even if no rank runs here, because it also reaps and kills the other children.
    local: LocalRanks,
}

impl Links {
    pub fn new(local_setup: Setup, remote_shell: RemoteShell) -> Result<Self> {
        let format = remote_shell.format.clone();
        let open_output: OpenOutput = Box::new(move |rank, stream| {
            (!format.is_plain())
                .then(|| Box::new(format.open(rank, stream)) as Box<dyn Write + Send>)
        });
        let local = LocalRanks::new(local_setup, open_output, None)?;
        let (logins, connections) = Default::default();
        let (sender, remote_events) = unbounded();
        Ok(Self { remote_shell, logins, connections, sender, remote_events, local_id: None, local })
    }

    /// The host answers with the event `Ready` or `Closed`.
    pub fn open(&mut self, id: HostId, host: &Host) {
        if host.is_local {
            self.local_id = Some(id);
            return self.local.open();
        }
        self.logins.request(id, &host.name, clock::now());
    }

    /// Starts the logins whose turn has come.
    pub fn start_logins(&mut self) {
        for (id, host) in self.logins.poll(clock::now()) {
            let sender = self.sender.clone();
            match self.remote_shell.connect(&host, move |event| drop(sender.send((id, event)))) {
                Ok(connection) => _ = self.connections.insert(id, connection),
                Err(why) => drop(self.sender.send((id, Event::Closed(why.to_string())))),
            }
        }
    }

    /// The host answers with the event `Closed`.
    pub fn close(&mut self, id: HostId) {
        match self.connections.get_mut(&id) {
            Some(connection) => connection.close(),
            None => drop(self.sender.send((id, Event::Closed(String::new())))),
        }
    }

    pub fn send(&mut self, id: HostId, command: Command) {
        match self.connections.get_mut(&id) {
            Some(connection) => connection.send(command),
            None if self.local_id == Some(id) => self.local.execute(command),
            None => {}
        }
    }

    /// Whether [`poll`](Self::poll) has something to return that neither a signal nor
    /// `remote_events` will announce.
    pub fn has_local_events(&self) -> bool {
        self.local.has_events()
    }

    /// Returns the events of all hosts. This reaps every child of the process, and passes those that
    /// are no ranks to `on_other_exit`.
    pub fn poll(&mut self, mut on_other_exit: impl FnMut(Pid, ExitStatus)) -> Vec<(HostId, Event)> {
        let local = self.local.poll(|pid, status| {
            self.connections.values_mut().for_each(|connection| connection.on_child_exit(pid));
            on_other_exit(pid, status);
        });
        let local = local.into_iter().filter_map(|event| Some((self.local_id?, event)));
        let events: Vec<_> = local.chain(self.remote_events.try_iter()).collect();
        events.into_iter().filter_map(|(id, event)| Some((id, self.follow(id, event)?))).collect()
    }

    /// Keeps the logins and the connections up to date. Returns the event that the supervisor gets.
    fn follow(&mut self, id: HostId, event: Event) -> Option<Event> {
        match event {
            Event::Ready(_) => self.logins.finish(id),
            Event::Closed(_) => {
                self.logins.finish(id);
                self.connections.remove(&id);
            }
            Event::LoginDropped if self.logins.retry(id, clock::now()) => {
                self.connections.remove(&id);
                return None;
            }
            Event::LoginDropped => {
                let why = format!(
                    "the login has been dropped {MAX_TRIES} times. An ssh server does that when it \
                     has too many unfinished logins (MaxStartups), or when it bars this host"
                );
                return self.follow(id, Event::Closed(why));
            }
            _ => {}
        }
        Some(event)
    }

    /// Ends all connections, kills all descendants of this process, and returns the threads that print their last output.
    pub fn finish(self) -> Vec<JoinHandle<io::Result<()>>> {
        drop(self.connections);
        self.local.into_forwarders().collect()
    }
}
