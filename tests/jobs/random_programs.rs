//! The model's programs on host memory.

use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use ringfuse::{Config, Result, Transport};
use support::hosts::Hosts;
use support::model::{Program, programs};

use crate::{job, job_on_hosts};

fn check(program: Program, transport: Transport) {
    let config = Config::new().transport(transport).fusion_threshold(program.threshold);
    job(config, program.size, move |comm| program.run_on_host(&comm));
}

/// `PROPTEST_CASES` asks for more.
fn settings() -> ProptestConfig {
    ProptestConfig { failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(settings())]

    #[test]
    fn shared_memory_matches_the_model(program in programs(1..=7)) {
        check(program, Transport::Shm);
    }

    #[test]
    fn tcp_matches_the_model(program in programs(1..=7)) {
        check(program, Transport::Tcp);
    }
}

#[test]
fn several_hosts_match_the_model() {
    let Some(hosts) = Hosts::new(5).map(Arc::new) else { return };
    proptest!(settings(), |(program in programs(1..=7), placement in (2..=5_usize).prop_flat_map(|hosts| vec(0..hosts, 7)))| {
        let (config, placement) = (Config::new().fusion_threshold(program.threshold), placement[..program.size].to_vec());
        job_on_hosts(&hosts, config, placement, move |comm| program.run_on_host(&comm)).into_iter().for_each(Result::unwrap);
    });
}
