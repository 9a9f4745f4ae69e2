//! Starts a TCP connection. Both ends prove that they belong to the job, as [`link::handshake`] defines.
//! The dialer then sends a sealed *request*, and the acceptor a sealed *reply*.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use link::handshake::{self, Initiator};
use link::{Credential, Session, TAG_BYTES};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Listener, Socket};
use crate::sys::Poller;

/// The size of a request or a reply. It is fixed, so that neither end reads beyond the handshake.
const TEXT_BYTES: usize = 64;
/// How many handshakes may be unfinished at one listener, beyond one for each member. When another
/// connection arrives, the oldest unfinished handshake is dropped.
const SPARE_HANDSHAKES: usize = 64;
/// How long an acceptor keeps an unfinished handshake.
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);
/// How often one call dials. A handshake may be damaged or reset, or dropped in a flood of others.
const ATTEMPTS: usize = 4;
/// The kernel repeats an unanswered SYN less and less often, and would notice the end of an outage
/// seconds late. So another connection is begun after this time, while the latest ones stay open.
const SYN_INTERVAL: Duration = Duration::from_millis(250);
const OPEN_SYNS: usize = 4;

/// Connects to `address`, sends `request` and returns the reply. The future must be polled a few times
/// a second, also without news.
pub(crate) async fn dial<Reply: DeserializeOwned>(
    address: SocketAddr,
    poller: Arc<Poller>,
    credential: Credential,
    request: impl Serialize,
) -> io::Result<(Socket, Session, Reply)> {
    let request = encode(&request);
    let mut retries = 1..ATTEMPTS;
    loop {
        let socket = connect(address, &poller).await?;
        // The acceptor may already use the connection when this dial fails or is dropped. It would take an
        // orderly close for the end of this process.
        socket.reset_on_close(true);
        match prove(&socket, &credential, &request).await {
            Ok((session, reply)) => {
                socket.reset_on_close(false);
                return Ok((socket, session, reply));
            }
            Err(why) if is_wrong_key(&why) || is_refused(&why) || retries.next().is_none() => {
                return Err(why);
            }
            Err(_) => {}
        }
    }
}

/// Whether [`dial`] has failed because the other end has another key. The same kind of error with a
/// code comes from the kernel, for example from a firewall.
pub(crate) fn is_wrong_key(why: &io::Error) -> bool {
    why.kind() == ErrorKind::PermissionDenied && why.raw_os_error().is_none()
}

/// Whether nothing seems to listen at the address. A stray reset looks the same.
pub(crate) fn is_refused(why: &io::Error) -> bool {
    why.kind() == ErrorKind::ConnectionRefused
}

/// Returns the first socket that has connected or has failed to.
async fn connect(address: SocketAddr, poller: &Arc<Poller>) -> io::Result<Socket> {
    let mut sockets = VecDeque::<Socket>::new();
    let mut next = Instant::now();
    poll_fn(|_| {
        let answered = sockets.iter().position(Socket::has_finished_connecting);
        if let Some(socket) = answered.and_then(|index| sockets.remove(index)) {
            return Poll::Ready(Ok(socket));
        }
        if Instant::now() >= next {
            next = Instant::now() + SYN_INTERVAL;
            if sockets.len() == OPEN_SYNS {
                sockets.pop_front();
            }
            sockets.push_back(Socket::connect(address, poller)?);
        }
        Poll::Pending
    })
    .await
}

/// The dialer's side of the handshake.
async fn prove<Reply: DeserializeOwned>(
    socket: &Socket,
    credential: &Credential,
    request: &[u8; TEXT_BYTES],
) -> io::Result<(Session, Reply)> {
    let (dialer, mut message) = Initiator::start(credential)?;
    socket.write_all(&message).await?;
    socket.read_exact(&mut message).await?;
    let mut session = dialer.finish(&message)?;
    socket.write_all(&seal(&mut session, request)).await?;
    let reply = receive(socket, &mut session).await?;
    Ok((session, reply))
}

/// The acceptor's side of the handshake, up to the request. Returns `None` unless the dialer has the key.
async fn verify<Request: DeserializeOwned>(
    socket: Socket,
    credential: Credential,
) -> Option<(Request, Accepted)> {
    let mut message = [0; _];
    socket.read_exact(&mut message).await.ok()?;
    let (answer, session) = handshake::accept(&credential, &message).ok()?;
    socket.write_all(&answer).await.ok()?;
    let mut session = session?;
    let request = receive(&socket, &mut session).await.ok()?;
    Some((request, Accepted { socket, session }))
}

fn encode(value: &impl Serialize) -> [u8; TEXT_BYTES] {
    let mut text = [0; _];
    postcard::to_slice(value, &mut text).expect("requests and replies are limited in size");
    text
}

fn seal(session: &mut Session, text: &[u8; TEXT_BYTES]) -> [u8; TEXT_BYTES + TAG_BYTES] {
    let mut sealed = [0; _];
    session.seal(text, &mut sealed);
    sealed
}

async fn receive<T: DeserializeOwned>(socket: &Socket, session: &mut Session) -> io::Result<T> {
    let mut sealed = [0; TEXT_BYTES + TAG_BYTES];
    let mut text = [0; TEXT_BYTES];
    socket.read_exact(&mut sealed).await?;
    session.open(&sealed, &mut text)?;
    postcard::from_bytes(&text).map_err(|why| io::Error::new(ErrorKind::InvalidData, why))
}

/// A connection whose dialer has proved that it has the key, and waits for the reply.
pub(crate) struct Accepted {
    pub socket: Socket,
    session: Session,
}

impl Accepted {
    /// Returns `None` if the connection has broken. The dialer then tries again.
    pub fn reply(mut self, reply: &impl Serialize) -> Option<(Socket, Session)> {
        let sealed = seal(&mut self.session, &encode(reply));
        // A new socket has room for this.
        let count = self.socket.write(&[IoSlice::new(&sealed)]).ok()?;
        (count == sealed.len()).then_some((self.socket, self.session))
    }
}

type Handshake<Request> = Pin<Box<dyn Future<Output = Option<(Request, Accepted)>> + Send>>;

/// A listener that returns only those connections whose dialers have the key.
pub(crate) struct AuthListener<Request> {
    listener: Listener,
    credential: Credential,
    capacity: usize,
    /// The unfinished handshakes and their deadlines, oldest first.
    pending: VecDeque<(Handshake<Request>, Instant)>,
}

impl<Request: DeserializeOwned + Send + 'static> AuthListener<Request> {
    pub fn new(listener: Listener, credential: Credential, members: usize) -> Self {
        let capacity = members + SPARE_HANDSHAKES;
        Self { listener, credential, capacity, pending: VecDeque::new() }
    }

    pub fn poll_accept(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<(Request, Accepted)>> {
        self.pending.pop_front_if(|(_, deadline)| Instant::now() > *deadline);
        // Each poll accepts one connection, so that a flood of them cannot keep the engine here.
        let socket = self.listener.accept().inspect_err(|_| {
            // The process is probably out of descriptors, and this frees one.
            self.pending.pop_front();
        })?;
        if let Some(socket) = socket {
            if self.pending.len() == self.capacity {
                self.pending.pop_front();
            }
            let handshake = Box::pin(verify(socket, self.credential.clone()));
            self.pending.push_back((handshake, Instant::now() + HANDSHAKE_TIME));
            context.waker().wake_by_ref();
        }
        let mut index = 0;
        while let Some((handshake, _)) = self.pending.get_mut(index) {
            let Poll::Ready(outcome) = handshake.as_mut().poll(context) else {
                index += 1;
                continue;
            };
            self.pending.remove(index);
            if let Some(connection) = outcome {
                return Poll::Ready(Ok(connection));
            }
        }
        Poll::Pending
    }
}
