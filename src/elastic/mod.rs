//! Jobs that go on when a rank is lost, and that admit new ranks while they run.
//!
//! The program keeps all that it needs in one value, its *state*, and *commits* that state after
//! each step. When a rank is lost or added, the ranks agree on a new set of members, called a
//! *generation*, and [`Job::run`] calls the training loop again with the newest commit.
//! `docs/elastic.md` is the guide. To commit the models and tables of the training toolkit, use
//! [`Commits`](crate::training::Commits).
//!
//! ```
//! use ringfuse::ReduceOp;
//!
//! let job = ringfuse::elastic::init()?;
//! // The state can be anything that serde can store. Here it is a count of steps and the weights.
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

// `attempt` has the commits and the retry loop. The membership thread runs the `consensus` over the
// sockets of `net`, and starts an engine for each generation that is chosen.
mod attempt;
mod comparison;
mod consensus;
mod digest;
mod membership_handle;
mod membership_thread;
mod net;
mod retry;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

pub use self::attempt::Attempt;
pub(crate) use self::attempt::deserialize;
use self::membership_handle::MembershipHandle;
use self::membership_thread::Command;
use self::net::Discovery;
#[cfg(feature = "cli")]
pub(crate) use self::net::{DeathWatch, ProofOfDeath};
#[doc(hidden)]
pub use self::retry::RetryPolicy;
use crate::config::Settings;
use crate::error::Result;
use crate::telemetry::{LauncherClient, LauncherReport};
use crate::{Communicator, Config};

/// Makes this process a member of an elastic job, and blocks until it is one.
///
/// If the job is already running, this process is admitted at the job's next commit. Otherwise the
/// processes that the launcher has started form a new job together. A process with no launcher and
/// no settings forms a job of its own.
///
/// [`Config::init_elastic`] does the same with settings.
#[doc(alias = "rendezvous", alias = "fault_tolerant")]
pub fn init() -> Result<Job> {
    Config::new().init_elastic()
}

impl Config {
    /// [`elastic::init`](init) with these settings.
    pub fn init_elastic(&self) -> Result<Job> {
        let (mut settings, environment) = Settings::of_process(self)?;
        settings.min_ranks.get_or_insert(1);
        let launcher = LauncherClient::of(&settings);
        launcher.send(LauncherReport::Elastic);
        let discovery = Discovery::new(&settings, &environment)?;
        discovery.allow_open_files()?;
        let membership = MembershipHandle::start(discovery, settings)?;
        let current = Mutex::new(membership.next_generation()?);
        Ok(Job {
            membership,
            launcher,
            has_run: false.into(),
            had_attachments: false.into(),
            current,
        })
    }
}

/// One process's membership of an elastic job, through all the job's generations.
///
/// A *generation* is one set of members, with one communicator. Most programs need only
/// [`run`](Self::run). It is built from the other methods, which are public for loops that keep and
/// restore their state themselves.
///
/// Dropping this value makes the process leave the job. The other processes go on.
#[doc(alias = "ElasticAgent", alias = "RendezvousHandler")]
pub struct Job {
    /// Dropped first, so that the others do not count on a rank that is closing.
    membership: MembershipHandle,
    launcher: LauncherClient,
    /// Whether `run` has finished in this process. From then on the state that the process passes to
    /// `run` is valid, as a founder's is.
    has_run: AtomicBool,
    /// Whether an earlier run of the job has ended with a commit that had tensors attached.
    had_attachments: AtomicBool,
    /// The number of the current generation, and its communicator.
    current: Mutex<(u64, Communicator)>,
}

impl Job {
    /// The communicator of the current generation. When the generation ends, every call on that
    /// communicator and on its process sets fails.
    pub fn communicator(&self) -> Communicator {
        self.current.lock().1.share()
    }

    /// The number of the current generation. It counts up from 0, and may skip numbers.
    #[doc(alias = "restart_count", alias = "rendezvous_round")]
    pub fn generation(&self) -> u64 {
        self.current.lock().0
    }

    /// Whether this process was a member of generation 0. The job's initial state comes from such a
    /// process. A process that was admitted later must take its state from the others.
    #[doc(alias = "is_initial_member")]
    pub fn is_founder(&self) -> bool {
        self.membership.shared.is_founder.load(Relaxed)
    }

    /// Whether this rank knows of a process that waits to be admitted. Ranks may get different
    /// answers, so agree on one, for example by an allreduce, before acting on it.
    #[doc(alias = "check_host_updates", alias = "num_nodes_waiting")]
    pub fn has_newcomers(&self) -> bool {
        self.membership.shared.has_newcomers.load(Relaxed)
    }

    /// Ends the current generation on all ranks, and blocks until the next one has started. Its
    /// members are the surviving members and the processes that were waiting to be admitted. When
    /// this returns, every operation of the old generation has ended.
    ///
    /// After an error, this process has no further part in the job. The error's kind is
    /// [`Closed`](crate::ErrorKind::Closed) if another rank has ended after the work was done.
    #[doc(alias = "reset", alias = "next_rendezvous", alias = "reconfigure")]
    pub fn regroup(&self) -> Result<()> {
        let ended = self.communicator();
        ended.engine().driver.check_process()?;
        self.membership.shared.send(Command::EndGeneration(self.generation()));
        let next = self.membership.next_generation();
        // The old communicator has failed or been superseded, so closing it waits for no other rank.
        let _ = ended.close();
        next.map(|next| *self.current.lock() = next)
    }

    /// Records whether all ranks are known to have finished the job's work. If this process ends
    /// while that is set, the others end too instead of recovering, and `ringfuse run` does not
    /// replace the process.
    #[doc(alias = "set_closed")]
    pub fn set_work_done(&self, is_done: bool) {
        self.launcher.send(LauncherReport::WorkDone(is_done));
        self.membership.shared.send(Command::SetWorkDone(is_done));
    }

    /// Reports that all members are newcomers, so that none has the job's state. `ringfuse run` then
    /// kills them and starts the job anew, so that the program can resume from a checkpoint.
    pub fn report_lost_state(&self) {
        self.launcher.send(LauncherReport::StateLost);
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("generation", &self.generation()).finish_non_exhaustive()
    }
}
