//! Ratios that must hold within one run on a quiet machine. It fails if one does not.
//!
//!     cargo bench --bench ratios

use std::process::{Command, ExitCode};
use std::time::Instant;

use ringfuse::training::{Gradients, Optimizer, Replica, Strategy};
use ringfuse::{Config, ReduceOp, Shaped};
use support::hosts;

const ROUNDS: usize = 7;

fn main() -> ExitCode {
    let folder = tempfile::tempdir().unwrap();
    let [few, many] = [1000, 10_000].map(|tensors| {
        let path = folder.path().join(format!("{tensors}.txt"));
        std::fs::write(&path, "256\n".repeat(tensors)).unwrap();
        path.to_str().unwrap().to_owned()
    });

    let typed = |element| bench(&["--type", element, "64MiB"]);

    let mut holds = true;
    let mut report = |what: &str, ratio: f64, allowed: std::ops::RangeInclusive<f64>| {
        holds &= allowed.contains(&ratio);
        println!("{what}: {ratio:.3}{}", if allowed.contains(&ratio) { "" } else { " (missed)" });
    };
    report("bytes a second of f16 against f32", ratio(typed("f32"), typed("f16")), 0.7..=f64::MAX);
    report(
        "bytes a second of bf16 against f32",
        ratio(typed("f32"), typed("bf16")),
        0.7..=f64::MAX,
    );
    report(
        "time of 10,000 tensors against 1,000",
        ratio(bench(&[&many]), bench(&[&few])),
        0.0..=12.0,
    );
    report("time of a verified step against an unverified one", verified_step(), 0.0..=1.05);
    if let Some(sent) = busiest_host() {
        report("bytes from the busiest of 4 hosts against the ring's optimum", sent, 1.0..=1.05);
    }
    if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn bench(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringfuse"));
    command.args(["bench", "-n", "2", "--plain"]).args(arguments);
    command
}

/// The median, over rounds that run both, of the first's time over the second's.
fn ratio(mut first: Command, mut second: Command) -> f64 {
    let micros = |command: &mut Command| {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let line = String::from_utf8(output.stdout).unwrap();
        line.split_whitespace().last().unwrap().parse::<f64>().unwrap()
    };
    let mut ratios = [(); ROUNDS].map(|()| micros(&mut first) / micros(&mut second));
    ratios.sort_by(f64::total_cmp);
    ratios[ROUNDS / 2]
}

/// Steps of AdamW on 4 million weights, with no forward or backward pass to hide the verification behind.
fn verified_step() -> f64 {
    const LEN: usize = 40_000;
    let names = Vec::from_iter((0..100).map(|index| index.to_string()));
    let ratios = ringfuse::launch(2, |comm| {
        let new = |name, strategy| {
            let parameters = names.iter().map(|it| (it, Shaped::new(vec![1.0; LEN], [LEN])));
            Replica::new(&comm, name, parameters, Optimizer::adamw(1e-3), strategy)
        };
        let mut models = [new("a", Strategy::new())?, new("b", Strategy::new().unverified())?];
        let mut ratios = [0.0; ROUNDS];
        for ratio in &mut ratios {
            // The models take turns, for as many steps as it takes to compare all weights.
            let mut seconds = [0.0; 2];
            for turn in (0..2 * 96).map(|step| step % 2) {
                let gradients =
                    names.iter().fold(Gradients::new(), |all, it| all.dense(it, vec![0.5; LEN]));
                let start = Instant::now();
                models[turn].step(&comm, gradients)?;
                seconds[turn] += start.elapsed().as_secs_f64();
            }
            *ratio = seconds[0] / seconds[1];
        }
        ratios.sort_by(f64::total_cmp);
        Ok::<_, ringfuse::Error>(ratios[ROUNDS / 2])
    });
    ratios.unwrap()[0]
}

/// For a ResNet-50 step on 4 network namespaces of 2 ranks, with start-up, negotiation and headers.
fn busiest_host() -> Option<f64> {
    let lengths = include_str!("workloads/resnet50.txt").lines().map(|line| line.parse().unwrap());
    let lengths: Vec<usize> = lengths.collect();
    let hosts = hosts::Hosts::new(4)?;
    let results = hosts.launch(Config::new(), &[0, 0, 1, 1, 2, 2, 3, 3], |comm| {
        let submit = |(index, &len): (usize, _)| {
            comm.allreduce_async(&index.to_string(), vec![1.0_f32; len], ReduceOp::Sum)
        };
        let pending: Vec<_> = lengths.iter().enumerate().map(submit).collect();
        pending.into_iter().try_for_each(|pending| pending.wait().map(drop))
    });
    results.into_iter().for_each(Result::unwrap);
    let optimum = 2.0 * 3.0 / 4.0 * (4 * lengths.iter().sum::<usize>()) as f64;
    (0..4).map(|host| hosts.bytes_sent(host)).max().map(|sent| sent as f64 / optimum)
}
