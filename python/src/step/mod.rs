//! Drives the library's [state machine of a step](ringfuse::training::step) for Python's optimizers.
//!
//! The machine decides what is reduced, when, and whether the ranks agree. The status rounds run here.
//! Python only does the arithmetic on arrays, through the objects that the stub calls `GradientArrays`
//! and `Reducer`.

mod backward;
mod driver;
mod gradient;
mod local_sgd;
mod members;
mod optimizer;
mod recall;
mod settings;
mod state;
mod verification;

pub use self::backward::{BackwardPass, GradientHook, IncomingGradientHook};
pub use self::gradient::Gradient;
pub use self::local_sgd::{FloatType, Period};
pub use self::members::Members;
pub use self::optimizer::{OptimizerState, active_reducers};
pub use self::recall::agree_on_sharded_step;
pub use self::verification::Verification;
