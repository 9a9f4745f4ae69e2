//! What a rank says in a status round, and what follows from the statuses of all ranks.
//!
//! Every rank draws these conclusions from the same statuses, so all ranks go on or fail together.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::statement::{Said, Statement, Topic, differing, digest_of};
use super::tensors::Layout;
use crate::Result;
use crate::error::error;

/// What the ranks do together with a model or a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StepKind {
    /// An update of the weights.
    Update,
    /// A lookup in a table.
    Lookup,
}

/// Identifies a step of a model or a table that has a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepName {
    /// What the step does.
    pub kind: StepKind,
    digest: u64,
}

impl StepName {
    /// `name` is that of the model or the table.
    pub fn new(name: &str, kind: StepKind) -> Self {
        Self { kind, digest: digest_of(&name) }
    }
}

/// Gradients appear under the numbers that the matching has given them.
#[derive(Serialize, Deserialize)]
pub(super) struct Status {
    pub activity: Activity,
    /// A digest of the gradients that the rank is in the round for.
    pub parameters: u64,
    /// Whether the rank uses a gradient that has no number yet.
    pub has_unmatched: bool,
    /// The gradients that the rank has to send or has in flight, in rising order.
    pub layouts: Vec<(usize, Layout)>,
    /// Whether one of the `parameters` has a dense gradient that is not among the `layouts`.
    pub has_unlisted_dense: bool,
    /// The gradients in flight that the program has cleared, in rising order.
    pub discarded: Vec<usize>,
    /// Whether autograd has added to a gradient that was already in flight.
    pub has_more: bool,
    /// Whether the program has changed one of the `layouts` before its reduction.
    pub has_changed_local: bool,
}

/// Why a rank is in a status round.
#[derive(Serialize, Deserialize)]
pub(super) enum Activity {
    /// A backward pass has ended.
    Backward {
        /// The backward passes since the ranks last stepped together. `None` on a rank that is here only
        /// because another has announced this process set, and so is in the same pass as that rank.
        passes: Option<u64>,
        /// One bit for the number of each process set on which the rank will have a status round next.
        later_sets: u64,
    },
    Step(StepStatus),
    /// The rank has run out of batches, and asks which step the others make next.
    Waiting {
        /// A step that the rank needs for work that the others have not seen.
        unsent: Option<StepName>,
    },
}

/// What a rank says before a step. Lists travel as digests.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct StepStatus {
    pub name: Option<StepName>,
    /// Whether the rank has run out of batches, and only takes part in the step of the others.
    pub has_run_out: bool,
    /// How many terms the rank adds to the step's mean.
    pub terms: u64,
    pub rates: Vec<f64>,
    pub fingerprint: u64,
    /// Those of the optimizer's parameters that have a gradient. `None` if none has.
    pub present: Option<u64>,
    /// How many reductions have gone into each of those. `None` if there has been none at all.
    pub reductions: Option<u64>,
    /// Whether the program has changed a gradient since this step's last reduction.
    pub is_changed: bool,
    /// Whether the program may have changed a gradient in a way that leaves no trace in its version.
    pub may_hide_changes: bool,
    /// Whether the rank would rather compare changed gradients at the next step.
    pub checks_later: bool,
    /// Whether nothing has been sent for this step, and every gradient that exists is to be sent now.
    pub is_all_local: bool,
}

/// What the ranks bring to a step together.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Totals {
    /// How many ranks have not joined.
    pub ranks: usize,
    /// The sum of the ranks' [terms](super::Step::terms), by which the step divides.
    pub terms: u64,
    /// The learning rates for all ranks to use. `None` if each keeps its own.
    pub rates: Option<Vec<f64>>,
    /// Whether the ranks must compare their [`Description`](super::Description)s before they step.
    pub do_fingerprints_differ: bool,
    /// Whether the next fingerprint must cover the gradients of this step. It is known once the step is `Done`.
    pub is_unchecked: bool,
}

/// Whether ranks that have nothing left to send have the same gradients.
#[derive(Debug, PartialEq)]
pub(super) enum Equality {
    Equal,
    /// They have been changed after their reduction, as in earlier steps whose checksums were equal.
    Likely,
    /// Only a checksum can tell.
    Unknown,
    Different,
}

impl Status {
    /// The status of a rank that has no gradients.
    pub fn of(activity: Activity) -> Self {
        Self {
            activity,
            parameters: 0,
            has_unmatched: false,
            layouts: Vec::new(),
            has_unlisted_dense: false,
            discarded: Vec::new(),
            has_more: false,
            has_changed_local: false,
        }
    }

    pub fn statement(&self) -> Statement {
        Statement::new(Topic::Status, self)
    }

    fn step(&self) -> Option<&StepStatus> {
        match &self.activity {
            Activity::Step(step) => Some(step),
            _ => None,
        }
    }
}

impl Said<Status> {
    pub fn steps(&self) -> impl Iterator<Item = (usize, &StepStatus)> + Clone {
        self.by_rank().filter_map(|(rank, status)| Some((rank, status.step()?)))
    }

    pub fn are_all_stepping(&self) -> bool {
        self.values().all(|status| status.step().is_some())
    }

    pub fn is_any_waiting(&self) -> bool {
        self.values().any(|status| matches!(status.activity, Activity::Waiting { .. }))
    }

    /// Fails if the ranks that are about to step are at different steps.
    pub fn check_same_step(&self) -> Result<()> {
        if let Some((first, other)) = differing(self.steps().map(|(rank, it)| (rank, it.name))) {
            return Err(error!(
                Mismatch,
                "ranks {first} and {other} are at steps or lookups of different models or tables. All \
                 ranks that have batches must make those calls in the same order"
            ));
        }
        let stepping = self.by_rank().filter(|(_, status)| status.step().is_some());
        match differing(stepping.map(|(rank, status)| (rank, status.parameters))) {
            None => Ok(()),
            Some((first, other)) => Err(error!(
                Mismatch,
                "ranks {first} and {other} are stepping different optimizers, or optimizers with \
                 different parameters. All ranks must make their steps in the same order"
            )),
        }
    }

    /// The gradients that any rank has to send, each with the layout in which all ranks send it.
    pub fn layouts(&self) -> BTreeMap<usize, Layout> {
        let mut agreed = BTreeMap::new();
        for &(number, layout) in self.values().flat_map(|status| &status.layouts) {
            let greatest = agreed.entry(number).or_insert(layout);
            *greatest = layout.max(*greatest);
        }
        agreed
    }

    /// The gradients that seem sparse, although a rank that has not listed them may hold a dense one.
    pub fn unsure_layouts(&self) -> Vec<usize> {
        let parameters = self.by_rank().map(|(rank, status)| (rank, status.parameters));
        if differing(parameters).is_none() && !self.values().any(|it| it.has_unlisted_dense) {
            return Vec::new();
        }
        let sparse = self.layouts().into_iter().filter(|&(_, layout)| layout != Layout::Dense);
        sparse.map(|(number, _)| number).collect()
    }

    /// Fails if the ranks that have batches differ in a learning rate.
    pub fn totals(&self) -> Result<Totals> {
        let fingerprints = self.steps().map(|(rank, step)| (rank, step.fingerprint));
        Ok(Totals {
            ranks: self.active,
            terms: self.sum(|status| status.step().map_or(0, |step| step.terms)),
            rates: self.rates()?.map(<[f64]>::to_vec),
            do_fingerprints_differ: differing(fingerprints).is_some(),
            is_unchecked: false,
        })
    }

    /// A rank that has run out of batches misses the changes that the loop makes to the learning rates.
    /// So it takes the rates of the ranks that have batches. If none has, all take those of the rank that
    /// has come furthest in its loop.
    fn rates(&self) -> Result<Option<&[f64]>> {
        let mut with_batches = self.steps().filter(|(_, step)| !step.has_run_out);
        let Some((first, ours)) = with_batches.next() else {
            let contributing = self.steps().map(|(_, step)| step).filter(|step| step.terms > 0);
            return Ok(contributing.max_by_key(|step| step.terms).map(|step| &step.rates[..]));
        };
        for (other, theirs) in with_batches {
            let mut pairs = ours.rates.iter().zip(&theirs.rates);
            if let Some((ours, theirs)) = pairs.find(|(a, b)| a.to_bits() != b.to_bits()) {
                return Err(error!(
                    Mismatch,
                    "the learning rate is {ours} on rank {first}, and {theirs} on rank {other}. Compute \
                     it from the model's `steps()`, which all ranks count alike"
                ));
            }
        }
        Ok(Some(&ours.rates))
    }

    /// Fails if the reductions that have followed this round have mixed what does not belong together.
    pub fn check_reductions(&self) -> Result<()> {
        if differing(self.by_rank().map(|(rank, status)| (rank, &status.discarded))).is_some() {
            return Err(error!(
                Mismatch,
                "a backward pass has failed on only some ranks, or at different points, and its \
                 gradients have reached the other ranks. Call zero_grad() on all ranks"
            ));
        }
        if let Some((rank, _)) = self.by_rank().find(|(_, status)| status.has_changed_local) {
            return Err(error!(
                Mismatch,
                "rank {rank} has changed its gradients, by clipping for example, before they were \
                 reduced. They are local until backward_passes_per_step passes have been made. Make the \
                 change after the last of those, or call optimizer.synchronize() before it"
            ));
        }
        let is_late = self.has_gradients_to_send() && !self.are_all_stepping();
        match self.steps().find(|(_, step)| is_late && step.is_changed) {
            None => Ok(()),
            Some((rank, _)) => Err(error!(
                Mismatch,
                "rank {rank} has changed its gradients, by clipping for example, but another rank had \
                 more backward passes to make for this step. Call optimizer.synchronize() before the \
                 change"
            )),
        }
    }

    pub fn has_gradients_to_send(&self) -> bool {
        self.values().any(|status| !status.layouts.is_empty())
    }

    /// Whether a rank that has made so many backward passes must stay for another round.
    pub fn has_more_of_pass(&self, own_passes: Option<u64>) -> bool {
        self.values().any(|status| match status.activity {
            // A rank that is here for an earlier pass has more to come.
            Activity::Backward { passes: Some(passes), .. } if Some(passes) < own_passes => true,
            _ => status.has_more,
        })
    }

    /// The process sets that any rank has announced.
    pub fn later_sets(&self) -> u64 {
        self.values().fold(0, |all, status| match status.activity {
            Activity::Backward { later_sets, .. } => all | later_sets,
            _ => all,
        })
    }

    /// Compares the ranks' gradients after what the program has done to them.
    pub fn equality(&self) -> Result<Equality> {
        let (first, ours) = self.steps().next().expect("all ranks are stepping");
        for (rank, theirs) in self.steps() {
            if theirs.present == ours.present && theirs.reductions != ours.reductions {
                return Err(error!(
                    Mismatch,
                    "ranks {first} and {rank} disagree on which backward passes belong to this step: \
                     one has cleared or applied gradients that the other has kept. For a gradient that \
                     only one rank needs, use torch.autograd.grad"
                ));
            }
        }
        if self.steps().any(|(_, theirs)| theirs.present != ours.present) {
            return Ok(Equality::Different);
        }
        // Some writes leave no trace in a tensor's version. A step with no reduction may well have had one.
        let is_suspect = ours.reductions.is_none()
            || self.steps().any(|(_, it)| it.is_changed || it.may_hide_changes);
        let has_something_to_compare = self.active > 1 && ours.present.is_some();
        let is_like_before = ours.reductions.is_some()
            && self.steps().all(|(_, it)| it.checks_later && it.is_changed && !it.may_hide_changes);
        Ok(match is_suspect && has_something_to_compare {
            true if is_like_before => Equality::Likely,
            true => Equality::Unknown,
            false => Equality::Equal,
        })
    }

    /// Whether gradients that differ have been changed since their reduction, and no version shows it.
    pub fn are_changes_hidden(&self) -> bool {
        self.steps().all(|(_, step)| step.reductions.is_some() && !step.is_changed)
    }

    /// Whether gradients that differ are new ones, and not changes of gradients that this step has reduced.
    pub fn are_gradients_new(&self) -> bool {
        self.steps().all(|(_, step)| step.reductions.is_none() && !step.is_changed)
    }
}
