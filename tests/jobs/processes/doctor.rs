//! What `ringfuse doctor` prints, alone and under a launcher.

use support::assert_mentions;

use super::program::{RINGFUSE, finish, ringfuse};

#[test]
fn doctor_shows_the_machine_and_the_settings_but_not_the_secret() {
    let settings =
        [("RINGFUSE_SECRET", "hunter2, and some more"), ("RINGFUSE_PEER_TIMEOUT", "90 S")];
    let outcome = finish(ringfuse(&["doctor"]).envs(settings));
    let topics =
        ["MPI", "CUDA", "NCCL", "vector instructions", "shared memory", "lo (127.0.0.1)", "1m 30s"];
    assert_mentions(&outcome.assert_success().stdout, &topics);
    assert!(!format!("{outcome:?}").contains("hunter2"));

    let outcome = finish(ringfuse(&["doctor"]).env("RINGFUSE_PEER_TIMEOUT", "soon"));
    assert_eq!(outcome.code, Some(1));
    assert_mentions(outcome.stderr, &["RINGFUSE_PEER_TIMEOUT=\"soon\""]);
}

#[test]
fn under_a_launcher_doctor_checks_the_job() {
    for transport in ["shm", "tcp"] {
        let outcome = finish(
            ringfuse(&["run", "-n", "3", RINGFUSE, "doctor"]).env("RINGFUSE_TRANSPORT", transport),
        );
        let peers = format!("local rank 2 of 3; {transport} to 2");
        assert_mentions(
            &outcome.assert_success().stdout,
            &["3 ranks on 1 host", &peers, "8 MiB: right"],
        );
        assert_eq!(outcome.stdout.matches("Settings").count(), 1);
    }
}
