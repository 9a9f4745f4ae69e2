//! The environment of the ranks. Beside ringfuse's own variables it has those of torchrun and of
//! horovodrun, so that scripts which were written for those launchers run unchanged.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;

use proto::Rank;

use super::arguments::Arguments;
use crate::cli::error::Result;

/// The variables that describe a job of torchrun, beside those that start with `TORCHELASTIC_`.
const TORCHRUN_ONLY: [&str; 5] =
    ["GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"];
/// Under another `ringfuse run`, these are not the user's, but belong to that outer job.
const OF_OUTER_JOB: [&str; 2] = ["RINGFUSE_COORDINATOR", "RINGFUSE_SECRET"];
/// The variables that describe one host or one login. A `*` at either end stands for any text.
const NOT_FORWARDED: [&str; 13] = [
    "*_VISIBLE_DEVICES",
    "BASH_FUNC_*",
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "HOST",
    "HOSTNAME",
    "KRB5CCNAME",
    "OLDPWD",
    "SLURMD_NODENAME",
    "SSH_*",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_*",
];

/// Returns this process's variables, without those that describe an outer job. With
/// `TORCHELASTIC_USE_AGENT_STORE`, for example, no rank would start PyTorch's store.
pub fn inherited() -> impl Iterator<Item = (OsString, OsString)> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let is_in_ringfuse = is_set("RINGFUSE_LAUNCHER");
    let is_nested = is_in_ringfuse || is_set("TORCHELASTIC_RUN_ID");
    std::env::vars_os().filter(move |(name, _)| {
        let name = &*name.to_string_lossy();
        !(name.starts_with("TORCHELASTIC_")
            || TORCHRUN_ONLY.contains(&name)
            || is_nested && name == "MASTER_PORT"
            || is_in_ringfuse && OF_OUTER_JOB.contains(&name))
    })
}

/// The variables that are the same for all ranks.
pub struct JobVariables {
    /// Each value, with whether other hosts get it too.
    values: BTreeMap<OsString, (OsString, bool)>,
}

impl JobVariables {
    /// Takes this process's variables, and those that the command line sets.
    pub fn new(arguments: &Arguments) -> Result<Self> {
        let entry = |(name, value): (OsString, OsString)| {
            let is_forwarded = is_forwarded(&name.to_string_lossy());
            (name, (value, is_forwarded))
        };
        let mut this = Self { values: inherited().map(entry).collect() };
        // Without this, Python buffers what it prints to a pipe.
        this.values.entry("PYTHONUNBUFFERED".into()).or_insert(("1".into(), true));
        for (name, value) in arguments.horovod.variables()? {
            this.set(name, value);
        }
        if !arguments.network_interface.is_empty() {
            let list = arguments.network_interface.join(",");
            this.set("RINGFUSE_INTERFACE", &list);
            this.set("NCCL_SOCKET_IFNAME", &list);
        }
        for text in &arguments.variables {
            let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name =
                parts.next().filter(|name| !name.is_empty()).ok_or("-x needs a variable's name")?;
            let value = parts.next().map(OsString::from).or_else(|| std::env::var_os(name));
            this.set(
                name,
                value.ok_or_else(|| {
                    format!("-x {} names a variable that is not set", name.display())
                })?,
            );
        }
        Ok(this)
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.values.insert(name.into(), (value.into(), true));
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.values.get(OsStr::new(name))?.0.to_str()?;
        Some(value.trim()).filter(|value| !value.is_empty())
    }

    pub fn for_this_host(&self) -> Vec<(OsString, OsString)> {
        self.values.iter().map(|(name, (value, _))| (name.clone(), value.clone())).collect()
    }

    pub fn for_other_hosts(&self) -> Vec<(OsString, OsString)> {
        let forwarded = self.values.iter().filter(|(_, (_, is_forwarded))| *is_forwarded);
        forwarded.map(|(name, (value, _))| (name.clone(), value.clone())).collect()
    }
}

fn is_forwarded(name: &str) -> bool {
    !NOT_FORWARDED.iter().any(|pattern| {
        match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
            (Some(end), _) => name.ends_with(end),
            (_, Some(start)) => name.starts_with(start),
            _ => name == *pattern,
        }
    })
}

/// Where one rank is in the job. Each pair is a number and how many there are.
pub struct Position<'a> {
    pub host: &'a str,
    pub global: (Rank, usize),
    /// Among the ranks of its host.
    pub local: (usize, usize),
    /// Among the hosts that have a rank with the same local number.
    pub cross: (usize, usize),
    /// The address and the port of PyTorch's store.
    pub master: (IpAddr, u16),
    /// The value of `RINGFUSE_COORDINATOR`. It is empty in a job on one host.
    pub coordinator: Vec<SocketAddr>,
}

impl Position<'_> {
    /// Returns the variables that differ between ranks, or that are known only once hosts answer.
    pub fn variables(&self, job: &JobVariables) -> Vec<(String, String)> {
        let pairs = [
            ("RINGFUSE_RANK", "RINGFUSE_SIZE", self.global),
            ("RANK", "WORLD_SIZE", self.global),
            ("LOCAL_RANK", "LOCAL_WORLD_SIZE", self.local),
            ("HOROVOD_RANK", "HOROVOD_SIZE", self.global),
            ("HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", self.local),
            ("HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE", self.cross),
        ];
        let numbers =
            pairs.into_iter().flat_map(|(a, b, (number, count))| [(a, number), (b, count)]);
        let mut variables: Vec<_> =
            numbers.map(|(name, number)| (name, number.to_string())).collect();
        variables.push(("HOROVOD_HOSTNAME", self.host.to_owned()));
        variables.push(("MASTER_ADDR", self.master.0.to_string()));
        // Users set these two in order to choose a port, for example one that a firewall lets through.
        let coordinator: Vec<_> = self.coordinator.iter().map(ToString::to_string).collect();
        let defaults = [
            ("MASTER_PORT", self.master.1.to_string()),
            ("RINGFUSE_COORDINATOR", coordinator.join(",")),
        ];
        variables.extend(
            defaults
                .into_iter()
                .filter(|(name, value)| !value.is_empty() && job.get(name).is_none()),
        );
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
