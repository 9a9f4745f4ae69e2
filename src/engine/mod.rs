//! The engine, in which the protocol meets IO.
//!
//! Callers put operations into the `inbox`, whose `planners` gather the calls of a repeating step into
//! buckets. The `event_loop` takes them out, negotiates them with the
//! other members over each `control_link`, and hands the decisions to an `executor` for each rank, or
//! to the `device` executor. The `driver` decides which thread runs the event loop: the background
//! thread while callers compute, or a caller that would otherwise wait. A small blocking call on one
//! host first tries the `unnegotiated` path, which needs none of that. Operations that no caller
//! waits for are bounded as `detached`, and their errors are kept as `unreported`.

mod answers;
mod backoff;
mod clock;
mod command;
mod completion;
mod control_link;
mod detached;
mod device;
mod device_operands;
mod driver;
mod event_loop;
mod executor;
mod failure_origin;
mod flight_recorder;
mod inbox;
mod job_scope;
mod member;
mod metrics;
mod open_operations;
mod operation;
mod outbox;
mod planners;
mod postponed;
mod recycled;
mod reporter;
mod running_batch;
mod served_network;
mod set_state;
mod status_server;
mod timeline_recorder;
mod unnegotiated;
mod unreported;
mod watchdog;

pub(crate) use self::clock::Clock;
pub(crate) use self::completion::{Completion, Reply};
pub use self::detached::Charge;
pub(crate) use self::device::{DeviceBackend, DeviceCall, DeviceExecutor, DeviceStatus};
pub(crate) use self::device_operands::{DeviceLaunch, DeviceOperands};
pub(crate) use self::driver::Driver;
pub(crate) use self::executor::Executor;
pub(crate) use self::inbox::{Inbox, is_in_callback};
pub(crate) use self::job_scope::{Held, JobScope};
pub(crate) use self::member::Engine;
pub(crate) use self::metrics::OpenSpan;
pub(crate) use self::operation::{Extras, Operation, RankInSet, STUCK_AFTER};
pub(crate) use self::outbox::DeviceCopier;
pub(crate) use self::recycled::Recycled;
pub(crate) use self::set_state::SetState;
pub(crate) use self::unnegotiated::UnnegotiatedCall;

#[cfg(test)]
mod tests;
