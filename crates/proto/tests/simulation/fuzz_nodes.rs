//! Fuzzes the nodes of a simulated job with messages that decode but are nonsense.
//!
//!     cargo fuzz run --sanitizer none nodes -- -max_total_time=600
#![no_main]

#[expect(dead_code, reason = "the tests use more of it")]
mod cluster;
mod node_checks;

libfuzzer_sys::fuzz_target!(|seeds: (u64, u64)| drop(node_checks::job(seeds.0, Some(seeds.1))));
