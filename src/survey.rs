//! What this build and this machine offer, for `ringfuse doctor`. It is no part of the public API.

use crate::config::{Config, Environment, Settings};
use crate::{bootstrap, device, reduce};

/// Pairs of a topic and what there is to say about it, for people.
pub struct Survey {
    pub machine: Vec<(&'static str, String)>,
    pub settings: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

impl Survey {
    /// Fails over a bad setting.
    pub fn take() -> crate::Result<Self> {
        let environment = Environment::of_process();
        let (settings, warnings) = Settings::resolve(&Config::new(), &environment)?;
        let mut machine = bootstrap::survey(&settings, &environment);
        machine.push(("vector instructions", reduce::instruction_set().to_owned()));
        machine.extend(device::survey(settings.gpu.nccl_library.as_deref()));
        Ok(Self { machine, settings: settings.list(), warnings })
    }
}
