//! What ringfuse tells people and launchers about a job: counters, the status, the timeline and warnings.

mod launcher_report;
mod stacks;
mod stats;
pub(crate) mod status;
mod timeline;
mod warning;

pub(crate) use self::launcher_report::{LauncherClient, LauncherReport};
pub use self::stacks::{StackSource, Stacks};
pub use self::stats::Stats;
pub(crate) use self::timeline::Timeline;
pub(crate) use self::warning::{WarningQueue, warn};
