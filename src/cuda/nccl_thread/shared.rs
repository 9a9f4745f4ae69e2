//! What the NCCL thread shares with a member's engine and its callers. It exists before the thread does.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::reclaimer::IdleReclaimer;
use crate::config::Settings;
use crate::cuda::ahead::Ahead;
use crate::cuda::device::load_nccl;
use crate::cuda::device::nccl_wrapper::Nccl;
use crate::cuda::launch::Launches;

#[derive(Default)]
pub(in crate::cuda) struct Shared {
    nccl_library: Option<PathBuf>,
    is_nccl_blocking: Option<bool>,
    /// NCCL is loaded by the first call that needs it, so that a job of host tensors needs no GPU.
    nccl: OnceLock<Result<Nccl, String>>,
    pub launches: Arc<Launches>,
    pub ahead: Ahead,
    pub reclaimer: Arc<IdleReclaimer>,
}

impl Shared {
    pub fn new(settings: &Settings) -> Self {
        Self {
            nccl_library: settings.gpu.nccl_library.clone(),
            is_nccl_blocking: settings.gpu.is_nccl_blocking,
            ..Self::default()
        }
    }

    pub fn nccl(&self) -> Result<&Nccl, String> {
        self.nccl.get_or_init(|| self.load_nccl()).as_ref().map_err(String::clone)
    }

    fn load_nccl(&self) -> Result<Nccl, String> {
        let mut nccl = load_nccl(self.nccl_library.as_deref())?;
        if self.is_nccl_blocking == Some(true) && !nccl.is_blocking {
            return Err(format!(
                "with NCCL_COMM_BLOCKING=1, a rank that dies would leave the others hanging inside NCCL {}. \
                 Unset the variable",
                nccl.version()
            ));
        }
        nccl.is_blocking &= self.is_nccl_blocking != Some(false);
        Ok(nccl)
    }
}
