//! `ringfuse::elastic`.

use std::fmt::Debug;

use ringfuse::elastic::{Attempt, Job};
use ringfuse::{Communicator, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

function!(ringfuse::elastic::init => fn() -> Result<Job>);

// Attempt
function!(for['a] Attempt::communicator => for<'s> fn(&'s Attempt<'a>) -> &'s Communicator);
function!(for['a, S: Serialize] Attempt::commit::<S> => fn(&Attempt<'a>, &S) -> Result<()>);
implements!(for['a] Attempt<'a>: Unpin);
implements!(Attempt<'_>: Debug);

// Job
function!(
    for[S: Serialize + DeserializeOwned, T, A1: FnMut(&Attempt<'_>, &mut S)
        -> Result<T, Box<dyn std::error::Error + Send + Sync>>]
    Job::run::<S, T> =>
    fn(&Job, &mut S, A1) -> Result<T, Box<dyn std::error::Error + Send + Sync>>
);
function!(Job::communicator => fn(&Job) -> Communicator);
function!(Job::generation => fn(&Job) -> u64);
function!(Job::is_founder => fn(&Job) -> bool);
function!(Job::has_newcomers => fn(&Job) -> bool);
function!(Job::regroup => fn(&Job) -> Result<()>);
function!(Job::set_work_done => fn(&Job, bool));
implements!(Job: Send + Sync + Unpin + Debug);
