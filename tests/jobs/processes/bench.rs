//! `ringfuse bench`: its output and its inputs, never its speed.

use super::program::{Outcome, finish, ringfuse};
use crate::support::assert_mentions;

fn bench_file(content: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("my model.v2.txt");
    std::fs::write(&file, content).unwrap();
    finish(ringfuse(&["bench", "-n", "1"]).arg(file))
}

#[test]
fn plain_output_is_a_name_and_a_time_for_each_workload() {
    let step = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/workloads/small-1000.txt");
    for arguments in [&["--plain"][..], &["--plain", "-np", "3", "--transport", "tcp"]] {
        let outcome =
            finish(ringfuse(&["bench"]).args(arguments).args(["0", "1024", "64 KiB", step]));
        let lines: Vec<_> = outcome
            .assert_success()
            .stdout
            .lines()
            .map(|line| line.split_once(' ').unwrap())
            .collect();
        assert_eq!(
            lines.iter().map(|(name, _)| *name).collect::<Vec<_>>(),
            ["0", "1024", "64KiB", "small-1000"]
        );
        assert!(lines.iter().all(|(_, micros)| micros.parse::<f64>().unwrap() > 0.0));
    }
}

#[test]
fn under_a_launcher_the_benchmark_uses_its_ranks() {
    let outcome =
        finish(&mut ringfuse(&["run", "-n", "3", super::program::RINGFUSE, "bench", "4"]));
    assert_eq!(outcome.assert_success().stdout.matches("on 3 ranks").count(), 1);
}

#[test]
fn workload_files_are_read_as_people_save_them() {
    let files = [
        "256\n1024\n768\n",
        "\u{feff}Elements\r\n256\r\n\r\n1024\r\n 768",
        "# model\n256, 1024;768 # three\n",
        "\"256\";\n1024;\n;\n768;\n",
    ];
    for content in files {
        let outcome = bench_file(content);
        let row: Vec<_> =
            outcome.assert_success().stdout.lines().last().unwrap().split_whitespace().collect();
        assert_eq!(row[..4], ["my_model", "3", "8.0", "KiB"], "{content:?}");
    }
}

#[test]
fn bad_workloads_are_explained() {
    let files = [
        ("256\n2,048,000\n", "line 2, \"2,048,000\": this could be one count or several"),
        ("256\nfc1\n", "line 2, \"fc1\": expected a count"),
        ("-5\n", "line 1"),
        ("title\n", "lists no tensors"),
        ("99999999999999\n", "over the limit of 64.0 GiB"),
    ];
    for (content, expected) in files {
        assert_mentions(bench_file(content).stderr, &[expected]);
    }
    for (argument, expected) in [
        ("7", "not a whole number of f32"),
        ("no-such-file", "neither a size"),
        ("1TiB", "over the limit"),
    ] {
        let outcome = finish(&mut ringfuse(&["bench", argument]));
        assert_eq!(outcome.code, Some(2));
        assert_mentions(outcome.stderr, &[expected]);
    }
}
