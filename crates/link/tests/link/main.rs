//! Two ends of a link, on pipes that delay, damage and lose bytes.

mod checks;

use std::io::{ErrorKind, IoSlice, IoSliceMut};
use std::sync::Arc;

use checks::{End, Wires, connect, sessions};
use fastrand::Rng;
use ringfuse_link::{Credential, KeyPair, MIN_WINDOW, Stream};

fn deliver_all(pipes: &[Wires]) {
    for wire in pipes.iter().flatten() {
        let wire = &mut *wire.borrow_mut();
        wire.arrived = wire.bytes.len();
    }
}

/// Delivers some bytes of one wire. Now and then it flips one of their bits, or breaks the wire.
fn disturb(pipes: &[Wires], rng: &mut Rng) {
    let wire = &mut *pipes[rng.usize(..pipes.len())][rng.usize(..2)].borrow_mut();
    let arrived = rng.usize(wire.arrived..=wire.bytes.len());
    match rng.u8(..100) {
        0 => wire.is_broken = true,
        1..4 if arrived > wire.arrived => {
            wire.bytes[rng.usize(wire.arrived..arrived)] ^= 1 << rng.u8(..8)
        }
        _ => {}
    }
    wire.arrived = arrived;
}

#[test]
fn every_byte_arrives_once_and_in_order_whatever_happens_to_the_connections() {
    const BYTES: usize = MIN_WINDOW * 3 / 2;
    let mut rng = Rng::with_seed(0);
    let data = [(); 2].map(|()| {
        let mut data = vec![0; BYTES];
        rng.fill(&mut data);
        data
    });
    for (connections, is_encrypted) in [(1, true), (1, false), (2, true), (5, true), (5, false)] {
        let mut streams: [Stream<End>; 2] = Default::default();
        let (mut pipes, mut losses) = (Vec::<Wires>::new(), 0);
        let (mut written, mut read) = ([0; 2], [0; 2]);
        let mut copies = [vec![0; BYTES], vec![0; BYTES]];
        for step in 0.. {
            assert!(step < 1_000_000, "the stream is stuck");
            if read == [BYTES; 2] && streams.iter().all(Stream::is_delivered) {
                break;
            }
            pipes.retain(|wires| wires.iter().any(|wire| !wire.borrow().is_broken));
            if pipes.len() < connections {
                pipes.push(connect(&mut streams, is_encrypted));
            }
            disturb(&pipes, &mut rng);
            let side = rng.usize(..2);
            let stream = &mut streams[side];
            let most = 1 << rng.u8(..19);
            let length = rng.usize(..most);
            match rng.u8(..8) {
                0..3 if written[side] == BYTES => stream.hasten(),
                0..3 => {
                    let bytes = &data[side][written[side]..BYTES.min(written[side] + length)];
                    let (first, second) = bytes.split_at(rng.usize(..=bytes.len()));
                    written[side] += stream.write(&[first, second].map(IoSlice::new));
                }
                3..6 => {
                    let bytes = &mut copies[side][read[side]..BYTES.min(read[side] + length)];
                    let (first, second) = bytes.split_at_mut(rng.usize(..=bytes.len()));
                    read[side] += stream.read(&mut [first, second].map(IoSliceMut::new));
                }
                _ => drop(stream.progress()),
            }
            losses += usize::from(stream.take_loss().is_some());
        }
        assert!(copies[0] == data[1] && copies[1] == data[0]);
        assert!(losses > 20, "{losses}");
    }
}

#[test]
fn a_writer_stops_a_window_ahead_of_the_reader_and_still_gets_its_acknowledgements() {
    let mut streams: [Stream<End>; 2] = Default::default();
    let pipes = [connect(&mut streams, true)];
    let mut written = [0; 2];
    for _ in 0..200 {
        for (stream, written) in streams.iter_mut().zip(&mut written) {
            *written += stream.write(&[IoSlice::new(&[7; 100_000])]);
            stream.handle_tick();
            stream.progress();
        }
        deliver_all(&pipes);
    }
    assert_eq!(written, [MIN_WINDOW; 2]);
    assert!(streams.iter().all(Stream::is_delivered));

    while streams[1].read(&mut [IoSliceMut::new(&mut [0; 100_000])]) > 0 {}
    deliver_all(&pipes);
    assert!(streams[0].progress(), "the writer is told of the room");
    assert_eq!(streams[0].write(&[IoSlice::new(&[7; 10])]), 10);
}

#[test]
fn only_the_right_keys_pass_the_handshake() {
    let shared = Credential::of_secret;
    let [first, second, stranger] = [(); 3].map(|()| KeyPair::generate().unwrap());
    let dialer =
        |own: &KeyPair, to: &KeyPair| Credential::Dialer { own: own.clone(), acceptor: to.public };
    let acceptor = |own: &KeyPair| Credential::Acceptor {
        own: own.clone(),
        dialers: Arc::new([second.public].into()),
    };
    assert!(sessions(&shared(b"secret", b"job"), &shared(b"secret", b"job")).is_ok());
    assert!(sessions(&dialer(&second, &first), &acceptor(&first)).is_ok());
    for (dialer, acceptor) in [
        (shared(b"secreT", b"job"), shared(b"secret", b"job")),
        (shared(b"secret", b"joB"), shared(b"secret", b"job")),
        (dialer(&stranger, &first), acceptor(&first)),
        (dialer(&second, &first), acceptor(&stranger)),
        (shared(b"secret", b"job"), acceptor(&first)),
        (dialer(&second, &first), shared(b"secret", b"job")),
    ] {
        let why = sessions(&dialer, &acceptor).err().unwrap();
        assert_eq!(why.kind(), ErrorKind::PermissionDenied);
    }
}

#[test]
fn a_flipped_bit_in_the_handshake_is_not_taken_for_a_wrong_key() {
    for byte in 0..260 {
        let mut flips = [0; 260];
        flips[byte] = 1 << (byte % 8);
        checks::damaged_handshake(&flips);
    }
}

#[test]
fn no_header_causes_a_panic() {
    let mut rng = Rng::with_seed(0);
    for _ in 0..300 {
        let byte = |_| if rng.u8(..30) == 0 { rng.u8(..) } else { rng.u8(..192) };
        checks::hostile_records(&(0..200).map(byte).collect::<Vec<_>>());
    }
}
