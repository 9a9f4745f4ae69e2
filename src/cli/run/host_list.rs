//! Parses lists of hosts: the value of `-H`, a host file, and what a discovery script prints.
//!
//! All three may use the forms of Horovod and Open MPI (`node-a slots=4`) and of MPICH (`node-a:4`).

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use super::arguments::MAX_RANKS;
use crate::cli::text_file;

#[derive(Clone, Debug, PartialEq)]
pub struct ListedHost {
    /// The name as ssh takes it, so it may start with `user@`.
    pub name: String,
    /// It is `None` for a host that is listed once, and without a number.
    pub slots: Option<usize>,
}

/// Parses a host file, or what a discovery script has printed. An error names its line.
pub fn parse_file(text: &str) -> Result<Vec<ListedHost>, String> {
    let mut list = HostList::default();
    for (number, line) in text_file::numbered_lines(text) {
        list.add_line(line).map_err(|why| format!("line {number}: {why}"))?;
    }
    Ok(list.hosts)
}

/// Parses the value of `-H`.
pub fn parse_flag(text: &str) -> Result<Vec<ListedHost>, String> {
    let mut list = HostList::default();
    for (_, line) in text_file::numbered_lines(text) {
        list.add_line(line)?;
    }
    Ok(list.hosts)
}

/// The hosts in the order in which they first appear.
#[derive(Default)]
struct HostList {
    hosts: Vec<ListedHost>,
    /// The index of each host, by its name in lower case.
    indices: HashMap<String, usize>,
}

impl HostList {
    fn add_line(&mut self, line: &str) -> Result<(), String> {
        let without_comment = line.split('#').next().unwrap_or_default();
        // Open MPI allows `slots = 4`.
        let line = without_comment.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        for entry in line.split([',', ';']) {
            let mut words = entry.split_whitespace().peekable();
            while let Some(first) = words.next() {
                // A word such as `node-b:4` starts the next host, even without a comma.
                let is_option = |word: &&str| word.contains('=') || !word.contains(':');
                let options = std::iter::from_fn(|| words.next_if(is_option));
                self.add(parse_host_with_options(first, options)?)?;
            }
        }
        Ok(())
    }

    /// The slots of a host that appears several times add up, as in the files that PBS and LSF write.
    fn add(&mut self, host: ListedHost) -> Result<(), String> {
        check_name(&host.name)?;
        let index = *self.indices.entry(host.name.to_lowercase()).or_insert(self.hosts.len());
        let Some(known) = self.hosts.get_mut(index) else {
            self.hosts.push(host);
            return Ok(());
        };
        let slots = known.slots.unwrap_or(1) + host.slots.unwrap_or(1);
        if slots > MAX_RANKS as usize {
            return Err(format!("{} has more than {MAX_RANKS} slots", known.name));
        }
        known.slots = Some(slots);
        Ok(())
    }
}

fn parse_host_with_options<'a>(
    first: &str,
    options: impl Iterator<Item = &'a str>,
) -> Result<ListedHost, String> {
    let ListedHost { mut name, mut slots } = parse_host(first)?;
    // This limits how far Open MPI may oversubscribe. Alone, it also gives the slots.
    let mut max_slots = None;
    for word in options {
        let (key, value) = match word.split_once('=') {
            Some((key, value)) => (key.to_lowercase(), value),
            None if word.parse::<usize>().is_ok() => ("slots".to_owned(), word),
            None => (String::new(), word),
        };
        match key.as_str() {
            "slots" | "cpu" | "count" => {
                let given = parse_slots(value)?;
                if let Some(earlier) = slots.filter(|&earlier| earlier != given) {
                    return Err(format!("{name:?} is given both {earlier} and {given} slots"));
                }
                slots = Some(given);
            }
            "max_slots" | "max-slots" => max_slots = Some(parse_slots(value)?),
            "user" => name = format!("{value}@{name}"),
            _ => {
                return Err(format!(
                    "cannot read {word:?} after {name:?}. Write a host as `node-a:4` or `node-a \
                     slots=4`, put a comma or a new line between hosts, and start a comment with #"
                ));
            }
        }
    }
    Ok(ListedHost { name, slots: slots.or(max_slots) })
}

fn check_name(name: &str) -> Result<(), String> {
    let is_allowed = |it: char| it.is_alphanumeric() || "-._@:%".contains(it);
    let is_number = name.chars().all(|it| it.is_ascii_digit() || it == '.');
    if name.contains('[') {
        Err(format!(
            "{name:?} is not a host's name. Expand Slurm's ranges with `scontrol show hostnames`"
        ))
    } else if name.is_empty() || name.starts_with('-') || !name.chars().all(is_allowed) {
        // ssh would take a name with a dash in front for an option.
        Err(format!("{name:?} is not a host's name"))
    } else if is_number && name.parse::<Ipv4Addr>().is_err() {
        Err(format!(
            "{name:?} is not a host's name. A comma or a semicolon starts the next host, so write a \
             host's slots as `node-a:4` or `node-a slots=4`"
        ))
    } else {
        Ok(())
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
