//! The exchange of [proofs](super::proof) at the start of each TCP connection.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::proof::{self, Credential, Identity};
use super::{Listener, Socket};
use crate::linux::{self, Poller};

/// How many handshakes may be unfinished, beyond one for each member. Then the oldest is dropped.
const STRANGERS: usize = 64;
/// A flood of strangers may push out a member's handshake too, so it is tried this often.
const ATTEMPTS: usize = 16;

/// Connects and proves `identity`. Fails with `PermissionDenied` if the other end has another key.
pub(crate) async fn dial(
    address: SocketAddr,
    poller: &Arc<Poller>,
    credential: &Credential,
    identity: Identity,
) -> io::Result<Socket> {
    let mut attempts = 1..ATTEMPTS;
    loop {
        let socket = Socket::connect(address, poller)?;
        let Err(why) = introduce(&socket, credential, identity).await else { return Ok(socket) };
        let was_dropped = matches!(
            why.kind(),
            io::ErrorKind::UnexpectedEof
                | io::ErrorKind::ConnectionReset
                | io::ErrorKind::BrokenPipe
        );
        if !was_dropped || attempts.next().is_none() {
            return Err(why);
        }
    }
}

async fn introduce(socket: &Socket, credential: &Credential, identity: Identity) -> io::Result<()> {
    let (mut challenge, mut verdict) = ([0; _], [0; _]);
    socket.read_exact(&mut challenge).await?;
    let Some(answer) = credential.answer(&challenge, linux::random()?, identity) else {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "what listens there is not ringfuse",
        ));
    };
    socket.write_all(&answer).await?;
    socket.read_exact(&mut verdict).await?;
    if !credential.is_accepted(&challenge, &answer, &verdict) {
        let why = "it has another secret, or belongs to another job";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
    }
    Ok(())
}

async fn greet(socket: Socket, credential: Credential, me: usize) -> Option<(Identity, Socket)> {
    let (challenge, mut answer) = (proof::challenge(linux::random().ok()?), [0; _]);
    socket.write_all(&challenge).await.ok()?;
    socket.read_exact(&mut answer).await.ok()?;
    let (identity, verdict) = credential.judge(&challenge, &answer, me);
    socket.write_all(&verdict).await.ok()?;
    Some((identity?, socket))
}

type Greeting = Pin<Box<dyn Future<Output = Option<(Identity, Socket)>> + Send>>;

/// A listener that hands out only connections which have proved who they are.
pub(crate) struct Acceptor {
    listener: Listener,
    credential: Credential,
    me: usize,
    capacity: usize,
    greetings: VecDeque<Greeting>,
}

impl Acceptor {
    pub fn new(listener: Listener, credential: Credential, me: usize, members: usize) -> Self {
        Self { listener, credential, me, capacity: members + STRANGERS, greetings: VecDeque::new() }
    }

    pub async fn accept(&mut self) -> io::Result<(Identity, Socket)> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    pub fn poll_accept(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<(Identity, Socket)>> {
        // One connection for each poll, so that a flood of them cannot keep the engine here.
        if let Some(socket) = self.listener.accept()? {
            if self.greetings.len() == self.capacity {
                self.greetings.pop_front();
            }
            self.greetings.push_back(Box::pin(greet(socket, self.credential.clone(), self.me)));
            context.waker().wake_by_ref();
        }
        let mut index = 0;
        while let Some(greeting) = self.greetings.get_mut(index) {
            let Poll::Ready(outcome) = greeting.as_mut().poll(context) else {
                index += 1;
                continue;
            };
            self.greetings.remove(index);
            if let Some(connection) = outcome {
                return Poll::Ready(Ok(connection));
            }
        }
        Poll::Pending
    }
}
