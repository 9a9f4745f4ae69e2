//! The lines that `--summary` prints when the job has ended.

use std::collections::BTreeMap;

use proto::{Rank, Usage, paragraph};

use crate::cli::straggler::{self, share, show_time};

/// The ranks' reports, by the id of their job. Each generation of an elastic job has an id of its own, and
/// so has each of several jobs that the ranks start.
#[derive(Default)]
pub struct Summary(BTreeMap<String, BTreeMap<Rank, (String, Usage)>>);

impl Summary {
    pub fn add(&mut self, job: String, host: &str, usages: Vec<(Rank, Usage)>) {
        let entries = usages.into_iter().map(|(rank, usage)| (rank, (host.to_owned(), usage)));
        self.0.entry(job).or_default().extend(entries);
    }

    pub fn describe(&self) -> String {
        let length =
            |ranks: &BTreeMap<Rank, (String, Usage)>| ranks.values().map(|(_, it)| it.period).max();
        let Some(ranks) = self.0.values().max_by_key(|ranks| length(ranks)) else {
            return "there is no summary, because no rank has closed a communicator or seen the job fail".to_owned();
        };
        let usages: Vec<_> = ranks.iter().map(|(&rank, (_, usage))| (rank, usage)).collect();
        let percent = |time: fn(&Usage) -> _| {
            100.0 * usages.iter().map(|(_, it)| share(time(it), it)).sum::<f64>()
                / usages.len() as f64
        };
        let waiting = percent(|it| it.waiting);
        let transferring = percent(|it| it.transferring);
        let computing = (100.0 - waiting - transferring).max(0.0);
        let times = format!(
            "in {}, the ranks spent {computing:.0}% of their time computing, {waiting:.0}% waiting and \
             {transferring:.0}% transferring",
            show_time(length(ranks).unwrap_or_default())
        );
        let name = |rank| match ranks.get(&rank) {
            Some((host, _)) => format!("rank {rank} ({host})"),
            None => format!("rank {rank}"),
        };
        let mut sentences = vec![times, straggler::find(&usages).describe(name, None)];
        if self.0.len() > 1 {
            sentences.push(format!(
                "these figures are for the longest of {} jobs or generations",
                self.0.len()
            ));
        }
        paragraph(&sentences)
    }
}
