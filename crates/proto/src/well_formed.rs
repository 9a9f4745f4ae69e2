//! What any message from a correct member satisfies, whatever has been said before it.
//!
//! A node checks each message once, as it arrives, and the decoder checks each descriptor as it enters
//! the dictionary. All later code may therefore use a message's ranks and counts as indices. Only the
//! coordinator knows whether a request fits its process set, and only an executor knows whether a
//! decision fits the call that it answers.

use crate::fusion::can_share;
use crate::{
    Batch, CommCommand, Decision, Descriptor, Item, Kind, LaunchMode, Layout, Message, Name,
    NcclComm, Outcome, RankArgs, RankSet, Request, SetId, Signature, TensorMeta, limits, validate,
};

/// The error continues the sentence "rank 3 sent a bad message:".
pub type Checked<T = ()> = Result<T, &'static str>;

fn require(condition: bool, otherwise: &'static str) -> Checked {
    if condition { Ok(()) } else { Err(otherwise) }
}

impl Descriptor {
    /// Whether the name and the signature belong together, and the tensors are within the limits.
    pub(crate) fn is_well_formed(&self) -> bool {
        use Name::*;
        match (&self.key.name, &self.signature) {
            (Bucket, Signature::Bucket(bucket)) => {
                bucket.set() == self.key.set
                    && bucket.items().iter().all(|item| item.descriptor.is_well_formed())
            }
            (name, Signature::Tensors { kind, tensors, .. }) => {
                let fits_name = match kind {
                    Kind::Send { .. } => matches!(name, Send(_)),
                    Kind::Receive { .. } => matches!(name, Receive(_)),
                    _ => matches!(name, Tensor(_) | Unnamed),
                };
                let takes_one = *kind == Kind::Alltoall || kind.is_transfer();
                fits_name
                    && (tensors.len() == 1 || !takes_one && tensors.len() <= limits::GROUP_TENSORS)
                    && kind
                        .options()
                        .is_none_or(|it| it.prescale.is_finite() && it.postscale.is_finite())
                    && tensors.iter().all(|tensor| is_within_limits(kind, tensor))
            }
            (Tensor(_) | Unnamed | Barrier | Send(_) | Receive(_), Signature::Refused(_))
            | (Unnamed | Barrier | Join | Recall | Set(_), Signature::Control) => true,
            _ => false,
        }
    }
}

fn is_within_limits(kind: &Kind, TensorMeta { dtype, shape, .. }: &TensorMeta) -> bool {
    let bound = shape.iter().map(|&length| length.max(1)).fold(dtype.size(), usize::saturating_mul);
    let least_dimensions = usize::from(matches!(kind, Kind::Reducescatter(_)));
    (least_dimensions..=limits::DIMENSIONS).contains(&shape.len()) && bound <= limits::TENSOR_BYTES
}

impl Message {
    /// Checks the message against the job's layout. Its descriptors must have come through a decoder.
    pub fn check(&self, layout: &Layout) -> Checked {
        match self {
            Self::Request(request) => check_request(request),
            Self::Decision(Decision::Run(batch)) => check_batch(batch, layout),
            Self::Decision(Decision::Control { ranks, descriptor, outcome, last }) => {
                require(is_in_job(ranks, layout) && *last < layout.size(), NO_SUCH_RANK)?;
                require(can_end_in(descriptor, outcome), "the operation cannot have that outcome")
            }
            Self::Decision(Decision::NcclComm(NcclComm { ranks, .. }, command)) => {
                require(is_in_job(ranks, layout), NO_SUCH_RANK)?;
                let lacks_gpus =
                    matches!(command, CommCommand::Create(gpus) if gpus.len() != ranks.len());
                require(!lacks_gpus, "an NCCL communicator needs one GPU for each rank")
            }
            Self::CommEvent(comm, _) => require(is_in_job(&comm.ranks, layout), NO_SUCH_RANK),
            Self::Answer(_, report) => require(
                report.is_plausible(layout.size()),
                "its report has a rank, time or count out of range",
            ),
            _ => Ok(()),
        }
    }
}

const NO_SUCH_RANK: &str = "it names a rank that the job does not have";

fn is_in_job(ranks: &RankSet, layout: &Layout) -> bool {
    !ranks.is_empty() && RankSet::range(0..layout.size()).includes(ranks)
}

fn check_request(request: &Request) -> Checked {
    let Request { rank, earlier, descriptor, args } = request;
    let name = &descriptor.key.name;
    let can_merge = !(name.is_transfer() || matches!(name, Name::Join | Name::Set(_)));
    require(
        earlier.is_empty() || can_merge && !earlier.contains(*rank),
        "its ranks are wrongly merged",
    )?;

    let mut given = RankSet::default();
    for (owner, own) in args {
        let is_requesting = owner == rank || earlier.contains(*owner);
        require(is_requesting && !given.contains(*owner), "its arguments are not its ranks'")?;
        require(are_arguments_of(descriptor, own), "its arguments do not fit its call")?;
        given.insert(*owner);
    }
    // A rank without an entry has the default arguments.
    let is_complete =
        args.len() == request.count() || are_arguments_of(descriptor, &RankArgs::default());
    require(is_complete, "it lacks arguments")
}

fn are_arguments_of(descriptor: &Descriptor, args: &RankArgs) -> bool {
    let Signature::Tensors { kind, tensors, on_device } = &descriptor.first_call().signature else {
        return *args == RankArgs::default();
    };
    let has_rows = match kind {
        // The coordinator checks that there is a count for each rank of the set.
        Kind::Alltoall => !args.rows.is_empty(),
        _ => args.rows.len() == if kind.is_ragged() { tensors.len() } else { 0 },
    };
    has_rows
        && (kind.is_ragged() || args.capacities.is_empty())
        && args.device.is_some() == *on_device
        && (*on_device || args.launch == LaunchMode::Negotiated)
        && (descriptor.bucket().is_none() || args.is_only_device())
        && are_offsets_of(kind, tensors, &args.shared_offsets, 1)
}

/// Whether there are no offsets, or an aligned one for each of the tensors of so many `ranks`.
fn are_offsets_of(kind: &Kind, tensors: &[TensorMeta], offsets: &[usize], ranks: usize) -> bool {
    use Kind::*;
    let is_aligned =
        |(offset, tensor): (&usize, &TensorMeta)| offset.is_multiple_of(tensor.dtype.size());
    offsets.is_empty()
        || matches!(kind, Allreduce(_) | Reducescatter(_) | Allgather | Broadcast { .. })
            && offsets.len() == ranks * tensors.len()
            && offsets.iter().zip(tensors.iter().cycle()).all(is_aligned)
}

fn can_end_in(descriptor: &Descriptor, outcome: &Outcome) -> bool {
    let name = &descriptor.key.name;
    match outcome {
        Outcome::Failed(_) => true,
        Outcome::BarrierPassed => {
            matches!(name, Name::Barrier | Name::Unnamed)
                && descriptor.signature == Signature::Control
        }
        Outcome::Joined { .. } => *name == Name::Join,
        Outcome::Recalled { .. } => matches!(name, Name::Join | Name::Recall),
        Outcome::SetCreated(id) => matches!(name, Name::Set(_)) && *id != SetId::WORLD,
        Outcome::SendQueued | Outcome::SendDropped | Outcome::SendRefused { .. } => {
            matches!(name, Name::Send(_))
        }
    }
}

fn check_batch(batch: &Batch, layout: &Layout) -> Checked {
    let Batch { set, contributors, nccl_comm, items, bytes, .. } = batch;
    require(is_in_job(set, layout), NO_SUCH_RANK)?;
    let participants = batch.participants();
    require(
        !contributors.is_empty()
            && participants.includes(contributors)
            && set.includes(participants),
        "the ranks of a batch are not those of its process set",
    )?;
    require(*bytes <= limits::TENSOR_BYTES, "a batch is over the limit of size")?;

    let first = items.0.first().ok_or("a batch is empty")?.descriptor.first_call();
    let Signature::Tensors { kind, on_device, .. } = &first.signature else {
        return Err("a batch has no tensors");
    };
    require(*on_device == nccl_comm.is_some(), "a batch is in the wrong kind of memory")?;
    let has_root = |root| set.nth(root).is_some_and(|root| contributors.contains(root));
    require(kind.root().is_none_or(has_root), "the root of a batch does not contribute")?;
    let is_uniform = match &items.0[..] {
        items if kind.is_transfer() && contributors.len() == 1 => is_transfer_to_self(items),
        [_] => true,
        items => items.iter().all(|item| can_share(first, &item.descriptor)),
    };
    require(is_uniform, "the operations of a batch do not belong together")?;
    items.0.iter().try_for_each(|item| check_item(item, batch, layout))
}

fn is_transfer_to_self(items: &[Item]) -> bool {
    let [send, receive] = items else { return false };
    matches!(send.descriptor.key.name, Name::Send(_))
        && matches!(
            receive.descriptor.signature,
            Signature::Tensors { kind: Kind::Receive { .. }, .. }
        )
        && send.descriptor.bytes() == receive.descriptor.bytes()
}

fn check_item(item: &Item, batch: &Batch, layout: &Layout) -> Checked {
    require(item.last < layout.size(), NO_SUCH_RANK)?;
    // The calls of a bucket have no arguments, so a bucket costs as much as one call.
    let Signature::Tensors { kind, tensors, .. } = &item.descriptor.signature else {
        return Ok(());
    };
    let Batch { set, contributors, .. } = batch;
    let count = contributors.len();
    if let Name::Send(envelope) | Name::Receive(envelope) = &item.descriptor.key.name {
        let has_ends = count == 1 || count == 2 && item.receiver().is_some();
        require(has_ends && contributors.contains(envelope.to), "a transfer has the wrong ranks")?;
    }

    let has_rows = match kind {
        _ if !kind.is_ragged() => item.rows.is_empty(),
        _ => {
            let rows_each = if *kind == Kind::Alltoall { set.len() } else { tensors.len() };
            item.rows.len() == count * rows_each
                && validate::size(item).is_ok()
                && validate::joined_ranks(&item.descriptor, &item.rows, set, contributors).is_ok()
        }
    };
    require(has_rows, "its row counts do not fit the operation")?;

    let offsets = &item.shared_offsets;
    require(
        are_offsets_of(kind, tensors, offsets, count)
            && (offsets.is_empty() || layout.share_memory(contributors)),
        "its shared buffers do not fit the operation",
    )
}
