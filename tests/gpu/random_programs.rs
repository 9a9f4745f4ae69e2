//! Runs the random programs of `tests/support/model` on device memory, and compares their results with
//! the model. All processes generate the same programs from one seed.

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config as Cases, RngSeed, TestRunner};
use ringfuse::{Communicator, Config, Result};
use support::model::{Host, Program, programs};

use crate::harness::{Gpu, Job, device, process_index, repetitions, variant};

fn for_each_program(size: usize, run: impl Fn(&Program, Config) -> Result<()>) -> Result<()> {
    let seed = std::env::var("TEST_SEED").unwrap().parse().unwrap();
    let mut runner = TestRunner::new(Cases { rng_seed: RngSeed::Fixed(seed), ..Cases::default() });
    (0..repetitions(Cases::default().cases as usize / 8, 4)).try_for_each(|number| {
        let program = programs(size..=size).new_tree(&mut runner).unwrap().current();
        let program = if number % 3 == 0 { program.streamed() } else { program };
        run(&program, Config::new().fusion_threshold(program.threshold))
    })
}

/// Gives the job a random seed. Set `TEST_SEED` to repeat an earlier run.
fn seeded(job: &Job) -> Job {
    let seed = std::env::var("TEST_SEED").unwrap_or_else(|_| fastrand::u64(..).to_string());
    println!("TEST_SEED={seed}");
    job.variable("TEST_SEED", seed)
}

/// A fifth of the operations stay on the host. For the rest, each rank picks one of `gpus`. A call that
/// is launched ahead must stay on its GPU.
fn run(program: &Program, comm: &Communicator, gpus: &[Gpu]) -> Result<()> {
    program.run(comm, |operation, call| match call.random([4, 0, 0]) % 5 {
        _ if call.on_stream => operation.submit(call, &gpus[0]),
        0 => operation.submit(call, &Host),
        _ => operation.submit(call, &gpus[call.random([5, comm.rank(), 0]) as usize % gpus.len()]),
    })
}

#[test]
fn a_rank_for_each_process_matches_the_model() {
    let job = Job::new(|| {
        let (size, gpus) = variant()
            .split_once('x')
            .map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap()))
            .unwrap();
        let gpus = Gpu::all(gpus);
        for_each_program(size, |program, config| {
            let comm = config.init()?;
            run(program, &comm, &gpus)?;
            comm.close()
        })
    });
    for (size, gpus) in [(1, 2), (2, 1), (3, 2), (5, 1)] {
        seeded(&job).variant(&format!("{size}x{gpus}")).run_ok(size);
    }
}

#[test]
fn a_rank_for_each_gpu_matches_the_model() {
    let job = Job::new(|| {
        let layout: Vec<usize> = variant().split('+').map(|ranks| ranks.parse().unwrap()).collect();
        let gpus = Gpu::all(layout[process_index()]);
        for_each_program(layout.iter().sum(), |program, config| {
            let comms = config.init_devices((0..gpus.len()).map(device))?;
            std::thread::scope(|scope| {
                for (comm, gpu) in comms.into_iter().zip(gpus.chunks(1)) {
                    scope.spawn(move || {
                        run(program, &comm, gpu).and_then(|()| comm.close()).unwrap()
                    });
                }
            });
            Ok(())
        })
    });
    let Some(job) = job.with_local_ranks(4) else { return };
    for (layout, transport) in [("4", "auto"), ("2+1+3", "auto"), ("2+2", "tcp")] {
        let job = seeded(&job).variant(layout).variable("RINGFUSE_TRANSPORT", transport);
        job.run_ok(layout.split('+').count());
    }
}
