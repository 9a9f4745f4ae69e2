//! The server of one communicator, which is a thread in the process that made the communicator's id.
//! Every rank sends it each call with its data. The server matches the ranks' calls in order, computes
//! the results, and sends them back.

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};

use crate::arithmetic::reduce;
use crate::controls::{require, violation};

pub type Id = [u8; 128];

pub mod kind {
    pub const ALL_REDUCE: u32 = 0;
    pub const REDUCE_SCATTER: u32 = 1;
    pub const REDUCE: u32 = 2;
    pub const ALL_GATHER: u32 = 3;
    pub const BROADCAST: u32 = 4;
    pub const SEND: u32 = 5;
    pub const RECEIVE: u32 = 6;
    pub const INIT: u32 = 7;
    pub const CONNECT: u32 = 8;
    pub const FINALIZE: u32 = 9;
}

/// The arguments of a call on which all ranks must agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Signature {
    pub count: usize,
    pub kind: u32,
    pub dtype: u32,
    pub op: u32,
    /// The root of a collective, or the other rank of a send or receive.
    pub peer: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub signature: Signature,
    /// The call's index in its group. The answer repeats the index.
    pub index: usize,
    pub len: usize,
}

/// The first message on a connection. Each rank has one connection for its host and one for its kernels.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Hello {
    pub rank: usize,
    pub size: usize,
    pub channel: usize,
}

pub fn write(
    mut link: &UnixStream,
    signature: Signature,
    index: usize,
    data: &[u8],
) -> io::Result<()> {
    link.write_all(&[bytes_of(&Header { signature, index, len: data.len() }), data].concat())
}

pub fn read(mut link: &UnixStream) -> io::Result<(Header, Vec<u8>)> {
    let mut header = Header::default();
    link.read_exact(bytes_of_mut(&mut header))?;
    let mut data = vec![0; header.len];
    link.read_exact(&mut data)?;
    Ok((header, data))
}

fn address(id: &Id) -> SocketAddr {
    SocketAddr::from_abstract_name([b"gpu-double/", &id[..32]].concat()).unwrap()
}

pub fn connect(id: &Id, hello: Hello) -> io::Result<UnixStream> {
    let mut link = UnixStream::connect_addr(&address(id))?;
    link.write_all(bytes_of(&hello))?;
    Ok(link)
}

struct Request {
    hello: Hello,
    link: Arc<UnixStream>,
    header: Header,
    data: Vec<u8>,
}

impl Request {
    fn answer(&self, data: &[u8]) {
        let _ = write(&self.link, self.header.signature, self.header.index, data);
    }
}

enum ServerEvent {
    Connected(Arc<UnixStream>),
    Request(Request),
    Gone,
}

/// Starts a server, and returns the id by which ranks find it.
pub fn start() -> Id {
    let mut id = [0; 128];
    std::fs::File::open("/dev/urandom").unwrap().read_exact(&mut id).unwrap();
    let listener = UnixListener::bind_addr(&address(&id)).unwrap();
    let (sender, events) = channel();
    std::thread::spawn(move || accept(&listener, &sender));
    std::thread::spawn(move || {
        let (mut server, mut links, mut is_broken) = (Server::default(), Vec::new(), false);
        for event in events {
            match event {
                ServerEvent::Connected(link) => links.push(link),
                ServerEvent::Request(request) => server.take(request),
                ServerEvent::Gone => is_broken = true,
            }
            // Only writing is shut down, so that ranks can still read the answers that were sent.
            if is_broken {
                links.drain(..).for_each(|link| drop(link.shutdown(std::net::Shutdown::Write)));
            }
        }
    });
    id
}

fn accept(listener: &UnixListener, events: &Sender<ServerEvent>) {
    for (accepted, link) in (1..).zip(listener.incoming()) {
        let (link, events, mut hello) = (Arc::new(link.unwrap()), events.clone(), Hello::default());
        if (&*link).read_exact(bytes_of_mut(&mut hello)).is_err() {
            continue;
        }
        events.send(ServerEvent::Connected(link.clone())).unwrap();
        std::thread::spawn(move || {
            while let Ok((header, data)) = read(&link) {
                events
                    .send(ServerEvent::Request(Request { hello, link: link.clone(), header, data }))
                    .unwrap();
            }
            events.send(ServerEvent::Gone).unwrap();
        });
        if accepted == 2 * hello.size {
            return;
        }
    }
}

#[derive(Default)]
struct Server {
    /// For each channel, each rank's collectives.
    collectives: [Vec<VecDeque<Request>>; 2],
    /// By channel, sender and receiver: the sends and the receives.
    pairs: HashMap<[usize; 3], [VecDeque<Request>; 2]>,
}

impl Server {
    fn take(&mut self, request: Request) {
        let (Hello { rank, size, channel }, signature) = (request.hello, request.header.signature);
        let peer = signature.peer as usize;
        if matches!(signature.kind, kind::SEND | kind::RECEIVE) {
            let is_receive = signature.kind == kind::RECEIVE;
            let key = if is_receive { [channel, peer, rank] } else { [channel, rank, peer] };
            let queues = self.pairs.entry(key).or_default();
            queues[usize::from(is_receive)].push_back(request);
            if queues.iter().all(|queue| !queue.is_empty()) {
                let [send, receive] = queues.each_mut().map(|queue| queue.pop_front().unwrap());
                let counts = [&send, &receive].map(|request| request.header.signature.count);
                require(counts[0] == counts[1], "a send and its receive differ in size");
                receive.answer(&send.data);
                send.answer(&[]);
            }
            return;
        }
        let queues = &mut self.collectives[channel];
        queues.resize_with(size, VecDeque::new);
        queues[rank].push_back(request);
        if queues.iter().all(|queue| !queue.is_empty()) {
            complete(
                &queues.iter_mut().map(|queue| queue.pop_front().unwrap()).collect::<Vec<_>>(),
            );
        }
    }
}

fn complete(requests: &[Request]) {
    let signature = requests[0].header.signature;
    if let Some(other) = requests.iter().find(|request| request.header.signature != signature) {
        violation(&format!("ranks disagree: {signature:?} against {:?}", other.header.signature));
    }
    let root = signature.peer as usize;
    let result = match signature.kind {
        kind::ALL_GATHER => {
            requests.iter().map(|request| &request.data[..]).collect::<Vec<_>>().concat()
        }
        kind::BROADCAST => requests[root].data.clone(),
        _ => requests.iter().rev().skip(1).fold(
            requests[requests.len() - 1].data.clone(),
            |mut total, request| {
                reduce(&mut total, &request.data, signature.dtype, signature.op);
                total
            },
        ),
    };
    for (rank, request) in requests.iter().enumerate() {
        let share = result.len() / requests.len();
        request.answer(match signature.kind {
            kind::REDUCE_SCATTER => &result[rank * share..][..share],
            kind::REDUCE if rank != root => &[],
            _ => &result,
        });
    }
}
