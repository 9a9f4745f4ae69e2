//! Finds out which parameter of this rank is which parameter of the other ranks.
//!
//! Parameters match by name. Several may have one name, such as the `weight` of two models, and those
//! match by their *place*: the order in which they were given to optimizers. A rank may also have made
//! an optimizer that the others have not, and a process that enters an elastic job lacks those of earlier
//! attempts. If the ranks have counted a name differently, the parameters that are in use match.
//!
//! Nothing here depends on when a program frees an optimizer, which may differ between ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::statement::Said;
use super::tensors::GradientId;
use crate::Result;
use crate::error::error;

/// The parameters of all optimizers on one process set.
#[derive(Default)]
pub(super) struct Matching {
    /// The name and the place of each gradient, matched or not.
    keys: HashMap<GradientId, Key>,
    counts: HashMap<String, Counts>,
    /// The matched gradients with unique names. A gradient's index is its *number*. Both the numbers and
    /// the names are the same on all ranks.
    matched: Vec<(GradientId, Arc<str>)>,
    numbers: HashMap<GradientId, usize>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    name: String,
    place: usize,
}

/// How far a rank has counted the parameters of one name.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Counts {
    total: usize,
    /// The place after that of the newest parameter that has been matched.
    matched_until: usize,
}

/// What a rank says in a round of matching.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    /// The numbers of the matched gradients whose parameters the rank has dropped.
    gone: Vec<usize>,
    unmatched: BTreeMap<String, Candidates>,
}

/// A rank's unmatched parameters of one name, by their places in rising order.
#[derive(Default, Serialize, Deserialize)]
struct Candidates {
    counts: Counts,
    /// Those that the rank's present backward pass or step uses.
    used: Vec<usize>,
    idle: Vec<usize>,
}

/// This rank's offer, with the gradients that it stands for.
pub(super) struct OwnOffer {
    pub offer: Offer,
    gradients: BTreeMap<Key, GradientId>,
}

/// How each rank picks its parameters of one name, so that they match in order.
enum Choice {
    /// The ranks have counted alike since this start, and pick the places at these distances from it.
    ByPlace(Start, BTreeSet<usize>),
    /// Each rank picks so many: those that it uses, and then its newest idle ones. That is a guess. If it
    /// is wrong, the ranks notice before they step, because they then step different parameters.
    Newest(usize),
}

#[derive(Clone, Copy)]
enum Start {
    FirstParameter,
    LastMatch,
}

impl Matching {
    /// Makes the gradient a candidate under this name.
    pub fn add(&mut self, gradient: GradientId, name: &str) {
        if self.keys.get(&gradient).is_none_or(|key| key.name != name) {
            let counts = self.counts.entry(name.to_owned()).or_default();
            self.keys.insert(gradient, Key { name: name.to_owned(), place: counts.total });
            counts.total += 1;
        }
    }

    /// Gives the gradient the next number. All ranks must do so with the same names in the same order.
    pub fn push_matched(&mut self, gradient: GradientId, name: Arc<str>) {
        self.numbers.insert(gradient, self.matched.len());
        self.matched.push((gradient, name));
    }

    pub fn number(&self, gradient: GradientId) -> Option<usize> {
        self.numbers.get(&gradient).copied()
    }

    pub fn gradient(&self, number: usize) -> Option<GradientId> {
        self.matched.get(number).map(|&(gradient, _)| gradient)
    }

    /// The unique name of a matched gradient.
    pub fn name(&self, gradient: GradientId) -> Arc<str> {
        self.matched[self.numbers[&gradient]].1.clone()
    }

    pub fn mentions(&self, gradient: GradientId) -> bool {
        self.keys.contains_key(&gradient) || self.numbers.contains_key(&gradient)
    }

    /// Undoes all matches, and returns the gradients that had one.
    pub fn reset(&mut self) -> Vec<GradientId> {
        self.numbers.clear();
        self.matched.drain(..).map(|(gradient, _)| gradient).collect()
    }

    pub fn offer(
        &mut self,
        in_use: &[GradientId],
        is_gone: impl Fn(GradientId) -> bool,
    ) -> OwnOffer {
        self.keys.retain(|&gradient, _| !is_gone(gradient));
        let gradients: BTreeMap<Key, GradientId> = (self.keys.iter())
            .filter(|(gradient, _)| !self.numbers.contains_key(gradient))
            .map(|(&gradient, key)| (key.clone(), gradient))
            .collect();
        let in_use: HashSet<_> = in_use.iter().collect();
        let mut unmatched = BTreeMap::<_, Candidates>::new();
        for (key, gradient) in &gradients {
            let candidates = unmatched.entry(key.name.clone()).or_default();
            candidates.counts = self.counts[&key.name];
            if in_use.contains(gradient) {
                candidates.used.push(key.place);
            } else {
                candidates.idle.push(key.place);
            }
        }
        let gone = (0..self.matched.len()).filter(|&it| is_gone(self.matched[it].0)).collect();
        OwnOffer { offer: Offer { gone, unmatched }, gradients }
    }

    /// Matches the gradients that any rank is using, and undoes the matches of those that any has dropped.
    pub fn extend(&mut self, own: &OwnOffer, offers: &Said<Offer>) -> Result<()> {
        let all = offers.values().flat_map(|offer| &offer.unmatched);
        let wanted: BTreeSet<_> =
            all.filter(|(_, it)| !it.used.is_empty()).map(|(name, _)| name).collect();
        // Nothing changes until every choice is known to be possible.
        let mut chosen = Vec::new();
        for name in wanted {
            let choice = Choice::make(name, offers)?;
            let places = choice.places(own.offer.candidates(name));
            chosen.extend(places.into_iter().map(|place| Key { name: name.clone(), place }));
        }

        let gone: HashSet<_> = offers.values().flat_map(|offer| &offer.gone).collect();
        let mut taken = HashSet::default();
        self.numbers.clear();
        for (number, (gradient, name)) in std::mem::take(&mut self.matched).into_iter().enumerate()
        {
            if !gone.contains(&number) {
                taken.insert(name.clone());
                self.push_matched(gradient, name);
            }
        }
        for key in chosen {
            let unique = unique_name(&key.name, &taken);
            taken.insert(unique.clone());
            self.push_matched(own.gradients[&key], unique);
            let counts = self.counts.get_mut(&key.name).expect("a key has been counted");
            counts.matched_until = counts.matched_until.max(key.place + 1);
        }
        Ok(())
    }
}

impl Offer {
    fn candidates(&self, name: &str) -> &Candidates {
        static NONE: Candidates = Candidates {
            counts: Counts { total: 0, matched_until: 0 },
            used: Vec::new(),
            idle: Vec::new(),
        };
        self.unmatched.get(name).unwrap_or(&NONE)
    }
}

impl Candidates {
    fn place_of(&self, start: Start) -> usize {
        match start {
            Start::FirstParameter => 0,
            Start::LastMatch => self.counts.matched_until,
        }
    }

    fn has(&self, place: usize) -> bool {
        self.used.binary_search(&place).is_ok() || self.idle.binary_search(&place).is_ok()
    }
}

impl Choice {
    fn make(name: &str, offers: &Said<Offer>) -> Result<Self> {
        let all: Vec<_> = offers.values().map(|offer| offer.candidates(name)).collect();
        let starts = [Start::FirstParameter, Start::LastMatch];
        if let Some(choice) = starts.into_iter().find_map(|start| Self::by_place(start, &all)) {
            return Ok(choice);
        }
        let count = all.iter().map(|it| it.used.len()).max().unwrap_or(0);
        for (rank, offer) in offers.by_rank() {
            let Candidates { used, idle, .. } = offer.candidates(name);
            if used.len() + idle.len() < count {
                return Err(error!(
                    Mismatch,
                    "another rank has a gradient for {name:?}, but rank {rank} has not given such a \
                     parameter to a DistributedOptimizer"
                ));
            }
        }
        Ok(Self::Newest(count))
    }

    /// `None` unless all ranks have counted equally many parameters since `start`, and still have those
    /// that any rank uses.
    fn by_place(start: Start, all: &[&Candidates]) -> Option<Self> {
        let mut distances = BTreeSet::new();
        for candidates in all {
            for place in &candidates.used {
                distances.insert(place.checked_sub(candidates.place_of(start))?);
            }
        }
        let counted = |it: &Candidates| it.counts.total - it.place_of(start);
        let has_all = |it: &Candidates| distances.iter().all(|at| it.has(it.place_of(start) + at));
        let fits = all.iter().all(|it| counted(it) == counted(all[0]) && has_all(it));
        fits.then_some(Self::ByPlace(start, distances))
    }

    fn places(&self, own: &Candidates) -> BTreeSet<usize> {
        match self {
            Self::ByPlace(start, distances) => {
                distances.iter().map(|distance| own.place_of(*start) + distance).collect()
            }
            Self::Newest(count) => {
                own.used.iter().chain(own.idle.iter().rev()).take(*count).copied().collect()
            }
        }
    }
}

/// `weight`, or else `weight (2)`, and so on.
fn unique_name(name: &str, taken: &HashSet<Arc<str>>) -> Arc<str> {
    let mut unique = name.to_owned();
    let mut count = 1;
    while taken.contains(unique.as_str()) {
        count += 1;
        unique = format!("{name} ({count})");
    }
    unique.into()
}
