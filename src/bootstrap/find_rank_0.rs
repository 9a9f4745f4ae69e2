//! Tells all ranks where rank 0 is, through anything that already connects them: a [`Bootstrap`].
//!
//! [`find_rank_0`] takes three steps:
//!
//! 1. Rank 0 names the job, binds a Unix socket of that name, and broadcasts the name.
//! 2. Each rank says whether it can reach that socket, and so is on rank 0's host. It adds a new
//!    public key.
//! 3. Rank 0 broadcasts the [`Contact`]. It opens a port only if some rank is on another host.
//!
//! No secret passes through the bootstrap. At its port, rank 0 admits the public keys of the second step.
//!
//! If rank 0 fails, it broadcasts its error, so that the other ranks do not wait for it.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::{self, UnixListener};

use link::{Credential, KeyPair, PublicKey};
use proto::Rank;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::address::{RENDEZVOUS_SCOPE, RendezvousAddress};
use super::network;
use crate::config::Settings;
use crate::error::{Error, Result, error};
use crate::sys::{self, unix};

/// The size of a broadcast. In hexadecimal, it must fit in one of PMI's lines of 1,024 bytes.
const MESSAGE_BYTES: usize = 400;
/// How much of a message is left for an error's text, or for addresses beside a public key.
const CONTENT_BYTES: usize = MESSAGE_BYTES - 48;

/// Carries a few bytes between the ranks of a job that has not started yet. All ranks make the same
/// calls in the same order, with slices of the same length.
///
/// There is no allgather, because through a store that would take time in the square of the size.
pub trait Bootstrap {
    /// Why bytes were not carried, or why the job cannot start.
    type Error: From<Error>;

    /// This process's rank.
    fn rank(&self) -> Rank;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Returns the bytes of all ranks on rank 0, one rank's after another, and none elsewhere.
    fn gather(&mut self, own: &[u8]) -> Result<Vec<u8>, Self::Error>;

    /// Returns rank 0's bytes on all ranks.
    fn broadcast(&mut self, own: &[u8]) -> Result<Vec<u8>, Self::Error>;
}

/// Which settings apply to a job. Rank 0 makes up what they do not give.
#[derive(Clone, Copy, Default)]
pub(crate) struct UserChoices {
    /// Whether `RINGFUSE_COORDINATOR`, if it is set, is the address of this job's rank 0.
    pub use_coordinator: bool,
    /// Whether `RINGFUSE_SECRET`, if it is set, takes the place of the public keys. The job is then
    /// safe even from someone who can change the bootstrap's bytes.
    pub use_secret: bool,
}

/// What a rank says in the second step, before its public key.
enum Answer {
    Here,
    Elsewhere,
    Failed,
}

const ANSWER_BYTES: usize = 1 + size_of::<PublicKey>();

/// How the other ranks reach rank 0.
#[derive(Serialize, Deserialize)]
enum Contact {
    /// Through a Unix socket.
    SameHost,
    /// At `RINGFUSE_COORDINATOR`.
    Coordinator,
    /// At a port that rank 0 has opened. Without its public key, the ranks use `RINGFUSE_SECRET`.
    Port { addresses: Vec<SocketAddr>, key: Option<PublicKey> },
}

/// Returns a new name for the job, and rank 0's address. All ranks must call this together.
pub(crate) fn find_rank_0<B: Bootstrap>(
    bootstrap: &mut B,
    settings: &Settings,
    choices: UserChoices,
) -> Result<(String, RendezvousAddress), B::Error> {
    let mut probe = None;
    let job: String = from_rank_0(bootstrap, || {
        let failed = |why| error!(System, "cannot name the job: {why}");
        let job = format!("{:032x}", u128::from_le_bytes(sys::random().map_err(failed)?));
        probe = Some(UnixListener::bind_addr(&probe_address(&job)).map_err(failed)?);
        Ok(job)
    })?;

    let keys = KeyPair::generate().map_err(|why| error!(System, "{why}"))?;
    let own = if is_on_rank_0s_host(&job) { Answer::Here } else { Answer::Elsewhere };
    let answers = bootstrap.gather(&[&[own as u8], &keys.public[..]].concat())?;
    let (answers, dialers): (Vec<_>, BTreeSet<_>) = answers
        .as_chunks::<ANSWER_BYTES>()
        .0
        .iter()
        .map(|&[answer, key @ ..]| (answer, key))
        .unzip();
    let spans_hosts = answers.contains(&(Answer::Elsewhere as u8));
    drop(probe);

    let secret = settings.secret.as_ref().filter(|_| choices.use_secret);
    let mut listener = None;
    let contact = from_rank_0(bootstrap, || {
        if let Some(rank) = answers.iter().position(|&answer| answer == Answer::Failed as u8) {
            Err(error!(Startup, "rank {rank} has failed to start, and has reported why"))
        } else if choices.use_coordinator && settings.coordinator.is_some() {
            Ok(Contact::Coordinator)
        } else if spans_hosts {
            let (socket, addresses) = open_port(settings)?;
            listener = Some(socket);
            Ok(Contact::Port { addresses, key: secret.is_none().then_some(keys.public) })
        } else {
            Ok(Contact::SameHost)
        }
    })?;
    let credential = |key_of_rank_0| match (key_of_rank_0, secret) {
        (None, Some(secret)) => Ok(Credential::of_secret(secret.0.as_bytes(), RENDEZVOUS_SCOPE)),
        (Some(_), None) if bootstrap.rank() == 0 => {
            Ok(Credential::Acceptor { own: keys, dialers: dialers.into() })
        }
        (Some(acceptor), None) => Ok(Credential::Dialer { own: keys, acceptor }),
        (None, None) => Err(unset("RINGFUSE_SECRET")),
        // The key may be that of someone who poses as rank 0.
        (Some(_), Some(_)) => Err(error!(
            Config,
            "RINGFUSE_SECRET is set on rank {}, but not on rank 0",
            bootstrap.rank()
        )),
    };
    let address = contact.into_address(&job, listener, credential, settings)?;
    Ok((job, address))
}

/// Takes the place of [`find_rank_0`] on a rank that has failed before it, so that the others fail too.
/// Returns the error.
pub(crate) fn fail_together<B: Bootstrap>(bootstrap: &mut B, error: Error) -> B::Error {
    // These calls end in errors too, which would only hide the cause.
    if from_rank_0::<String, _>(bootstrap, || Err(error.clone())).is_ok()
        && bootstrap.gather(&[Answer::Failed as u8; ANSWER_BYTES]).is_ok()
    {
        let _ = bootstrap.broadcast(&[0; MESSAGE_BYTES]);
    }
    error.into()
}

fn probe_address(job: &str) -> net::SocketAddr {
    unix::address(&format!("host probe of {job}"))
}

fn is_on_rank_0s_host(job: &str) -> bool {
    match unix::connect(&probe_address(job)) {
        Ok(_) => true,
        // Rank 0 accepts none of these connections, so its backlog may be full.
        Err(why) => why.kind() == ErrorKind::WouldBlock,
    }
}

fn open_port(settings: &Settings) -> Result<(OwnedFd, Vec<SocketAddr>)> {
    let (listener, mut addresses) = network::listen_on_all(settings.interface.as_deref())?;
    // The likeliest addresses come first.
    while postcard::to_slice(&addresses, &mut [0; CONTENT_BYTES]).is_err() {
        addresses.pop();
    }
    Ok((listener, addresses))
}

impl Contact {
    /// `credential_for` returns this rank's credential, given rank 0's public key.
    fn into_address(
        self,
        job: &str,
        listener: Option<OwnedFd>,
        credential_for: impl FnOnce(Option<PublicKey>) -> Result<Credential>,
        settings: &Settings,
    ) -> Result<RendezvousAddress> {
        match self {
            Self::SameHost => Ok(RendezvousAddress::Host { job: job.to_owned() }),
            Self::Coordinator => match &settings.coordinator {
                Some(list) => RendezvousAddress::of_coordinator(list, settings),
                None => Err(unset("RINGFUSE_COORDINATOR")),
            },
            Self::Port { addresses, .. } if addresses.is_empty() => Err(unreadable_message()),
            Self::Port { addresses, key } => {
                let credential = credential_for(key)?;
                let addresses = addresses.iter().map(ToString::to_string).collect();
                Ok(RendezvousAddress::Network { addresses, listener, credential })
            }
        }
    }
}

/// Runs `make` on rank 0, and returns its value or its error on all ranks.
fn from_rank_0<T: Serialize + DeserializeOwned, B: Bootstrap>(
    bootstrap: &mut B,
    make: impl FnOnce() -> Result<T>,
) -> Result<T, B::Error> {
    let mut message = [0; MESSAGE_BYTES];
    if bootstrap.rank() == 0 {
        let made = make();
        let sendable = made.as_ref().map_err(|why| {
            let why = why.to_string();
            why[..why.floor_char_boundary(CONTENT_BYTES)].to_owned()
        });
        postcard::to_slice(&sendable, &mut message).expect("all messages are limited in size");
        bootstrap.broadcast(&message)?;
        return Ok(made?);
    }
    match postcard::from_bytes::<Result<T, String>>(&bootstrap.broadcast(&message)?) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(why)) => Err(error!(Startup, "rank 0 cannot set up the rendezvous: {why}").into()),
        Err(_) => Err(unreadable_message().into()),
    }
}

fn unset(name: &str) -> Error {
    error!(Config, "{name} is set on rank 0, but not on every rank")
}

fn unreadable_message() -> Error {
    error!(Startup, "rank 0 has sent no address. Do all ranks run one version?")
}
