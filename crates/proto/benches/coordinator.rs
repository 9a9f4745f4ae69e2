//! The time that the coordinator's member spends on a steady step of 1,000 tensors, with 8 ranks on
//! each host: making its own requests, decoding the others', deciding, and encoding decisions. All
//! members are simulated, and only that one is timed. The last case times the busiest other leader.
//!
//!     cargo bench -p ringfuse-proto

use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use ringfuse_proto::*;

const RANKS_PER_HOST: usize = 8;
const TENSORS: usize = 1000;
const FUSION_THRESHOLD: usize = 16 << 20;
/// Enough for the ranks to learn a plan, and for the dictionaries to fill.
const FIRST_STEPS: usize = 4;

struct Simulated {
    node: Node,
    /// `None` if plans are off.
    planner: Option<Planner<()>>,
    /// For each link, its two dictionaries and the bytes that have come.
    links: Vec<(Encoder, Decoder, Vec<u8>)>,
    answered: usize,
}

struct Job {
    members: Vec<Simulated>,
    tensors: Vec<Arc<Descriptor>>,
}

impl Job {
    fn new(hosts: usize, has_plans: bool) -> Self {
        let member = |rank: usize| {
            let leader = rank - rank % RANKS_PER_HOST;
            Member { ranks: rank..rank + 1, host: leader, leader, hostname: String::new(), pid: 0 }
        };
        let layout = Arc::new(Layout::new((0..hosts * RANKS_PER_HOST).map(member).collect()));
        let never = Duration::MAX;
        let policy = Policy {
            fusion_threshold: FUSION_THRESHOLD,
            peer_timeout: never,
            stall_warning: never,
            stall_timeout: never,
            is_elastic: false,
        };
        let sizes = BucketSizes::new(&layout, FUSION_THRESHOLD);
        let simulated = |member| {
            let node = Node::new(layout.clone(), member, policy);
            let links = node
                .neighbours()
                .map(|_| (Encoder::default(), Decoder::default(), Vec::new()))
                .collect();
            let planner = has_plans.then(|| Planner::new(member, sizes));
            Simulated { node, planner, links, answered: 0 }
        };
        let tensor = |index| {
            let name = Name::Tensor(
                Arc::<str>::from(format!("encoder.layer.{index}.attention.weight")).into(),
            );
            let (kind, dtype) = (
                Kind::Allreduce(ringfuse_proto::ReduceOp::Average.into()),
                ringfuse_proto::DType::F32,
            );
            let tensors = [TensorMeta::new(dtype, &[256])].into();
            let signature = Signature::Tensors { kind, tensors, on_device: false };
            Arc::new(Descriptor { key: Key { set: SetId::WORLD, name }, signature })
        };
        Self {
            members: (0..layout.size()).map(simulated).collect(),
            tensors: (0..TENSORS).map(tensor).collect(),
        }
    }

    /// Returns the time that the member `timed` took.
    fn step(&mut self, timed: MemberId) -> Duration {
        let size = self.members.len();
        let mut time = Duration::ZERO;
        // Children are higher than their parents, so requests rise in one pass and decisions fall in one.
        for (member, is_rising) in
            (0..size).rev().map(|m| (m, true)).chain((1..size).map(|m| (m, false)))
        {
            let start = Instant::now();
            let sent =
                self.members[member].progress(member, if is_rising { &self.tensors } else { &[] });
            if member == timed {
                time += start.elapsed();
            }
            for (to, bytes) in sent {
                let link =
                    self.members[to].node.neighbours().position(|from| from == member).unwrap();
                self.members[to].links[link].2.extend(bytes);
            }
        }
        assert!(
            self.members.iter_mut().all(|member| std::mem::take(&mut member.answered) == TENSORS)
        );
        time
    }
}

impl Simulated {
    /// Returns the bytes for each neighbour.
    fn progress(&mut self, rank: Rank, tensors: &[Arc<Descriptor>]) -> Vec<(MemberId, Vec<u8>)> {
        for (link, (_, decoder, input)) in self.links.iter_mut().enumerate() {
            let mut rest = &input[..];
            while let Some(message) = decoder.decode(&mut rest).unwrap() {
                self.node.handle_message(link, message, Duration::ZERO);
            }
            input.clear();
        }
        if let Some(planner) = &mut self.planner {
            let send = &mut |outgoing| pass_on(outgoing, &mut self.node);
            tensors.iter().for_each(|tensor| planner.add(tensor, None, (), send));
            planner.end_burst(send);
        } else {
            for tensor in tensors {
                let request = Request::new(rank, tensor.clone(), RankArgs::default());
                self.node.submit(request, Duration::ZERO);
            }
        }
        self.node.flush(ringfuse_proto::Backlog::default());
        let mut sent: Vec<_> = self.node.neighbours().map(|to| (to, Vec::new())).collect();
        while let Some(transmit) = self.node.poll_transmit() {
            self.links[transmit.link].0.encode(transmit.message, &mut sent[transmit.link].1);
        }
        while let Some(event) = self.node.poll_event() {
            match (event, &mut self.planner) {
                (Event::Decided(Decision::Run(batch)), _) => self.answered += batch.items.len(),
                (Event::Verdict(verdict), Some(planner)) => planner
                    .handle_verdict(&verdict, &mut |outgoing| pass_on(outgoing, &mut self.node)),
                _ => {}
            }
        }
        sent
    }
}

fn pass_on(outgoing: Outgoing<()>, node: &mut Node) {
    match outgoing {
        Outgoing::Call(request, ()) | Outgoing::Bucket(request, _) => {
            node.submit(request, Duration::ZERO);
        }
        Outgoing::Vote(vote) => node.vote(vote),
    }
}

fn step(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("step");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    // Criterion counts only the timed member, and would run the whole job for far too long.
    group.warm_up_time(Duration::from_micros(100)).measurement_time(Duration::from_millis(10));
    for (hosts, timed) in [(8, 0), (128, 0), (128, RANKS_PER_HOST)] {
        for (has_plans, way) in [(true, "planned"), (false, "unplanned")] {
            let who = if timed == 0 { "coordinator" } else { "relay" };
            let mut job = None;
            group.bench_function(format!("{who}/{hosts} hosts/{way}"), move |bencher| {
                let job = job.get_or_insert_with(|| {
                    let mut job = Job::new(hosts, has_plans);
                    (0..FIRST_STEPS).for_each(|_| _ = job.step(timed));
                    job
                });
                bencher.iter_custom(|steps| (0..steps).map(|_| job.step(timed)).sum());
            });
        }
    }
}

criterion_group!(benches, step);
criterion_main!(benches);
