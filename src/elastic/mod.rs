//! Jobs that outlive a lost rank and take in new ones. `docs/elastic.md` is the guide.
//!
//! ```
//! use ringfuse::ReduceOp;
//!
//! let job = ringfuse::elastic::init()?;
//! // Anything that serde can store: here a count of steps and the weights.
//! let mut state = (0, vec![0.0_f32; 1000]);
//! job.run(&mut state, |attempt, state| {
//!     let comm = attempt.communicator();
//!     while state.0 < 100 {
//!         let mut gradient = vec![0.25; 1000];
//!         comm.allreduce("gradient", &mut gradient, ReduceOp::Average)?;
//!         state.1.iter_mut().zip(gradient).for_each(|(weight, gradient)| *weight -= gradient);
//!         state.0 += 1;
//!         attempt.commit(state)?;
//!     }
//!     Ok(())
//! })?;
//! # assert_eq!(state.1[0], -25.0);
//! # Ok::<_, Box<dyn std::error::Error + Send + Sync>>(())
//! ```

mod agent;
mod attempt;
mod deputy;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use self::agent::{Agent, Order};
pub use self::attempt::Attempt;
use crate::bootstrap::elastic::Whereabouts;
use crate::config::Settings;
use crate::error::Result;
use crate::report::{Launcher, Report};
use crate::{Communicator, Config};

/// Makes this process a member of an elastic job, and blocks until it is one.
///
/// If the job is running, that is at its next commit. Otherwise the ranks that a launcher has
/// started found it together. Without a launcher or settings, this process is a job of its own.
///
/// [`Config::init_elastic`] does the same with settings.
pub fn init() -> Result<Job> {
    Config::new().init_elastic()
}

impl Config {
    /// [`elastic::init`](init) with these settings.
    pub fn init_elastic(&self) -> Result<Job> {
        let (mut settings, environment) = Settings::of_process(self)?;
        settings.min_ranks.get_or_insert(1);
        let launcher = Launcher::of(&settings);
        let agent = Agent::start(Whereabouts::of(&settings, &environment)?, settings)?;
        let current = Generation::next(&agent)?;
        Ok(Job { agent, launcher, has_run: false.into(), current: Mutex::new(current) })
    }
}

/// One process's membership of an elastic job, through all its generations.
///
/// A *generation* is one set of members, with one communicator. [`run`](Self::run) is all that most
/// programs need. The other methods are what it is made of, for loops that keep their state
/// themselves. Dropping the job leaves it, and the others go on.
pub struct Job {
    /// Dropped first, so that the others do not count on a rank that is closing.
    agent: Agent,
    launcher: Launcher,

    /// Whether `run` has finished here, after which this process holds state as a founder does.
    has_run: AtomicBool,
    current: Mutex<Generation>,
}

struct Generation {
    number: u64,
    comm: Communicator,
}

impl Generation {
    fn next(agent: &Agent) -> Result<Self> {
        let (number, engine) = agent.next_engine()?;
        Ok(Self { number, comm: Communicator::of_job(engine.clone(), engine.ranks.start) })
    }
}

impl Job {
    /// That of this generation. When the generation ends, every call on it and on its process sets
    /// fails.
    pub fn communicator(&self) -> Communicator {
        self.current.lock().comm.share()
    }

    /// It counts up from 0, and may skip numbers.
    pub fn generation(&self) -> u64 {
        self.current.lock().number
    }

    /// Whether this process was there when the job began, so that its initial state is the job's.
    pub fn is_founder(&self) -> bool {
        self.agent.flags.is_founder.load(Relaxed)
    }

    /// Whether this rank knows of a process that waits to be admitted. Ranks may differ in that.
    pub fn has_newcomers(&self) -> bool {
        self.agent.flags.has_newcomers.load(Relaxed)
    }

    /// Ends this generation on all ranks, and blocks until the next one has started, with the members
    /// that are alive and the processes that wait. By then every operation of this one has ended.
    ///
    /// After an error this process has no further part in the job. Its kind is
    /// [`Closed`](crate::ErrorKind::Closed) if another rank has ended with the work done.
    pub fn regroup(&self) -> Result<()> {
        let ended = self.communicator();
        ended.engine().driver.check_process()?;
        self.agent.intercom.order(Order::End(self.generation()));
        let next = Generation::next(&self.agent);
        // It has failed or been superseded, so this waits for nobody.
        let _ = ended.close();
        next.map(|next| *self.current.lock() = next)
    }

    /// Says whether all ranks are known to have finished the job's work. If this process ends while
    /// that holds, the others end too instead of recovering, and it is not replaced.
    pub fn set_work_done(&self, is_done: bool) {
        self.launcher.tell(Report::WorkDone(is_done));
        self.agent.intercom.order(Order::WorkDone(is_done));
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("generation", &self.generation()).finish_non_exhaustive()
    }
}
