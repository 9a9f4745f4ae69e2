//! The thread that carries out the coordinator's decisions on devices. Each member has one, which serves all
//! of the member's devices.
//!
//! The thread keeps three rules, from which `docs/architecture.md` shows that it cannot deadlock:
//!
//! 1. It runs tasks in the global order, and launches a task on all local devices before it launches
//!    the next task on any.
//! 2. It creates communicators, allocates, loads kernels and frees only while none of its kernels is
//!    queued or running on any local device.
//! 3. It waits only by polling, in `NcclThread::wait_until`, or in a call of NCCL that its `watchdog` can
//!    interrupt. So the job can always be aborted.

mod communicators;
mod copies;
mod handle;
mod launch;
mod main_loop;
mod messages;
mod reclaimer;
mod results;
mod shared;
mod state;
mod watchdog;

pub(super) use self::handle::NcclThreadHandle;
pub(super) use self::messages::{FromNcclThread, Task, ToNcclThread};
pub(super) use self::shared::Shared;
