//! The state machine of a training step. It decides which gradients exist, when a step may go on, and
//! whether the ranks agree. It has no IO and holds no tensor, and it serves every front.
//!
//! The ranks decide in *status rounds*. A rank enters one at the end of a backward pass, before a step,
//! and while it waits in `finish_epoch`. In a status round the ranks learn each other's status, and
//! agree on which gradients any of them has to send. A rank that lacks one of those sends zeros. A
//! gradient may have been sent earlier, while the backward pass was running, and is then only waited for.
//!
//! A rank that is about to step repeats status rounds until all ranks are about to step and have
//! nothing left to send. So ranks may differ in their numbers of backward passes, and in which
//! parameters those reach, and one step's gradients never meet another's.
//!
//! | Type | What it is |
//! |---|---|
//! | [`Machine`] | All that one rank knows about its gradients, optimizers and process sets |
//! | [`Pass`] | One backward pass, which sends gradients while it runs |
//! | [`Synchronization`] | The status rounds of one backward pass or step. It tells its driver each [`Action`] |
//! | [`Statement`], [`Heard`] | What a rank says in a round, and what all ranks have said |
//! | [`Rotation`], [`Description`] | How the ranks verify that their weights and settings are equal |
//! | [`Tensors`] | The little that the machine asks of a front's tensors |
//!
//! This module serves the fronts that are released together with this crate. It is not stable.

mod description;
mod flights;
mod gradient;
mod machine;
mod matching;
mod pass;
mod rotation;
mod shards;
mod statement;
mod status;
mod survey;
mod synchronization;
mod tensors;
mod turns;

pub use self::description::{Description, Fingerprint, Remedies};
pub use self::flights::Reduction;
pub use self::machine::{FlightId, Machine, Members, OptimizerId, SetId, Settings, Weighting};
pub use self::pass::{DueSets, Pass};
pub use self::rotation::{Due, Rotation};
pub use self::shards::ShardedStep;
pub(super) use self::statement::digest_of;
pub use self::statement::{GATHER_NAME, Heard, SUM_NAME, Statement};
pub use self::status::{StepKind, StepName, Totals};
pub use self::synchronization::{Action, Step, Synchronization};
pub use self::tensors::{GradientId, Layout, Receipt, Tensors, View};
pub use self::turns::{Announcement, Waiting};
