//! What proves that a process belongs to a job: a key that the job shares, or a key pair.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
use snow::resolvers::DefaultResolver as Resolver;
use snow::{Builder, HandshakeState};

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use crate::cipher::Resolver;

const WITH_SHARED_KEY: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const WITH_KEY_PAIRS: &str = "Noise_IK_25519_AESGCM_SHA256";

pub type PublicKey = [u8; 32];

#[derive(Clone)]
pub struct KeyPair {
    private: Vec<u8>,
    pub public: PublicKey,
}

impl KeyPair {
    pub fn generate() -> io::Result<Self> {
        let pair = builder(WITH_KEY_PAIRS).generate_keypair().map_err(random_error)?;
        let public = pair.public.try_into().expect("an X25519 key has 32 bytes");
        Ok(Self { private: pair.private, public })
    }
}

#[derive(Clone)]
pub enum Credential {
    /// Both ends have this key.
    Shared([u8; 32]),
    /// Dials the one acceptor that has this public key.
    Dialer { own: KeyPair, acceptor: PublicKey },
    /// Accepts the dialers that have these public keys.
    Acceptor { own: KeyPair, dialers: Arc<BTreeSet<PublicKey>> },
}

impl Credential {
    /// Derives a shared key from a user's secret. The key is valid only within `scope`.
    pub fn of_secret(secret: &[u8], scope: &[u8]) -> Self {
        let key = blake3::derive_key("ringfuse connection key 2", secret);
        Self::Shared(blake3::keyed_hash(&key, scope).into())
    }

    pub(crate) fn begin(&self, is_dialer: bool) -> Result<HandshakeState, snow::Error> {
        let builder = match self {
            Self::Shared(key) => builder(WITH_SHARED_KEY).psk(0, key)?,
            Self::Dialer { own, acceptor } => builder(WITH_KEY_PAIRS)
                .local_private_key(&own.private)?
                .remote_public_key(acceptor)?,
            Self::Acceptor { own, .. } => {
                builder(WITH_KEY_PAIRS).local_private_key(&own.private)?
            }
        };
        let builder = builder.prologue(crate::format::MAGIC)?;
        if is_dialer { builder.build_initiator() } else { builder.build_responder() }
    }

    /// Whether an acceptor may go on with the dialer whose first message `state` has read.
    pub(crate) fn admits(&self, state: &HandshakeState) -> bool {
        match self {
            Self::Shared(_) => true,
            Self::Dialer { .. } => false,
            Self::Acceptor { dialers, .. } => {
                let key = state.get_remote_static().and_then(|key| PublicKey::try_from(key).ok());
                key.is_some_and(|key| dialers.contains(&key))
            }
        }
    }
}

fn builder<'a>(protocol: &str) -> Builder<'a> {
    Builder::with_resolver(protocol.parse().expect("snow knows it"), Box::new(Resolver))
}

/// With valid keys, making a key or a message can fail only for want of random bytes.
pub(crate) fn random_error(why: snow::Error) -> io::Error {
    io::Error::other(format!("cannot make a key: {why}"))
}
