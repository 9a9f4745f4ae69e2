//! Whether a complete turn can run, and if not, the error that all its ranks get.

use super::turn::Turn;
use super::{Descriptor, Kind, Name, RankSet, Signature, limits};
use crate::error::{Result, error};

/// Checks that no rank refused the call and that all sent the same.
pub(super) fn agreement(turn: &Turn) -> Result<()> {
    if turn.is_unanimous() && !matches!(turn.descriptor.signature, Signature::Refused(_)) {
        return Ok(());
    }
    let variants = turn.variants();
    for (descriptor, ranks) in &variants {
        if let Signature::Refused(reason) = &descriptor.signature {
            return Err(error!(InvalidArgument, "{reason} (on {ranks})"));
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
    Err(error!(
        Mismatch,
        "{first}: {first_ranks} {} but {}",
        ours.join(" and "),
        theirs.join(", and ")
    ))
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
    let Signature::Tensors { kind, dtype, shapes, on_device } = signature else {
        return Box::new(std::iter::empty());
    };
    let count = match shapes.len() {
        1 => "sent 1 tensor".to_owned(),
        count => format!("sent {count} tensors"),
    };
    let tensors = shapes.iter().enumerate().map(move |(index, shape)| {
        let rows = kind.is_ragged().then(|| "_".to_owned());
        let dimensions: Vec<_> =
            rows.into_iter().chain(shape.iter().map(usize::to_string)).collect();
        let place = if shapes.len() > 1 { format!(" as tensor {index}") } else { String::new() };
        format!("sent {dtype}[{}]{place}", dimensions.join(", "))
    });
    let parameters = match kind {
        Kind::Allreduce(options) | Kind::Reducescatter(options) => vec![
            format!("asked for {:?}", options.op),
            format!("gave prescale {}", options.prescale),
            format!("gave postscale {}", options.postscale),
            format!("gave compression {:?}", options.compression),
            format!("gave divisor {:?}", options.divisor),
        ],
        Kind::Broadcast { root } => vec![format!("gave root {root}")],
        Kind::Allgather | Kind::Alltoall => Vec::new(),
    };
    let memory = format!("sent {} memory", if *on_device { "GPU" } else { "host" });
    Box::new([format!("called {kind}"), count, memory].into_iter().chain(tensors).chain(parameters))
}

/// Checks that the operation needs nothing from the ranks of `set` that have joined.
pub(super) fn presence(
    descriptor: &Descriptor,
    extents: &[usize],
    set: &RankSet,
    contributors: &RankSet,
) -> Result<()> {
    if set == contributors {
        return Ok(());
    }
    let joined = set.difference(contributors);
    match (&descriptor.key.name, &descriptor.signature) {
        (Name::Set(_), _) => Err(error!(
            Joined,
            "{descriptor}: {joined} {} joined. Make process sets before or after the join",
            joined.verb("has", "have")
        )),
        (_, Signature::Tensors { kind: Kind::Broadcast { root }, .. }) => match set.nth(*root) {
            Some(root) if joined.contains(root) => Err(error!(
                Joined,
                "{descriptor}: the root, rank {root}, has joined and has nothing to send. \
                 Broadcast after the join, or from another rank"
            )),
            _ => Ok(()),
        },
        (_, Signature::Tensors { kind: Kind::Alltoall, .. }) => {
            for (sender, splits) in contributors.iter().zip(extents.chunks(set.len())) {
                let mut addressed = set.iter().zip(splits);
                if let Some((to, rows)) =
                    addressed.find(|&(to, &rows)| rows > 0 && joined.contains(to))
                {
                    return Err(error!(
                        Joined,
                        "{descriptor}: rank {sender} has a split of {rows} for rank {to}, which has \
                         joined. Give a joined rank a split of 0"
                    ));
                }
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// The bytes that the operation moves, for fusion: its tensors' size, after gathering if it gathers.
pub(super) fn size(descriptor: &Descriptor, extents: &[usize]) -> Result<usize> {
    let Signature::Tensors { kind, dtype, shapes, .. } = &descriptor.signature else {
        return Ok(0);
    };
    if extents.len() > limits::EXTENTS {
        let (count, limit) = (extents.len(), limits::EXTENTS);
        return Err(error!(
            InvalidArgument,
            "{descriptor}: {count} row counts over all ranks; the limit is {limit}"
        ));
    }
    let mut total = 0_usize;
    for (index, shape) in shapes.iter().enumerate() {
        let rows = match kind.is_ragged() {
            true => extents
                .iter()
                .skip(index)
                .step_by(shapes.len())
                .fold(0_usize, |sum, &rows| sum.saturating_add(rows)),
            false => 1,
        };
        let bytes = shape
            .iter()
            .fold(rows.saturating_mul(dtype.size()), |bytes, &length| bytes.saturating_mul(length));
        if bytes.max(rows) > limits::TENSOR_BYTES {
            return Err(error!(
                InvalidArgument,
                "{descriptor}: the result would be over the limit of 256 TiB"
            ));
        }
        total = total.saturating_add(bytes);
    }
    Ok(total)
}
