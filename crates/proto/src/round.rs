//! A round is one use of a name: the n-th requests of all ranks for one key.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use crate::{Bucket, Descriptor, Item, LaunchMode, Rank, RankArgs, RankSet, Request};

/// This many different descriptors are enough to explain a mismatch.
const MISMATCHES_KEPT: usize = 8;

pub(crate) struct Round {
    /// The ranks whose requests have come.
    pub arrived: RankSet,
    /// What the first rank sent.
    pub descriptor: Arc<Descriptor>,
    /// The first few descriptors that differ from it, each with the ranks that sent it.
    mismatches: Vec<(Arc<Descriptor>, RankSet)>,
    /// All ranks that sent another descriptor than the first.
    mismatched_ranks: RankSet,
    pub args: Vec<(Rank, RankArgs)>,
    /// When the first request came.
    pub since: Duration,
}

impl Round {
    pub fn new(request: Request, now: Duration) -> Self {
        Self {
            arrived: request.ranks(),
            descriptor: request.descriptor,
            mismatches: Vec::new(),
            mismatched_ranks: RankSet::default(),
            args: request.args,
            since: now,
        }
    }

    pub fn add(&mut self, request: Request) {
        self.arrived.add(&request.earlier);
        self.arrived.insert(request.rank);
        if request.descriptor != self.descriptor {
            let ranks = request.ranks();
            let descriptor = request.descriptor;
            self.mismatched_ranks.add(&ranks);
            if let Some(same) = self.mismatches.iter_mut().find(|(known, _)| *known == descriptor) {
                same.1.add(&ranks);
            } else if self.mismatches.len() < MISMATCHES_KEPT {
                self.mismatches.push((descriptor, ranks));
            }
        }
        self.args.extend(request.args);
    }

    /// The rounds of a bucket's calls. The ranks in the round of a bucket have all sent the same one.
    pub fn split(&self) -> impl Iterator<Item = Self> {
        self.descriptor.bucket().into_iter().flat_map(Bucket::items).map(|item| Self {
            arrived: self.arrived.clone(),
            descriptor: item.descriptor.clone(),
            mismatches: Vec::new(),
            mismatched_ranks: RankSet::default(),
            args: self.args.clone(),
            since: self.since,
        })
    }

    pub fn is_unanimous(&self) -> bool {
        self.mismatched_ranks.is_empty()
    }

    /// Each descriptor with the ranks that sent it. They are sorted by their lowest rank, so that an
    /// error message does not depend on which rank came first.
    pub fn variants(&self) -> SmallVec<[(&Descriptor, RankSet); 2]> {
        let mut variants: SmallVec<[_; 2]> = self
            .mismatches
            .iter()
            .map(|(descriptor, ranks)| (&**descriptor, ranks.clone()))
            .collect();
        variants.push((&self.descriptor, self.arrived.difference(&self.mismatched_ranks)));
        variants.sort_by_key(|(_, ranks)| ranks.nth(0));
        variants
    }

    /// Each rank's GPU, in rank order, or `None` for host memory. Call `make_item` first, which sorts.
    pub fn devices(&self) -> Option<Vec<u16>> {
        self.args.first()?.1.device?;
        self.args.iter().map(|(_, args)| args.device).collect()
    }

    /// The ranks that have asked for this mode of launch.
    pub fn ranks_in(&self, mode: LaunchMode) -> RankSet {
        self.args.iter().filter(|(_, args)| args.launch == mode).map(|(rank, _)| *rank).collect()
    }

    /// The round as an operation of a batch. This sorts the ranks' arguments by rank.
    pub fn make_item(&mut self, last: Rank) -> Item {
        let item = Item::new(self.descriptor.clone(), last);
        if self.args.is_empty() {
            return item;
        }
        self.args.sort_unstable_by_key(|(rank, _)| *rank);
        Item {
            rows: self.args.iter().flat_map(|(_, args)| &args.rows).copied().collect(),
            shared_offsets: self.concatenated(|args| &args.shared_offsets),
            values: self.concatenated(|args| &args.values),
            ..item
        }
    }

    /// One argument of all ranks, or nothing if some rank has not given that argument.
    fn concatenated<T: Copy>(&self, argument: impl Fn(&RankArgs) -> &[T]) -> Box<[T]> {
        let given = self.args.iter().map(|(_, args)| argument(args)).filter(|it| !it.is_empty());
        let given: SmallVec<[_; 8]> = given.collect();
        if given.len() == self.arrived.len() { given.concat().into() } else { Box::default() }
    }
}
