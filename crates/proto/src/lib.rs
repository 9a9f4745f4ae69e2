//! The negotiation protocol of ringfuse: which operations are ready on all ranks, and in which order
//! they run. Programs use it through the `ringfuse` crate, and only what that crate re-exports is
//! stable.
//!
//! Nothing here does IO, starts a thread or reads a clock, so tests can run a whole job on a
//! simulated network. These words are used throughout:
//!
//! - A *rank* is one contributor to a collective.
//! - A *member* is one engine. It serves one rank, or one rank for each local GPU.
//! - A *request* is a rank's statement that it is ready for an operation.
//! - A *round* is the n-th requests of all ranks for one name.
//! - A *batch* is several complete rounds whose data moves together.
//! - A *bucket* is a batch that the ranks have planned, and request as one. See [`Planner`].
//! - A *transfer* is a send and the receive that matches it.
//!
//! Each member feeds its [`Node`] with `handle_*` calls and drains it with `poll_*` calls. Requests
//! travel up a tree to the coordinator on member 0, and its decisions travel down the tree. Links
//! are reliable and ordered, so all ranks see the decisions in one order, the *global order*.
#![forbid(unsafe_code)]

mod back_pressure;
mod codec;
mod coordinator;
mod descriptor;
mod dtype;
mod failure;
pub mod frame;
mod fusion;
mod layout;
pub mod limits;
mod mailbox;
mod message;
mod mirror;
mod nccl_comm;
mod node;
mod parting;
mod phrases;
mod plan;
mod policy;
mod process_set;
mod rank_set;
mod reduce_op;
mod relay;
mod report;
mod round;
mod silence;
mod stall;
mod tensor_name;
mod trace;
mod validate;
mod well_formed;

pub use self::back_pressure::Backlog;
pub use self::codec::{Decoder, Encoder};
pub use self::descriptor::{
    Bucket, Descriptor, Digest, Envelope, Item, Key, Kind, Name, SetId, Shape, Signature,
    TensorMeta,
};
pub use self::dtype::DType;
pub use self::failure::{ErrorKind, Failure};
pub use self::layout::{Layout, Member, MemberId};
pub use self::message::{
    Batch, Decision, Items, LaunchMode, LeaveCause, Message, NoRoom, Outcome, Overdue, Parts,
    RankArgs, Request,
};
pub use self::nccl_comm::{CommCommand, CommEvent, NcclComm, NcclCommId};
pub use self::node::{Event, Node};
pub use self::phrases::paragraph;
pub use self::plan::{
    BucketOutline, BucketSizes, Outgoing, Outline, PlanId, Planner, Verdict, Vote,
};
pub use self::policy::Policy;
pub use self::rank_set::{Rank, RankSet};
pub use self::reduce_op::{Compression, Divisor, ReduceOp, ReduceOptions};
pub use self::report::{
    Activity, CoordinatorReport, Purpose, Query, QueryId, RankReport, Report, Usage,
    WaitingOperation,
};
pub use self::silence::{NETWORK_FAULT, closed_after_silence, link_down};
pub use self::stall::{Diagnosis, RankReports, Stall, long_wait};
pub use self::tensor_name::TensorName;
pub use self::trace::{Negotiation, Trace};
pub use self::well_formed::Checked;
