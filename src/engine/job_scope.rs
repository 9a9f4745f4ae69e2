//! Which job an engine belongs to, and what the layers above keep for as long as that job runs.

use std::any::Any;
use std::sync::{Arc, OnceLock};

/// A value that is dropped when this process leaves the job. The engines of an elastic job's
/// generations share it. The training toolkit keeps its claims on folders here.
pub(crate) type Held = Arc<OnceLock<Box<dyn Any + Send + Sync>>>;

#[derive(Clone)]
pub(crate) struct JobScope {
    /// Tells this job from others. It is the same on all ranks and in all generations.
    pub id: String,
    /// Always 0 in a job that is not elastic.
    pub generation: u64,
    pub held: Held,
}
