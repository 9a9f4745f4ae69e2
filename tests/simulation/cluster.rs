//! Nodes joined by wires that deliver bytes in order, but late and in random amounts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use crate::error::Result;
use crate::protocol::{
    Decision, Decoder, Descriptor, Encoder, Event, Layout, Member, MemberId, Message, Node, Policy,
    Rank, Request, Signature,
};

pub const POLICY: Policy = Policy {
    fusion_threshold: 1000,
    peer_timeout: Duration::from_secs(30),
    stall_warning: Duration::from_secs(60),
    stall_timeout: Duration::from_secs(1800),
};

struct Wire {
    encoder: Encoder,
    decoder: Decoder,
    in_flight: Vec<u8>,
    arrived: Vec<u8>,
    closing: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Running,
    Frozen,
    Killed,
    Ended(Result<()>),
}

pub struct Cluster {
    pub layout: Arc<Layout>,
    pub nodes: Vec<Node>,
    pub states: Vec<State>,
    /// What each rank has been told to do, in order.
    pub decided: Vec<Vec<Decision>>,
    pub warnings: Vec<String>,
    pub bytes_sent: usize,
    /// All messages, if they are wanted.
    pub log: Option<Vec<Message>>,
    pub requests_to_coordinator: usize,
    pub now: Duration,
    pub rng: Rng,
    wires: BTreeMap<(MemberId, MemberId), Wire>,
}

impl Cluster {
    /// `members` gives each one's host and its number of ranks. A link's dictionary holds
    /// `dictionary` bytes.
    pub fn new(members: &[(usize, usize)], policy: Policy, dictionary: usize, seed: u64) -> Self {
        let mut size = 0;
        let member = |(id, &(host, ranks)): (usize, &(usize, usize))| {
            size += ranks;
            let leader = members.iter().position(|&(other, _)| other == host).unwrap();
            Member {
                ranks: size - ranks..size,
                host: leader,
                leader,
                hostname: format!("node-{host}"),
                pid: 100 + id as u32,
            }
        };
        let layout = Arc::new(Layout::new(members.iter().enumerate().map(member).collect()));
        let nodes: Vec<Node> =
            (0..members.len()).map(|id| Node::new(layout.clone(), id, policy)).collect();
        let wire = || Wire {
            encoder: Encoder::with_capacity(dictionary),
            decoder: Decoder::default(),
            in_flight: vec![],
            arrived: vec![],
            closing: false,
        };
        let pairs = nodes
            .iter()
            .enumerate()
            .flat_map(|(from, node)| node.neighbours().map(move |to| (from, to)));
        Self {
            wires: pairs.map(|pair| (pair, wire())).collect(),
            states: vec![State::Running; nodes.len()],
            decided: vec![Vec::new(); size],
            layout,
            nodes,
            warnings: Vec::new(),
            bytes_sent: 0,
            log: None,
            requests_to_coordinator: 0,
            now: Duration::ZERO,
            rng: Rng::with_seed(seed),
        }
    }

    /// One rank for each member, two members on each host.
    pub fn of(size: usize) -> Self {
        Self::new(&(0..size).map(|member| (member / 2, 1)).collect::<Vec<_>>(), POLICY, 1 << 20, 0)
    }

    pub fn submit(&mut self, rank: Rank, descriptor: &Arc<Descriptor>, extents: &[usize]) {
        let is_on_device =
            matches!(descriptor.signature, Signature::Tensors { on_device: true, .. });
        let request =
            Request::new(rank, descriptor.clone(), extents.into(), is_on_device.then_some(0));
        self.nodes[self.layout.member_of(rank)].submit(request, self.now);
    }

    pub fn kill(&mut self, member: MemberId) {
        self.stop(member, State::Killed);
    }

    /// Lets a random member run, or a random wire deliver.
    pub fn step(&mut self) {
        if self.wires.is_empty() || self.rng.bool() {
            let (member, busy) = (self.rng.usize(..self.nodes.len()), self.rng.bool());
            self.run(member, busy);
        } else {
            let (&pair, wire) = self.wires.iter().nth(self.rng.usize(..self.wires.len())).unwrap();
            let bytes = self.rng.usize(..=2 * wire.in_flight.len());
            self.deliver(pair, bytes);
        }
    }

    /// Runs until nothing is in flight.
    pub fn settle(&mut self) {
        loop {
            (0..self.nodes.len()).for_each(|member| self.run(member, false));
            let pairs: Vec<_> = self.wires.keys().copied().collect();
            if pairs.into_iter().filter(|&pair| self.deliver(pair, usize::MAX)).count() == 0 {
                return;
            }
        }
    }

    /// Lets `seconds` pass, with a tick in each.
    pub fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.settle();
            self.now += Duration::from_secs(1);
            for (node, _) in self
                .nodes
                .iter_mut()
                .zip(&self.states)
                .filter(|(_, state)| **state == State::Running)
            {
                node.handle_tick(self.now);
            }
        }
        self.settle();
    }

    pub fn run(&mut self, member: MemberId, busy: bool) {
        if self.states[member] != State::Running {
            return;
        }
        let node = &mut self.nodes[member];
        node.flush(|_| busy);
        while let Some(transmit) = node.poll_transmit() {
            let wire = self
                .wires
                .get_mut(&(member, node.neighbours().nth(transmit.link).unwrap()))
                .unwrap();
            self.log.iter_mut().for_each(|log| log.push(transmit.message.clone()));
            let before = wire.in_flight.len();
            wire.encoder.encode(transmit.message, &mut wire.in_flight);
            self.bytes_sent += wire.in_flight.len() - before;
        }
        while let Some(event) = self.nodes[member].poll_event() {
            match event {
                Event::Decided(decision) => {
                    let ranks = self.layout.members()[member].ranks.clone();
                    ranks
                        .filter(|&rank| decision.ranks().contains(rank))
                        .for_each(|rank| self.decided[rank].push(decision.clone()));
                }
                Event::Record(_) | Event::Traced(_) => unreachable!("no timeline is recorded"),
                Event::Warning(text) => self.warnings.push(text),
                Event::Failed(cause) => self.stop(member, State::Ended(Err(cause))),
                Event::Finished => self.stop(member, State::Ended(Ok(()))),
            }
        }
    }

    fn stop(&mut self, member: MemberId, state: State) {
        self.states[member] = state;
        self.wires
            .range_mut((member, 0)..(member + 1, 0))
            .for_each(|(_, wire)| wire.closing = true);
    }

    /// Returns whether anything happened.
    fn deliver(&mut self, (from, to): (MemberId, MemberId), bytes: usize) -> bool {
        if self.states[to] != State::Running {
            return false;
        }
        let (wire, node) = (self.wires.get_mut(&(from, to)).unwrap(), &mut self.nodes[to]);
        let link = node.neighbours().position(|neighbour| neighbour == from).unwrap();
        let bytes = bytes.min(wire.in_flight.len());
        wire.arrived.extend(wire.in_flight.drain(..bytes));
        let mut rest = &wire.arrived[..];
        while let Some(message) = wire.decoder.decode(&mut rest).unwrap() {
            self.requests_to_coordinator +=
                usize::from(to == 0 && matches!(message, Message::Request(_)));
            node.handle_message(link, message, self.now);
        }
        wire.arrived = rest.to_vec();
        let closes = wire.in_flight.is_empty() && std::mem::take(&mut wire.closing);
        if closes {
            node.handle_link_closed(link);
        }
        bytes > 0 || closes
    }
}
