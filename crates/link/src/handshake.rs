//! The two messages with which a connection starts: one from the dialer, and the acceptor's answer.
//!
//! Each has a fixed size, and holds one message of Noise between a magic text and a checksum. The
//! checksum is no protection. It only tells damage on the way, after which the dialer should try
//! again, from a wrong key, after which it should not.
//!
//! A recording of the dialer's message can be sent again. So the acceptor must not trust the dialer
//! until it has opened a first message of the [`Session`].

use std::io::{self, ErrorKind};

use snow::HandshakeState;
use twox_hash::XxHash3_128;

use crate::credential::random_error;
use crate::format::MAGIC;
use crate::{Credential, Session};

/// Room for the longest message of Noise, after one byte with its length.
const NOISE_BYTES: usize = 1 + 96;
const CHECKSUM_BYTES: usize = size_of::<u128>();

pub type Message = [u8; MAGIC.len() + NOISE_BYTES + CHECKSUM_BYTES];

/// A dialer that waits for the answer.
pub struct Initiator {
    state: HandshakeState,
    sent: Message,
}

impl Initiator {
    pub fn start(credential: &Credential) -> io::Result<(Self, Message)> {
        let mut state = credential.begin(true).map_err(random_error)?;
        let message = write(&mut state)?;
        Ok((Self { state, sent: message }, message))
    }

    /// Fails with `PermissionDenied` if the acceptor has another key, and with `InvalidData` if the
    /// answer is damaged.
    pub fn finish(mut self, answer: &Message) -> io::Result<Session> {
        // The kernel connects a socket to itself if it happens to choose the vacant port that is dialled.
        if *answer == self.sent {
            return Err(ErrorKind::ConnectionRefused.into());
        }
        self.state.read_message(unwrap(answer)?, &mut []).map_err(|_| {
            let why = "it has another secret, or belongs to another job";
            io::Error::new(ErrorKind::PermissionDenied, why)
        })?;
        Ok(Session::new(self.state))
    }
}

/// Returns the answer to a dialer's message, and the session unless the dialer has another key. The
/// answer must be sent in either case. Fails with `InvalidData` if the message is damaged.
pub fn accept(
    credential: &Credential,
    message: &Message,
) -> io::Result<(Message, Option<Session>)> {
    let noise = unwrap(message)?;
    let mut state = credential.begin(false).map_err(random_error)?;
    if state.read_message(noise, &mut []).is_err() || !credential.admits(&state) {
        return Ok((wrap(&[]), None));
    }
    Ok((write(&mut state)?, Some(Session::new(state))))
}

fn write(state: &mut HandshakeState) -> io::Result<Message> {
    let mut noise = [0; NOISE_BYTES - 1];
    let length = state.write_message(&[], &mut noise).map_err(random_error)?;
    Ok(wrap(&noise[..length]))
}

fn wrap(noise: &[u8]) -> Message {
    let mut message = [MAGIC, &[noise.len() as u8], noise].concat();
    message.resize(MAGIC.len() + NOISE_BYTES, 0);
    message.extend(XxHash3_128::oneshot(&message).to_le_bytes());
    message.try_into().expect("the parts have fixed sizes")
}

fn unwrap(message: &Message) -> io::Result<&[u8]> {
    let noise = message[MAGIC.len() + 1..][..NOISE_BYTES - 1].get(..message[MAGIC.len()].into());
    noise.filter(|noise| wrap(noise) == *message).ok_or_else(|| {
        let why = "its answer is damaged, or is not from this version of ringfuse";
        io::Error::new(ErrorKind::InvalidData, why)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::KeyPair;

    #[test]
    fn noise_of_any_length_within_an_intact_message_is_a_wrong_key() {
        let own = KeyPair::generate().unwrap();
        let acceptor = Credential::Acceptor { own: own.clone(), dialers: Default::default() };
        let dialer = Credential::Dialer { acceptor: own.public, own };
        let shared = Credential::Shared([1; 32]);
        for length in 0..NOISE_BYTES {
            let message = wrap(&(0..length).map(|_| fastrand::u8(..)).collect::<Vec<_>>());
            for (dialer, acceptor) in [(&dialer, &acceptor), (&shared, &shared)] {
                assert!(accept(acceptor, &message).unwrap().1.is_none());
                let why = Initiator::start(dialer).unwrap().0.finish(&message).err().unwrap();
                assert_eq!(why.kind(), ErrorKind::PermissionDenied);
            }
        }
    }

    #[test]
    fn an_echo_is_not_taken_for_a_wrong_key() {
        let (initiator, message) = Initiator::start(&Credential::Shared([1; 32])).unwrap();
        assert_eq!(initiator.finish(&message).err().unwrap().kind(), ErrorKind::ConnectionRefused);
    }
}
