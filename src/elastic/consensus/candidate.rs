//! A process that has not been admitted yet.
//!
//! A candidate asks at the seed addresses for a running job. If it is certain that none is there, the
//! candidates start a new one together. So a restarted process needs the same settings as it had at
//! first.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use proto::RankSet;

use super::generation::{Generation, GenerationId};
use super::message::{Body, Recipient};
use super::state::{State, should_send};
use crate::error::{Error, error};

/// How many members a candidate keeps asking, in addition to those at the seed addresses.
const CONTACTS: usize = 8;

#[derive(Default)]
pub(super) struct Candidate {
    pub requested_at: Option<Duration>,
    /// When a member last answered. As long as members answer, the candidate waits for their commit.
    pub answered_at: Duration,
    /// The seed addresses at which nothing listens, or a process that knows of no job.
    pub seeds_without_job: BTreeSet<usize>,
}

impl Candidate {
    /// Returns generation 0, if this process starts a new job as its rank 0.
    pub fn advance(&mut self, state: &mut State, now: Duration) -> Option<Arc<Generation>> {
        let initial_size = state.rules.initial_size.filter(|_| state.generation.is_none());
        let initial = initial_size.map(|size| state.candidates.initial_members(state.me.id, size));
        // Silence proves nothing: a member may be frozen or cut off. The first seed address is rank 0's own.
        let is_rank_0 = initial_size.is_some() && state.me.launcher_rank == Some(0);
        let silent: Vec<_> = (1..state.rules.seeds.len())
            .filter(|seed| is_rank_0 && !self.seeds_without_job.contains(seed))
            .collect();
        match initial {
            Some(Ok(members)) if silent.is_empty() => {
                let id = GenerationId { job: state.me.id, number: 0 };
                return Some(Arc::new(Generation { id, members }));
            }
            _ if state.is_work_done => {
                state.end(error!(Closed, "the job finished before this process was admitted"));
            }
            Some(Ok(_)) if now - self.answered_at > state.rules.start_timeout => {
                state.end(silence_error(&state.rules.seeds[silent[0]]));
            }
            _ if now - self.answered_at > state.rules.start_timeout => {
                state.end(timeout_error(state, initial.and_then(Result::err)));
            }
            _ if should_send(&mut self.requested_at, now) => {
                request_admission(state, initial_size);
                for seed in silent {
                    state.enqueue(Recipient::Seed(seed), Body::Probe(seed));
                }
            }
            _ => {}
        }
        None
    }
}

fn request_admission(state: &mut State, initial_size: Option<usize>) {
    let settings = state.rules.shared_settings.clone();
    let request =
        |initial_size| Body::AdmissionRequest { settings: settings.clone(), initial_size };
    state.enqueue(Recipient::Seed(0), request(initial_size));
    state.enqueue(Recipient::OtherSeeds, request(None));
    let contacts: Vec<_> = state.members().take(CONTACTS).cloned().collect();
    contacts.iter().for_each(|member| state.send(member, request(None)));
}

fn silence_error(seed: &str) -> Error {
    error!(
        Startup,
        "no new job can start, because {seed} has neither answered nor refused a connection within \
         RINGFUSE_START_TIMEOUT, so the job may be running there. Make it reachable or, if it is gone \
         for good, take it out of RINGFUSE_COORDINATOR"
    )
}

/// `missing` are the ranks that a new job lacks. Only rank 0 knows them, since the others ask there.
fn timeout_error(state: &State, missing: Option<RankSet>) -> Error {
    let advice = "Check that all ranks have the same coordinator and secret, or the same job name";
    match missing.zip(state.rules.initial_size) {
        _ if state.generation.is_some() => error!(
            Startup,
            "this process waited to be admitted, but the job stopped answering for longer than \
             RINGFUSE_START_TIMEOUT"
        ),
        Some((missing, size)) if !missing.contains(0) => error!(
            Startup,
            "{missing} of {size} did not start within RINGFUSE_START_TIMEOUT. {advice}"
        ),
        _ => error!(
            Startup,
            "no running job has answered within RINGFUSE_START_TIMEOUT, and rank 0 has not started \
             a new one. Rank 0's output says which ranks were missing. {advice}"
        ),
    }
}
