//! Checks that a complete round can run, and words the error that all its ranks get if it cannot.

use crate::mailbox::Posted;
use crate::round::Round;
use crate::{
    Descriptor, Failure, Item, Kind, LaunchMode, Name, RankSet, Signature, TensorMeta, failure,
    limits,
};

/// Checks that no rank has refused the call, and that all ranks sent the same descriptor.
pub(crate) fn agreement(round: &Round) -> Result<(), Failure> {
    if round.is_unanimous() && !matches!(round.descriptor.signature, Signature::Refused(_)) {
        return Ok(());
    }
    let variants = round.variants();
    for (descriptor, ranks) in &variants {
        if let Signature::Refused(reason) = &descriptor.signature {
            return Err(failure!(InvalidArgument, "{reason} (on {ranks})"));
        }
    }
    let (first, first_ranks) = &variants[0];
    let mut ours = Vec::new();
    let mut theirs = Vec::new();
    for (other, ranks) in &variants[1..] {
        let [left, right] = contrast(&first.signature, &other.signature);
        if !ours.contains(&left) {
            ours.push(left);
        }
        theirs.push(format!("{ranks} {right}"));
    }
    Err(failure!(
        Mismatch,
        "{first}: {first_ranks} {} but {}",
        ours.join(" and "),
        theirs.join(", and ")
    ))
}

/// The mode in which a round of the process set `set` is launched. A graph is replayed with no word to the
/// coordinator, so every rank must have the operation in its own.
pub(crate) fn launch_mode(round: &Round, set: &RankSet) -> Result<LaunchMode, Failure> {
    let mode = round.args.iter().map(|(_, args)| args.launch).max().unwrap_or_default();
    let stands_in = |kind| {
        use Kind::*;
        matches!(kind, Allreduce(_) | Reducescatter(_) | Reduce { .. } | Broadcast { .. })
    };
    match (mode, &round.descriptor.signature) {
        (LaunchMode::Captured, _) => {
            let captured = round.ranks_in(mode);
            let others = set.difference(&captured);
            if others.is_empty() {
                Ok(mode)
            } else {
                Err(half_captured(&round.descriptor, &captured, &others))
            }
        }
        (_, Signature::Tensors { kind, .. }) if round.arrived == *set || stands_in(*kind) => {
            Ok(mode)
        }
        _ => Ok(LaunchMode::Negotiated),
    }
}

fn half_captured(operation: &Descriptor, captured: &RankSet, others: &RankSet) -> Failure {
    failure!(Mismatch, "{operation}: {captured} captured it in a CUDA graph but {others} did not")
}

/// What each of two ranks did, in the first respect in which they differ.
fn contrast(a: &Signature, b: &Signature) -> [String; 2] {
    let [a, b] = [a, b].map(aspects);
    let mut pairs = a.zip(b).map(<[String; 2]>::from);
    pairs
        .find(|[a, b]| a != b)
        .unwrap_or_else(|| ["sent one kind of request", "sent another"].map(str::to_owned))
}

/// Everything in a signature, as phrases. The kind and the number of tensors come first, because
/// what follows depends on them.
fn aspects(signature: &Signature) -> Box<dyn Iterator<Item = String> + '_> {
    let Signature::Tensors { kind, tensors, on_device } = signature else {
        return Box::new(std::iter::once("called barrier".to_owned()));
    };
    let count = match tensors.len() {
        1 => "sent 1 tensor".to_owned(),
        count => format!("sent {count} tensors"),
    };
    let shapes = tensors.iter().enumerate().map(move |(index, tensor)| {
        let rows = kind.is_ragged().then(|| "_".to_owned());
        let dimensions: Vec<_> =
            rows.into_iter().chain(tensor.shape.iter().map(usize::to_string)).collect();
        let place = if tensors.len() > 1 { format!(" as tensor {index}") } else { String::new() };
        format!("sent {}[{}]{place}", tensor.type_name(), dimensions.join(", "))
    });
    let options = kind.options().into_iter().flat_map(|options| {
        [
            format!("asked for {:?}", options.op),
            format!("gave prescale {}", options.prescale),
            format!("gave postscale {}", options.postscale),
            format!("gave compression {:?}", options.compression),
            format!("gave divisor {:?}", options.divisor),
        ]
    });
    let parameters = options.chain(kind.root().map(|root| format!("gave root {root}")));
    let memory = format!("sent {} memory", if *on_device { "GPU" } else { "host" });
    Box::new([format!("called {kind}"), count, memory].into_iter().chain(shapes).chain(parameters))
}

/// Checks that a receive can take a send, and returns the size of the tensor in bytes. The two may
/// differ in shape, but not in the number of elements.
pub(crate) fn transfer(send: &Posted, receive: &Posted) -> Result<usize, Failure> {
    let tensor = |Posted { descriptor, rank, .. }: &Posted| match &descriptor.signature {
        Signature::Tensors { tensors, .. } if tensors.len() == 1 => Ok(tensors[0].clone()),
        Signature::Refused(reason) => Err(failure!(InvalidArgument, "{reason} (on rank {rank})")),
        _ => Err(failure!(InvalidArgument, "{descriptor}: it takes 1 tensor")),
    };
    let sent = tensor(send)?;
    let expected = tensor(receive)?;
    let memory = |it: &Posted| if it.device.is_some() { "GPU memory" } else { "host memory" };
    let is_same_type = sent.dtype == expected.dtype && sent.alias == expected.alias;
    // An NCCL communicator has one GPU for each rank.
    let changes_own_gpu = send.rank == receive.rank && send.device != receive.device;
    let [sent, expected] = if !is_same_type || sent.bytes() != expected.bytes() {
        [sent, expected].map(|tensor| tensor.to_string())
    } else if memory(send) != memory(receive) {
        [send, receive].map(|it| memory(it).to_owned())
    } else if changes_own_gpu && let Some((from, to)) = send.device.zip(receive.device) {
        [from, to].map(|device| format!("memory of GPU {device}"))
    } else if send.launch != receive.launch {
        let mut ends = [send, receive];
        ends.sort_by_key(|it| it.launch != LaunchMode::Captured);
        let [captured, other] = ends.map(|it| RankSet::single(it.rank));
        return Err(half_captured(&receive.descriptor, &captured, &other));
    } else {
        return Ok(sent.bytes());
    };
    let operation = &receive.descriptor;
    let from = send.rank;
    let to = receive.rank;
    Err(failure!(
        Mismatch,
        "{operation}: rank {from} sent {sent} but rank {to} expected {expected}"
    ))
}

/// Checks that the operation needs nothing from the ranks of `set` that have joined.
pub(crate) fn joined_ranks(
    descriptor: &Descriptor,
    rows: &[usize],
    set: &RankSet,
    contributors: &RankSet,
) -> Result<(), Failure> {
    if set == contributors {
        return Ok(());
    }
    let joined = set.difference(contributors);
    match (&descriptor.key.name, &descriptor.signature) {
        (Name::Set(_), _) => Err(failure!(
            Joined,
            "{descriptor}: {joined} {} joined. Make process sets before or after the join",
            joined.verb("has", "have")
        )),
        (_, Signature::Tensors { kind: Kind::Alltoall, .. }) => {
            for (sender, splits) in contributors.iter().zip(rows.chunks(set.len())) {
                let mut addressed = set.iter().zip(splits);
                if let Some((to, rows)) =
                    addressed.find(|&(to, &rows)| rows > 0 && joined.contains(to))
                {
                    return Err(failure!(
                        Joined,
                        "{descriptor}: rank {sender} has a split of {rows} for rank {to}, which has \
                         joined. Give a joined rank a split of 0"
                    ));
                }
            }
            Ok(())
        }
        (_, Signature::Tensors { kind, .. }) => match kind.root().and_then(|root| set.nth(root)) {
            Some(root) if joined.contains(root) => {
                let why = match kind {
                    Kind::Reduce { .. } | Kind::Gather { .. } => "cannot take the result",
                    _ => "has nothing to send",
                };
                Err(failure!(
                    Joined,
                    "{descriptor}: the root, rank {root}, has joined and {why}. Call {kind} after \
                     the join, or choose another root"
                ))
            }
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}

/// The bytes that the operation moves, which count toward the fusion threshold. A ragged
/// collective counts the rows of all ranks. Fails if the operation is over a limit.
pub(crate) fn size(item: &Item) -> Result<usize, Failure> {
    let descriptor = &item.descriptor;
    if let Some(bucket) = descriptor.bucket() {
        return Ok(bucket.bytes());
    }
    let (kind, tensors) = item.signature();
    if item.rows.len() > limits::ROW_COUNTS {
        let count = item.rows.len();
        let limit = limits::ROW_COUNTS;
        return Err(failure!(
            InvalidArgument,
            "{descriptor}: {count} row counts over all ranks; the limit is {limit}"
        ));
    }
    let mut total = 0_usize;
    for (index, TensorMeta { dtype, shape, .. }) in tensors.iter().enumerate() {
        let counts = item.rows.iter().copied().skip(index).step_by(tensors.len());
        let rows = if kind.is_ragged() { counts.fold(0, usize::saturating_add) } else { 1 };
        let bytes = shape.iter().copied().chain([dtype.size()]).fold(rows, usize::saturating_mul);
        if bytes.max(rows) > limits::TENSOR_BYTES {
            return Err(failure!(
                InvalidArgument,
                "{descriptor}: the result would be over the limit of 256 TiB"
            ));
        }
        total = total.saturating_add(bytes);
    }
    Ok(total)
}

/// Checks that the result fits into each output that a caller has supplied. A rank cannot check this
/// by itself, because it does not know how many rows the others send.
pub(crate) fn capacities(item: &Item, round: &Round, set: &RankSet) -> Result<(), Failure> {
    let is_alltoall = *item.signature().0 == Kind::Alltoall;
    // All ranks of an allgather receive the same rows, so those are added up only once.
    let mut received = Vec::new();
    for (rank, args) in round.args.iter().filter(|(_, args)| !args.capacities.is_empty()) {
        if is_alltoall || received.is_empty() {
            let total = |tensor| item.rows_to(set.position(*rank), set.len(), tensor).sum();
            received = (0..item.signature().1.len()).map(total).collect::<Vec<usize>>();
        }
        if let Some((rows, room)) = received.iter().zip(&args.capacities).find(|(a, b)| a > b) {
            return Err(failure!(
                InvalidArgument,
                "{}: rank {rank} would receive {rows} rows, but its output has room for {room}",
                item.descriptor
            ));
        }
    }
    Ok(())
}

/// Checks that each rank sends the [`Parts`](crate::Parts) that the receivers expect of it.
pub(crate) fn parts(round: &Round, kind: &Kind, set: &RankSet) -> Result<(), Failure> {
    let given = || round.args.iter().filter_map(|(rank, args)| Some((*rank, args.parts.as_ref()?)));
    for (to, receiver) in given() {
        for (tensor, expected) in receiver.expected.chunks_exact(set.len()).enumerate() {
            let index = if *kind == Kind::Alltoall { set.position(to) } else { tensor };
            for (from, sender) in given() {
                let pair = sender.sent.get(index).zip(expected.get(set.position(from)));
                if let Some((sent, expected)) = pair.filter(|(a, b)| !is_same_shape(a, b)) {
                    return Err(failure!(
                        Mismatch,
                        "{}: rank {from} sent the shape {sent:?} but rank {to} expected {expected:?}",
                        round.descriptor
                    ));
                }
            }
        }
    }
    Ok(())
}

/// Dimensions of length 1 do not count, and a flat tensor stands for any shape with its elements.
fn is_same_shape(a: &[usize], b: &[usize]) -> bool {
    let [a, b] = [a, b].map(|shape| shape.iter().copied().filter(|&length| length != 1));
    let [a_len, b_len] = [&a, &b].map(|shape| shape.clone().fold(1, usize::saturating_mul));
    let is_flat = a.clone().count() <= 1 || b.clone().count() <= 1;
    a_len == b_len && (a_len == 0 || is_flat || a.eq(b))
}
