//! What must hold for any bytes. The fuzzer and the property tests both call these.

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
