//! Letters between the processes of an elastic job. A connection carries them one way, and is made
//! when the first is sent. What cannot be sent at once is dropped, which the rules allow for.
//!
//! Each process has a local socket that is named after its id, and hands its [`Will`] to whomever it
//! calls on this host. When the kernel refuses a connection to that name, the process is dead.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{self, UnixListener};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::will::Will;
use super::{Doors, Whereabouts, address};
use crate::bootstrap::door::poll_same_user;
use crate::bootstrap::line::{Frame, Line};
use crate::bootstrap::network::{self, Route};
use crate::config::Settings;
use crate::error::{Error, Result, error};
use crate::linux::{self, Poller, unix};
use crate::protocol::limits;
use crate::protocol::succession::{Letter, Peer, PeerId, Recipient, Roster, Testament};
use crate::transport::{Acceptor, Credential, Listener, Socket};

/// How often a process whose connections have closed is looked for.
const PROBES: Duration = Duration::from_millis(5);
/// How many letters may wait for one that does not read.
const BACKLOG: usize = 4;

pub(crate) enum Mail {
    Letter(Letter),
    Death(PeerId, Testament),
    /// Nothing listens at this process's addresses.
    Refusal(PeerId),
    /// A door has turned this process away.
    Rejection(Error),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Peer(PeerId),
    Door(usize),
}

type Call = Pin<Box<dyn Future<Output = Result<Socket, Vec<io::Error>>>>>;

pub(crate) struct Post {
    pub me: Peer,
    pub poller: Arc<Poller>,
    doors: Doors,
    will: Will,
    recorded: Testament,
    listeners: Vec<Listener>,
    acceptors: Vec<Acceptor>,
    /// The network's doors that lead to this host, while this process holds none.
    own_doors: Vec<usize>,
    _meeting_port: Option<OwnedFd>,
    /// Local connections whose will has not come yet.
    arrivals: Vec<Socket>,
    /// Each with its sender, if that is on this host.
    incoming: Vec<(Option<PeerId>, Line)>,
    outgoing: BTreeMap<Target, Line>,
    /// Each with the latest letter for it.
    calls: BTreeMap<Target, (Call, Frame)>,
    wills: BTreeMap<PeerId, Will>,
    next_probe: Duration,
    mail: VecDeque<Mail>,
}

impl Post {
    pub fn open(whereabouts: &Whereabouts, settings: &Settings) -> Result<Self> {
        let failed = |why| error!(Startup, "this process cannot listen for the others: {why}");
        let id = PeerId(u128::from_le_bytes(linux::random().map_err(failed)?));
        let poller = Arc::new(Poller::new(settings.peer_timeout).map_err(failed)?);
        let who = format!("{}, pid {}", linux::hostname(), std::process::id());
        let mut me =
            Peer { id, seat: whereabouts.seat, who, addresses: Vec::new(), meeting_port: 0 };
        let listen = |name| Listener::new(UnixListener::bind_addr(&name)?.into(), &poller);
        let mut listeners = vec![listen(name_of(id)).map_err(failed)?];
        let (mut acceptors, mut own_doors, mut reserved) = (Vec::new(), Vec::new(), None);
        match &whereabouts.doors {
            Doors::Host { job } => {
                let (first, most) = (usize::from(me.seat != Some(0)), limits::ELASTIC_LOCAL_RANKS);
                let door = (first..most).find_map(|door| listen(name_of_door(job, door)).ok());
                listeners.push(door.ok_or_else(|| {
                    error!(Config, "an elastic job can have {most} processes on one host")
                })?);
            }
            Doors::Network { addresses, secret } => {
                let own = address::own(addresses, settings.interface.as_deref())?;
                let route = Route::of_coordinator(&SocketAddr::new(own[0], 0).to_string());
                let (listener, _) = route.listen(0, &poller).map_err(failed)?;
                let at = listener.address().map_err(failed)?;
                me.addresses = own.into_iter().map(|ip| (ip, at.port()).into()).collect();
                acceptors.push(acceptor(listener, credential_of(secret, id)));
                let (socket, port) = route.reserve().map_err(failed)?;
                (reserved, me.meeting_port) = (Some(socket), port);
                own_doors
                    .extend((0..addresses.len()).filter(|&at| address::is_here(&addresses[at])));
            }
        }
        let (recorded, arrivals, incoming, outgoing, calls, wills, mail) = Default::default();
        let mut post = Self {
            will: Will::new(id).map_err(failed)?,
            me,
            poller,
            doors: whereabouts.doors.clone(),
            recorded,
            listeners,
            acceptors,
            own_doors,
            _meeting_port: reserved,
            arrivals,
            incoming,
            outgoing,
            calls,
            wills,
            next_probe: Duration::ZERO,
            mail,
        };
        post.take_door(whereabouts.seat == Some(0));
        Ok(post)
    }

    /// Must come before the letters that rest on it are sent.
    pub fn record(&mut self, testament: Testament) -> io::Result<()> {
        if testament != self.recorded {
            self.will.write(&testament)?;
            self.recorded = testament;
        }
        Ok(())
    }

    /// Gives this process's will to the members on its host, and takes a door that has come free.
    pub fn enter(&mut self, roster: &Roster) {
        self.outgoing.retain(|target, _| matches!(target, Target::Peer(id) if roster.has(*id)));
        self.calls.retain(|target, _| matches!(target, Target::Peer(_)));
        let me = self.me.id;
        for member in roster.members.iter().filter(|member| member.id != me) {
            let _ = self.connect_locally(Target::Peer(member.id), &name_of(member.id));
        }
        self.take_door(true);
    }

    pub fn send(&mut self, to: &Recipient, letter: &Letter) {
        let frame = Frame::of(letter);
        let doors = match (to, &self.doors) {
            (Recipient::Peer(peer), _) => return self.send_to_peer(peer, frame),
            (Recipient::FirstDoor, _) => 0..1,
            (Recipient::OtherDoors, Doors::Host { .. }) => 1..limits::ELASTIC_LOCAL_RANKS,
            (Recipient::OtherDoors, Doors::Network { addresses, .. }) => 1..addresses.len(),
        };
        for door in doors {
            let target = Target::Door(door);
            match self.doors.clone() {
                Doors::Host { job } => {
                    drop(self.connect_locally(target, &name_of_door(&job, door)))
                }
                Doors::Network { addresses, secret } => {
                    let resolve = || address::resolve(&addresses[door]);
                    self.call(target, resolve, Credential::new(&secret).within(b"door"), &frame);
                }
            }
            self.write(target, frame.clone());
        }
    }

    /// Whether all that was sent has left.
    pub fn is_flushed(&self) -> bool {
        self.calls.is_empty() && self.outgoing.values().all(Line::is_flushed)
    }

    /// Does what the sockets allow, and returns what has come.
    pub fn collect(&mut self, context: &mut Context<'_>, now: Duration) -> VecDeque<Mail> {
        self.poller.find_cuts(now);
        self.finish_calls(context);
        self.outgoing.retain(|_, line| {
            line.pump();
            !line.is_closed
        });
        self.accept(context);
        self.incoming.retain_mut(|(_, line)| {
            line.pump();
            let letters = std::iter::from_fn(|| line.take()).flatten();
            self.mail.extend(letters.map(Mail::Letter));
            !line.is_closed
        });
        // A probe wakes a living process, which might probe back.
        let is_due = now >= self.next_probe;
        if is_due {
            self.next_probe = now + PROBES;
        }
        self.wills.retain(|&id, will| {
            let is_dead = is_due
                && !self.incoming.iter().any(|(sender, _)| *sender == Some(id))
                && unix::connect(&name_of(id)).is_err_and(|why| is_refusal(&why));
            if is_dead && let Ok(testament) = will.read() {
                self.mail.push_back(Mail::Death(id, testament));
            }
            !is_dead
        });
        std::mem::take(&mut self.mail)
    }

    /// Only rank 0 and members take the first door, since a job is founded there.
    fn take_door(&mut self, may_be_first: bool) {
        let Doors::Network { addresses, secret } = &self.doors else { return };
        let listen = |&door: &usize| {
            let port = network::check_coordinator(&addresses[door]).ok()?;
            Route::of_coordinator(&addresses[door]).listen(port, &self.poller).ok()
        };
        let mut doors = self.own_doors.iter().filter(|&&door| door > 0 || may_be_first);
        if let Some((listener, _)) = doors.find_map(listen) {
            self.acceptors.push(acceptor(listener, Credential::new(secret).within(b"door")));
            self.own_doors.clear();
        }
    }

    fn send_to_peer(&mut self, peer: &Peer, frame: Frame) {
        let target = Target::Peer(peer.id);
        if self.connect_locally(target, &name_of(peer.id)).is_err_and(|why| is_refusal(&why)) {
            match &self.doors {
                Doors::Host { .. } => self.mail.push_back(Mail::Refusal(peer.id)),
                Doors::Network { secret, .. } => {
                    self.call(
                        target,
                        || peer.addresses.clone(),
                        credential_of(secret, peer.id),
                        &frame,
                    );
                }
            }
        }
        self.write(target, frame);
    }

    fn connect_locally(&mut self, target: Target, name: &net::SocketAddr) -> io::Result<()> {
        if !self.outgoing.contains_key(&target) {
            let socket = Socket::new(unix::connect(name)?, &self.poller)?;
            if !unix::peer_is_same_user(&socket) {
                return Err(ErrorKind::PermissionDenied.into());
            }
            unix::send_file(&socket, self.will.as_fd())?;
            self.outgoing.insert(target, Line::new(socket, String::new()));
        }
        Ok(())
    }

    fn call(
        &mut self,
        target: Target,
        addresses: impl FnOnce() -> Vec<SocketAddr>,
        credential: Credential,
        frame: &Frame,
    ) {
        if let Some((_, latest)) = self.calls.get_mut(&target) {
            latest.clone_from(frame);
        } else if !self.outgoing.contains_key(&target) {
            let call = address::call(addresses(), credential, self.poller.clone());
            self.calls.insert(target, (Box::pin(call), frame.clone()));
        }
    }

    fn write(&mut self, target: Target, frame: Frame) {
        if let Some(line) = self.outgoing.get_mut(&target).filter(|line| line.backlog() < BACKLOG) {
            line.send(frame);
        }
    }

    fn finish_calls(&mut self, context: &mut Context<'_>) {
        self.calls.retain(|&target, (call, frame)| {
            let Poll::Ready(outcome) = call.as_mut().poll(context) else { return true };
            let has_other_secret = |why: &io::Error| {
                why.kind() == ErrorKind::PermissionDenied && why.raw_os_error().is_none()
            };
            match (outcome, target, &self.doors) {
                (Ok(socket), ..) => {
                    let mut line = Line::new(socket, String::new());
                    line.send(frame.clone());
                    self.outgoing.insert(target, line);
                }
                (Err(failures), Target::Peer(id), _)
                    if failures.iter().all(|why| is_refusal(why) || has_other_secret(why)) =>
                {
                    self.mail.push_back(Mail::Refusal(id));
                }
                (Err(failures), Target::Door(door), Doors::Network { addresses, .. })
                    if failures.iter().any(has_other_secret) =>
                {
                    self.mail.push_back(Mail::Rejection(error!(
                        Config,
                        "what listens at {} has another secret, or is not an elastic job. Check \
                         RINGFUSE_SECRET",
                        addresses[door]
                    )));
                }
                _ => {}
            }
            false
        });
    }

    /// A connection that cannot be accepted now is a lost letter.
    fn accept(&mut self, context: &mut Context<'_>) {
        for acceptor in &mut self.acceptors {
            while let Poll::Ready(Ok((_, socket))) = acceptor.poll_accept(context) {
                self.incoming.push((None, Line::new(socket, String::new())));
            }
        }
        for listener in &self.listeners {
            while let Poll::Ready(Ok(socket)) = poll_same_user(listener) {
                self.arrivals.push(socket);
            }
        }
        for socket in std::mem::take(&mut self.arrivals) {
            let will = unix::receive_file(&socket).map(Will::from);
            match will.and_then(|will| Ok((will.owner()?, will))) {
                Ok((owner, will)) => {
                    self.wills.insert(owner, will);
                    self.incoming.push((Some(owner), Line::new(socket, String::new())));
                }
                Err(why) if why.kind() == ErrorKind::WouldBlock => self.arrivals.push(socket),
                Err(_) => {}
            }
        }
    }
}

fn name_of(id: PeerId) -> net::SocketAddr {
    unix::address(&format!("elastic process {:x}", id.0))
}

fn name_of_door(job: &str, door: usize) -> net::SocketAddr {
    unix::address(&format!("elastic door {door} of {job}"))
}

/// A process that has since taken the port of the one with this id cannot prove it.
fn credential_of(secret: &[u8], id: PeerId) -> Credential {
    Credential::new(secret).within(&id.0.to_le_bytes())
}

fn acceptor(listener: Listener, credential: Credential) -> Acceptor {
    Acceptor::new(listener, credential, 0, limits::ELASTIC_LOCAL_RANKS)
}

fn is_refusal(why: &io::Error) -> bool {
    why.kind() == ErrorKind::ConnectionRefused
}
