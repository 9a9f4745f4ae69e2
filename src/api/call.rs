//! The arguments of a call on tensors, and the checks that a rank makes on them by itself.

use std::fmt;

use proto::{
    Compression, Kind, Parts, RankArgs, ReduceOp, ReduceOptions, Shape, Signature, TensorMeta,
    limits,
};

use crate::buffer::{RawTensor, overlapping_in};
use crate::collective::row_share;

/// The name to give a call that should match by its order, as calls do in MPI and NCCL.
///
/// On each communicator, a rank's first unnamed call matches the first unnamed call of the other
/// ranks, whatever its kind, and so on. Any number of unnamed calls may be in flight at once. Named
/// calls, sends and receives do not count in that order. After a [`join`](crate::Communicator::join),
/// all ranks are at the same place in the order again.
///
/// Make a rank's unnamed calls from one thread at a time, since otherwise they have no defined order.
///
/// ```
/// use ringfuse::{ReduceOp, UNNAMED};
///
/// ringfuse::launch(2, |comm| {
///     let first = comm.allreduce_async(UNNAMED, vec![1, 2], ReduceOp::Sum);
///     let second = comm.allreduce_async(UNNAMED, vec![10, 20], ReduceOp::Sum);
///     assert_eq!((first.wait()?, second.wait()?), (vec![2, 4], vec![20, 40]));
///     Ok::<_, ringfuse::Error>(())
/// })?;
/// # Ok::<_, ringfuse::Error>(())
/// ```
pub const UNNAMED: &str = "";

/// Everything about a call except its tensors.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// What matches the call with those of the other ranks: a name, or [`UNNAMED`]. A send and a
    /// receive ignore it.
    pub name: &'a str,
    /// The operation, with its reduction, root or peer.
    pub kind: Kind,
    /// The rows that an alltoall sends to each rank, unless they are divided evenly.
    pub splits: Option<&'a [usize]>,
    /// What the caller of a ragged collective sends and expects, if it says so.
    pub parts: Option<&'a Parts>,
    /// Whether the front has every rank send as many rows to an allgather as this one does.
    pub is_even: bool,
}

impl<'a> Call<'a> {
    /// A call with no splits or parts.
    pub fn new(name: &'a str, kind: Kind) -> Self {
        Self { name, kind, splits: None, parts: None, is_even: false }
    }

    /// Says why the `rank` of a communicator of `size` refuses the call, or else fills in its `args`.
    #[inline]
    pub(super) fn check(
        &self,
        tensors: &[RawTensor<'_>],
        rank: usize,
        size: usize,
        args: &mut RankArgs,
    ) -> Result<(), String> {
        self.check_group(tensors, size)?;
        for tensor in tensors {
            self.check_input(tensor)?;
            self.check_output(tensor, rank, size)?;
        }
        if self.kind.is_ragged() { self.count_rows(tensors, rank, size, args) } else { Ok(()) }
    }

    fn count_rows(
        &self,
        tensors: &[RawTensor<'_>],
        rank: usize,
        size: usize,
        args: &mut RankArgs,
    ) -> Result<(), String> {
        if tensors.iter().any(|it| it.regions.output.is_some()) && self.kind.has_result_on(rank) {
            let capacity = |tensor: &RawTensor<'_>| {
                let row_bytes = self.meta_of(tensor).bytes();
                tensor.regions.output.as_ref()?.len().checked_div(row_bytes)
            };
            args.capacities = tensors.iter().map(|it| capacity(it).unwrap_or(usize::MAX)).collect();
        }
        args.rows = match self.kind {
            Kind::Alltoall => self.split(tensors[0].meta.shape[0], size)?,
            _ => tensors.iter().map(|tensor| tensor.meta.shape[0]).collect(),
        };
        args.parts = self.parts.cloned().map(Box::new);
        Ok(())
    }

    /// What the ranks must agree on. The call must have passed its [`check`](Self::check).
    pub(super) fn signature(&self, tensors: &[RawTensor<'_>]) -> Signature {
        let metas = tensors.iter().map(|tensor| self.meta_of(tensor)).collect();
        Signature::Tensors { kind: self.kind, tensors: metas, on_device: are_on_device(tensors) }
    }

    /// Whether [`signature`](Self::signature) would give `known`. This is far quicker than making one.
    #[inline]
    pub(super) fn has_signature(&self, tensors: &[RawTensor<'_>], known: &Signature) -> bool {
        let Signature::Tensors { kind, tensors: metas, on_device } = known else { return false };
        let is_same = |(meta, tensor): (&TensorMeta, &RawTensor<'_>)| {
            let TensorMeta { dtype, alias, .. } = &tensor.meta;
            (dtype, alias) == (&meta.dtype, &meta.alias)
                && self.shape_of(tensor).iter().eq(&meta.shape)
        };
        (*kind, *on_device, metas.len()) == (self.kind, are_on_device(tensors), tensors.len())
            && metas.iter().zip(tensors).all(is_same)
    }

    fn meta_of(&self, tensor: &RawTensor<'_>) -> TensorMeta {
        let TensorMeta { dtype, alias, .. } = &tensor.meta;
        TensorMeta {
            dtype: *dtype,
            shape: Shape::from_slice(self.shape_of(tensor)),
            alias: alias.clone(),
        }
    }

    /// In a ragged collective, the ranks agree only on the shape of a row.
    #[inline]
    fn shape_of<'t>(&self, tensor: &'t RawTensor<'_>) -> &'t [usize] {
        &tensor.meta.shape[usize::from(self.kind.is_ragged())..]
    }

    fn check_group(&self, tensors: &[RawTensor<'_>], size: usize) -> Result<(), String> {
        let count = tensors.len();
        let limit = limits::GROUP_TENSORS;
        if count > limit {
            return Err(format!("the group has {count} tensors; the limit is {limit}"));
        }
        let regions = tensors
            .iter()
            .flat_map(|it| [&it.regions.input].into_iter().chain(it.regions.output.as_deref()));
        if count > 1 || tensors.iter().any(|tensor| tensor.regions.output.is_some()) {
            if regions
                .clone()
                .any(|it| it.is_on_device() != tensors[0].regions.input.is_on_device())
            {
                return Err("the call mixes host memory with GPU memory".to_owned());
            } else if let Some(index) =
                overlapping_in(tensors, self.kind == Kind::Allgather).first()
            {
                return Err(format!("tensor {index} overlaps other memory that the call uses"));
            }
        }
        if let Some(root) = self.kind.root().filter(|&root| root >= size) {
            Err(format!("root {root} is out of range for a communicator of size {size}"))
        } else if count != 1 && (self.kind == Kind::Alltoall || self.kind.is_transfer()) {
            Err(format!("it takes 1 tensor, not {count}"))
        } else {
            self.kind.options().map_or(Ok(()), |options| self.check_options(options))
        }
    }

    fn check_options(&self, options: &ReduceOptions) -> Result<(), String> {
        let ReduceOptions { op, prescale, postscale, compression, .. } = *options;
        Err(if !(prescale.is_finite() && postscale.is_finite()) {
            format!("prescale {prescale} and postscale {postscale} must both be finite")
        } else if op == ReduceOp::Adasum && !matches!(self.kind, Kind::Allreduce(_)) {
            "Adasum is only for an allreduce".to_owned()
        } else if op == ReduceOp::Adasum && compression != Compression::None {
            "Adasum takes no compression".to_owned()
        } else if op.is_bitwise() && [prescale, postscale] != [1.0; 2] {
            format!("{op:?} takes no prescale or postscale")
        } else {
            return Ok(());
        })
    }

    fn check_input(&self, tensor: &RawTensor<'_>) -> Result<(), String> {
        let TensorMeta { dtype, shape, .. } = &tensor.meta;
        // The shape of a scatter's tensor is that of its result.
        let input = match (self.kind, &tensor.regions.output) {
            (Kind::Scatter { .. }, Some(output)) => output,
            _ => &tensor.regions.input,
        };
        let op = self.kind.options().map(|options| options.op);
        let is_adasum = op == Some(ReduceOp::Adasum);
        // An empty tensor's other dimensions are bounded too, since rows of that size may be gathered.
        let bound =
            shape.iter().map(|&length| length.max(1)).fold(dtype.size(), usize::saturating_mul);
        Err(if shape.len() > limits::DIMENSIONS {
            format!("a shape has {} dimensions; the limit is {}", shape.len(), limits::DIMENSIONS)
        } else if bound > limits::TENSOR_BYTES {
            format!("shape {shape:?} is over the limit of 256 TiB")
        } else if tensor.meta.bytes() != input.len() {
            let [wanted, given] =
                [tensor.meta.bytes(), input.len()].map(|bytes| bytes / dtype.size());
            format!("shape {shape:?} has {wanted} elements but its buffer has {given}")
        } else if input.address() == 0 && input.len() > 0 {
            "the tensor has elements but no memory".to_owned()
        } else if shape.is_empty() && !self.kind.keeps_shape() {
            "a scalar has no rows. Give it the shape [1]".to_owned()
        } else if is_adasum && !dtype.is_float() {
            "Adasum needs floats".to_owned()
        } else if let Some(op) = op.filter(|op| op.is_bitwise() && dtype.is_float()) {
            format!("{op:?} needs integers, but the tensor is {dtype}")
        } else if is_adasum && input.is_on_device() {
            "Adasum runs on the host. Copy the tensor there".to_owned()
        } else {
            return Ok(());
        })
    }

    /// The coordinator checks the size of a ragged collective's output.
    fn check_output(&self, tensor: &RawTensor<'_>, rank: usize, size: usize) -> Result<(), String> {
        let TensorMeta { dtype, shape, .. } = &tensor.meta;
        let row_len = || shape[1..].iter().product::<usize>();
        let overwrites = self.kind.keeps_shape() && self.kind.has_result_on(rank);
        if (overwrites || tensor.regions.output.is_some()) && !tensor.is_writable() {
            return Err("the memory for the result is read-only".to_owned());
        } else if let Kind::Scatter { root } = self.kind {
            return if rank == root { check_scattered(tensor, size) } else { Ok(()) };
        }
        let Some(output) = &tensor.regions.output else {
            return if self.kind.keeps_shape() || row_len().is_multiple_of(tensor.array_len) {
                Ok(())
            } else {
                Err(format!("the rows of shape {shape:?} would split the buffer's arrays"))
            };
        };
        if tensor.added_dtype != *dtype {
            return Err(format!("the input is {dtype} but the output is {}", tensor.added_dtype));
        }
        let given = output.len() / dtype.size();
        if self.kind == Kind::Allgather
            && output.is_on_device()
            && tensor.regions.input.len() > 0
            && let Some(offset) = tensor.regions.input_within_output()
        {
            // NCCL works in place only if the input is where the result would put it.
            let share = row_share(given / row_len(), rank, size);
            if (share.start * row_len() * dtype.size(), share.len()) != (offset, shape[0]) {
                return Err(
                    "the input overlaps the output, and is not this rank's share of it".to_owned()
                );
            }
        }
        let needed = match self.kind {
            Kind::Allreduce(_) => shape.iter().product(),
            Kind::Reducescatter(_) => row_share(shape[0], rank, size).len() * row_len(),
            kind if kind.is_ragged() => given,
            _ => return Err("it works in place, and takes no output".to_owned()),
        };
        if given == needed {
            Ok(())
        } else {
            Err(format!("the result has {needed} elements but the output has {given}"))
        }
    }

    /// The rows that an alltoall sends to each rank.
    fn split(&self, rows: usize, size: usize) -> Result<Vec<usize>, String> {
        let Some(splits) = self.splits else {
            return match rows % size {
                0 => Ok(vec![rows / size; size]),
                _ => {
                    Err(format!("{rows} rows do not divide evenly among {size} ranks. Give splits"))
                }
            };
        };
        let total: u128 = splits.iter().map(|&rows| rows as u128).sum();
        if splits.len() != size {
            Err(format!("there are {} splits for {size} ranks", splits.len()))
        } else if total != rows as u128 {
            Err(format!("the splits add up to {total} rows but the tensor has {rows}"))
        } else {
            Ok(splits.into())
        }
    }
}

/// Checks the input of a scatter's root, which must have a part for each of `size` ranks.
fn check_scattered(tensor: &RawTensor<'_>, size: usize) -> Result<(), String> {
    let dtype = tensor.meta.dtype;
    let input = &tensor.regions.input;
    let [part, given] = [tensor.meta.bytes(), input.len()].map(|bytes| bytes / dtype.size());
    Err(if tensor.regions.output.is_none() {
        "the root has no input".to_owned()
    } else if tensor.added_dtype != dtype {
        format!("the input is {} but the output is {dtype}", tensor.added_dtype)
    } else if part.checked_mul(size) != Some(given) {
        format!("{size} ranks get {part} elements each, but the root's input has {given}")
    } else if input.address() == 0 && given > 0 {
        "the tensor has elements but no memory".to_owned()
    } else {
        return Ok(());
    })
}

/// The size of each result of a reducescatter. For the other collectives this is empty, because they
/// have no new result or its size depends on the other ranks.
pub(super) fn known_result_bytes(
    kind: Kind,
    tensors: &[RawTensor<'_>],
    rank: usize,
    size: usize,
) -> Vec<usize> {
    let bytes = |RawTensor { meta: TensorMeta { dtype, shape, .. }, .. }: &RawTensor<'_>| {
        row_share(shape[0], rank, size).len() * shape[1..].iter().product::<usize>() * dtype.size()
    };
    if let Kind::Reducescatter(_) = kind { tensors.iter().map(bytes).collect() } else { Vec::new() }
}

#[inline]
fn are_on_device(tensors: &[RawTensor<'_>]) -> bool {
    tensors.first().is_some_and(|tensor| tensor.regions.input.is_on_device())
}

/// How an error refers to the call. A name that is over the limit is cut short.
impl fmt::Display for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, self.name) {
            (kind @ (Kind::Send { tag, .. } | Kind::Receive { tag, .. }), _) => {
                write!(f, "{kind} with tag {tag}")
            }
            (kind, UNNAMED) => write!(f, "unnamed {kind}"),
            (kind, name) if name.len() <= limits::NAME_BYTES => write!(f, "{kind} {name:?}"),
            (kind, name) => write!(f, "{kind} {:?}...", &name[..name.floor_char_boundary(40)]),
        }
    }
}
