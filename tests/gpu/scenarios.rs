//! Orders of submission and layouts of ranks that could make a library hang or give wrong results.

use ringfuse::{Communicator, ReduceOp, Result, UNNAMED, cuda};
use support::assert_mentions;
use support::model::Memory;
use support::program::Outcome;

use crate::harness::{self, Gpu, Job, device, double, process_index, repetitions};

const PROCESSES: usize = 6;
const GPUS: usize = 4;

/// Repeatedly submits one allreduce for each `(comm, gpu, name)`, in a random order that depends on `seed`.
fn shuffled_rounds(tensors: &[(&Communicator, &Gpu, usize)], seed: usize) -> Result<()> {
    let (mut rng, mut tensors) = (fastrand::Rng::with_seed(seed as u64), tensors.to_vec());
    for round in 0..repetitions(1000, 20) {
        rng.shuffle(&mut tensors);
        let submit = |&(comm, gpu, name): &(&Communicator, &Gpu, usize)| {
            let values = vec![(round * (name + 1) + comm.rank()) as f32; 3 + 20 * name];
            comm.allreduce_async(&name.to_string(), gpu.store(&values), ReduceOp::Sum)
        };
        let pending: Vec<_> = tensors.iter().map(submit).collect();
        for (pending, &(comm, _, name)) in pending.into_iter().zip(&tensors) {
            let sum = comm.size() * round * (name + 1) + (0..comm.size()).sum::<usize>();
            assert_eq!(Gpu::load(&pending.wait()?), vec![sum as f32; 3 + 20 * name]);
        }
    }
    Ok(())
}

fn print_launch_orders() {
    for device in (0..GPUS).filter(|_| !harness::is_real()) {
        println!("order {}", double::get(&format!("order {device}")));
    }
}

/// For each process and each of its devices, a digest of the NCCL calls in the order of their launch.
fn launch_orders(outcomes: &[Outcome]) -> Vec<Vec<&str>> {
    let of = |outcome| {
        let Outcome { stdout, .. }: &Outcome = outcome;
        stdout.lines().filter_map(|line| line.strip_prefix("order ")).collect::<Vec<_>>()
    };
    let orders: Vec<_> = outcomes.iter().map(of).collect();
    assert!(
        orders.iter().all(|order| order.len() == repetitions(GPUS, 0) && !order.contains(&"0"))
    );
    orders
}

#[test]
fn six_processes_with_a_rank_for_each_of_four_gpus_launch_in_one_order() {
    let job = Job::new(|| {
        let (gpus, comms) = (Gpu::all(GPUS), cuda::init((0..GPUS).map(device))?);
        let tensors = |(comm, gpu)| [0, 1, 2].map(|name| (comm, gpu, name));
        let ranks = comms.iter().zip(&gpus).map(tensors);
        if process_index().is_multiple_of(2) {
            shuffled_rounds(&ranks.flatten().collect::<Vec<_>>(), process_index())?;
        } else {
            std::thread::scope(|scope| {
                for tensors in ranks {
                    scope.spawn(move || shuffled_rounds(&tensors, tensors[0].0.rank()).unwrap());
                }
            });
        }
        print_launch_orders();
        comms.iter().try_for_each(Communicator::close)
    });
    let Some(job) = job.with_local_ranks(GPUS) else { return };
    let outcomes = job.run_ok(PROCESSES);
    let orders = launch_orders(&outcomes).concat();
    assert!(orders.iter().all(|order| *order == orders[0]), "{orders:?}");
}

#[test]
fn six_processes_with_one_rank_on_four_gpus_launch_in_one_order() {
    let outcomes = Job::new(|| {
        let (comm, gpus) = (ringfuse::init()?, Gpu::all(GPUS));
        let tensors: Vec<_> =
            gpus.iter().enumerate().map(|(name, gpu)| (&comm, gpu, name)).collect();
        shuffled_rounds(&tensors, process_index())?;
        print_launch_orders();
        comm.close()
    })
    .run_ok(PROCESSES);
    let orders = launch_orders(&outcomes);
    assert!(orders.iter().all(|order| *order == orders[0]), "{orders:?}");
}

#[test]
fn overlapping_sets_complete_although_ranks_submit_in_opposite_orders() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let lists = [[0, 1, 2], [1, 2, 3]].into_iter().filter(|list| list.contains(&comm.rank()));
        let mut sets =
            lists.map(|list| Ok((comm.process_set(list)?, list))).collect::<Result<Vec<_>>>()?;
        if comm.rank() == 2 {
            sets.reverse();
        }
        for _ in 0..repetitions(100, 10) {
            let submit = |(set, _): &(Communicator, _)| {
                set.allreduce_async("x", gpu.store(&[comm.rank() as u32; 5]), ReduceOp::Sum)
            };
            let pending: Vec<_> = sets.iter().map(submit).collect();
            for (pending, (_, list)) in pending.into_iter().zip(&sets) {
                assert_eq!(Gpu::load(&pending.wait()?), [list.iter().sum::<usize>() as u32; 5]);
            }
        }
        comm.close()
    })
    .run_ok(4);
}

/// The sum over two ranks of an input that is written only after the operation has been launched.
pub fn sum_of_a_late_input(
    before_the_call: impl FnOnce(),
    before_the_write: impl FnOnce(),
) -> Result<Vec<i32>> {
    let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
    let (mut input, written) = (gpu.store(&[0; 100]), gpu.store(&[21; 100]));
    comm.allreduce("warm-up", &mut input, ReduceOp::Sum)?;
    before_the_call();
    let slow_kernel = gpu.block_stream();
    gpu.0.memcpy_dtod(&written, &mut input).unwrap();
    let mut sum = comm.allreduce_async("x", input, ReduceOp::Sum).wait_on_stream()?;
    comm.allreduce("all have launched", &mut [0], ReduceOp::Sum)?;
    before_the_write();
    drop(slow_kernel);
    let copy = gpu.0.clone_dtod(&sum).unwrap();
    gpu.0.memset_zeros(&mut sum).unwrap();
    Ok(Gpu::load(&copy))
}

#[test]
fn a_result_sees_a_slow_kernels_write_and_the_stream_sees_the_result() {
    Job::new(|| {
        assert_eq!(sum_of_a_late_input(|| (), || ())?, [42; 100]);
        Ok(())
    })
    .run_ok(2);
}

#[test]
fn an_average_weighs_gpus_and_not_processes() {
    let job = Job::new(|| {
        let values = [&[1.0_f32, 2.0][..], &[6.0]][process_index()];
        let (gpus, comms) = (Gpu::all(values.len()), cuda::init((0..values.len()).map(device))?);
        let mut pending = Vec::new();
        for (index, comm) in comms.iter().enumerate() {
            assert_eq!((comm.rank(), comm.size()), (2 * process_index() + index, 3));
            assert_eq!(comm.device(), Some(device(index)));
            pending.push(comm.allreduce_async(
                "x",
                gpus[index].store(&values[index..=index]),
                ReduceOp::Average,
            ));
        }
        for pending in pending {
            assert_eq!(Gpu::load(&pending.wait()?), [3.0]);
        }
        Ok(())
    });
    job.with_local_ranks(2).inspect(|job| drop(job.run_ok(2)));
}

#[test]
fn a_rank_joins_without_naming_a_device_whether_or_not_it_has_used_one() {
    Job::new(|| {
        let comm = ringfuse::init()?;
        let gpu = (comm.rank() != 0).then(|| Gpu::new(process_index()));
        let epoch = |gpu: Option<&Gpu>| {
            if let Some(gpu) = gpu {
                use ReduceOp::*;
                for (op, expected) in [(Sum, 9.0), (Average, 3.0), (Min, 4.0), (Product, 20.0)] {
                    let value = [3.0 + comm.rank() as f32];
                    let on_device = comm.allreduce_async("device", gpu.store(&value), op);
                    assert_eq!(comm.allreduce_async("host", value, op).wait()?, [expected]);
                    assert_eq!(Gpu::load(&on_device.wait()?), [expected]);
                }
            }
            comm.join().map(|joined| assert_ne!(joined.last_rank(), 0))
        };
        epoch(gpu.as_ref())?;

        // A process set has NCCL communicators of its own. Rank 0 belongs to this one when it joins, so
        // it must contribute the identity of each reduction.
        let (set, late) = (comm.process_set(0..3)?, Gpu::new(process_index()));
        set.allreduce("all", &mut late.store(&[1]), ReduceOp::Sum)?;
        if comm.rank() != 0 {
            let mut least = late.store(&[3 + comm.rank() as i32]);
            set.allreduce("least", &mut least, ReduceOp::Min)?;
            assert_eq!(Gpu::load(&least), [4]);
        }
        epoch(gpu.as_ref())
    })
    .run_ok(3);
}

#[test]
fn unnamed_calls_match_by_order_across_kinds_memories_and_a_refusal() {
    Job::new(|| {
        let (gpu, comm) = (Gpu::new(process_index()), ringfuse::init()?);
        let rank = comm.rank() as i32;
        let submit = |step: i32| {
            let own = [10 * step + rank; 2];
            (
                comm.allreduce_async(UNNAMED, gpu.store(&own), ReduceOp::Sum),
                comm.allreduce_async(UNNAMED, own, ReduceOp::Max),
                // Rank 1 refuses this call, because its root is out of range.
                comm.broadcast_async(UNNAMED, gpu.store(&own), 2 * comm.rank()),
                comm.allgather_async(UNNAMED, gpu.store(&own[..1])),
            )
        };
        let pending: Vec<_> = (0..10).map(submit).collect();
        for (step, (sum, max, refused, gathered)) in (0..10).zip(pending).rev() {
            assert_eq!(Gpu::load(&sum.wait()?), [20 * step + 1; 2]);
            assert_eq!(max.wait()?, [10 * step + 1; 2]);
            assert_mentions(refused.wait().unwrap_err(), &["root 2 is out of range"]);
            assert_eq!(Gpu::load(gathered.wait()?.get_ref()), [10 * step, 10 * step + 1]);
        }
        Ok(())
    })
    .run_ok(2);
}
