//! The ways to start: as one rank of a launcher's job, or as a whole job of threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::bootstrap::Meeting;
use crate::communicator::Communicator;
use crate::config::{Config, Settings};
use crate::engine::Engine;
use crate::error::{Error, Result, error};
use crate::warning::warn;

/// What a main thread gets on Linux, so that a rank's code runs the same in a thread.
const STACK_BYTES: usize = 8 << 20;

/// Makes this process one rank of the job that mpirun, srun, torchrun or `ringfuse run` has
/// started, and blocks until all ranks are connected. Without a launcher it is rank 0 of 1.
///
/// [`Config::init`] does the same with settings.
///
/// ```
/// let comm = ringfuse::init()?;
/// println!("rank {} of {}", comm.rank(), comm.size());
/// # Ok::<_, ringfuse::Error>(())
/// ```
pub fn init() -> Result<Communicator> {
    Config::new().init()
}

/// Runs `body` as each of `ranks` ranks, in threads, and returns their results in rank order.
///
/// Under a launcher, `ranks` is ignored: `body` runs once, as this process's rank of the launcher's
/// job, and there is one result. So the same program runs on a laptop and on a cluster.
///
/// A rank is closed when its `body` returns. If a body returns an error or panics, the job fails on
/// all ranks. The error that is returned is the cause, and not what the others made of it. A panic
/// is passed on.
///
/// [`Config::launch`] does the same with settings.
///
/// ```
/// let ranks = ringfuse::launch(3, |comm| {
///     comm.barrier()?;
///     Ok::<_, ringfuse::Error>(comm.rank())
/// })?;
/// assert_eq!(ranks, [0, 1, 2]);
/// # Ok::<_, ringfuse::Error>(())
/// ```
pub fn launch<T: Send, E: From<Error> + Send>(
    ranks: usize,
    body: impl Fn(Communicator) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    Config::new().launch(ranks, body)
}

impl Config {
    /// [`init`] with these settings.
    pub fn init(&self) -> Result<Communicator> {
        let (settings, meeting) = self.meet()?;
        let engine = Engine::start(meeting, &settings, Vec::new())?;
        Ok(Communicator::of_job(engine.clone(), engine.ranks.start))
    }

    /// [`launch`] with these settings.
    pub fn launch<T: Send, E: From<Error> + Send>(
        &self,
        ranks: usize,
        body: impl Fn(Communicator) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let (settings, meeting) = self.prepare()?;
        if let Some(meeting) = meeting {
            return collect(vec![run_rank(Engine::start(meeting, &settings, Vec::new())?, &body)]);
        }
        let called_off = Arc::new(OnceLock::new());
        let meetings = Meeting::of_threads(ranks, &called_off)?;
        let call_off = |cause: Error| called_off.get_or_init(|| cause).clone();
        let rank = |meeting| {
            Ok(run_rank(Engine::start(meeting, &settings, Vec::new()).map_err(call_off)?, &body))
        };
        let outcomes: Result<Vec<_>> = std::thread::scope(|scope| {
            let spawn = |meeting: Meeting| {
                let thread = std::thread::Builder::new()
                    .name(format!("rank-{}", meeting.rank))
                    .stack_size(STACK_BYTES);
                let spawned = thread.spawn_scoped(scope, || rank(meeting));
                spawned.map_err(|why| {
                    call_off(error!(System, "cannot start {ranks} ranks as threads: {why}"))
                })
            };
            let threads = meetings.into_iter().map(spawn).collect::<Result<Vec<_>>>()?;
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
                .collect()
        });
        collect(outcomes?)
    }

    /// The launcher's meeting, or else one of this process alone.
    pub(crate) fn meet(&self) -> Result<(Settings, Meeting)> {
        match self.prepare()? {
            (settings, Some(meeting)) => Ok((settings, meeting)),
            (settings, None) => Ok((settings, Meeting::of_threads(1, &Arc::default())?.remove(0))),
        }
    }

    fn prepare(&self) -> Result<(Settings, Option<Meeting>)> {
        let (settings, environment) = Settings::of_process(self)?;
        if settings.min_ranks.is_some() {
            warn(
                "RINGFUSE_MIN_RANKS is ignored: a job is elastic only if it starts with `elastic::init`",
            );
        }
        let meeting = Meeting::of_launcher(&settings, &environment)?;
        Ok((settings, meeting))
    }
}

/// How one rank's body ended.
struct Outcome<T, E> {
    result: std::thread::Result<Result<T, E>>,
    /// Whether the rank had seen another one go before it ended.
    is_secondary: bool,
    at: Instant,
}

fn run_rank<T, E: From<Error>>(
    engine: Arc<Engine>,
    body: &impl Fn(Communicator) -> Result<T, E>,
) -> Outcome<T, E> {
    // This function keeps the engine, so that the body's communicator is dropped without waiting.
    let comm = Communicator::of_job(engine.clone(), engine.ranks.start);
    let result = catch_unwind(AssertUnwindSafe(|| body(comm)));
    let mut outcome =
        Outcome { result, is_secondary: engine.driver.has_blamed_peer(), at: Instant::now() };
    match outcome.result {
        Ok(Ok(_)) => {
            if let Err(cause) = engine.close() {
                outcome = Outcome {
                    result: Ok(Err(cause.into())),
                    is_secondary: true,
                    at: Instant::now(),
                };
            }
        }
        Ok(Err(_)) => engine.abort("has failed with an error"),
        Err(_) => engine.abort("panicked"),
    }
    outcome
}

/// All values, or else the failure that is most likely the cause of the others.
fn collect<T, E>(mut outcomes: Vec<Outcome<T, E>>) -> Result<Vec<T>, E> {
    let failures =
        outcomes.iter().enumerate().filter(|(_, outcome)| !matches!(outcome.result, Ok(Ok(_))));
    let cause = failures
        .min_by_key(|(_, outcome)| (outcome.result.is_ok(), outcome.is_secondary, outcome.at));
    if let Some((index, _)) = cause {
        outcomes.swap(0, index);
    }
    outcomes
        .into_iter()
        .map(|outcome| outcome.result.unwrap_or_else(|panic| resume_unwind(panic)))
        .collect()
}
