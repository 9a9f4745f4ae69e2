//! The ways to start: as one rank of a launcher's job, or as a whole job of threads.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::Communicator;
use crate::bootstrap::RendezvousConfig;
use crate::config::{Config, Settings};
use crate::engine::Engine;
use crate::error::{Error, Result, error};
use crate::telemetry::warn;

/// The stack that a main thread gets on Linux, so that a rank's code runs the same in a thread.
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
#[doc(alias = "init_process_group", alias = "MPI_Init")]
pub fn init() -> Result<Communicator> {
    Config::new().init()
}

/// Runs `body` as each of `ranks` ranks, in threads, and returns their results in rank order.
///
/// Under a launcher such as mpirun, `ranks` is ignored. `body` then runs once, as this process's rank
/// of the launcher's job, and there is one result. So the same program runs on a laptop and on a cluster.
///
/// A rank is closed when its `body` returns. If a body returns an error or panics, the job fails on
/// all ranks. `launch` then returns the error of the rank that failed first, or passes its panic on.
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
///
/// # The error type
///
/// The compiler cannot infer a closure's error type from `?`, so name the type in the closure's last
/// `Ok`, as above, or pass a function. The error crosses threads, so it must be `Send`. That rules out
/// `Box<dyn Error>`. Use `Box<dyn Error + Send + Sync>` or `anyhow::Error`, in `main` too:
///
/// ```
/// use ringfuse::{Communicator, ReduceOp};
///
/// type Error = Box<dyn std::error::Error + Send + Sync>;
///
/// /// The mean of all ranks' points.
/// fn centroid(comm: Communicator) -> Result<[f64; 2], Error> {
///     let x: f64 = "1.5".parse()?;
///     let points = vec![[x, comm.rank() as f64]; 10];
///
///     let mut count = points.len();
///     let mut sum = points.iter().fold([0.0; 2], |sum, p| [sum[0] + p[0], sum[1] + p[1]]);
///     comm.allreduce("count", &mut count, ReduceOp::Sum)?;
///     comm.allreduce("sum", &mut sum, ReduceOp::Sum)?;
///     Ok(sum.map(|total| total / count as f64))
/// }
///
/// fn main() -> Result<(), Error> {
///     assert_eq!(ringfuse::launch(2, centroid)?[0], [1.5, 0.5]);
///     Ok(())
/// }
/// ```
#[doc(alias = "spawn")]
pub fn launch<T: Send, E: From<Error> + Send>(
    ranks: usize,
    body: impl Fn(Communicator) -> Result<T, E> + Sync,
) -> Result<Vec<T>, E> {
    Config::new().launch(ranks, body)
}

impl Config {
    /// [`init`] with these settings.
    pub fn init(&self) -> Result<Communicator> {
        let (settings, rendezvous) = self.rendezvous()?;
        connect(rendezvous, &settings)
    }

    /// [`launch`] with these settings.
    pub fn launch<T: Send, E: From<Error> + Send>(
        &self,
        ranks: usize,
        body: impl Fn(Communicator) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let (settings, rendezvous) = self.prepare()?;
        if let Some(rendezvous) = rendezvous {
            return collect(vec![run_rank(
                super::start_engine(rendezvous, &settings, Vec::new())?,
                &body,
            )]);
        }
        let cancelled = Arc::new(OnceLock::new());
        let all_rendezvous = RendezvousConfig::of_threads(ranks, &cancelled)?;
        let cancel = |cause: Error| cancelled.get_or_init(|| cause).clone();
        let rank = |rendezvous| {
            Ok(run_rank(
                super::start_engine(rendezvous, &settings, Vec::new()).map_err(cancel)?,
                &body,
            ))
        };
        let results: Result<Vec<_>> = std::thread::scope(|scope| {
            let spawn = |rendezvous: RendezvousConfig| {
                let thread = std::thread::Builder::new()
                    .name(format!("rank-{}", rendezvous.rank))
                    .stack_size(STACK_BYTES);
                let spawned = thread.spawn_scoped(scope, || rank(rendezvous));
                spawned.map_err(|why| {
                    cancel(error!(System, "cannot start {ranks} ranks as threads: {why}"))
                })
            };
            let threads = all_rendezvous.into_iter().map(spawn).collect::<Result<Vec<_>>>()?;
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
                .collect()
        });
        collect(results?)
    }

    /// The rendezvous of the launcher's job. Without a launcher, this process is a job by itself.
    pub(crate) fn rendezvous(&self) -> Result<(Settings, RendezvousConfig)> {
        match self.prepare()? {
            (settings, Some(rendezvous)) => Ok((settings, rendezvous)),
            (settings, None) => {
                Ok((settings, RendezvousConfig::of_threads(1, &Arc::default())?.remove(0)))
            }
        }
    }

    fn prepare(&self) -> Result<(Settings, Option<RendezvousConfig>)> {
        let (settings, environment) = Settings::of_process(self)?;
        warn_if_meant_to_be_elastic(&settings);
        let rendezvous = super::features::launcher_rendezvous(&settings, &environment)?;
        Ok((settings, rendezvous))
    }
}

/// Blocks until all ranks are connected, and returns this rank's communicator of the whole job.
pub(super) fn connect(rendezvous: RendezvousConfig, settings: &Settings) -> Result<Communicator> {
    let engine = super::start_engine(rendezvous, settings, Vec::new())?;
    Ok(Communicator::of_job(engine.clone(), engine.ranks.start))
}

pub(super) fn warn_if_meant_to_be_elastic(settings: &Settings) {
    if settings.min_ranks.is_some() {
        warn(
            "RINGFUSE_MIN_RANKS (--min-ranks) is ignored, and the loss of any rank ends this job. A job is \
             elastic only if it starts with `hvd.init()` in Python or `elastic::init` in Rust",
        );
    }
}

/// How one rank's body ended.
struct RankResult<T, E> {
    result: std::thread::Result<Result<T, E>>,
    /// Whether another rank had failed or left before this rank ended.
    is_secondary: bool,
    at: Instant,
}

fn run_rank<T, E: From<Error>>(
    engine: Arc<Engine>,
    body: &impl Fn(Communicator) -> Result<T, E>,
) -> RankResult<T, E> {
    // This function keeps the engine, so that the body's communicator is dropped without waiting.
    let comm = Communicator::of_job(engine.clone(), engine.ranks.start);
    let result = catch_unwind(AssertUnwindSafe(|| body(comm)));
    let mut ended =
        RankResult { result, is_secondary: engine.driver.has_failed_by_peer(), at: Instant::now() };
    match ended.result {
        Ok(Ok(_)) => {
            if let Err(cause) = engine.close() {
                ended = RankResult {
                    result: Ok(Err(cause.into())),
                    is_secondary: true,
                    at: Instant::now(),
                };
            }
        }
        Ok(Err(_)) => engine.abort("has failed with an error"),
        Err(_) => engine.abort("panicked"),
    }
    ended
}

/// All ranks' values, or else the failure that most likely caused the others.
fn collect<T, E>(mut results: Vec<RankResult<T, E>>) -> Result<Vec<T>, E> {
    let failures =
        results.iter().enumerate().filter(|(_, ended)| !matches!(ended.result, Ok(Ok(_))));
    let cause =
        failures.min_by_key(|(_, ended)| (ended.result.is_ok(), ended.is_secondary, ended.at));
    if let Some((index, _)) = cause {
        results.swap(0, index);
    }
    results
        .into_iter()
        .map(|ended| ended.result.unwrap_or_else(|panic| resume_unwind(panic)))
        .collect()
}
