//! The keys of one connection. Messages must be opened in the order in which they were sealed.

use std::io::{self, ErrorKind};

use snow::{HandshakeState, TransportState};

/// After so many messages, each direction takes a new key. A key then seals at most 32 GiB, which is
/// less than a tenth of what TLS 1.3 allows for AES-GCM.
const MESSAGES_PER_KEY: u64 = if cfg!(test) { 4 } else { 1 << 20 };

pub struct Session(Box<TransportState>);

impl Session {
    pub(crate) fn new(handshake: HandshakeState) -> Self {
        Self(Box::new(handshake.into_transport_mode().expect("the handshake is complete")))
    }

    /// `sealed` must be [`TAG_BYTES`](crate::TAG_BYTES) longer than `text`, and at most 65,535 bytes long.
    pub fn seal(&mut self, text: &[u8], sealed: &mut [u8]) {
        self.0.write_message(text, sealed).expect("the message has room");
        if self.0.sending_nonce().is_multiple_of(MESSAGES_PER_KEY) {
            self.0.rekey_outgoing();
        }
    }

    /// `text` must be [`TAG_BYTES`](crate::TAG_BYTES) shorter than `sealed`. After an error its content means nothing.
    pub fn open(&mut self, sealed: &[u8], text: &mut [u8]) -> io::Result<()> {
        self.0.read_message(sealed, text).map_err(|_| damaged())?;
        if self.0.receiving_nonce().is_multiple_of(MESSAGES_PER_KEY) {
            self.0.rekey_incoming();
        }
        Ok(())
    }
}

pub(crate) fn damaged() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "bytes were damaged on their way")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TAG_BYTES;

    #[test]
    fn both_ends_change_their_keys_together() {
        let builder = || snow::Builder::new("Noise_N_25519_AESGCM_SHA256".parse().unwrap());
        let keys = builder().generate_keypair().unwrap();
        let mut sender =
            builder().remote_public_key(&keys.public).unwrap().build_initiator().unwrap();
        let mut receiver =
            builder().local_private_key(&keys.private).unwrap().build_responder().unwrap();
        let mut message = [0; 48];
        sender.write_message(&[], &mut message).unwrap();
        receiver.read_message(&message, &mut []).unwrap();
        let (mut sender, mut receiver) = (Session::new(sender), Session::new(receiver));
        let (mut sealed, mut text) = ([0; 1 + TAG_BYTES], [0]);
        for count in 0..3 * MESSAGES_PER_KEY as u8 {
            sender.seal(&[count], &mut sealed);
            receiver.open(&sealed, &mut text).unwrap();
            assert_eq!(text, [count]);
        }
        // The key of the last message has just been replaced.
        receiver.0.set_receiving_nonce(3 * MESSAGES_PER_KEY - 1);
        assert!(receiver.open(&sealed, &mut text).is_err());
    }
}
