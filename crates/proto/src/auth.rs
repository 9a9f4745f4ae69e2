//! The messages by which both ends of a TCP connection prove that they belong to this job.
//!
//! ```text
//! acceptor -> dialer   challenge:    magic, nonce
//! dialer -> acceptor   answer:       nonce, identity, MAC("dial", challenge, nonce, identity)
//! acceptor -> dialer   confirmation: MAC("accept", challenge, nonce, identity)
//! ```
//!
//! The messages have fixed sizes, and nothing is decoded before its MAC has been checked. The data
//! that follows on the connection is neither encrypted nor authenticated.

const MAGIC: [u8; 8] = *b"ringfuse";
const NONCE: usize = 16;
/// The length of the dialer's nonce and identity together.
const CLAIM: usize = NONCE + 9;

pub type Challenge = [u8; MAGIC.len() + NONCE];
pub type Answer = [u8; CLAIM + blake3::OUT_LEN];
pub type Confirmation = [u8; blake3::OUT_LEN];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Rendezvous,
    Control,
    Data,
}

/// Which rank dials which, and for what purpose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Identity {
    pub from: usize,
    pub to: usize,
    pub purpose: Purpose,
}

impl Identity {
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (from, rest) = bytes.split_first_chunk()?;
        let (to, rest) = rest.split_first_chunk()?;
        let purpose = *[Purpose::Rendezvous, Purpose::Control, Purpose::Data]
            .get(usize::from(*rest.first()?))?;
        let [from, to] = [from, to].map(|rank| u32::from_le_bytes(*rank) as usize);
        Some(Self { from, to, purpose })
    }
}

pub fn challenge(nonce: [u8; NONCE]) -> Challenge {
    concat(&[&MAGIC, &nonce])
}

/// The key that the members of one generation of one job share.
#[derive(Clone)]
pub struct Credential([u8; blake3::KEY_LEN]);

impl Credential {
    pub fn new(secret: &[u8]) -> Self {
        Self(blake3::derive_key("ringfuse connection key 1", secret))
    }

    /// Derives a key that is valid only within `scope`, such as one run of a job.
    pub fn within(&self, scope: &[u8]) -> Self {
        Self(*blake3::keyed_hash(&self.0, scope).as_bytes())
    }

    /// Returns the dialer's answer, or `None` if the challenge does not come from ringfuse.
    pub fn answer(
        &self,
        challenge: &Challenge,
        nonce: [u8; NONCE],
        identity: Identity,
    ) -> Option<Answer> {
        let [from, to] = [identity.from, identity.to].map(|rank| (rank as u32).to_le_bytes());
        let claim: [u8; CLAIM] = concat(&[&nonce, &from, &to, &[identity.purpose as u8]]);
        let mac = self.mac(b"dial", challenge, &claim);
        challenge.starts_with(&MAGIC).then(|| concat(&[&claim, mac.as_bytes()]))
    }

    /// Checks an answer. Returns the dialer's identity, if the answer proves it and is addressed to
    /// `me`, and the confirmation that must be sent in either case.
    pub fn verify(
        &self,
        challenge: &Challenge,
        answer: &Answer,
        me: usize,
    ) -> (Option<Identity>, Confirmation) {
        let (claim, mac) = answer.split_at(CLAIM);
        // Comparing a `Hash` takes constant time.
        let is_proven = self.mac(b"dial", challenge, claim) == *mac;
        let identity = is_proven.then(|| Identity::from_bytes(&claim[NONCE..])).flatten();
        let identity = identity.filter(|identity| identity.to == me);
        // Zeros tell a dialer with the wrong secret why it is dropped, and reveal nothing of our
        // key.
        (identity, identity.map_or([0; _], |_| self.mac(b"accept", challenge, claim).into()))
    }

    /// Whether the acceptor has accepted `answer`, and has thereby proved that it has the key too.
    pub fn is_accepted(
        &self,
        challenge: &Challenge,
        answer: &Answer,
        confirmation: &Confirmation,
    ) -> bool {
        self.mac(b"accept", challenge, &answer[..CLAIM]) == *confirmation
    }

    fn mac(&self, role: &[u8], challenge: &[u8], claim: &[u8]) -> blake3::Hash {
        blake3::keyed_hash(&self.0, &[role, challenge, claim].concat())
    }
}

fn concat<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    parts.concat().try_into().expect("the parts have fixed sizes")
}
