//! The settings that Python gives a job. All others come from the `RINGFUSE_` variables.

use std::path::PathBuf;

use pyo3::prelude::*;
use ringfuse::Config;

use crate::waiting::duration;

/// Each field is the setting of [`Config`] that has its name. `None` sets nothing, and a time is in
/// seconds.
#[pyclass(get_all, set_all, module = "ringfuse._native")]
#[derive(Default)]
pub struct Settings {
    fusion_threshold: Option<usize>,
    timeline: Option<PathBuf>,
    stall_warning: Option<f64>,
    stall_timeout: Option<f64>,
}

#[pymethods]
impl Settings {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

impl Settings {
    pub fn config(&self) -> Config {
        let mut config = Config::new().stack_source(crate::stacks::take);
        if let Some(bytes) = self.fusion_threshold {
            config = config.fusion_threshold(bytes);
        }
        if let Some(path) = &self.timeline {
            config = config.timeline(path);
        }
        if let Some(seconds) = self.stall_warning {
            config = config.stall_warning(duration(seconds));
        }
        if let Some(seconds) = self.stall_timeout {
            config = config.stall_timeout(duration(seconds));
        }
        config
    }
}
