//! Stands in for the `offload` module in a build without the `cuda` feature. Such a member submits
//! nothing on a device, so it is in no clique.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::executor::Executor;
use super::inbox::Inbox;
use crate::backend::gpu::Gpus;
use crate::error::{Error, Result};
use crate::protocol::{Batch, Clique, Directive, Layout, MemberId, Node, Policy};
use crate::transport::Bell;

pub(super) struct Offload;

impl Offload {
    pub fn new(_: Arc<Gpus>, _: Arc<Layout>, _: MemberId, _: Policy, _: Bell) -> Self {
        Self
    }

    pub fn backlog(&self) -> usize {
        0
    }

    pub fn is_needed(&self) -> bool {
        false
    }

    pub fn given(&self) -> u64 {
        0
    }

    pub fn ended(&self) -> u64 {
        0
    }

    pub fn run(&mut self, _: Batch, _: &mut [Executor], _: Instant) {
        unreachable!("this member is in no clique")
    }

    pub fn direct(&mut self, _: Clique, _: Directive, _: &mut [Executor], _: &Inbox) {
        unreachable!("this member is in no clique")
    }

    pub fn advance(&mut self, _: &mut Node, _: Duration) -> Result<bool> {
        Ok(false)
    }

    pub fn fail(&mut self, _: &Inbox, _: &Error) {}
}
