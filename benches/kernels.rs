//! The reduction kernels, on one slot's worth of values in the cache.
//!
//!     cargo bench --bench kernels
#![allow(dead_code, unused_imports, missing_docs, reason = "the library's own source files")]

#[path = "../src/element.rs"]
mod element;
#[path = "../src/op.rs"]
mod op;
#[path = "../src/reduce/mod.rs"]
mod reduce;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};

use self::element::DType;
use self::op::{Compression, ReduceOp, ReduceOptions};
use self::reduce::{Operand, Reduction};

const BYTES: usize = 64 << 10;

fn fold(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("fold");
    group.throughput(Throughput::Bytes(BYTES as u64));
    for dtype in [DType::F32, DType::F16, DType::Bf16, DType::F64, DType::I32] {
        for (op, ranks) in [(ReduceOp::Sum, 2), (ReduceOp::Average, 8), (ReduceOp::Max, 2)] {
            let reduction = Reduction::new(dtype, &op.into(), ranks, ranks);
            let mut slots = vec![vec![0_u8; BYTES]; ranks];
            let mut operands: Vec<_> = slots.iter_mut().map(|slot| Operand::Update(slot)).collect();
            group.bench_function(format!("{dtype}/{op:?}/{ranks}"), |bencher| {
                bencher.iter(|| reduction.fold_all(&mut operands));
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

criterion_group!(benches, fold, compress);
criterion_main!(benches);
