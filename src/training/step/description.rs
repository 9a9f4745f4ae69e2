//! Verifies that the ranks' replicas of a model are equal, and says how they differ if they are not.

use std::collections::{BTreeMap, BTreeSet};

use proto::{Rank, RankSet};
use serde::{Deserialize, Serialize};

use super::statement::{Heard, Said, Statement, Topic, differing};
use crate::Result;
use crate::error::error;

/// An error lists at most this many different values.
const SHOWN_VALUES: usize = 4;

/// All that must be equal on the ranks that step one model. A name that a rank leaves out is compared
/// among the other ranks.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Description {
    /// The value of each setting, by a name with which an error can begin.
    pub settings: BTreeMap<String, String>,
    /// The samplers that this rank has used since the last step. A rank may have used more than another,
    /// to evaluate for example.
    pub samplers: BTreeSet<String>,
    /// Those, and earlier ones. Ranks may start a data set anew at different steps.
    pub recent_samplers: BTreeSet<String>,
    /// A digest of each parameter's weights, by the parameter's name.
    pub weights: BTreeMap<String, u64>,
}

/// What a front's user can do about a difference. Each text ends an error.
#[derive(Clone, Copy, Debug)]
pub struct Remedies {
    /// For a setting that differs.
    pub settings: &'static str,
    /// For weights that differ.
    pub weights: &'static str,
}

impl Description {
    /// What this rank says.
    pub fn statement(&self) -> Statement {
        Statement::new(Topic::Description, self)
    }

    /// Fails on all ranks if their descriptions differ.
    pub fn check(heard: &Heard, remedies: Remedies) -> Result<()> {
        let said = heard.decode::<Self>(Topic::Description)?;
        said.check_settings(remedies.settings)?;
        said.check_samplers()?;
        said.check_weights(remedies.weights)
    }
}

/// The one round in which ranks compare fingerprints, for a step that has no status round.
pub struct Fingerprint(pub u64);

impl Fingerprint {
    /// What this rank says.
    pub fn statement(&self) -> Statement {
        Statement::new(Topic::Fingerprint, &self.0)
    }

    /// Whether the ranks must go on to compare their descriptions.
    pub fn differs(heard: &Heard) -> Result<bool> {
        Ok(differing(heard.decode::<u64>(Topic::Fingerprint)?.by_rank()).is_some())
    }
}

impl Said<Description> {
    fn check_settings(&self, remedy: &str) -> Result<()> {
        match self.differences(|it| &it.settings).next() {
            None => Ok(()),
            Some((name, values)) => {
                let values = list(&values, |_, value| (*value).clone());
                Err(error!(Mismatch, "{name} is {values}. {remedy}"))
            }
        }
    }

    fn check_samplers(&self) -> Result<()> {
        let mut users = self.by_rank().filter(|(_, it)| !it.samplers.is_empty());
        let Some((first, ours)) = users.next() else { return Ok(()) };
        for (other, theirs) in users {
            let only_ours = ours.samplers.difference(&theirs.recent_samplers).next();
            let only_theirs = theirs.samplers.difference(&ours.recent_samplers).next();
            if let (Some(ours), Some(theirs)) = (only_ours, only_theirs) {
                return Err(error!(
                    Mismatch,
                    "rank {first} takes its samples from {ours}, but rank {other} from {theirs}. Some \
                     samples would be used twice and others never. Give all ranks the same Sampler"
                ));
            }
        }
        Ok(())
    }

    fn check_weights(&self, remedy: &str) -> Result<()> {
        let mut differences = self.differences(|it| &it.weights);
        let Some((name, values)) = differences.next() else { return Ok(()) };
        let values = list(&values, |at, _| if at == 0 { "one value" } else { "another" }.into());
        let more = match differences.count() {
            0 => "No other parameter differs".into(),
            1 => "1 more parameter differs".into(),
            count => format!("{count} more parameters differ"),
        };
        Err(error!(Mismatch, "the ranks' weights differ: {name:?} has {values}. {more}. {remedy}"))
    }

    /// Each name that has several values, with the ranks that have each value. Rank order decides the
    /// order of the values.
    fn differences<'a, V: Ord + 'a>(
        &'a self,
        part: impl Fn(&Description) -> &BTreeMap<String, V>,
    ) -> impl Iterator<Item = (&'a str, Vec<(&'a V, Vec<Rank>)>)> {
        let mut holders = BTreeMap::<&str, BTreeMap<&V, Vec<Rank>>>::new();
        for (rank, description) in self.by_rank() {
            for (name, value) in part(description) {
                holders.entry(name).or_default().entry(value).or_default().push(rank as Rank);
            }
        }
        holders.into_iter().filter(|(_, values)| values.len() > 1).map(|(name, values)| {
            let mut values = Vec::from_iter(values);
            values.sort_by_key(|(_, ranks)| ranks[0]);
            (name, values)
        })
    }
}

/// `0.1 on rank 0, and 0.2 on ranks 1-3`. `show` gets the place of a value in the list.
fn list<V>(values: &[(V, Vec<Rank>)], show: impl Fn(usize, &V) -> String) -> String {
    let on_ranks = |(at, (value, ranks)): (usize, &(V, Vec<Rank>))| {
        format!("{} on {}", show(at, value), RankSet::from_iter(ranks.iter().copied()))
    };
    let mut parts = Vec::from_iter(values.iter().take(SHOWN_VALUES).enumerate().map(on_ranks));
    if values.len() > SHOWN_VALUES {
        parts.push("yet others on the other ranks".into());
    }
    let last = parts.pop().expect("there are several values");
    format!("{}, and {last}", parts.join(", "))
}
