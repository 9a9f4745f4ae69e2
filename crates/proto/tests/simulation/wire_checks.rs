//! What must hold for any bytes. The fuzzer and the property tests both call these.

use ringfuse_proto::auth::{self, Credential, Identity, Purpose};
use ringfuse_proto::{Decoder, Encoder, Message};

/// Decodes a stream that comes in pieces, whose size the first byte gives. It must never panic, and
/// what it takes must survive being sent on, as a relay does.
pub fn decoder(bytes: &[u8]) -> Vec<Message> {
    let Some((&piece, stream)) = bytes.split_first() else { return Vec::new() };
    let (mut decoder, mut input, mut messages) = (Decoder::default(), Vec::new(), Vec::new());
    'stream: for piece in stream.chunks(usize::from(piece) + 1) {
        input.extend_from_slice(piece);
        let mut rest = &input[..];
        loop {
            match decoder.decode(&mut rest) {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => break 'stream,
            }
        }
        input = rest.to_vec();
    }

    let (mut encoder, mut decoder) = (Encoder::default(), Decoder::default());
    for message in &messages {
        let mut frame = Vec::new();
        encoder.encode(message.clone(), &mut frame);
        let relayed = decoder.decode(&mut &frame[..]).unwrap().unwrap();
        // A scale that is NaN is unequal to itself, and 0 equals -0.
        assert!(relayed == *message || format!("{message:?}").contains("NaN"));
    }
    messages
}

/// Flips bits of a handshake's three messages in transit. Each end must accept exactly when the
/// messages so far have arrived unchanged, and never with another secret, scope or rank.
pub fn handshake(flips: &[u8]) {
    let mut flips = flips.iter().copied();
    let mut send = |message: &mut [u8]| {
        let flip = |(byte, flip): (&mut u8, u8)| {
            *byte ^= flip;
            flip
        };
        message.iter_mut().zip(&mut flips).map(flip).fold(0, |all, flip| all | flip) == 0
    };
    let key = Credential::new(b"secret").within(b"job");
    let identity = Identity { from: 3, to: 1, purpose: Purpose::Data };
    let challenge = auth::challenge([7; _]);

    let mut heard = challenge;
    let mut is_intact = send(&mut heard);
    let Some(answer) = key.answer(&heard, [9; _], identity) else { return assert!(!is_intact) };
    let mut arrived = answer;
    is_intact &= send(&mut arrived);
    let (proven, mut confirmation) = key.verify(&challenge, &arrived, 1);
    assert_eq!(proven, is_intact.then_some(identity));
    is_intact &= send(&mut confirmation);
    assert_eq!(key.is_accepted(&heard, &answer, &confirmation), is_intact);

    let [other_secret, other_job] =
        [Credential::new(b"secreT").within(b"job"), Credential::new(b"secret").within(b"joB")];
    for (key, me) in [(other_secret, 1), (other_job, 1), (key, 2)] {
        assert_eq!(key.verify(&challenge, &arrived, me), (None, [0; _]));
    }
}
