//! Resolves each setting from the [`Config`], its `RINGFUSE_*` variable or its default, in that
//! order.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;

use super::{Config, Environment, Secret, Transport};
use crate::error::{Result, error};
use crate::telemetry::{StackSource, warn};

const PREFIX: &str = "RINGFUSE_";
/// The shortest secret. Whoever has seen a handshake can test guesses without asking the job.
const SECRET_CHARACTERS: usize = 16;

/// The settings in force. [`Config`] says what each one means.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub transport: Transport,
    pub fusion_threshold: usize,
    pub plans: bool,
    pub send_buffer: usize,
    pub start_timeout: Duration,
    pub peer_timeout: Duration,
    pub stall_warning: Duration,
    pub stall_timeout: Duration,
    pub coordinator: Option<String>,
    pub interface: Option<String>,
    pub secret: Option<Secret>,
    pub encryption: bool,
    pub rank: Option<usize>,
    pub size: Option<usize>,
    pub job: Option<String>,
    pub min_ranks: Option<usize>,
    pub timeline: Option<PathBuf>,
    /// The name of the socket on which `ringfuse run` receives reports from its ranks.
    pub launcher: Option<String>,
    pub stack_source: Option<StackSource>,
    pub gpu: GpuSettings,
}

#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct GpuSettings {
    pub nccl_library: Option<PathBuf>,
    // The rest reflect variables of CUDA and NCCL under which a job could hang.
    /// `CUDA_LAUNCH_BLOCKING` is on.
    pub is_launch_blocking: bool,
    /// Whether `NCCL_COMM_BLOCKING` is on, if it is set. It overrides what ringfuse asks of NCCL.
    pub is_nccl_blocking: Option<bool>,
    /// `NCCL_P2P_DIRECT_DISABLE` or `NCCL_P2P_DISABLE` is on.
    pub is_direct_access_off: bool,
}

impl Settings {
    /// Resolves the settings from this process's environment, and prints a warning for each unknown
    /// `RINGFUSE_*` variable.
    pub fn of_process(config: &Config) -> Result<(Self, Environment)> {
        let environment = Environment::of_process();
        let (settings, warnings) = Self::resolve(config, &environment)?;
        warnings.iter().for_each(|warning| warn(warning));
        Ok((settings, environment))
    }

    /// Returns the settings, and a warning for each unknown `RINGFUSE_*` variable in `environment`.
    pub fn resolve(config: &Config, environment: &Environment) -> Result<(Self, Vec<String>)> {
        let config = config.clone();
        let mut vars = Variables { environment, known: Vec::new() };
        let text = |value: &str| Ok::<_, String>(value.to_owned());
        let is_on = |name| environment.get(name).is_some_and(|value| value != "0");
        let settings = Self {
            transport: vars.get("TRANSPORT", config.transport, str::parse)?.unwrap_or_default(),
            fusion_threshold: vars.size("FUSION_THRESHOLD", config.fusion_threshold, 16 << 20)?,
            plans: vars.get("PLANS", config.plans, parse_switch)?.unwrap_or(true),
            send_buffer: vars.size("SEND_BUFFER", config.send_buffer, 1 << 30)?,
            start_timeout: vars.time("START_TIMEOUT", config.start_timeout, 120)?,
            peer_timeout: vars.time("PEER_TIMEOUT", config.peer_timeout, 30)?,
            stall_warning: vars.time("STALL_WARNING", config.stall_warning, 60)?,
            stall_timeout: vars.time("STALL_TIMEOUT", config.stall_timeout, 1800)?,
            coordinator: vars.get("COORDINATOR", config.coordinator, text)?,
            interface: vars.get("INTERFACE", config.interface, text)?,
            secret: vars.get("SECRET", config.secret, |value| text(value).map(Secret))?,
            encryption: vars.get("ENCRYPTION", config.encryption, parse_switch)?.unwrap_or(true),
            rank: vars.get("RANK", config.rank, parse_count)?,
            size: vars.get("SIZE", config.size, parse_count)?,
            job: vars.get("JOB", config.job, text)?,
            min_ranks: vars.get("MIN_RANKS", config.min_ranks, parse_count)?,
            timeline: vars.get("TIMELINE", config.timeline, str::parse)?,
            launcher: vars.get("LAUNCHER", None, text)?,
            stack_source: config.stack_source,
            gpu: GpuSettings {
                nccl_library: vars.get("NCCL_LIBRARY", config.nccl_library, str::parse)?,
                is_launch_blocking: is_on("CUDA_LAUNCH_BLOCKING"),
                is_nccl_blocking: environment.get("NCCL_COMM_BLOCKING").map(|value| value != "0"),
                is_direct_access_off: is_on("NCCL_P2P_DIRECT_DISABLE") || is_on("NCCL_P2P_DISABLE"),
            },
        };
        if settings.min_ranks == Some(0) {
            return Err(error!(Config, "{PREFIX}MIN_RANKS is 0, and a job needs at least 1 rank"));
        }
        if let Some(secret) = &settings.secret
            && secret.0.chars().count() < SECRET_CHARACTERS
        {
            return Err(error!(
                Config,
                "{PREFIX}SECRET has fewer than {SECRET_CHARACTERS} characters, and so could be guessed. \
                 Use a random text, such as the output of `openssl rand -hex 32`"
            ));
        }
        Ok((settings, vars.unknown()))
    }

    /// How long a link between hosts may be interrupted. Without a peer timeout, a link that never comes
    /// back must still end the job.
    pub fn link_timeout(&self) -> Duration {
        if self.peer_timeout == Duration::MAX { self.stall_timeout } else { self.peer_timeout }
    }

    /// Returns the variable and the value of each setting. The secret's value is not shown.
    pub fn list(&self) -> Vec<(String, String)> {
        let or_unset = |value: Option<String>| value.unwrap_or_else(|| "unset".to_owned());
        let switch = |is_on| if is_on { "on" } else { "off" }.to_owned();
        let path =
            |path: &Option<PathBuf>| or_unset(path.as_ref().map(|path| path.display().to_string()));
        [
            ("TRANSPORT", self.transport.to_string()),
            ("FUSION_THRESHOLD", self.fusion_threshold.to_string()),
            ("PLANS", switch(self.plans)),
            ("SEND_BUFFER", self.send_buffer.to_string()),
            ("PEER_TIMEOUT", show_time(self.peer_timeout)),
            ("START_TIMEOUT", show_time(self.start_timeout)),
            ("STALL_WARNING", show_time(self.stall_warning)),
            ("STALL_TIMEOUT", show_time(self.stall_timeout)),
            ("COORDINATOR", or_unset(self.coordinator.clone())),
            ("SECRET", or_unset(self.secret.as_ref().map(|_| "set".to_owned()))),
            ("ENCRYPTION", switch(self.encryption)),
            ("INTERFACE", or_unset(self.interface.clone())),
            ("JOB", or_unset(self.job.clone())),
            ("MIN_RANKS", or_unset(self.min_ranks.map(|ranks| ranks.to_string()))),
            ("TIMELINE", path(&self.timeline)),
            ("NCCL_LIBRARY", path(&self.gpu.nccl_library)),
        ]
        .map(|(name, value)| (format!("{PREFIX}{name}"), value))
        .into()
    }

    /// Returns those entries of [`list`](Self::list) that must be the same on all ranks.
    pub fn shared(&self) -> Vec<(String, String)> {
        let shared = ["TRANSPORT", "FUSION_THRESHOLD", "PEER_TIMEOUT", "ENCRYPTION", "MIN_RANKS"];
        self.list()
            .into_iter()
            .filter(|(name, _)| shared.contains(&&name[PREFIX.len()..]))
            .collect()
    }
}

/// Reads `RINGFUSE_*` variables, and remembers their names so that it can report all others.
struct Variables<'a> {
    environment: &'a Environment,
    known: Vec<String>,
}

impl Variables<'_> {
    /// Returns `given`, which comes from the [`Config`], or else the parsed value of the variable.
    fn get<T, E: Display>(
        &mut self,
        name: &str,
        given: Option<T>,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let variable = self.known.push_mut(format!("{PREFIX}{name}"));
        if given.is_some() {
            return Ok(given);
        }
        let Some(text) = self.environment.get(variable) else { return Ok(None) };
        parse(text).map(Some).map_err(|why| error!(Config, "{variable}={text:?}: {why}"))
    }

    fn size(&mut self, name: &str, given: Option<usize>, default: usize) -> Result<usize> {
        Ok(self.get(name, given, parse_size)?.unwrap_or(default))
    }

    /// `seconds` is the default.
    fn time(&mut self, name: &str, given: Option<Duration>, seconds: u64) -> Result<Duration> {
        match self.get(name, given, parse_time)? {
            // Zero is ambiguous. It could mean "at once", but in many programs it means "never".
            Some(Duration::ZERO) => Err(error!(
                Config,
                "{PREFIX}{name} is zero: give a time such as 30s, or `never` to turn it off"
            )),
            time => Ok(time.unwrap_or(Duration::from_secs(seconds))),
        }
    }

    /// Returns a warning for each variable that has the prefix, in any case, and was not read.
    fn unknown(&self) -> Vec<String> {
        let known = self.known.join(", ");
        self.environment
            .names()
            .filter(|name| name.to_ascii_uppercase().starts_with(PREFIX))
            .filter(|name| !self.known.iter().any(|known| known == name))
            .map(|name| format!("{name} is not a setting and is ignored. The settings are {known}"))
            .collect()
    }
}

fn parse_size(text: &str) -> Result<usize, &'static str> {
    if is_off(text) {
        return Ok(0);
    }
    let size = text.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    size.ok_or("expected a size such as 64MiB or 67108864")
}

pub(crate) fn parse_time(text: &str) -> Result<Duration, &'static str> {
    if is_off(text) {
        return Ok(Duration::MAX);
    }
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|_| "expected a time with its unit, such as 500ms, 2s or 10 min, or `never`")
}

pub(crate) fn show_time(time: Duration) -> String {
    match time {
        Duration::MAX => "never".to_owned(),
        time => humantime::format_duration(time).to_string(),
    }
}

fn parse_count(text: &str) -> Result<usize, &'static str> {
    text.parse().map_err(|_| "expected a whole number")
}

fn parse_switch(text: &str) -> Result<bool, &'static str> {
    match &text.to_ascii_lowercase()[..] {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err("expected on or off"),
    }
}

fn is_off(text: &str) -> bool {
    ["off", "never"].iter().any(|word| word.eq_ignore_ascii_case(text))
}
