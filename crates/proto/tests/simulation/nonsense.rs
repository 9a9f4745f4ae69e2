//! Messages that decode but are nonsense.

use std::panic::catch_unwind;

use ringfuse_proto::Failure;

use crate::node_checks::job;

fn has_bad_message(causes: &[Failure]) -> bool {
    causes.iter().any(|cause| cause.message.contains("sent a bad message"))
}

#[test]
fn no_message_of_a_correct_member_is_refused() {
    for seed in damage::seeds(200) {
        let causes = job(seed, None);
        assert!(!has_bad_message(&causes), "seed {seed}: {causes:?}");
    }
}

#[test]
fn damaged_messages_fail_the_job_or_are_handled() {
    let is_refused = |&seed: &u64| match catch_unwind(|| job(seed, Some(seed))) {
        Ok(causes) => has_bad_message(&causes),
        Err(_) => panic!("seed {seed}"),
    };
    assert!(damage::seeds(2000).filter(is_refused).count() > 500);
}
