//! The flags of horovodrun that have no flag of the same meaning in `ringfuse run`, and its
//! `--config-file`. Each one sets a variable, or is not needed, or is refused.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use yaml_rust2::{Yaml, YamlLoader};

use super::sink::say;
use crate::cli::error::Result;
use crate::cli::text_file;

type Variables = Vec<(&'static str, String)>;

enum Effect {
    /// The flag's help, and a function that turns its value into variables. The function's error says
    /// what was expected.
    Set(&'static str, fn(&str) -> Result<Variables, &'static str>),
    /// The flag is accepted, with this reason why it does nothing.
    NotNeeded(&'static str),
    /// The flag is an error, with this alternative.
    Refused(&'static str),
}

use Effect::{NotNeeded, Refused, Set};

struct Flag {
    /// The flag's name, and then any other names. A flag that takes a value ends in `=`.
    names: &'static str,
    /// Its section and key in the configuration file, if it has any.
    key: &'static str,
    effect: Effect,
}

const fn flag(names: &'static str, key: &'static str, effect: Effect) -> Flag {
    Flag { names, key, effect }
}

const NO_CYCLES: Effect =
    NotNeeded("ringfuse has no cycles: an operation starts as soon as all ranks are ready");
const TWO_LEVELS: Effect =
    NotNeeded("on several hosts, ringfuse always works within each host and then between hosts");
const NO_TUNING: Effect =
    NotNeeded("only the fusion threshold can be tuned, which `ringfuse bench fusion` does");
const NO_CONTROLLER: Effect =
    NotNeeded("ringfuse has its own controller, and needs neither Gloo nor MPI");
const USE_MPIRUN: Effect = Refused(
    "`ringfuse run` does not run mpirun. Start the program with mpirun itself, which needs no settings",
);

/// Of two flags that set the same variable, the later one in this table decides.
const FLAGS: &[Flag] = &[
    flag(
        "fusion-threshold-mb=",
        "params.fusion_threshold_mb",
        Set("sets RINGFUSE_FUSION_THRESHOLD", fusion_threshold),
    ),
    flag("timeline-filename=", "timeline.filename", Set("sets RINGFUSE_TIMELINE", timeline)),
    flag(
        "stall-check-warning-time-seconds=",
        "stall_check.warning_time_seconds",
        Set("sets RINGFUSE_STALL_WARNING", stall_warning),
    ),
    flag(
        "stall-check-shutdown-time-seconds=",
        "stall_check.shutdown_time_seconds",
        Set("sets RINGFUSE_STALL_TIMEOUT", stall_timeout),
    ),
    flag("no-stall-check", "", Set("sets both of those to `never`", no_stall_check)),
    flag("stall-check", "stall_check.enabled", Set("undoes --no-stall-check", |_| Ok(Vec::new()))),
    flag("log-level=", "logging.level", Set("sets HOROVOD_LOG_LEVEL", log_level)),
    flag("tcp", "", Set("sets NCCL_IB_DISABLE", |_| Ok(vec![("NCCL_IB_DISABLE", "1".to_owned())]))),
    flag("gloo", "", NO_CONTROLLER),
    flag("mpi", "", NO_CONTROLLER),
    flag(
        "mpi-threads-disable no-mpi-threads-disable",
        "library_options.mpi_threads_disable",
        NO_CONTROLLER,
    ),
    flag("cycle-time-ms=", "params.cycle_time_ms", NO_CYCLES),
    flag("timeline-mark-cycles no-timeline-mark-cycles", "timeline.mark_cycles", NO_CYCLES),
    flag(
        "cache-capacity=",
        "params.cache_capacity",
        NotNeeded("each tensor's name is sent only once, with no cache to size"),
    ),
    flag(
        "hierarchical-allreduce no-hierarchical-allreduce",
        "params.hierarchical_allreduce",
        TWO_LEVELS,
    ),
    flag(
        "hierarchical-allgather no-hierarchical-allgather",
        "params.hierarchical_allgather",
        TWO_LEVELS,
    ),
    flag("torus-allreduce no-torus-allreduce", "params.torus_allreduce", TWO_LEVELS),
    flag("autotune no-autotune", "autotune.enabled", NO_TUNING),
    flag("autotune-log-file=", "autotune.log_file", NO_TUNING),
    flag("autotune-warmup-samples=", "autotune.warmup_samples", NO_TUNING),
    flag("autotune-steps-per-sample=", "autotune.steps_per_sample", NO_TUNING),
    flag("autotune-bayes-opt-max-samples=", "autotune.bayes_opt_max_samples", NO_TUNING),
    flag("autotune-gaussian-process-noise=", "autotune.gaussian_process_noise", NO_TUNING),
    flag(
        "num-nccl-streams=",
        "library_options.num_nccl_streams",
        NotNeeded("ringfuse launches NCCL's kernels in one order, so that they cannot deadlock"),
    ),
    flag(
        "thread-affinity=",
        "library_options.thread_affinity",
        NotNeeded("the background thread sleeps when it has no work, and may run on any core"),
    ),
    flag(
        "gloo-timeout-seconds=",
        "library_options.gloo_timeout_seconds",
        NotNeeded(
            "a slow rank fails the job only after RINGFUSE_STALL_TIMEOUT, which is 30 minutes",
        ),
    ),
    flag(
        "log-with-timestamp log-without-timestamp log-hide-timestamp no-log-hide-timestamp",
        "logging.with_timestamp",
        NotNeeded("warnings go to the program's own logging, and --timestamps marks every line"),
    ),
    flag("disable-cache", "", NotNeeded("ringfuse keeps no cache of checks")),
    flag("mpi-args=", "", USE_MPIRUN),
    flag("binding-args=", "", USE_MPIRUN),
    flag(
        "jsrun",
        "",
        Refused("`ringfuse run` does not run jsrun. Start the program with jsrun itself"),
    ),
];

/// The end of `ringfuse run --help`. Neighbours in [`FLAGS`] that do the same share one entry.
pub fn help() -> String {
    let mut help = String::from(
        "Other flags of horovodrun:
  -v, --version
          prints the version
  -cb, --check-build
          does what `ringfuse doctor` does
  --config-file
          reads horovodrun's YAML file. Each entry stands for its flag, and the command line takes precedence
",
    );
    for flags in FLAGS.chunk_by(|one, next| one.help() == next.help()) {
        let names: Vec<_> = flags.iter().flat_map(Flag::names).collect();
        help += &format!("  --{}\n          {}\n", names.join(", --"), flags[0].help());
    }
    help
}

impl Flag {
    fn help(&self) -> String {
        match self.effect {
            Set(help, _) => help.to_owned(),
            NotNeeded(why) => format!("not needed: {why}"),
            Refused(alternative) => format!("refused: {alternative}"),
        }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        self.names.trim_end_matches('=').split(' ')
    }

    fn name(&self) -> &'static str {
        self.names().next().expect("a flag has a name")
    }

    fn takes_value(&self) -> bool {
        self.names.ends_with('=')
    }
}

/// A flag that the user has given, on the command line or in the configuration file.
#[derive(Clone)]
struct Given {
    /// How the user wrote it, for messages.
    source: String,
    value: String,
}

#[derive(Clone)]
pub struct HorovodFlags {
    /// By each flag's first name.
    given: BTreeMap<&'static str, Given>,
    config_file: Option<PathBuf>,
}

impl HorovodFlags {
    /// Returns the variables that the flags set, and prints a line for each that is not needed.
    pub fn variables(&self) -> Result<Variables> {
        let mut given =
            self.config_file.as_deref().map(read_config).transpose()?.unwrap_or_default();
        given.extend(self.given.clone());
        if self.given.contains_key("stall-check") {
            given.remove("no-stall-check");
        }
        let mut variables = Vec::new();
        for flag in FLAGS {
            let Some(Given { source, value }) = given.get(flag.name()) else { continue };
            match flag.effect {
                Set(_, parse) => {
                    variables.extend(parse(value).map_err(|expected| {
                        format!("{source} is {value:?}: expected {expected}")
                    })?)
                }
                NotNeeded(why) => say(&format!("{source} is not needed: {why}")),
                Refused(alternative) => {
                    return Err(format!("{source} is refused: {alternative}").into());
                }
            }
        }
        Ok(variables)
    }
}

impl clap::Args for HorovodFlags {
    fn augment_args(command: Command) -> Command {
        let arguments = FLAGS.iter().flat_map(|flag| {
            flag.names().map(|name| {
                if flag.takes_value() {
                    Arg::new(name).long(name).action(ArgAction::Set).allow_hyphen_values(true)
                } else {
                    Arg::new(name).long(name).action(ArgAction::SetTrue)
                }
            })
        });
        let file = Arg::new("config-file").long("config-file").value_parser(value_parser!(PathBuf));
        command.args(arguments.chain([file]).map(|argument| argument.hide(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for HorovodFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let find = |flag: &Flag| {
            flag.names().find_map(|name| {
                let value = if flag.takes_value() {
                    matches.get_one::<String>(name)?.clone()
                } else {
                    matches.get_flag(name).then(String::new)?
                };
                Some((flag.name(), Given { source: format!("--{name}"), value }))
            })
        };
        let config_file = matches.get_one("config-file").cloned();
        Ok(Self { given: FLAGS.iter().filter_map(find).collect(), config_file })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// Returns the flags for which the entries of a configuration file stand.
fn read_config(path: &Path) -> Result<BTreeMap<&'static str, Given>> {
    let text = text_file::read(path)?;
    let file = path.display();
    let documents =
        YamlLoader::load_from_str(&text).map_err(|why| format!("{file} is not YAML: {why}"))?;
    let mut entries = Vec::new();
    match documents.first() {
        None | Some(Yaml::Null | Yaml::BadValue) => {}
        Some(root @ Yaml::Hash(_)) => flatten(root, "", &mut entries),
        Some(_) => return Err(format!("{file} must have sections such as `params:`").into()),
    }
    let mut given = BTreeMap::new();
    for (key, value) in entries {
        let source = format!("{key} in {file}");
        let value = value.ok_or_else(|| format!("{source} must be a single value"))?;
        let is_off = ["false", "no", "off"].contains(&&*value.to_lowercase());
        let name = match FLAGS.iter().find(|flag| flag.key == key) {
            _ if key == "controller" => "gloo",
            _ if key == "stall_check.enabled" && is_off => "no-stall-check",
            Some(flag) if is_off && !flag.takes_value() => continue,
            Some(flag) => flag.name(),
            None => {
                say(&format!("{source} is not a setting of horovodrun, and is ignored"));
                continue;
            }
        };
        given.insert(name, Given { source, value });
    }
    Ok(given)
}

/// Lists each value under a key such as `params.cycle_time_ms`. A list has no value.
fn flatten(node: &Yaml, key: &str, entries: &mut Vec<(String, Option<String>)>) {
    let value = match node {
        Yaml::Hash(children) => {
            for (name, child) in children {
                let name = name.as_str().unwrap_or("?").to_lowercase().replace('-', "_");
                flatten(child, format!("{key}.{name}").trim_start_matches('.'), entries);
            }
            return;
        }
        Yaml::Null => return,
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    };
    entries.push((key.to_owned(), value));
}

fn fusion_threshold(text: &str) -> Result<Variables, &'static str> {
    let count: u32 = text.trim().parse().map_err(|_| "a whole number of megabytes")?;
    Ok(vec![("RINGFUSE_FUSION_THRESHOLD", format!("{count}MiB"))])
}

/// With `DYNAMIC`, the program starts the timeline itself.
fn timeline(path: &str) -> Result<Variables, &'static str> {
    Ok(vec![("RINGFUSE_TIMELINE", if path == "DYNAMIC" { "" } else { path }.to_owned())])
}

fn stall_warning(text: &str) -> Result<Variables, &'static str> {
    Ok(vec![("RINGFUSE_STALL_WARNING", seconds_or_never(text)?)])
}

fn stall_timeout(text: &str) -> Result<Variables, &'static str> {
    Ok(vec![("RINGFUSE_STALL_TIMEOUT", seconds_or_never(text)?)])
}

fn no_stall_check(_: &str) -> Result<Variables, &'static str> {
    Ok([stall_warning("0")?, stall_timeout("0")?].concat())
}

fn seconds_or_never(text: &str) -> Result<String, &'static str> {
    match text.trim().parse::<u32>().map_err(|_| "a whole number of seconds, or 0 for never")? {
        0 => Ok("never".to_owned()),
        seconds => Ok(format!("{seconds}s")),
    }
}

/// The Python package reads this variable.
fn log_level(text: &str) -> Result<Variables, &'static str> {
    let level = text.trim().to_uppercase();
    let is_known = ["TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"].contains(&&*level);
    let expected = "TRACE, DEBUG, INFO, WARNING, ERROR or FATAL";
    is_known.then(|| vec![("HOROVOD_LOG_LEVEL", level)]).ok_or(expected)
}
