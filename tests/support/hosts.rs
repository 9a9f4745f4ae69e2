//! Several hosts on one machine, for tests of what crosses a network.
//!
//! Each host is a network namespace. A bridge in one more namespace connects the hosts, as a switch
//! would, or else a [`wire`] does. The namespaces have no names, so the kernel removes them when the test ends.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use ringfuse::{Communicator, Config};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::skip::skip;
use super::wire::{self, Packet};

/// Hosts that are numbered from 0. The open files keep their namespaces alive.
pub struct Hosts {
    hosts: Vec<File>,
    /// The switch's namespace, or the devices of the wire.
    _network: Arc<Vec<File>>,
}

impl Hosts {
    /// Makes `count` hosts. Host `n` has the address `10.77.0.(n + 1)`.
    ///
    /// If this process may not make network namespaces, it reports a [`skip`] and returns `None`.
    #[track_caller]
    pub fn new(count: usize) -> Option<Self> {
        Self::try_to(move || Self::build(count))
    }

    /// Like [`new`](Self::new), but only those packets arrive for which `passes` returns true, and only
    /// after `delay`.
    #[track_caller]
    pub fn on_wire(
        count: usize,
        delay: Duration,
        passes: impl FnMut(&mut Packet) -> bool + Send + 'static,
    ) -> Option<Self> {
        Self::try_to(move || {
            let (mut hosts, mut devices) = (Vec::new(), Vec::new());
            for host in 0..count {
                hosts.push(enter_new_namespace()?);
                devices.push(wire::make_device()?);
                ip("link set lo up")?;
                ip("link set eth0 up mtu 9000")?;
                ip(&format!("address add 10.77.0.{}/24 dev eth0", host + 1))?;
            }
            let devices = Arc::new(devices);
            let this = Self { hosts, _network: devices.clone() };
            std::thread::spawn(move || {
                wire::relay(&devices, delay, passes, || Arc::strong_count(&devices) > 1)
            });
            Ok(this)
        })
    }

    #[track_caller]
    fn try_to(build: impl FnOnce() -> std::io::Result<Self> + Send + 'static) -> Option<Self> {
        // Making a namespace moves the calling thread into it, so another thread does that.
        let hosts = std::thread::spawn(build).join().unwrap();
        if let Err(why) = &hosts {
            skip(format!("several hosts need network namespaces, and so root and iproute2: {why}"));
        }
        hosts.ok()
    }

    fn build(count: usize) -> std::io::Result<Self> {
        let switch = enter_new_namespace()?;
        ip("link add switch up type bridge")?;
        let mut hosts = Vec::new();
        for host in 0..count {
            hosts.push(enter_new_namespace()?);
            ip("link set lo up")?;
            // Machines with Docker all have this same address, at which no other host reaches them.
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
        Ok(Self { hosts, _network: Arc::new(vec![switch]) })
    }

    /// Runs `work` on a new thread that is on `host`.
    pub fn on<T: Send>(&self, host: usize, work: impl FnOnce() -> T + Send) -> T {
        let work = || {
            self.enter(host);
            work()
        };
        std::thread::scope(|scope| scope.spawn(work).join().unwrap())
    }

    /// Partitions the network: all packets between `host` and `others` are silently dropped.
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

    /// Makes `host` drop every packet of over 1,000 bytes from another host, as a wrong MTU would.
    pub fn lose_large_packets(&self, host: usize) {
        let rule = "type filter hook input priority 0; iifname eth0 meta length > 1000 drop;";
        self.nft(host, &format!("table ip large {{ chain large {{ {rule} }}; }}"));
    }

    /// Makes `host` answer every TCP packet from `other` with a reset, as a firewall might.
    pub fn reject(&self, host: usize, other: usize) {
        let source = format!("ip saddr 10.77.0.{} meta l4proto tcp", other + 1);
        let rule = format!("type filter hook input priority 0; {source} reject with tcp reset;");
        self.nft(host, &format!("table ip refusal {{ chain refusal {{ {rule} }}; }}"));
    }

    /// Lets all packets through again.
    pub fn heal(&self) {
        (0..self.hosts.len()).for_each(|host| self.nft(host, "flush ruleset"));
    }

    /// Whether [`cut`](Self::cut) works here. Without nftables it does not, which is a [`skip`].
    pub fn can_be_cut(&self) -> bool {
        let status = self.on(0, || Command::new("nft").arg("flush ruleset").status());
        let works = status.is_ok_and(|status| status.success());
        if !works {
            skip("a network partition needs nftables");
        }
        works
    }

    fn nft(&self, host: usize, rules: &str) {
        assert!(self.on(host, || Command::new("nft").arg(rules).status()).unwrap().success());
    }

    /// Removes all IPv4 addresses, and gives host `n` the address `fd00::(n + 1)`.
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

    /// The rows of the file `/proc/net/{name}` as `host` sees it, without the first line of titles.
    pub fn table(&self, host: usize, name: &str) -> Vec<String> {
        let text =
            self.on(host, || std::fs::read_to_string(format!("/proc/thread-self/net/{name}")));
        text.unwrap().lines().skip(1).map(|line| line.trim().to_owned()).collect()
    }

    /// The address and port of each TCP socket on which `host` listens. An address is in
    /// hexadecimal, as the kernel prints it.
    pub fn listeners(&self, host: usize) -> Vec<(String, u16)> {
        let rows = ["tcp", "tcp6"].map(|name| self.table(host, name)).concat();
        let listener = |row: &String| {
            let fields: Vec<_> = row.split_whitespace().collect();
            // The kernel prints the state LISTEN as 0A.
            let (address, port) = fields[1].split_once(':').filter(|_| fields[3] == "0A")?;
            Some((address.to_owned(), u16::from_str_radix(port, 16).unwrap()))
        };
        rows.iter().filter_map(listener).collect()
    }

    /// How many bytes `host` has sent to the other hosts, headers included.
    pub fn bytes_sent(&self, host: usize) -> u64 {
        let table = self.table(host, "dev");
        let row = table.iter().find_map(|line| line.strip_prefix("eth0:")).unwrap();
        row.split_whitespace().nth(8).unwrap().parse().unwrap()
    }

    /// Runs a job whose ranks are threads, with rank `r` on the host `placement[r]`. Returns each
    /// rank's result.
    pub fn launch<T: Send>(
        &self,
        config: Config,
        placement: &[usize],
        body: impl Fn(Communicator) -> ringfuse::Result<T> + Sync,
    ) -> Vec<ringfuse::Result<T>> {
        let coordinator = format!("10.77.0.{}:29500", placement[0] + 1);
        let config = config.size(placement.len()).coordinator(coordinator).secret(super::SECRET);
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

    /// Moves the calling thread to `host`. Threads and processes that it then starts are there too.
    pub fn enter(&self, host: usize) {
        enter(&self.hosts[host]);
    }
}

#[allow(unsafe_code)]
fn enter_new_namespace() -> std::io::Result<File> {
    // SAFETY: `unshare` is unsafe only with `FILES`, which would separate this thread's file
    // descriptors from those of the other threads.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    File::open("/proc/thread-self/ns/net")
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

/// A path by which `ip`, which is another process, can open the namespace.
fn path(namespace: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), namespace.as_raw_fd())
}

fn ip(arguments: &str) -> std::io::Result<()> {
    let output = Command::new("ip").args(arguments.split(' ')).output()?;
    let message = format!("ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    if output.status.success() { Ok(()) } else { Err(std::io::Error::other(message)) }
}
