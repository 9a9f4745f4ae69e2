//! Fuzzes the handshake and the records of a link between hosts.
//!
//!     cargo fuzz run --sanitizer none link -- -max_total_time=600
#![no_main]

#[expect(dead_code)]
mod checks;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes.split_first() {
    Some((0, rest)) => checks::damaged_handshake(rest),
    _ => checks::hostile_records(bytes),
});
