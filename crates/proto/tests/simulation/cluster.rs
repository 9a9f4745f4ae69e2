//! Nodes joined by wires that deliver bytes in order, but late and in random amounts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use ringfuse_proto::{
    Activity, Backlog, BucketSizes, Decision, Decoder, Descriptor, Encoder, Event, Failure, Layout,
    Member, MemberId, Message, Node, Outgoing, Planner, Policy, Rank, RankArgs, RankReport, Report,
    Request, SetId,
};

pub const POLICY: Policy = Policy {
    fusion_threshold: 1000,
    peer_timeout: Duration::from_secs(30),
    stall_warning: Duration::from_secs(60),
    stall_timeout: Duration::from_secs(1800),
    is_elastic: false,
};

struct Wire {
    encoder: Encoder,
    decoder: Decoder,
    in_flight: Vec<u8>,
    arrived: Vec<u8>,
    closing: bool,
}

type Tamper = Box<dyn FnMut(Message) -> Message>;

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Running,
    Frozen,
    Killed,
    Ended(Result<(), Failure>),
}

pub struct Cluster {
    pub layout: Arc<Layout>,
    pub nodes: Vec<Node>,
    pub states: Vec<State>,
    pub planners: BTreeMap<(Rank, SetId), Planner<()>>,
    bucket_sizes: BucketSizes,
    /// What each rank has been told to do, in order.
    pub decided: Vec<Vec<Decision>>,
    /// How many decisions each member claims not to have carried out, while it is not stepped.
    pub backlogs: Vec<usize>,
    /// What each rank has submitted, in order.
    submitted: Vec<Vec<Arc<Descriptor>>>,
    pub warnings: Vec<String>,
    /// The answers to the queries that a test has made.
    pub answers: Vec<Report>,
    pub bytes_sent: usize,
    /// All messages, if they are wanted.
    pub log: Option<Vec<Message>>,
    /// Sees each message before it is sent, and may replace it.
    pub tamper: Option<Tamper>,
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
            planners: BTreeMap::new(),
            bucket_sizes: BucketSizes::new(&layout, policy.fusion_threshold),
            backlogs: vec![0; nodes.len()],
            decided: vec![Vec::new(); size],
            submitted: vec![Vec::new(); size],
            answers: Vec::new(),
            layout,
            nodes,
            warnings: Vec::new(),
            bytes_sent: 0,
            log: None,
            tamper: None,
            requests_to_coordinator: 0,
            now: Duration::ZERO,
            rng: Rng::with_seed(seed),
        }
    }

    /// One rank for each member, two members on each host.
    pub fn of(size: usize) -> Self {
        Self::new(&(0..size).map(|member| (member / 2, 1)).collect::<Vec<_>>(), POLICY, 1 << 20, 0)
    }

    pub fn submit(&mut self, rank: Rank, descriptor: &Arc<Descriptor>, rows: &[usize]) {
        self.end_bursts(rank);
        let device = descriptor.is_on_device().then_some(0);
        let args = RankArgs { rows: rows.into(), device, ..RankArgs::default() };
        self.submitted[rank].push(descriptor.clone());
        let request = Request::new(rank, descriptor.clone(), args);
        self.nodes[self.layout.member_of(rank)].submit(request, self.now);
    }

    /// Gives a call to the rank's planner.
    pub fn submit_async(&mut self, rank: Rank, call: &Arc<Descriptor>) {
        self.submitted[rank].push(call.clone());
        let (id, device) = ((rank, call.key.set), call.is_on_device().then_some(0));
        self.planners.entry(id).or_insert_with(|| Planner::new(rank, self.bucket_sizes));
        self.plan(
            |other| other == id,
            |planner, mut send| planner.add(call, device, (), &mut send),
        );
    }

    pub fn end_bursts(&mut self, rank: Rank) {
        self.plan(|id| id.0 == rank, |planner, mut send| planner.end_burst(&mut send));
    }

    /// Runs some planners, and gives what they send to their nodes.
    fn plan(
        &mut self,
        is_chosen: impl Fn((Rank, SetId)) -> bool,
        run: impl Fn(&mut Planner<()>, &mut dyn FnMut(Outgoing<()>)),
    ) {
        for (&(rank, _), planner) in self.planners.iter_mut().filter(|(id, _)| is_chosen(**id)) {
            let node = &mut self.nodes[self.layout.member_of(rank)];
            run(planner, &mut |outgoing| match outgoing {
                Outgoing::Call(request, ()) => node.submit(request, self.now),
                Outgoing::Bucket(request, calls) => {
                    assert_eq!(calls.len(), request.descriptor.bucket().unwrap().items().len());
                    node.submit(request, self.now);
                }
                Outgoing::Vote(vote) => node.vote(vote),
            });
        }
    }

    pub fn kill(&mut self, member: MemberId) {
        self.stop(member, State::Killed);
    }

    /// Lets a random member run, or a random wire deliver.
    pub fn step(&mut self) {
        if self.wires.is_empty() || self.rng.bool() {
            let (member, backlog) = (self.rng.usize(..self.nodes.len()), self.rng.usize(..4));
            self.run(member, backlog);
        } else {
            let (&pair, wire) = self.wires.iter().nth(self.rng.usize(..self.wires.len())).unwrap();
            let bytes = self.rng.usize(..=2 * wire.in_flight.len());
            self.deliver(pair, bytes);
        }
    }

    /// Runs until nothing is in flight.
    pub fn settle(&mut self) {
        loop {
            // The second run reports on the decisions that the first has taken.
            for member in (0..self.nodes.len()).flat_map(|member| [member; 2]) {
                self.run(member, self.backlogs[member]);
            }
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
            self.tick();
        }
        self.settle();
    }

    pub fn tick(&mut self) {
        self.plan(|_| true, |planner, mut send| planner.handle_tick(&mut send));
        let nodes = self.nodes.iter_mut().zip(&self.states);
        for (node, _) in nodes.filter(|(_, state)| **state == State::Running) {
            node.handle_tick(self.now);
        }
    }

    pub fn run(&mut self, member: MemberId, backlog: usize) {
        if self.states[member] != State::Running {
            return;
        }
        let node = &mut self.nodes[member];
        node.flush(Backlog { decisions: [backlog; 2], has_requests: true });
        self.transmit(member);
        while let Some(event) = self.nodes[member].poll_event() {
            match event {
                Event::Decided(decision) => {
                    // Member 0's own decisions come through no link, and must be well formed too.
                    assert_eq!(Message::Decision(decision.clone()).check(&self.layout), Ok(()));
                    let ranks = self.layout.members()[member].ranks.clone();
                    ranks
                        .filter(|&rank| decision.ranks().contains(rank))
                        .for_each(|rank| self.decided[rank].push(decision.clone()));
                }
                Event::Verdict(verdict) => {
                    let ranks = self.layout.members()[member].ranks.clone();
                    self.plan(
                        |(rank, _)| ranks.contains(&rank),
                        |planner, mut send| planner.handle_verdict(&verdict, &mut send),
                    );
                    self.transmit(member);
                }
                Event::Record(_) | Event::Traced(_) => {}
                Event::Asked(query) => {
                    let ranks = self.layout.members()[member].ranks.clone();
                    let report = Report {
                        ranks: ranks.map(|rank| self.report(rank)).collect(),
                        coordinator: None,
                    };
                    self.nodes[member].answer(query.id, report, self.now);
                    self.transmit(member);
                }
                Event::Answered(_, report) => self.answers.push(*report),
                Event::Warning(text) => self.warnings.push(text),
                Event::Failed(cause) => self.stop(member, State::Ended(Err(cause))),
                Event::Finished => self.stop(member, State::Ended(Ok(()))),
            }
        }
    }

    fn transmit(&mut self, member: MemberId) {
        let node = &mut self.nodes[member];
        while let Some(mut transmit) = node.poll_transmit() {
            if let Some(tamper) = &mut self.tamper {
                transmit.message = tamper(transmit.message);
            }
            let wire = self
                .wires
                .get_mut(&(member, node.neighbours().nth(transmit.link).unwrap()))
                .unwrap();
            self.log.iter_mut().for_each(|log| log.push(transmit.message.clone()));
            let before = wire.in_flight.len();
            wire.encoder.encode(transmit.message, &mut wire.in_flight);
            self.bytes_sent += wire.in_flight.len() - before;
        }
    }

    /// What an engine would say of the rank, if its operations are decided in the order of their submission.
    fn report(&self, rank: Rank) -> RankReport {
        let count = |decision: &Decision| match decision {
            Decision::Run(batch) => batch.items.len(),
            _ => 1,
        };
        let mut done: Vec<_> = self.submitted[rank].iter().map(|it| it.title()).collect();
        let submitted = done.split_off(done.len().min(self.decided[rank].iter().map(count).sum()));
        let activity = if submitted.is_empty() { Activity::Computing } else { Activity::Waiting };
        RankReport {
            rank,
            activity,
            done,
            open: submitted.len(),
            submitted,
            idle: self.now,
            ..RankReport::default()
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
            node.handle_link_closed(link, self.now);
        }
        bytes > 0 || closes
    }
}
