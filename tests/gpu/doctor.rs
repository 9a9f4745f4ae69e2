//! `ringfuse doctor` names what would break NCCL, with the remedy.

use std::process::Command;

use support::assert_mentions;
use support::skip::skip;

use crate::harness::{Job, double, process_index, variant};

fn doctor() -> ringfuse::Result<()> {
    assert_eq!(ringfuse::cli::main(Vec::new(), vec!["doctor".into()]), 0);
    Ok(())
}

#[test]
fn it_names_a_stub_a_faulty_release_a_shared_card_and_differing_releases() {
    let job = Job::new(|| {
        match &variant()[..] {
            "stub" => double::set("stub", (process_index() == 1).into()),
            "faulty" => double::set("nccl version", 2_25_01),
            "one card" => double::set("devices", 1),
            "releases" => double::set("nccl version", [2_28_09, 2_30_07][process_index()]),
            _ => {}
        }
        doctor()
    });
    let Some(job) = job.on_double() else { return };
    let report = |case| job.as_release(2_30_07).variant(case).run_ok(2).remove(0).stdout;
    let healthy = report("healthy");
    assert_mentions(&healthy, &["8 GPUs", "2.30.7"]);
    for (case, finding, remedy) in [
        ("stub", "rank 1: the NVIDIA driver that was loaded is", "LD_LIBRARY_PATH"),
        ("faulty", "ranks 0-1: NCCL 2.25.1", "NCCL_CUMEM_HOST_ENABLE=0"),
        ("one card", "ranks 0-1 would share a GPU", "CUDA_VISIBLE_DEVICES"),
        ("releases", "NCCL 2.28.9 on rank 0 and NCCL 2.30.7 on rank 1", "RINGFUSE_NCCL_LIBRARY"),
    ] {
        assert_mentions(report(case), &[finding, remedy]);
        assert!(!healthy.contains(finding), "{healthy}");
    }
}

#[test]
fn it_names_a_small_dev_shm() {
    #[expect(clippy::redundant_closure, reason = "a job's body must be a closure")]
    let Some(job) = Job::new(|| doctor()).on_double() else { return };
    if !Command::new("unshare").args(["--mount", "true"]).status().is_ok_and(|it| it.success()) {
        return skip("it needs a mount namespace");
    }
    for (size, is_small) in [("64m", true), ("1g", false)] {
        let script = format!("mount -t tmpfs -o size={size} tmpfs /dev/shm && exec \"$0\" \"$@\"");
        let report =
            job.through(&["unshare", "--mount", "sh", "-c", &script]).run_ok(1).remove(0).stdout;
        assert_eq!(report.contains("--shm-size=1g"), is_small, "{report}");
    }
}
