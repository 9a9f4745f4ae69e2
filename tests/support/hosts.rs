//! Several hosts on one machine: network namespaces on a bridge that has a namespace of its own.
//! They have no names, and vanish with the test.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use ringfuse::{Communicator, Config};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

pub struct Hosts {
    hosts: Vec<File>,
    _switch: File,
}

impl Hosts {
    /// Host `n` has the address `10.77.0.(n + 1)`. `None`, with a message, without the privilege.
    pub fn new(count: usize) -> Option<Self> {
        let hosts = std::thread::spawn(move || Self::build(count)).join().unwrap();
        hosts.inspect_err(|why| eprintln!("skipped: cannot make network namespaces: {why}")).ok()
    }

    fn build(count: usize) -> std::io::Result<Self> {
        let switch = enter_new_namespace()?;
        ip("link add switch up type bridge")?;
        let mut hosts = Vec::new();
        for host in 0..count {
            hosts.push(enter_new_namespace()?);
            ip("link set lo up")?;
            // As on real machines, one address is the same everywhere and leads nowhere.
            ip("link add docker0 up type bridge")?;
            ip("address add 172.17.0.1/16 dev docker0")?;
            ip(&format!(
                "link add eth0 up type veth peer name port{host} netns {}",
                path(&switch)
            ))?;
            ip(&format!("address add 10.77.0.{}/24 dev eth0", host + 1))?;
            enter(&switch);
            ip(&format!("link set port{host} master switch up"))?;
        }
        Ok(Self { hosts, _switch: switch })
    }

    /// Runs `work` on a thread of the host.
    pub fn on<T: Send>(&self, host: usize, work: impl FnOnce() -> T + Send) -> T {
        let work = || {
            self.enter(host);
            work()
        };
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    }

    /// Silently drops all packets between `host` and `others`.
    pub fn cut(&self, host: usize, others: &[usize]) {
        let drop_from = |receiver: usize, senders: &[usize]| {
            let senders: Vec<_> =
                senders.iter().map(|sender| format!("10.77.0.{}", sender + 1)).collect();
            let chain = "chain cut { type filter hook input priority 0;";
            self.nft(
                receiver,
                &format!(
                    "table ip cut {{ {chain} ip saddr {{ {} }} drop; }}; }}",
                    senders.join(", ")
                ),
            );
        };
        drop_from(host, others);
        others.iter().for_each(|&other| drop_from(other, &[host]));
    }

    pub fn heal(&self) {
        (0..self.hosts.len()).for_each(|host| self.nft(host, "flush ruleset"));
    }

    /// False, with a message, without nftables.
    pub fn can_be_cut(&self) -> bool {
        let status = self.on(0, || Command::new("nft").arg("flush ruleset").status());
        let works = status.is_ok_and(|status| status.success());
        if !works {
            eprintln!("skipped: partitions need nftables");
        }
        works
    }

    fn nft(&self, host: usize, rules: &str) {
        assert!(self.on(host, || Command::new("nft").arg(rules).status()).unwrap().success());
    }

    /// Leaves host `n` only the address `fd00::(n + 1)`.
    pub fn use_ipv6_only(&self) {
        for host in 0..self.hosts.len() {
            let commands = [
                "-4 address flush dev eth0".to_owned(),
                "-4 address flush dev docker0".to_owned(),
                "-4 address flush dev lo".to_owned(),
                format!("address add fd00::{}/64 dev eth0 nodad", host + 1),
            ];
            self.on(host, || commands.iter().try_for_each(|command| ip(command))).unwrap();
        }
    }

    /// A table of `/proc/net`, without its title line.
    pub fn table(&self, host: usize, name: &str) -> Vec<String> {
        let text =
            self.on(host, || std::fs::read_to_string(format!("/proc/thread-self/net/{name}")));
        text.unwrap().lines().skip(1).map(|line| line.trim().to_owned()).collect()
    }

    /// The addresses, in the kernel's hexadecimal, and the ports on which the host listens.
    pub fn listeners(&self, host: usize) -> Vec<(String, u16)> {
        let rows = ["tcp", "tcp6"].map(|name| self.table(host, name)).concat();
        let listener = |row: &String| {
            let fields: Vec<_> = row.split_whitespace().collect();
            let (address, port) = fields[1].split_once(':').filter(|_| fields[3] == "0A")?;
            Some((address.to_owned(), u16::from_str_radix(port, 16).unwrap()))
        };
        rows.iter().filter_map(listener).collect()
    }

    /// What the host has sent to the others, headers included.
    pub fn bytes_sent(&self, host: usize) -> u64 {
        let table = self.table(host, "dev");
        let row = table.iter().find_map(|line| line.strip_prefix("eth0:")).unwrap();
        row.split_whitespace().nth(8).unwrap().parse().unwrap()
    }

    /// Runs a job of threads whose rank `r` is on the host `placement[r]`.
    pub fn launch<T: Send>(
        &self,
        config: Config,
        placement: &[usize],
        body: impl Fn(Communicator) -> ringfuse::Result<T> + Sync,
    ) -> Vec<ringfuse::Result<T>> {
        let coordinator = format!("10.77.0.{}:29500", placement[0] + 1);
        let config =
            config.size(placement.len()).coordinator(coordinator).secret("a test's secret");
        let rank = &|rank: usize| {
            self.enter(placement[rank]);
            config.clone().rank(rank).launch(1, &body).map(|mut results| results.remove(0))
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..placement.len()).map(|index| scope.spawn(move || rank(index))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Moves the calling thread, and so the threads and processes that it starts, to a host.
    pub fn enter(&self, host: usize) {
        enter(&self.hosts[host]);
    }
}

#[allow(unsafe_code)]
fn enter_new_namespace() -> std::io::Result<File> {
    // SAFETY: only unsharing the table of file descriptors could break other threads.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    File::open("/proc/thread-self/ns/net")
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

fn path(namespace: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
}

fn ip(arguments: &str) -> std::io::Result<()> {
    let output = Command::new("ip").args(arguments.split(' ')).output()?;
    let complaint = format!("ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    if output.status.success() { Ok(()) } else { Err(std::io::Error::other(complaint)) }
}
