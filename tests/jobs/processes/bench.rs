//! `ringfuse bench`: what it accepts and what it prints. No test depends on its speed.

use support::assert_mentions;

use super::program::{Outcome, finish, ringfuse};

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
fn results_in_the_callers_buffers_are_checked_too() {
    let (_, json, _) =
        with_files("-n 3 --into --device shared --op allgather,reducescatter,alltoall 1200");
    let wrong: Vec<_> =
        json["results"].as_array().unwrap().iter().map(|row| &row["wrong"]).collect();
    assert_eq!(wrong, [0; 3]);
    let refused = finish(ringfuse(&["bench"]).args(["--into", "resnet50"]));
    assert_mentions(&refused.stderr, &["only sizes"]);
}

/// Runs a benchmark, and returns its table, its JSON and its SVG.
fn with_files(arguments: &str) -> (String, serde_json::Value, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("<a&b>.txt"), "5\n0\n3000\n70000\n").unwrap();
    let mut command = ringfuse(&["bench"]);
    command.args(arguments.split(' ')).args(["--json", "out.json", "--svg", "out.svg"]);
    let table = finish(command.current_dir(&folder)).assert_success().stdout.clone();
    let [json, svg] = ["out.json", "out.svg"]
        .map(|file| std::fs::read_to_string(folder.path().join(file)).unwrap());
    (table, serde_json::from_str(&json).unwrap(), svg)
}

#[test]
fn a_sweep_has_a_correct_row_for_each_collective_type_and_transport() {
    let ops = "allreduce,allgather,reducescatter,broadcast,AllToAll";
    let (table, json, svg) = with_files(&format!(
        "-n 3 --op {ops} --type BF16,i8,f64 --transport shm,tcp 1200 <a&b>.txt"
    ));
    let rows = json["results"].as_array().unwrap();
    assert_eq!((rows.len(), &json["ranks"]), (5 * 3 * 2 * 2, &3.into()));
    for row in rows {
        let number = |field: &str| row[field].as_f64().unwrap();
        let factor = match row["collective"].as_str().unwrap() {
            "allreduce" => 4.0 / 3.0,
            "broadcast" => 1.0,
            _ => 2.0 / 3.0,
        };
        let bus = number("bytes") / number("microseconds") / 1e3 * factor;
        assert!(row["wrong"] == 0 && (number("busbw_gb_per_s") / bus - 1.0).abs() < 1e-9, "{row}");
    }
    assert_mentions(table, &["alltoall of i8 over tcp, on 3 ranks"]);
    assert_mentions(svg, &["<svg", "allgather of bf16 over shm", "&lt;a&amp;b&gt;"]);
}

#[test]
fn a_group_of_shared_buffers_is_one_batch() {
    let (_, json, _) = with_files("--device shared --grouped Small_1000");
    let row = &json["results"][0];
    assert!(row["tensors"] == 1000 && row["batches"] == 1.0 && row["wrong"] == 0, "{row}");
}

#[test]
fn the_fusion_sweep_counts_batches_and_recommends_one_of_its_thresholds() {
    let (table, json, svg) =
        with_files("fusion -np 2 --compute 20us --rounds 1 --thresholds OFF,1mib <a&b>.txt");
    let [off, on] = &json["results"].as_array().unwrap()[..] else { panic!("{json}") };
    assert!(
        off["batches"] == 4.0 && (1.0..=4.0).contains(&on["batches"].as_f64().unwrap()),
        "{json}"
    );
    let best = if json["recommended_threshold"] == 0 { "off" } else { "1MiB" };
    assert_mentions(table, &[&format!("RINGFUSE_FUSION_THRESHOLD={best}")]);
    assert_mentions(svg, &["1MiB", "&lt;a&amp;b&gt;"]);
}

#[test]
fn under_a_launcher_the_benchmark_uses_its_ranks() {
    let outcome =
        finish(&mut ringfuse(&["run", "-n", "3", super::program::RINGFUSE, "bench", "4"]));
    assert_eq!(outcome.assert_success().stdout.matches("on 3 ranks").count(), 1);
}

#[test]
fn workload_files_may_have_titles_comments_and_any_common_separator() {
    let files = [
        "256\n1024\n768\n",
        "\u{feff}Elements\r\n256\r\n\r\n1024\r\n 768",
        "# model\r256\r1024\r768 # three\r",
        "name;numel\nconv #1;256\nconv #2;1024\nfc;768\n",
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
        ("# model\n256, 1024;768\n", "line 2"),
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
