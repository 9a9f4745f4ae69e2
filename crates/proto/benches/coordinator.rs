//! The time that the coordinator's member spends on a steady step of 200 tensors, with 8 ranks on
//! each host: decoding requests, deciding, and encoding decisions. All members are simulated, and
//! only that one is timed. The last case times the busiest other leader.
//!
//!     cargo bench -p ringfuse-proto

use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use ringfuse_proto::*;

const RANKS_PER_HOST: usize = 8;
const TENSORS: usize = 200;

struct Simulated {
    node: Node,
    /// For each link, its two dictionaries and the bytes that have come.
    links: Vec<(Encoder, Decoder, Vec<u8>)>,
    answered: usize,
}

struct Job {
    members: Vec<Simulated>,
    tensors: Vec<Arc<Descriptor>>,
}

impl Job {
    fn new(hosts: usize) -> Self {
        let member = |rank: usize| {
            let leader = rank - rank % RANKS_PER_HOST;
            Member { ranks: rank..rank + 1, host: leader, leader, hostname: String::new(), pid: 0 }
        };
        let layout = Arc::new(Layout::new((0..hosts * RANKS_PER_HOST).map(member).collect()));
        let never = Duration::MAX;
        let policy = Policy {
            fusion_threshold: 16 << 20,
            peer_timeout: never,
            stall_warning: never,
            stall_timeout: never,
            is_elastic: false,
        };
        let simulated = |member| {
            let node = Node::new(layout.clone(), member, policy);
            let links = node
                .neighbours()
                .map(|_| (Encoder::default(), Decoder::default(), Vec::new()))
                .collect();
            Simulated { node, links, answered: 0 }
        };
        let tensor = |index| {
            let name = Name::Tensor(
                Arc::<str>::from(format!("encoder.layer.{index}.attention.weight")).into(),
            );
            let (kind, dtype) = (
                Kind::Allreduce(ringfuse_proto::ReduceOp::Average.into()),
                ringfuse_proto::DType::F32,
            );
            let tensors = [TensorMeta::new(dtype, &[512, 256])].into();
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
        for tensor in tensors {
            self.node
                .submit(Request::new(rank, tensor.clone(), RankArgs::default()), Duration::ZERO);
        }
        self.node.flush(ringfuse_proto::Backlog::default());
        let mut sent: Vec<_> = self.node.neighbours().map(|to| (to, Vec::new())).collect();
        while let Some(transmit) = self.node.poll_transmit() {
            self.links[transmit.link].0.encode(transmit.message, &mut sent[transmit.link].1);
        }
        while let Some(Event::Decided(Decision::Run(batch))) = self.node.poll_event() {
            self.answered += batch.items.len();
        }
        sent
    }
}

fn step(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("step");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    // Criterion counts only the timed member, and would run the whole job for far too long.
    group.warm_up_time(Duration::from_millis(1)).measurement_time(Duration::from_millis(50));
    for (hosts, timed) in [(8, 0), (64, 0), (512, 0), (512, RANKS_PER_HOST)] {
        let who = if timed == 0 { "coordinator" } else { "relay" };
        group.bench_function(format!("{who}/{hosts} hosts"), {
            let mut job = None;
            move |bencher| {
                let job = job.get_or_insert_with(|| Job::new(hosts));
                job.step(timed);
                bencher.iter_custom(|steps| (0..steps).map(|_| job.step(timed)).sum());
            }
        });
    }
}

criterion_group!(benches, step);
criterion_main!(benches);
