//! The coordinator's decisions on sends and receives.
//!
//! A send and its receive become a batch of their two ranks. That batch has a place in the global
//! order like any other, so transfers share the data links with the collectives and cannot deadlock
//! with them.

use std::time::Duration;

use super::Coordinator;
use crate::mailbox::Posted;
use crate::nccl_comm::Fit;
use crate::phrases::abridge;
use crate::{
    Batch, Decision, Failure, Item, Items, Name, NoRoom, Outcome, Rank, RankSet, Request, SetId,
    failure, validate,
};

impl Coordinator {
    pub(super) fn post(&mut self, request: Request, now: Duration) {
        let (rank, descriptor) = (request.rank, request.descriptor.clone());
        let (id, name) = (descriptor.key.set, &descriptor.key.name);
        let set = self.sets.get_mut(&id).expect("the set has admitted the request");
        if let Some([send, receive]) = set.mailbox.post(request, now) {
            self.decide_transfer(send, receive, now);
        } else if !self.fail_if_unmatchable(id, name) && matches!(name, Name::Send(_)) {
            self.end(RankSet::single(rank), descriptor, Outcome::SendQueued);
        }
    }

    fn decide_transfer(&mut self, send: Posted, receive: Posted, now: Duration) {
        self.note_progress(now);
        let bytes = match validate::transfer(&send, &receive) {
            Ok(bytes) => bytes,
            Err(error) => {
                self.end_transfer(send, Outcome::SendDropped);
                return self.end_transfer(receive, Outcome::Failed(error));
            }
        };
        let (id, ranks) = (send.descriptor.key.set, RankSet::from_iter([send.rank, receive.rank]));
        let device_of = |rank| if rank == send.rank { send.device } else { receive.device };
        let devices: Option<Vec<u16>> = ranks.iter().map(device_of).collect();
        let order = |comm, command| self.decisions.push(Decision::NcclComm(comm, command));
        let nccl_comm = devices.map(|it| self.nccl_comms.choose(id, &ranks, it, Fit::Exact, order));
        let mut batch = Batch {
            set: self.sets[&id].ranks.clone(),
            contributors: ranks,
            nccl_comm,
            launch: send.launch,
            items: Items([Item::new(receive.descriptor, self.last)].into()),
            bytes,
        };
        if send.rank == receive.rank {
            batch.items.0.insert(0, Item::new(send.descriptor, self.last));
            self.decisions.push(Decision::Run(batch));
        } else {
            self.decisions.fuse(batch);
        }
    }

    /// Fails the unmatched requests of this name if no rank is left to match them, and
    /// returns whether it has.
    ///
    /// A joined rank can send nothing before the receiver has joined too, so a receive does not wait for
    /// it. A send to a joined rank stays queued, unless it has [no room](Self::refuse_if_stuck).
    pub(super) fn fail_if_unmatchable(&mut self, id: SetId, name: &Name) -> bool {
        let set = self.sets.get_mut(&id).expect("a set outlives its requests");
        let (peers, is_send) = (set.peers(name), matches!(name, Name::Send(_)));
        let present = peers.difference(&set.left);
        if !present.is_empty() && (is_send || present.intersects(&set.not_joined())) {
            return false;
        }
        for posted in set.mailbox.take(name) {
            let error = match present.is_empty() {
                true => self.peer_has_left(&posted, &peers),
                false => failure!(
                    Joined,
                    "{}: {present} {} joined without sending it. Receive after the join",
                    posted.descriptor,
                    present.verb("has", "have")
                ),
            };
            self.end_transfer(posted, Outcome::Failed(error));
        }
        true
    }

    /// Fails a send to a joined rank if the join and the send wait for each other. That is so if all
    /// sends that fill the outbox are to joined ranks too, or to the waiting rank itself.
    ///
    /// If the two counts of the rank's sends agree, no decision that makes room is on its way. So the
    /// send is still uncopied when the refusal arrives.
    pub fn refuse_if_stuck(&mut self, no_room: NoRoom) {
        let NoRoom { rank, key, position, queued } = no_room;
        let (Some(set), Name::Send(envelope)) = (self.sets.get(&key.set), &key.name) else {
            return;
        };
        let mut stuck = 0;
        for set in self.sets.values() {
            let receivers = set.not_joined().difference(&RankSet::single(rank));
            for send in set.mailbox.sends_of(rank) {
                if set.peers(&send.descriptor.key.name).intersects(&receivers) {
                    return;
                }
                stuck += 1;
            }
        }
        let active = set.not_joined();
        if stuck == queued
            && envelope.from == Some(rank)
            && active.contains(rank)
            && !active.contains(envelope.to)
            && let Some(send) = self.set(key.set).mailbox.take_send(envelope, position)
        {
            let cause = failure!(
                Joined,
                "{}: rank {} has joined, and the send buffer has no room for the tensor. Send after \
                 the join, or raise RINGFUSE_SEND_BUFFER",
                send.descriptor,
                envelope.to
            );
            self.end_transfer(send, Outcome::SendRefused { position, cause });
        }
    }

    /// Fails the sends to a rank that has left the set `id`, and with it all of `sets`. Their callers
    /// may have been told long ago that they succeeded, so this returns a warning.
    pub(super) fn fail_sends_to(
        &mut self,
        rank: Rank,
        id: SetId,
        sets: &[SetId],
    ) -> Option<String> {
        let lost: Vec<_> =
            sets.iter().flat_map(|&set| self.set(set).mailbox.take_sends_to(rank)).collect();
        let gone = RankSet::single(rank);
        let warning = (!lost.is_empty()).then(|| {
            let sends = abridge(lost.iter().map(|send| send.descriptor.to_string()), 5, ", ");
            format!("{} with no receive for: {sends}", self.describe_departure(id, &gone))
        });
        for send in lost {
            let error = self.peer_has_left(&send, &gone);
            self.end_transfer(send, Outcome::Failed(error));
        }
        warning
    }

    fn peer_has_left(&self, posted: &Posted, gone: &RankSet) -> Failure {
        failure!(
            PeerExited,
            "{} cannot finish: {}",
            posted.descriptor,
            self.describe_departure(posted.descriptor.key.set, gone)
        )
    }

    pub(super) fn end_transfer(&mut self, posted: Posted, outcome: Outcome) {
        self.end(RankSet::single(posted.rank), posted.descriptor, outcome);
    }
}
