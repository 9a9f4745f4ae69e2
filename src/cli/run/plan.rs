//! Checks the command line, and works out from it all that is known before the job starts.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use proto::limits;

use super::arguments::{Arguments, MAX_RANKS, parse_seconds};
use super::host_list::{self, ListedHost};
use super::messages::Setup;
use super::output::OutputFormat;
use super::sink::say;
use super::ssh::RemoteShell;
use super::variables::JobVariables;
use crate::cli::error::Result;
use crate::cli::text_file;
use crate::config::{Config, Environment, Settings, show_time};

/// How long a job with a discovery script waits for hosts, unless the user says otherwise.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Plan {
    /// The hosts, each with its slots. With a discovery script, there are none yet.
    pub hosts: Vec<ListedHost>,
    /// With how many ranks the job may start. It never grows beyond the end of the range.
    pub ranks: RangeInclusive<usize>,
    /// How long the supervisor waits for enough slots to start the job.
    pub slot_timeout: Duration,
    pub variables: JobVariables,
    /// Whether the ranks need a secret, and the user has given none.
    needs_secret: bool,
    pub local_setup: Setup,
    pub remote_shell: RemoteShell,
}

impl Plan {
    /// `ringfuse` is the command that starts ringfuse.
    pub fn new(arguments: &Arguments, ringfuse: &[OsString]) -> Result<Self> {
        let (hosts, ranks) = place(arguments)?;
        let has_discovery = arguments.host_discovery_script.is_some();
        let spans_hosts = has_discovery || hosts.len() > 1;
        let mut variables = JobVariables::new(arguments)?;
        let needs_secret = spans_hosts && variables.get("RINGFUSE_SECRET").is_none();
        variables.set("TORCHELASTIC_MAX_RESTARTS", arguments.max_restarts.unwrap_or(0).to_string());
        if arguments.is_elastic() {
            let least = arguments.min_ranks.map_or(*ranks.start(), usize::from);
            variables.set("RINGFUSE_MIN_RANKS", least.to_string());
        } else {
            note_elastic_flags(arguments);
        }
        let (settings, slot_timeout) = set_timeouts(arguments, &mut variables)?;
        if let Some(folder) = &arguments.output_folder {
            std::fs::create_dir_all(folder)
                .map_err(|why| format!("cannot make the folder {}: {why}", folder.display()))?;
        }

        let ports = if arguments.is_elastic() { limits::ELASTIC_LOCAL_RANKS } else { 1 };
        let local_setup = Setup {
            program: arguments.program.clone(),
            environment: variables.for_this_host(),
            directory: working_directory(),
            ports: if spans_hosts { ports } else { 0 },
            interface: settings.interface,
            proves_deaths: spans_hosts && arguments.is_elastic(),
            peer_timeout: settings.peer_timeout,
            grace: arguments.grace_period(),
        };
        let setup = Setup { environment: variables.for_other_hosts(), ..local_setup.clone() };
        let format = OutputFormat {
            has_tags: !arguments.no_tags,
            has_timestamps: arguments.timestamps,
            folder: arguments.output_folder.clone(),
            digits: (ranks.start() - 1).to_string().len(),
        };
        let remote_shell =
            RemoteShell::new(arguments, ringfuse, setup, format, settings.start_timeout)?;
        Ok(Self { hosts, ranks, slot_timeout, variables, needs_secret, local_setup, remote_shell })
    }

    /// Returns the variables of the attempt that follows this many `restarts` of the whole job. With a
    /// new name and a new secret, the ranks refuse any process that is left of an earlier attempt.
    pub fn attempt_variables(&self, restarts: u32) -> Result<Vec<(String, String)>> {
        let random =
            || crate::sys::random().map(|bytes| blake3::Hash::from_bytes(bytes).to_string());
        let mut variables = vec![
            ("TORCHELASTIC_RESTART_COUNT".to_owned(), restarts.to_string()),
            ("RINGFUSE_JOB".to_owned(), format!("run {}", &random()?[..16])),
        ];
        if self.needs_secret {
            variables.push(("RINGFUSE_SECRET".to_owned(), random()?));
        }
        Ok(variables)
    }
}

/// Returns the hosts with the slots that the job may use, and with how many ranks it may start.
pub(super) fn place(arguments: &Arguments) -> Result<(Vec<ListedHost>, RangeInclusive<usize>)> {
    let wanted = arguments.ranks.map(|ranks| ranks as usize);
    let mut hosts = listed_hosts(arguments)?;
    let default = arguments.slots_per_host.map(usize::from);
    let has_no_numbers = default.is_none() && hosts.iter().all(|host| host.slots.is_none());
    let count = hosts.len();
    for (index, host) in hosts.iter_mut().enumerate() {
        // Without any numbers, the ranks are spread evenly.
        let share = wanted.filter(|_| has_no_numbers).map(|all| (all + count - 1 - index) / count);
        let share = share.map(|share| share.max(arguments.is_elastic().into()));
        host.slots = host.slots.or(default).or(share).or(Some(1));
    }
    let slots: usize = hosts.iter().flat_map(|host| host.slots).sum();
    let least = wanted.unwrap_or(slots);
    if least == 0 || least > slots && arguments.host_discovery_script.is_none() {
        return Err(
            format!("the hosts have {slots} slots, and the job needs {}", least.max(1)).into()
        );
    }

    let (job_limit, host_limit, kind) = if arguments.is_elastic() {
        (limits::ELASTIC_RANKS, limits::ELASTIC_LOCAL_RANKS, "an elastic job")
    } else {
        (limits::RANKS, MAX_RANKS as usize, "a job")
    };
    let most = if arguments.is_elastic() {
        arguments.max_ranks.map_or(job_limit, usize::from)
    } else {
        least
    };
    if !arguments.is_elastic() {
        let mut unplaced = least;
        for host in &mut hosts {
            host.slots = host.slots.min(Some(unplaced));
            unplaced -= host.slots.unwrap_or(0);
        }
    }
    hosts.retain(|host| host.slots > Some(0));
    let min_ranks = arguments.min_ranks.map_or(0, usize::from);
    let problem = if min_ranks > least {
        format!("--min-ranks {min_ranks} is more than the {least} ranks")
    } else if hosts.iter().any(|host| host.slots > Some(host_limit)) {
        format!("{kind} can have at most {host_limit} ranks on one host")
    } else if least.max(most) > job_limit {
        format!("{kind} can have at most {job_limit} ranks")
    } else if most < least {
        format!("--max-ranks {most} is less than the {least} ranks")
    } else if !arguments.cooldown.is_sorted() {
        "--cooldown takes the shorter time first".to_owned()
    } else {
        return Ok((hosts, least..=most));
    };
    Err(problem.into())
}

fn listed_hosts(arguments: &Arguments) -> Result<Vec<ListedHost>> {
    let (source, hosts) = match (&arguments.hosts, &arguments.hostfile) {
        (Some(list), _) => ("--hosts".to_owned(), host_list::parse_flag(list)),
        (_, Some(path)) => {
            (path.display().to_string(), host_list::parse_file(&text_file::read(path)?))
        }
        _ if arguments.host_discovery_script.is_some() => return Ok(Vec::new()),
        _ => {
            let slots = arguments.ranks.map(|ranks| ranks as usize);
            return Ok(vec![ListedHost { name: "localhost".to_owned(), slots }]);
        }
    };
    let hosts = hosts.map_err(|why| format!("{source}: {why}"))?;
    if hosts.is_empty() { Err(format!("{source} lists no host").into()) } else { Ok(hosts) }
}

/// Sets the ranks' start timeout. Returns the settings that the supervisor itself follows, and how
/// long it waits for enough slots.
fn set_timeouts(
    arguments: &Arguments,
    variables: &mut JobVariables,
) -> Result<(Settings, Duration)> {
    let flag_or_variable = |flag: Option<Duration>, name| {
        let parse = |text| parse_seconds(text).map_err(|why| format!("{name}={text:?}: {why}"));
        flag.map(Ok).or_else(|| variables.get(name).map(parse)).transpose()
    };
    let is_set = variables.get("RINGFUSE_START_TIMEOUT").is_some();
    let start = flag_or_variable(arguments.start_timeout, "HOROVOD_START_TIMEOUT")?;
    let start = start.filter(|_| arguments.start_timeout.is_some() || !is_set);
    let elastic = flag_or_variable(arguments.elastic_timeout, "HOROVOD_ELASTIC_TIMEOUT")?;
    let default =
        arguments.host_discovery_script.as_ref().filter(|_| !is_set).map(|_| DISCOVERY_TIMEOUT);
    let elastic = elastic.or(default).filter(|_| arguments.is_elastic());

    // The other settings may be meant for another version, so checking them is left to the ranks.
    let names = ["RINGFUSE_START_TIMEOUT", "RINGFUSE_PEER_TIMEOUT", "RINGFUSE_INTERFACE"];
    let environment: Environment =
        names.into_iter().filter_map(|name| Some((name, variables.get(name)?))).collect();
    let config = match start {
        Some(timeout) => Config::new().start_timeout(timeout),
        None => Config::new(),
    };
    let settings = Settings::resolve(&config, &environment)?.0;
    // The ranks have one timeout for both waits.
    if let Some(time) = start.max(elastic) {
        variables.set("RINGFUSE_START_TIMEOUT", show_time(time));
    }
    let slot_timeout = elastic.unwrap_or(settings.start_timeout);
    Ok((settings, slot_timeout))
}

/// horovodrun ignores these flags in a job that is not elastic, so they are no error.
fn note_elastic_flags(arguments: &Arguments) {
    let flags = [
        ("--max-ranks", arguments.max_ranks.is_some()),
        ("--cooldown", !arguments.cooldown.is_empty()),
        ("--elastic-timeout", arguments.elastic_timeout.is_some()),
        ("--reset-limit", arguments.reset_limit.is_some()),
    ];
    for (flag, _) in flags.iter().filter(|(_, is_given)| *is_given) {
        say(&format!("{flag} has no effect without --min-ranks or --host-discovery-script"));
    }
}

/// Prefers the shell's name for the directory. A link such as /home often leads to a path that only
/// this host has.
fn working_directory() -> PathBuf {
    let actual = std::env::current_dir().unwrap_or_default();
    let named = std::env::var_os("PWD").map(PathBuf::from).filter(|path| path.is_absolute());
    named.filter(|path| path.canonicalize().is_ok_and(|path| path == actual)).unwrap_or(actual)
}
