//! Statistics and the timeline.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use ringfuse::{Communicator, Config, ErrorKind, ReduceOp, Result, UNNAMED};
use serde_json::Value;
use support::hosts::Hosts;
use support::{assert_mentions, within_deadline};

use crate::{TRANSPORTS, job, job_on_hosts};

const NAME: &str = "fc\"1\"\n\\<script>\u{0}é";

/// Each span with its rank and the name of its track.
fn spans(path: &Path) -> Vec<(u64, String, Value)> {
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let tracks = events.iter().filter(|event| event["name"] == "thread_name");
    let names: BTreeMap<_, _> = tracks
        .map(|track| (track["tid"].as_u64(), track["args"]["name"].as_str().unwrap()))
        .collect();
    let span = |span: &Value| {
        (span["pid"].as_u64().unwrap() - 1, names[&span["tid"].as_u64()].to_owned(), span.clone())
    };
    events.iter().filter(|event| event["ph"] == "X").map(span).collect()
}

/// Rank `late` submits only when the others have waited for a while.
fn straggle(comm: &Communicator, late: usize, submitted: &Barrier) -> Result<()> {
    let submit = || comm.allreduce_async(NAME, vec![1.0_f32; 1000], ReduceOp::Sum);
    let early = (comm.rank() != late)
        .then(|| submit().wait_timeout(Duration::from_millis(300)).unwrap_err());
    submitted.wait();
    early.unwrap_or_else(submit).wait().map(drop)
}

#[test]
fn the_rank_that_came_last_is_counted_in_the_statistics_and_shown_in_the_timeline() {
    let hosts = Hosts::new(2).map(Arc::new);
    for late in [0, 3] {
        let folder = tempfile::tempdir().unwrap();
        let (path, submitted) = (folder.path().join("trace.json"), Barrier::new(4));
        let config = Config::new().timeline(&path);
        let body =
            move |comm: Communicator| straggle(&comm, late, &submitted).map(|()| comm.stats());
        let stats = match &hosts {
            Some(hosts) => job_on_hosts(hosts, config, vec![0, 0, 1, 1], body)
                .into_iter()
                .map(Result::unwrap)
                .collect(),
            None => job(config, 4, body),
        };
        let spans = spans(&path);
        for (rank, stats) in stats.iter().enumerate() {
            assert_eq!(
                (stats.operations(), stats.bytes(), stats.batch_sizes()),
                (1, 4000, vec![(4096, 1)])
            );
            let charged: Vec<_> =
                (0..4).filter(|&other| !stats.waited_for()[other].is_zero()).collect();
            assert!(charged == [late] || (rank == late && charged.is_empty()), "{stats:?}");

            let of = |category: &str| {
                let mut own = spans
                    .iter()
                    .filter(|(by, _, span)| *by == rank as u64 && span["cat"] == category);
                own.next().unwrap_or_else(|| panic!("rank {rank} has no {category}"))
            };
            let [(_, name, negotiation), (_, _, transfer), (_, _, batch)] =
                ["negotiation", "transfer", "batch"].map(of);
            let title = if rank == late {
                "came last".to_owned()
            } else {
                format!("waiting for rank {late}")
            };
            assert_eq!((&name[..], &negotiation["name"]), (NAME, &title.into()));
            assert!(
                transfer["ts"].as_f64() >= negotiation["ts"].as_f64()
                    && batch["args"]["bytes"] == 4000
            );
        }
    }
}

#[test]
fn a_timeline_has_what_ran_between_its_start_and_its_stop_on_all_ranks() {
    for transport in TRANSPORTS {
        let folder = Arc::new(tempfile::tempdir().unwrap());
        job(Config::new().transport(transport), 3, move |comm| {
            let reduce = |name| comm.allreduce(name, &mut vec![1_u8; 1 << 20], ReduceOp::Sum);
            comm.stop_timeline()?;
            for name in ["first", "second"] {
                let path = folder.path().join(name);
                reduce("outside")?;
                comm.start_timeline(&path)?;
                reduce(name)?;
                comm.stop_timeline()?;
                reduce("outside")?;
                let transfers =
                    spans(&path).into_iter().filter(|(.., span)| span["cat"] == "transfer");
                let mut transfers: Vec<_> = transfers.map(|(rank, name, _)| (rank, name)).collect();
                transfers.sort();
                assert_eq!(transfers, [0, 1, 2].map(|rank| (rank, name.to_owned())));
            }
            Ok(())
        });
    }
}

#[test]
fn the_timeline_marks_a_planned_batch_and_still_shows_each_of_its_operations() {
    let folder = tempfile::tempdir().unwrap();
    let (path, names) = (folder.path().join("trace.json"), ["a", "b", "c"]);
    let recorded = path.clone();
    job(Config::new(), 2, move |comm| {
        let step = || {
            let calls = names.map(|name| comm.allreduce_async(name, [1], ReduceOp::Sum));
            calls.into_iter().try_for_each(|call| call.wait().map(drop))
        };
        crate::plans::learn(&comm, step)?;
        comm.start_timeline(&recorded)?;
        step()?;
        comm.stop_timeline()
    });
    let of_rank_1 = |category: &str| {
        let is_wanted = |it: &(u64, String, Value)| it.0 == 1 && it.2["cat"] == category;
        Vec::from_iter(spans(&path).into_iter().filter(is_wanted))
    };
    let [(.., batch)] = &of_rank_1("batch")[..] else { panic!("the step is not one batch") };
    assert_mentions(&batch["name"], &["planned allreduce"]);
    assert_eq!(batch["args"], serde_json::json!({"operations": 3, "bytes": 12, "planned": true}));
    assert_eq!(Vec::from_iter(of_rank_1("transfer").into_iter().map(|it| it.1)), names);
}

#[test]
fn a_failed_job_leaves_a_whole_file_and_a_bad_path_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let config = Config::new().timeline(&path).stall_timeout(Duration::from_secs(1));
    let error = within_deadline(move || {
        config.launch(2, |comm| {
            let error = comm.start_timeline("/no/such/folder/trace.json");
            assert_eq!(error.is_err(), comm.rank() == 0);
            comm.barrier()?;
            let stalled = comm.allreduce(&comm.rank().to_string(), &mut [1], ReduceOp::Sum);
            comm.stop_timeline().and(stalled)
        })
    });
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Stalled);
    assert_eq!(
        spans(&path)
            .iter()
            .filter(|(_, name, span)| name == "(barrier)" && span["cat"] == "negotiation")
            .count(),
        2
    );

    let waits = spans(&path).into_iter().filter(|(.., span)| span["args"]["failed"] == true);
    let mut waits: Vec<_> =
        waits.map(|(rank, name, span)| format!("{rank} {name} {}", span["name"])).collect();
    waits.sort();
    assert_eq!(waits, [r#"0 0 "waiting for rank 1""#, r#"1 1 "waiting for rank 0""#]);

    let error = Config::new().timeline("/no/such/folder/trace.json").init().unwrap_err();
    assert_mentions(error, &["cannot create the timeline", "/no/such/folder"]);
}

#[test]
fn the_unnamed_calls_of_a_communicator_share_one_track() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    job(Config::new().timeline(&path), 2, |comm| {
        let set = comm.process_set([0, 1])?;
        for len in 1..=20 {
            comm.allreduce(UNNAMED, &mut vec![1.0_f32; len], ReduceOp::Sum)?;
            comm.allgather(UNNAMED, &[1_u8])?;
            set.broadcast(UNNAMED, &mut [1], 0)?;
        }
        Ok(())
    });
    let mut transfers = BTreeMap::<_, usize>::new();
    for (rank, name, span) in spans(&path) {
        if rank == 1 && span["cat"] == "transfer" {
            *transfers.entry((name, span["tid"].as_u64())).or_default() += 1;
        }
    }
    let tracks: Vec<_> = transfers.iter().map(|((name, _), &count)| (&name[..], count)).collect();
    assert_eq!(tracks, [("(unnamed)", 40), ("(unnamed) (in process set 1)", 20)]);
}

#[test]
fn the_file_is_valid_and_has_the_failure_as_soon_as_a_caller_has_the_error() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let config = Config::new().timeline(&path);
    let text = within_deadline(move || {
        let comm = config.init().unwrap();
        comm.abort("a test");
        comm.barrier().unwrap_err();
        std::fs::read(path).unwrap()
    });
    let events: Vec<Value> = serde_json::from_slice(&text).unwrap();
    assert_mentions(&events.last().unwrap()["args"]["error"], &["has given up: a test"]);
}

#[test]
fn a_timeline_may_be_a_device_or_a_pipe_that_gets_its_reader_late() {
    job(Config::new().timeline("/dev/null"), 2, |comm| {
        comm.barrier().and_then(|()| comm.stop_timeline())
    });
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU).unwrap();
    let barriers = within_deadline(move || {
        let comm = Config::new().timeline(&path).init().unwrap();
        comm.barrier().unwrap();
        let reader = std::thread::spawn(move || spans(&path));
        comm.stop_timeline().unwrap();
        reader.join().unwrap().into_iter().filter(|(.., span)| span["cat"] == "negotiation").count()
    });
    assert_eq!(barriers, 1);
    let error =
        job(Config::new().timeline("/dev/full"), 1, |comm| Ok(comm.stop_timeline().unwrap_err()))
            .remove(0);
    assert_eq!(error.kind(), ErrorKind::System);
    assert_mentions(error, &["No space left"]);
}
