//! Parses lists of hosts: the value of `-H`, a host file, and what a discovery script prints.
//!
//! All three may use the forms of Horovod and Open MPI (`node-a slots=4`) and of MPICH (`node-a:4`).

use std::net::Ipv6Addr;

use super::arguments::MAX_RANKS;

#[derive(Clone, Debug, PartialEq)]
pub struct ListedHost {
    /// The name as ssh takes it, so it may start with `user@`.
    pub name: String,
    /// It is `None` for a host that is listed once, and without a number.
    pub slots: Option<usize>,
}

/// Returns the hosts in the order in which they first appear. The slots of a host that appears
/// several times add up, as in the files that PBS and LSF write.
pub fn parse(text: &str) -> Result<Vec<ListedHost>, String> {
    let mut hosts: Vec<ListedHost> = Vec::new();
    let mut index_of = std::collections::HashMap::new();
    for (number, line) in text.lines().enumerate() {
        let line = line.split('#').next().unwrap_or_default();
        let place = |why| match text.trim_end().contains('\n') {
            true => format!("line {}: {why}", number + 1),
            false => why,
        };
        for host in parse_line(line).map_err(place)? {
            let index = *index_of.entry(host.name.to_lowercase()).or_insert(hosts.len());
            match hosts.get_mut(index) {
                Some(known) => {
                    known.slots = Some(known.slots.unwrap_or(1) + host.slots.unwrap_or(1))
                }
                None => hosts.push(host),
            }
        }
    }
    match hosts.iter().find(|host| host.slots > Some(MAX_RANKS as usize)) {
        Some(ListedHost { name, .. }) => Err(format!("{name} has more than {MAX_RANKS} slots")),
        None => Ok(hosts),
    }
}

fn parse_line(line: &str) -> Result<Vec<ListedHost>, String> {
    let mut hosts: Vec<ListedHost> = Vec::new();
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    for entry in line.split([',', ';']) {
        let mut words = entry.split_whitespace();
        let Some(first) = words.next() else { continue };
        let mut host = parse_host(first)?;
        for word in words {
            let (key, value) = word.split_once('=').unwrap_or_default();
            match &*key.to_lowercase() {
                "slots" | "cpu" | "count" => host.slots = Some(parse_slots(value)?),
                // This limits how far Open MPI may oversubscribe. Alone, it also gives the slots.
                "max_slots" | "max-slots" => host.slots = host.slots.or(Some(parse_slots(value)?)),
                "user" => host.name = format!("{value}@{}", host.name),
                "" if host.slots.is_none() && word.parse::<usize>().is_ok() => {
                    host.slots = Some(parse_slots(word)?);
                }
                "" if word.contains(':') => {
                    hosts.push(std::mem::replace(&mut host, parse_host(word)?))
                }
                _ => {
                    return Err(format!(
                        "cannot read {word:?} after {:?}. Write a host as `node-a:4` or `node-a \
                         slots=4`, put a comma or a new line between hosts, and start a comment with #",
                        host.name
                    ));
                }
            }
        }
        hosts.push(host);
    }
    // ssh would take a name with a dash in front for an option.
    let is_name = |name: &str| {
        let is_allowed = |it: char| it.is_alphanumeric() || "-._@:%".contains(it);
        !name.is_empty() && !name.starts_with('-') && name.chars().all(is_allowed)
    };
    match hosts.iter().find(|host| !is_name(&host.name)) {
        Some(ListedHost { name, .. }) if name.contains('[') => Err(format!(
            "{name:?} is not a host's name. Expand Slurm's ranges with `scontrol show hostnames`"
        )),
        Some(ListedHost { name, .. }) => Err(format!("{name:?} is not a host's name")),
        None => Ok(hosts),
    }
}

/// Parses `name`, `name:slots`, an IPv6 address, or `[address]:slots`.
fn parse_host(word: &str) -> Result<ListedHost, String> {
    let (name, slots) = match word.rsplit_once(':') {
        Some((name, slots)) if word.parse::<Ipv6Addr>().is_err() && !word.ends_with(']') => {
            (name, Some(parse_slots(slots)?))
        }
        _ => (word, None),
    };
    let address = name.strip_prefix('[').and_then(|name| name.strip_suffix(']'));
    if address.is_none() && slots.is_some() && name.contains(':') {
        return Err(format!(
            "cannot read {word:?}. Give ssh's port with --ssh-port, and write an IPv6 address as [fd00::1]:4"
        ));
    }
    Ok(ListedHost { name: address.unwrap_or(name).to_owned(), slots })
}

fn parse_slots(text: &str) -> Result<usize, String> {
    let slots = text.parse::<u16>().ok().filter(|&slots| i64::from(slots) <= MAX_RANKS);
    slots
        .map(usize::from)
        .ok_or_else(|| format!("{text:?} is not a number of slots from 0 to {MAX_RANKS}"))
}
