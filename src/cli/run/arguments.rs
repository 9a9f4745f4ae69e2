//! The command line of `ringfuse run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, ArgGroup, value_parser};

use super::horovod_flags::{self, HorovodFlags};
use crate::config;

/// The most ranks that the command starts on one host.
pub const MAX_RANKS: i64 = 1024;
const MAX_JOB_RANKS: i64 = proto::limits::RANKS as i64;

/// The flags of mpirun and horovodrun that have a long name after a single dash.
const SINGLE_DASH_FLAGS: [&str; 4] = ["np", "cb", "hostfile", "prefix-timestamp"];

const HOSTS: &str = "Several hosts";
const ELASTIC: &str = "Elastic jobs";
const OUTPUT: &str = "Output";

// horovodrun takes any unambiguous start of a flag's name, and the last of repeated flags.
#[derive(clap::Args)]
#[command(infer_long_args = true, args_override_self = true)]
#[command(version, disable_version_flag = true)]
#[command(after_help = "The other flags of horovodrun are accepted too. --help lists them.")]
#[command(after_long_help = horovod_flags::help())]
#[command(group(ArgGroup::new("host_source").args(["hosts", "hostfile", "host_discovery_script"])))]
pub struct Arguments {
    /// How many ranks to start (also -np). They fill the hosts' slots in order, and the default is all
    /// slots
    #[arg(short = 'n', long, alias = "np", visible_alias = "num-proc", value_name = "COUNT", value_parser = value_parser!(u32).range(1..=MAX_JOB_RANKS))]
    #[arg(required_unless_present_any = ["hosts", "hostfile", "check_build", "agent"])]
    pub ranks: Option<u32>,
    /// How long the ranks have to exit after a signal such as SIGTERM, before they are killed, or
    /// `never`. The default is 10 minutes after a signal, a minute after a failure, and 3 seconds for a rank that has hung until the stall timeout
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub grace: Option<Duration>,
    /// How many restarts may follow failures. A restart ends all ranks and starts them again, but in an
    /// elastic job it replaces only the rank that has failed [default: 0, or no limit with --cooldown]
    #[arg(long, value_name = "COUNT")]
    pub max_restarts: Option<u32>,
    /// Set a variable for all ranks, or pass on one that is otherwise kept from other hosts
    #[arg(short = 'x', long = "env", value_name = "NAME[=VALUE]")]
    pub variables: Vec<OsString>,

    /// The hosts, each with its number of slots: node-a:4,node-b:4. A slot is the place of one rank
    #[arg(short = 'H', long, alias = "host", value_name = "LIST", help_heading = HOSTS)]
    pub hosts: Option<String>,
    /// A file with a host on each line, as `node-a slots=4` or `node-a:4` (also -hostfile)
    #[arg(long, value_name = "FILE", help_heading = HOSTS)]
    pub hostfile: Option<PathBuf>,
    /// The number of slots of a host that is listed without one [default: 1, but if no host has a
    /// number, the ranks are spread evenly]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u16).range(1..=MAX_RANKS), help_heading = HOSTS)]
    pub slots_per_host: Option<u16>,
    /// The port of the hosts' ssh servers
    #[arg(short = 'p', long, value_name = "PORT", help_heading = HOSTS)]
    pub ssh_port: Option<u16>,
    /// The private key with which ssh logs in
    #[arg(short = 'i', long, value_name = "FILE", help_heading = HOSTS)]
    pub ssh_identity_file: Option<PathBuf>,
    /// The command that reaches a host, such as `ssh -F cluster.conf`. It gets the host's name and a
    /// line for the host's shell, and must pass its standard input on
    #[arg(long, value_name = "COMMAND", default_value = "ssh", help_heading = HOSTS)]
    pub remote_shell: String,
    /// The network interface for the job's traffic, also for NCCL's. Of a list with commas, each host
    /// takes the first that it has
    #[arg(long, visible_alias = "network-interfaces", value_name = "NAME", help_heading = HOSTS)]
    pub network_interface: Vec<String>,
    /// How long the hosts have to answer, and the ranks to start [default: 2min]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds, help_heading = HOSTS)]
    pub start_timeout: Option<Duration>,

    /// Make the job elastic: it goes on after a failure as long as it has at least this many ranks
    #[arg(long, visible_aliases = ["min-np", "min-num-proc"], value_name = "COUNT", value_parser = value_parser!(u16).range(1..), help_heading = ELASTIC)]
    pub min_ranks: Option<u16>,
    /// The most ranks to which the job grows when there are free slots
    #[arg(long, visible_aliases = ["max-np", "max-num-proc"], value_name = "COUNT", value_parser = value_parser!(u16).range(1..), help_heading = ELASTIC)]
    pub max_ranks: Option<u16>,
    /// A command that prints the hosts which the job may use, as in a host file. It is run once a second
    #[arg(long, value_name = "COMMAND", help_heading = ELASTIC)]
    pub host_discovery_script: Option<OsString>,
    /// After a failure, start no rank on that host for MIN. Each further failure doubles the time, up
    /// to MAX
    #[arg(long, visible_alias = "blacklist-cooldown-range", num_args = 2, value_names = ["MIN", "MAX"], action = ArgAction::Set, value_parser = parse_seconds, help_heading = ELASTIC)]
    pub cooldown: Vec<Duration>,
    /// How long the job waits when it has too few ranks [default: 10min with a discovery script, and
    /// else the start timeout]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds, help_heading = ELASTIC)]
    pub elastic_timeout: Option<Duration>,
    /// End the job when it has regrouped more often than this
    #[arg(long, value_name = "COUNT", help_heading = ELASTIC)]
    pub reset_limit: Option<u32>,

    /// Do not put the rank's number in front of each line of its output. The ranks of this host then
    /// write straight to the command's output, where their lines can mix
    #[arg(long, help_heading = OUTPUT)]
    pub no_tags: bool,
    /// Put the time, in UTC, in front of each line of output (also -prefix-timestamp)
    #[arg(long, alias = "prefix-timestamp", visible_alias = "prefix-output-with-timestamp", help_heading = OUTPUT)]
    pub timestamps: bool,
    /// Also append each rank's output to FOLDER/rank.N/stdout and stderr
    #[arg(long, visible_alias = "output-filename", value_name = "FOLDER", help_heading = OUTPUT)]
    pub output_folder: Option<PathBuf>,
    /// At the end, say how the ranks have spent their time, and which rank was the slowest
    #[arg(long, help_heading = OUTPUT)]
    pub summary: bool,
    /// Say how each host is reached, and where each rank starts
    #[arg(long, help_heading = OUTPUT)]
    pub verbose: bool,

    #[command(flatten)]
    pub horovod: HorovodFlags,
    /// Do what `ringfuse doctor` does
    #[arg(long, alias = "cb", hide = true)]
    pub check_build: bool,
    #[arg(short = 'v', long, action = ArgAction::Version, hide = true)]
    version: (),
    /// Act as the agent of a `ringfuse run` on another host
    #[arg(long, hide = true)]
    pub agent: bool,
    /// Act as the supervisor or the agent for the `ringfuse run` that has this pid
    #[arg(long, hide = true)]
    pub supervise_for: Option<i32>,
    /// The program and its arguments
    #[arg(required_unless_present_any = ["check_build", "agent"], trailing_var_arg = true)]
    pub program: Vec<OsString>,
}

impl Arguments {
    /// The default is long enough to save a checkpoint. It delays only ranks that outlive the signal.
    pub fn grace_period(&self) -> Duration {
        self.grace.unwrap_or(Duration::from_mins(10))
    }

    pub fn is_elastic(&self) -> bool {
        self.min_ranks.is_some() || self.host_discovery_script.is_some()
    }
}

/// Takes a time as ringfuse's variables do or, as horovodrun does, a number of seconds.
fn parse_time(text: &str) -> Result<Duration, &'static str> {
    text.trim().parse().map(Duration::from_secs).or_else(|_| config::parse_time(text.trim()))
}

/// Like [`parse_time`], but refuses zero.
pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let expected =
        "expected a number of seconds above 0, a time such as 500ms or 10min, or `never`";
    parse_time(text).ok().filter(|time| !time.is_zero()).ok_or(expected)
}

/// Gives a second dash to flags such as `-np`, so that clap can parse them. It stops at the program,
/// whose own arguments must stay as they are. `command` tells how many values each flag takes.
pub fn add_second_dashes(command: &clap::Command, arguments: &mut [OsString]) {
    let mut arguments = arguments.iter_mut();
    while let Some(argument) = arguments.next() {
        let text = argument.to_string_lossy().into_owned();
        let Some(flag) = text.strip_prefix('-').filter(|flag| !["", "-"].contains(flag)) else {
            return;
        };
        let (name, value) =
            flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
        let is_single_dash = SINGLE_DASH_FLAGS.contains(&name);
        if is_single_dash {
            *argument = [OsString::from("-"), argument.clone()].into_iter().collect();
        }
        let known = match name.strip_prefix('-').or(is_single_dash.then_some(name)) {
            Some(long) => find_long(command, long),
            // A longer text, such as `-n4`, has its value in it.
            None => command
                .get_arguments()
                .find(|it| it.get_short().is_some_and(|short| name.chars().eq([short]))),
        };
        if let Some(known) = known.filter(|it| value.is_none() && it.get_action().takes_values()) {
            arguments.nth(known.get_num_args().map_or(1, |count| count.min_values()) - 1);
        }
    }
}

fn find_long<'a>(command: &'a clap::Command, name: &str) -> Option<&'a clap::Arg> {
    let find = |matches: &dyn Fn(&str) -> bool| {
        command.get_arguments().find(|flag| {
            flag.get_long()
                .into_iter()
                .chain(flag.get_all_aliases().unwrap_or_default())
                .any(matches)
        })
    };
    find(&|long| long == name).or_else(|| find(&|long| long.starts_with(name)))
}
