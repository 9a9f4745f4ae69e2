//! What must hold for any bytes. The fuzzer and the seeded tests both call these.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::rc::Rc;

use ringfuse_link::handshake::{self, Initiator};
use ringfuse_link::{Connection, Credential, MAX_WINDOW, Pipe, Session, Stream, TAG_BYTES};

/// One direction of a pipe.
#[derive(Default)]
pub struct Wire {
    pub bytes: VecDeque<u8>,
    /// How many of the bytes have reached the reader.
    pub arrived: usize,
    pub is_broken: bool,
}

pub type Wires = [Rc<RefCell<Wire>>; 2];

/// Reads the first wire, and writes the second.
pub struct End(Wires);

impl Pipe for End {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let wire = &mut *self.0[0].borrow_mut();
        if wire.is_broken {
            return Err(ErrorKind::ConnectionReset.into());
        }
        let room = bytes.len().min(wire.arrived);
        let count = io::Read::read(&mut wire.bytes, &mut bytes[..room])?;
        wire.arrived -= count;
        Ok(count)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let wire = &mut *self.0[1].borrow_mut();
        let count = bytes.len().min(100_000 - wire.bytes.len());
        wire.bytes.extend(&bytes[..count]);
        Ok(count)
    }

    fn reset(self) {
        self.0.iter().for_each(|wire| wire.borrow_mut().is_broken = true);
    }
}

pub fn sessions(dialer: &Credential, acceptor: &Credential) -> io::Result<[Session; 2]> {
    let (dialer, message) = Initiator::start(dialer)?;
    let (answer, accepted) = handshake::accept(acceptor, &message)?;
    Ok([dialer.finish(&answer)?, accepted.expect("the dialer has been answered")])
}

fn shared_sessions() -> [Session; 2] {
    let credential = Credential::Shared([1; 32]);
    sessions(&credential, &credential).unwrap()
}

/// Adds a connection to both streams. Stream `n` reads wire `n`.
pub fn connect(streams: &mut [Stream<End>; 2], is_encrypted: bool) -> Wires {
    let wires = Wires::default();
    for (side, session) in shared_sessions().into_iter().enumerate() {
        let end = End([wires[side].clone(), wires[1 - side].clone()]);
        streams[side].add(Connection::new(end, session, is_encrypted));
    }
    wires
}

/// Flips bits of the handshake's two messages. Any change must count as damage, never as a wrong key.
pub fn damaged_handshake(flips: &[u8]) {
    let mut flips = flips.iter();
    let mut send = |message: &mut [u8]| {
        let before = message.to_vec();
        message.iter_mut().zip(&mut flips).for_each(|(byte, flip)| *byte ^= flip);
        (message != before).then_some(ErrorKind::InvalidData)
    };
    let credential = Credential::Shared([1; 32]);
    let (dialer, mut message) = Initiator::start(&credential).unwrap();
    let damage = send(&mut message);
    let accepted = handshake::accept(&credential, &message);
    assert_eq!(accepted.as_ref().err().map(io::Error::kind), damage);
    if let Ok((mut answer, _)) = accepted {
        let damage = send(&mut answer);
        assert_eq!(dialer.finish(&answer).err().map(|why| why.kind()), damage);
    }
}

/// A peer that has the key seals headers of any content. The stream must not panic, and must neither
/// give out more bytes than the peer has sent nor take more than the largest window.
pub fn hostile_records(bytes: &[u8]) {
    let [mut hostile, session] = shared_sessions();
    let wires = Wires::default();
    let mut stream = Stream::default();
    stream.add(Connection::new(End(wires.clone()), session, true));
    let (mut sent, mut read, mut written) = (0, 0, 0);
    for fields in bytes.as_chunks::<5>().0 {
        let mut seal = |text: &[u8]| {
            let mut sealed = vec![0; text.len() + TAG_BYTES];
            hostile.seal(text, &mut sealed);
            let wire = &mut *wires[0].borrow_mut();
            wire.arrived += sealed.len();
            wire.bytes.extend(sealed);
        };
        // Most values are small, so that they pass the first checks, and the rest are near a power of 2.
        let number = |byte: u8| match byte {
            ..192 => byte.into(),
            _ => (u64::MAX >> (byte - 192)) ^ u64::from(fields[4] & 3),
        };
        let length = (number(fields[3]) as u16).min(60_000);
        let positions = [0, 1, 2].map(|index| number(fields[index]).to_le_bytes());
        seal(&[positions.as_flattened(), &length.to_le_bytes(), &fields[4..]].concat());
        if length > 0 {
            seal(&vec![0; length.into()]);
        }
        sent += usize::from(length);
        written += stream.write(&[IoSlice::new(&[0; 200])]);
        read += stream.read(&mut [IoSliceMut::new(&mut vec![0; fields[4].into()])]);
        stream.progress();
        stream.handle_tick();
        wires[1].borrow_mut().bytes.clear();
        assert!(read <= sent && written - stream.delivered() as usize <= MAX_WINDOW);
    }
}
