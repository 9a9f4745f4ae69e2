//! `ringfuse status` and `ringfuse run --summary`. Each test has hosts of its own, so that the command
//! sees no other test's job.

use std::os::unix::process::CommandExt;
use std::time::Duration;

use ringfuse::{Communicator, ReduceOp, Result};
use rustix::process::Signal;
use serde_json::{Value, json};
use support::assert_mentions;
use support::hosts::Hosts;

use super::program::{Running, finish, rank_program, ringfuse};

const STEPS: usize = 20;

/// Steps of two tensors in which rank 1 is slow.
fn train(comm: &Communicator) -> Result<()> {
    for _ in 0..STEPS {
        std::thread::sleep(Duration::from_millis(if comm.rank() == 1 { 100 } else { 0 }));
        let pending =
            ["a", "b"].map(|name| comm.allreduce_async(name, vec![1_u8; 1000], ReduceOp::Sum));
        pending.into_iter().try_for_each(|pending| pending.wait().map(drop))?;
    }
    Ok(())
}

fn hang() -> Result<()> {
    println!("hangs");
    loop {
        std::thread::park();
    }
}

fn status(arguments: &[&str]) -> String {
    finish(ringfuse(&["status"]).args(arguments)).assert_success().stdout.clone()
}

fn json_of_job() -> Value {
    serde_json::from_str::<Value>(&status(&["--json"])).unwrap()["jobs"][0].take()
}

fn states(job: &Value) -> Vec<&str> {
    job["ranks"].as_array().unwrap().iter().map(|rank| rank["state"].as_str().unwrap()).collect()
}

#[test]
fn each_host_finds_the_hung_rank_and_the_slow_one_and_then_a_frozen_one() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        train(&comm)?;
        match comm.rank() {
            3 => hang(),
            4 => comm.join().map(drop),
            _ => comm.allreduce("loss", &mut [1], ReduceOp::Sum),
        }
    });
    let Some(hosts) = Hosts::new(2) else { return };
    let settings = [
        ("RINGFUSE_COORDINATOR", "10.77.0.1:29500"),
        ("RINGFUSE_SECRET", support::SECRET),
        ("RINGFUSE_STALL_WARNING", "3s"),
        ("RINGFUSE_PEER_TIMEOUT", "never"),
    ];
    let start =
        |rank| hosts.on(usize::from(rank >= 2), || Running::rank(&program, rank, 5, &settings));
    let mut ranks: Vec<_> = (0..5).map(start).collect();
    ranks[0].expect("warning: ranks 0-2 have waited");
    for host in 0..2 {
        let (text, job) = hosts.on(host, || (status(&[]), json_of_job()));
        let hung = format!("pid {}) to submit allreduce \"loss\".", ranks[3].pid());
        assert_mentions(
            text.lines().next().unwrap(),
            &["ranks 0-2 have waited", "for rank 3 (", &hung],
        );
        assert_mentions(
            &text,
            &[
                "While the job runs, rank 1 (",
                "is the slowest",
                "in each step",
                "5 ranks on 2 hosts",
                "Plans:\n  2 operations of 2.0 KiB in 1 batch, from allreduce \"a\"",
            ],
        );
        assert_eq!(job["plans"][0]["batches"], json!([{"operations": 2, "bytes": 2000}]));
        assert_eq!(states(&job), ["waiting", "waiting", "waiting", "computing", "joined"]);
        let open = job["open_operations"].as_array().unwrap();
        let loss = open.iter().find(|it| it["operation"] == "allreduce \"loss\"").unwrap();
        assert!(
            loss["missing"] == Value::from([3]) && loss["waited_seconds"].as_f64() >= Some(3.0),
            "{job}"
        );
        assert!(
            job["ranks"][3]["last_operations"][15] == "allreduce \"b\""
                && job["step_seconds"].as_f64() > Some(0.05),
            "{job}"
        );
    }

    // Rank 2 relays the messages of the second host.
    ranks[2].stop();
    let [first, second] = [0, 1].map(|host| hosts.on(host, json_of_job));
    assert_eq!(states(&first), ["waiting", "waiting", "silent", "unknown", "unknown"]);
    assert_eq!(states(&second), ["unknown", "unknown", "silent", "computing", "joined"]);
    for job in [first, second] {
        assert_mentions(&job["findings"][0], &["rank 2 (", "is silent"]);
    }
    ranks[3..].iter().for_each(Running::stop);
    assert_mentions(hosts.on(1, || status(&[])), &["are all silent", &ranks[4].pid().to_string()]);
}

#[test]
fn several_jobs_are_listed_and_only_for_their_own_user() {
    let program = rank_program(|| ringfuse::init().and_then(|_comm| hang()));
    let Some(hosts) = Hosts::new(1) else { return };
    hosts.enter(0);
    assert_mentions(finish(&mut ringfuse(&["status"])).stderr, &["no job is running on this host"]);
    let mut jobs =
        ["1", "2"].map(|size| Running::start(ringfuse(&["run", "-n", size]).args(&program)));
    [0, 1, 1].into_iter().for_each(|job| drop(jobs[job].expect("hangs")));
    assert_eq!(hosts.listeners(0), []);

    let list = status(&[]);
    assert_mentions(&list, &["2 jobs are running", "1 rank on 1 host", "2 ranks on 1 host"]);
    let line = list.lines().find(|line| line.contains("2 ranks on")).unwrap();
    let id = line["Job ".len()..][..6].to_uppercase();
    assert_eq!(status(&[&id]).matches("computing").count(), 2);

    let folder = tempfile::tempdir().unwrap();
    let command = folder.path().join("ringfuse");
    let copied =
        finish(std::process::Command::new("install").arg(super::program::RINGFUSE).arg(&command));
    copied.assert_success();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let outcome = finish(std::process::Command::new(command).arg("status").uid(65534));
    assert_mentions(outcome.stderr, &["no job is running on this host as this user"]);

    let mut watch = Running::start(&mut ringfuse(&["status", "--watch", "--json", &id]));
    (0..2).for_each(|_| drop(watch.expect("\"findings\"")));
    jobs[1].signal(Signal::TERM);
    assert_eq!(watch.finish(), Some(0));
}

#[test]
fn the_summary_has_the_shares_of_time_and_the_straggler() {
    let program = rank_program(|| {
        let comm = ringfuse::init()?;
        train(&comm)?;
        let stats = comm.stats();
        assert_eq!(
            stats.compute_time() + stats.wait_time() + stats.transfer_time(),
            stats.elapsed()
        );
        let slept = Duration::from_millis(100) * STEPS as u32;
        assert!(comm.rank() != 1 || stats.compute_time() >= slept, "{stats:?}");
        Ok(())
    });
    let outcome = finish(ringfuse(&["run", "-n", "3", "--summary"]).args(&program));
    let phrases = [
        "% of their time computing, ",
        "% waiting and ",
        "% transferring.",
        "Rank 1 (",
        "is the slowest",
    ];
    assert_mentions(&outcome.assert_success().stderr, &phrases);
    assert_mentions(
        finish(&mut ringfuse(&["run", "-n", "1", "--summary", "true"])).stderr,
        &["there is no summary"],
    );
}
