//! The table of settings: each one's variable, syntax and default.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;

use super::{Config, Environment, Secret, Transport};
use crate::error::{Result, error};
use crate::warning::warn;

const PREFIX: &str = "RINGFUSE_";

/// The settings in force. [`Config`] says what each one means.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub transport: Transport,
    pub fusion_threshold: usize,
    pub start_timeout: Duration,
    pub peer_timeout: Duration,
    pub stall_warning: Duration,
    pub stall_timeout: Duration,
    pub coordinator: Option<String>,
    pub interface: Option<String>,
    pub secret: Option<Secret>,
    pub rank: Option<usize>,
    pub size: Option<usize>,
    pub job: Option<String>,
    pub min_ranks: Option<usize>,
    pub timeline: Option<PathBuf>,
    /// The socket on which `ringfuse run` takes reports.
    pub launcher: Option<String>,
    pub gpu: GpuSettings,
}

#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub(crate) struct GpuSettings {
    pub nccl_library: Option<PathBuf>,
    /// Variables of CUDA and NCCL under which a job could hang.
    pub is_launch_blocking: bool,
    pub is_nccl_blocking: bool,
    pub is_direct_access_off: bool,
}

impl Settings {
    /// The settings of this process, with a warning for each variable that is none.
    pub fn of_process(config: &Config) -> Result<(Self, Environment)> {
        let environment = Environment::of_process();
        let (settings, warnings) = Self::resolve(config, &environment)?;
        warnings.iter().for_each(|warning| warn(warning));
        Ok((settings, environment))
    }

    /// Also returns a warning for each `RINGFUSE_*` variable that is no setting.
    pub fn resolve(config: &Config, environment: &Environment) -> Result<(Self, Vec<String>)> {
        let config = config.clone();
        let mut table = Table { environment, known: Vec::new() };
        let text = |value: &str| Ok::<_, String>(value.to_owned());
        let is_on = |name| environment.get(name).is_some_and(|value| value != "0");
        let settings = Self {
            transport: table.get("TRANSPORT", config.transport, str::parse)?.unwrap_or_default(),
            fusion_threshold: table
                .get("FUSION_THRESHOLD", config.fusion_threshold, bytes)?
                .unwrap_or(16 << 20),
            start_timeout: table.time("START_TIMEOUT", config.start_timeout, 120)?,
            peer_timeout: table.time("PEER_TIMEOUT", config.peer_timeout, 30)?,
            stall_warning: table.time("STALL_WARNING", config.stall_warning, 60)?,
            stall_timeout: table.time("STALL_TIMEOUT", config.stall_timeout, 1800)?,
            coordinator: table.get("COORDINATOR", config.coordinator, text)?,
            interface: table.get("INTERFACE", config.interface, text)?,
            secret: table.get("SECRET", config.secret, |value| text(value).map(Secret))?,
            rank: table.get("RANK", config.rank, count)?,
            size: table.get("SIZE", config.size, count)?,
            job: table.get("JOB", config.job, text)?,
            min_ranks: table.get("MIN_RANKS", config.min_ranks, count)?,
            timeline: table.get("TIMELINE", config.timeline, str::parse)?,
            launcher: table.get("LAUNCHER", None, text)?,
            gpu: GpuSettings {
                nccl_library: table.get("NCCL_LIBRARY", config.nccl_library, str::parse)?,
                is_launch_blocking: is_on("CUDA_LAUNCH_BLOCKING"),
                is_nccl_blocking: is_on("NCCL_COMM_BLOCKING"),
                is_direct_access_off: is_on("NCCL_P2P_DIRECT_DISABLE") || is_on("NCCL_P2P_DISABLE"),
            },
        };
        if settings.min_ranks == Some(0) {
            return Err(error!(Config, "{PREFIX}MIN_RANKS is 0, and a job needs at least 1 rank"));
        }
        Ok((settings, table.unknown()))
    }

    /// Each setting as its variable and its value. The secret is not shown.
    pub fn list(&self) -> Vec<(String, String)> {
        let or_unset = |value: Option<String>| value.unwrap_or_else(|| "unset".to_owned());
        let path =
            |path: &Option<PathBuf>| or_unset(path.as_ref().map(|path| path.display().to_string()));
        [
            ("TRANSPORT", self.transport.to_string()),
            ("FUSION_THRESHOLD", self.fusion_threshold.to_string()),
            ("PEER_TIMEOUT", show_time(self.peer_timeout)),
            ("START_TIMEOUT", show_time(self.start_timeout)),
            ("STALL_WARNING", show_time(self.stall_warning)),
            ("STALL_TIMEOUT", show_time(self.stall_timeout)),
            ("COORDINATOR", or_unset(self.coordinator.clone())),
            ("SECRET", or_unset(self.secret.as_ref().map(|_| "set".to_owned()))),
            ("INTERFACE", or_unset(self.interface.clone())),
            ("JOB", or_unset(self.job.clone())),
            ("MIN_RANKS", or_unset(self.min_ranks.map(|ranks| ranks.to_string()))),
            ("TIMELINE", path(&self.timeline)),
            ("NCCL_LIBRARY", path(&self.gpu.nccl_library)),
        ]
        .map(|(name, value)| (format!("{PREFIX}{name}"), value))
        .into()
    }

    /// Those on which all ranks must agree.
    pub fn shared(&self) -> Vec<(String, String)> {
        let is_shared = |(variable, _): &(String, String)| {
            ["TRANSPORT", "FUSION_THRESHOLD", "PEER_TIMEOUT", "MIN_RANKS"]
                .contains(&&variable[PREFIX.len()..])
        };
        self.list().into_iter().filter(is_shared).collect()
    }
}

struct Table<'a> {
    environment: &'a Environment,
    known: Vec<String>,
}

impl Table<'_> {
    fn get<T, E: Display>(
        &mut self,
        name: &str,
        given: Option<T>,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let variable = format!("{PREFIX}{name}");
        let value = match (given, self.environment.get(&variable)) {
            (None, Some(text)) => {
                Some(parse(text).map_err(|why| error!(Config, "{variable}={text:?}: {why}"))?)
            }
            (given, _) => given,
        };
        self.known.push(variable);
        Ok(value)
    }

    fn time(
        &mut self,
        name: &str,
        given: Option<Duration>,
        default_seconds: u64,
    ) -> Result<Duration> {
        match self.get(name, given, time)? {
            // Elsewhere zero often means "off", so it could mean either extreme.
            Some(Duration::ZERO) => Err(error!(
                Config,
                "{PREFIX}{name} is zero: give a time such as 30s, or `never` to turn it off"
            )),
            time => Ok(time.unwrap_or(Duration::from_secs(default_seconds))),
        }
    }

    fn unknown(&self) -> Vec<String> {
        self.environment
            .names()
            .filter(|name| name.to_ascii_uppercase().starts_with(PREFIX))
            .filter(|name| !self.known.iter().any(|known| known == name))
            .map(|name| {
                format!(
                    "{name} is not a setting and is ignored. The settings are {}",
                    self.known.join(", ")
                )
            })
            .collect()
    }
}

fn bytes(text: &str) -> Result<usize, &'static str> {
    if is_off(text) {
        return Ok(0);
    }
    let size = text.parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    size.ok_or("expected a size such as 64MiB or 67108864")
}

fn time(text: &str) -> Result<Duration, &'static str> {
    if is_off(text) {
        return Ok(Duration::MAX);
    }
    humantime::parse_duration(&text.to_lowercase())
        .map_err(|_| "expected a time with its unit, such as 500ms, 2s or 10 min, or `never`")
}

fn show_time(time: Duration) -> String {
    match time {
        Duration::MAX => "never".to_owned(),
        time => humantime::format_duration(time).to_string(),
    }
}

fn count(text: &str) -> Result<usize, &'static str> {
    text.parse().map_err(|_| "expected a whole number")
}

fn is_off(text: &str) -> bool {
    ["off", "never"].iter().any(|word| word.eq_ignore_ascii_case(text))
}
