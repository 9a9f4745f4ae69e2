//! Runs the handshake by which both ends of a TCP connection prove that they belong to the job.
//! [`proto::auth`] defines its messages.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use proto::auth::{self, Credential, Identity};

use super::{Listener, Socket};
use crate::sys::{self, Poller};

/// How many handshakes may be unfinished at one listener, beyond one for each member. When another
/// connection arrives, the oldest unfinished handshake is dropped.
const SPARE_HANDSHAKES: usize = 64;
/// How often a member dials. A flood of other connections can make the acceptor drop a member's
/// handshake, and the member then tries again.
const ATTEMPTS: usize = 16;

/// Connects to `address` and proves `identity`. Fails with `PermissionDenied` if the other end has
/// another key.
pub(crate) async fn dial(
    address: SocketAddr,
    poller: &Arc<Poller>,
    credential: &Credential,
    identity: Identity,
) -> io::Result<Socket> {
    let dropped = [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset, ErrorKind::BrokenPipe];
    let mut retries = 1..ATTEMPTS;
    loop {
        let socket = Socket::connect(address, poller)?;
        match prove(&socket, credential, identity).await {
            Err(why) if dropped.contains(&why.kind()) && retries.next().is_some() => {}
            result => return result.map(|()| socket),
        }
    }
}

/// The dialer's side of the handshake.
async fn prove(socket: &Socket, credential: &Credential, identity: Identity) -> io::Result<()> {
    let mut challenge = [0; _];
    let mut confirmation = [0; _];
    socket.read_exact(&mut challenge).await?;
    let Some(answer) = credential.answer(&challenge, sys::random()?, identity) else {
        return Err(io::Error::new(ErrorKind::InvalidData, "what listens there is not ringfuse"));
    };
    socket.write_all(&answer).await?;
    socket.read_exact(&mut confirmation).await?;
    if !credential.is_accepted(&challenge, &answer, &confirmation) {
        let why = "it has another secret, or belongs to another job";
        return Err(io::Error::new(ErrorKind::PermissionDenied, why));
    }
    Ok(())
}

/// The acceptor's side of the handshake. Returns `None` unless the dialer proves who it is.
async fn verify(socket: Socket, credential: Credential, me: usize) -> Option<(Identity, Socket)> {
    let challenge = auth::challenge(sys::random().ok()?);
    let mut answer = [0; _];
    socket.write_all(&challenge).await.ok()?;
    socket.read_exact(&mut answer).await.ok()?;
    let (identity, confirmation) = credential.verify(&challenge, &answer, me);
    socket.write_all(&confirmation).await.ok()?;
    Some((identity?, socket))
}

type Handshake = Pin<Box<dyn Future<Output = Option<(Identity, Socket)>> + Send>>;

/// A listener that returns only those connections whose dialers have proved who they are.
pub(crate) struct AuthListener {
    listener: Listener,
    credential: Credential,
    me: usize,
    capacity: usize,
    /// The unfinished handshakes, oldest first.
    pending: VecDeque<Handshake>,
}

impl AuthListener {
    pub fn new(listener: Listener, credential: Credential, me: usize, members: usize) -> Self {
        let capacity = members + SPARE_HANDSHAKES;
        Self { listener, credential, me, capacity, pending: VecDeque::new() }
    }

    pub async fn accept(&mut self) -> io::Result<(Identity, Socket)> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    pub fn poll_accept(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<(Identity, Socket)>> {
        // Each poll accepts one connection, so that a flood of them cannot keep the engine here.
        if let Some(socket) = self.listener.accept()? {
            if self.pending.len() == self.capacity {
                self.pending.pop_front();
            }
            self.pending.push_back(Box::pin(verify(socket, self.credential.clone(), self.me)));
            context.waker().wake_by_ref();
        }
        let mut index = 0;
        while let Some(handshake) = self.pending.get_mut(index) {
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
