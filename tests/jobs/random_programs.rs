//! The model's programs on host memory.

use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use ringfuse::{Communicator, Config, Result, Transport};

use crate::model::{Host, Program, programs};
use crate::support::hosts::Hosts;
use crate::{job, job_on_hosts};

impl Program {
    pub fn run_on_host(&self, comm: &Communicator) -> Result<()> {
        self.run(comm, |operation, turn| operation.submit(turn, &Host))
    }

    fn check(self, transport: Transport) {
        let config = Config::new().transport(transport).fusion_threshold(self.threshold);
        job(config, self.size, move |comm| self.run_on_host(&comm));
    }
}

/// `PROPTEST_CASES` asks for more.
fn settings() -> ProptestConfig {
    ProptestConfig { failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(settings())]

    #[test]
    fn shared_memory_matches_the_model(program in programs(1..=7)) {
        program.check(Transport::Shm);
    }

    #[test]
    fn tcp_matches_the_model(program in programs(1..=7)) {
        program.check(Transport::Tcp);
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
