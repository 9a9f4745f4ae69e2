//! Saying that a test, or a part of one, did not run.

use std::fmt::Display;
use std::io::Write;
use std::panic::Location;

/// Reports that a test cannot run because a program or a privilege is missing.
///
/// `scripts/test` provides everything and sets `TEST_NO_SKIPS`, which turns the skip into a failure.
#[track_caller]
pub fn skip(why: impl Display) {
    let is_allowed = std::env::var_os("TEST_NO_SKIPS").is_none();
    assert!(is_allowed, "TEST_NO_SKIPS is set, but the test cannot run: {why}");
    skip_for_hardware(why);
}

/// Reports that a test cannot run on this machine's hardware, which no script can change.
#[track_caller]
pub fn skip_for_hardware(why: impl Display) {
    // The test harness names each test's thread after the test.
    let test = match std::thread::current().name() {
        Some("main") | None => Location::caller().to_string(),
        Some(name) => name.to_owned(),
    };
    // The harness hides what a passing test prints with `eprintln!`, but not a direct write.
    std::io::stderr().write_all(format!("{test}: skipped: {why}\n").as_bytes()).unwrap();
}
