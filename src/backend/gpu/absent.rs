//! Stands in for the `gpu` module in a build without the `cuda` feature, where no buffer is on a
//! device.

use crate::config::Settings;
use crate::device::Span;

pub(crate) struct Gpus;

impl Gpus {
    pub fn new(_: &Settings, _: bool) -> Self {
        Self
    }

    pub fn admit(&self, spans: &[Span], _: Option<usize>) -> Result<Handover, String> {
        match spans[0] {}
    }
}

pub(crate) enum Handover {}

impl Handover {
    pub fn device(&self) -> usize {
        match *self {}
    }

    pub fn keep_context(&self) {
        match *self {}
    }

    pub fn order_after_failure(&self) {
        match *self {}
    }
}
