//! Proof, at the start of each TCP connection, that both ends belong to this job.
//!
//! ```text
//! acceptor -> dialer   magic, nonce
//! dialer -> acceptor   nonce, identity, MAC("dial", both nonces, identity)
//! acceptor -> dialer   MAC("accept", both nonces, identity)
//! ```
//!
//! The parts have fixed sizes, and nothing is decoded before its MAC has been checked. What follows
//! on the connection is neither encrypted nor authenticated again.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::{Listener, Socket};
use crate::linux::{self, Poller};

const MAGIC: [u8; 8] = *b"ringfuse";
const NONCE: usize = 16;
const IDENTITY: usize = 9;
const MAC: usize = blake3::OUT_LEN;
/// How many handshakes may be unfinished, beyond one for each member. Then the oldest is dropped.
const STRANGERS: usize = 64;

/// The key that the members of one generation of one job share.
#[derive(Clone)]
pub(crate) struct Credential([u8; blake3::KEY_LEN]);

impl Credential {
    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("ringfuse connection key 1", secret))
    }

    /// A key that is good only within `scope`, such as one run of a job.
    pub fn within(&self, scope: &[u8]) -> Self {
        Self(*blake3::keyed_hash(&self.0, scope).as_bytes())
    }

    fn mac(&self, role: &[u8], challenge: &[u8], answer: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &[role, challenge, answer].concat())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Purpose {
    Rendezvous,
    Control,
    Data,
}

/// Who dials whom, and what for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Identity {
    pub from: usize,
    pub to: usize,
    pub purpose: Purpose,
}

impl Identity {
    fn to_bytes(self) -> Vec<u8> {
        [
            &(self.from as u32).to_le_bytes()[..],
            &(self.to as u32).to_le_bytes(),
            &[self.purpose as u8],
        ]
        .concat()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (from, rest) = bytes.split_first_chunk()?;
        let (to, rest) = rest.split_first_chunk()?;
        let purpose = *[Purpose::Rendezvous, Purpose::Control, Purpose::Data]
            .get(usize::from(*rest.first()?))?;
        Some(Self {
            from: u32::from_le_bytes(*from) as usize,
            to: u32::from_le_bytes(*to) as usize,
            purpose,
        })
    }
}

/// Connects and proves `identity`. Fails with `PermissionDenied` if the other end has another key.
pub(crate) async fn dial(
    address: SocketAddr,
    poller: &Arc<Poller>,
    credential: &Credential,
    identity: Identity,
) -> io::Result<Socket> {
    let socket = Socket::connect(address, poller)?;
    let mut challenge = [0; MAGIC.len() + NONCE];
    socket.read_exact(&mut challenge).await?;
    if !challenge.starts_with(&MAGIC) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            "what listens there is not ringfuse",
        ));
    }
    let answer = [&linux::random::<NONCE>()?[..], &identity.to_bytes()].concat();
    socket
        .write_all(&[&answer[..], credential.mac(b"dial", &challenge, &answer).as_bytes()].concat())
        .await?;
    let mut proof = [0; MAC];
    socket.read_exact(&mut proof).await?;
    if credential.mac(b"accept", &challenge, &answer) != proof {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "it has another secret, or belongs to another job",
        ));
    }
    Ok(socket)
}

async fn greet(socket: Socket, credential: Credential, me: usize) -> Option<(Identity, Socket)> {
    let challenge = [&MAGIC[..], &linux::random::<NONCE>().ok()?].concat();
    socket.write_all(&challenge).await.ok()?;
    let mut reply = [0; NONCE + IDENTITY + MAC];
    socket.read_exact(&mut reply).await.ok()?;
    let (answer, mac) = reply.split_at(NONCE + IDENTITY);
    // Comparing a `Hash` takes constant time.
    let proven = credential.mac(b"dial", &challenge, answer) == *mac;
    let identity = proven
        .then(|| Identity::from_bytes(&answer[NONCE..]))
        .flatten()
        .filter(|identity| identity.to == me);
    // Zeros tell a dialer with the wrong secret why it is dropped, and nothing about ours.
    let proof = identity.map_or([0; MAC], |_| credential.mac(b"accept", &challenge, answer).into());
    socket.write_all(&proof).await.ok()?;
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
