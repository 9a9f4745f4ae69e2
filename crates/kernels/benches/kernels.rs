//! Times the kernels on 64 KiB of values, which is one slot of a link and fits in the cache.
//!
//!     cargo bench -p ringfuse-kernels

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use proto::{Compression, DType, ReduceOp, ReduceOptions};
use ringfuse_kernels::{Operand, Reduction};

const BYTES: usize = 64 << 10;

fn reduce(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("reduce");
    group.throughput(Throughput::Bytes(BYTES as u64));
    for dtype in [DType::F32, DType::F16, DType::Bf16, DType::F64, DType::I32] {
        for (op, ranks) in [(ReduceOp::Sum, 2), (ReduceOp::Average, 8), (ReduceOp::Max, 2)] {
            let reduction = Reduction::new(dtype, &op.into(), ranks, ranks);
            let mut slots = vec![vec![0_u8; BYTES]; ranks];
            let mut operands: Vec<_> = slots.iter_mut().map(|slot| Operand::Update(slot)).collect();
            group.bench_function(format!("{dtype}/{op:?}/{ranks}"), |bencher| {
                bencher.iter(|| reduction.reduce_all(&mut operands));
            });
        }
    }
}

fn compress(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("compress");
    group.throughput(Throughput::Bytes(BYTES as u64));
    for compression in [Compression::F16, Compression::Bf16] {
        let options = ReduceOptions::new(ReduceOp::Sum).compression(compression);
        let reduction = Reduction::new(DType::F32, &options, 2, 2);
        let (mut elements, mut wire) = (vec![0; BYTES], vec![0; BYTES / 2]);
        group.bench_function(format!("{compression:?}/encode"), |bencher| {
            bencher.iter(|| reduction.encode(&elements, &mut wire));
        });
        group.bench_function(format!("{compression:?}/decode"), |bencher| {
            bencher.iter(|| reduction.decode(&wire, &mut elements));
        });
    }
}

criterion_group!(benches, reduce, compress);
criterion_main!(benches);
