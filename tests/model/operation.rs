//! One random operation: how a rank submits it, and what the model says it must get.

use proptest::prelude::*;
use proptest::sample::select;
use ringfuse::{
    Communicator, Compression, Divisor, ErrorKind, Gathered, ReduceOp, ReduceOptions, Result,
    Shaped, bf16, f16,
};

use super::Memory;
use super::value::{Arithmetic, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Allreduce,
    Reducescatter,
    Allgather,
    Broadcast,
    Alltoall,
    Barrier,
}

#[derive(Clone, Debug)]
pub struct Operation {
    kind: Kind,
    dtype: usize,
    /// The rows of each tensor, and the elements of a row. Several tensors make a group.
    tensors: Vec<(usize, usize)>,
    arithmetic: Arithmetic,
    compression: Compression,
    divisor: Divisor,
    pub on_set: bool,
}

pub fn any() -> impl Strategy<Value = Operation> {
    use Kind::*;
    let kind = select(
        &[Allreduce, Allreduce, Allreduce, Reducescatter, Allgather, Broadcast, Alltoall, Barrier]
            [..],
    );
    let rows = prop_oneof![8 => 0..10_usize, 4 => 10..500_usize, 1 => 5_000..30_000_usize];
    let tensors = prop::collection::vec((rows, 1..4_usize), 1..4);
    let op = select(
        &[ReduceOp::Sum, ReduceOp::Average, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product][..],
    );
    let scale = || select(&[1.0, 1.0, 0.5, -1.0][..]);
    let arithmetic = (op, scale(), scale()).prop_map(|(op, prescale, postscale)| Arithmetic {
        op,
        prescale,
        postscale,
    });
    let compression =
        select(&[Compression::None, Compression::None, Compression::F16, Compression::Bf16][..]);
    let divisor = select(&[Divisor::Size, Divisor::Active][..]);
    (kind, 0..12_usize, tensors, arithmetic, compression, divisor, prop::bool::weighted(0.3))
        .prop_map(|(kind, dtype, tensors, arithmetic, compression, divisor, on_set)| Operation {
            kind,
            dtype,
            tensors,
            arithmetic,
            compression,
            divisor,
            on_set,
        })
}

/// One use of an operation, as one rank sees it.
pub struct Turn<'a> {
    pub comm: &'a Communicator,
    pub name: String,
    /// Whether each rank of `comm` takes part. The others have joined.
    pub active: Vec<bool>,
    pub seed: u64,
    pub blocking: bool,
}

/// Waits for the result and compares it with the model's.
pub type Check = Box<dyn FnOnce()>;
type Tensors<T> = Vec<Shaped<Vec<T>>>;
type Waiting<T> = Box<dyn FnOnce() -> Result<T>>;

/// Makes the blocking or the asynchronous call, as the turn says.
macro_rules! call {
    ($turn:expr, $blocking:expr, $asynchronous:expr) => {
        if $turn.blocking {
            let result = $blocking;
            Box::new(move || result) as Waiting<_>
        } else {
            let pending = $asynchronous;
            Box::new(move || pending.wait())
        }
    };
}

impl Turn<'_> {
    /// The same on all ranks.
    pub fn random(&self, place: [usize; 3]) -> u64 {
        let seed = place
            .iter()
            .fold(self.seed, |seed, &part| fastrand::Rng::with_seed(seed ^ part as u64).u64(..));
        fastrand::Rng::with_seed(seed).u64(..)
    }

    fn values<T: Value>(&self, rank: usize, tensor: usize, len: usize) -> Vec<T> {
        let mut rng = fastrand::Rng::with_seed(self.random([0, rank, tensor]));
        (0..len).map(|_| T::from_random(rng.u64(..))).collect()
    }

    fn contributors(&self) -> impl Iterator<Item = usize> {
        (0..self.active.len()).filter(|&rank| self.active[rank])
    }
}

impl Operation {
    pub fn always_runs(&self) -> bool {
        !matches!(self.kind, Kind::Broadcast | Kind::Barrier)
    }

    pub fn submit<M: Memory>(&self, turn: &Turn<'_>, memory: &M) -> Check {
        macro_rules! typed {
            ($($type:ty),+) => { [$(Self::submit_as::<$type, M>),+][self.dtype](self, turn, memory) };
        }
        typed!(f16, bf16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64)
    }

    fn submit_as<T: Value, M: Memory>(&self, turn: &Turn<'_>, memory: &M) -> Check {
        match self.kind {
            Kind::Allreduce | Kind::Reducescatter => self.reduce::<T, M>(turn, memory),
            Kind::Allgather => self.allgather::<T, M>(turn, memory),
            Kind::Broadcast => self.broadcast::<T, M>(turn, memory),
            Kind::Alltoall => self.alltoall::<T, M>(turn, memory),
            Kind::Barrier => {
                let waiting = call!(turn, turn.comm.barrier(), turn.comm.barrier_async());
                Box::new(|| waiting().unwrap())
            }
        }
    }

    fn inputs<T: Value>(&self, turn: &Turn<'_>, rank: usize) -> Tensors<T> {
        let tensor = |(index, &(rows, width)): (usize, &(usize, usize))| {
            let rows = if self.kind == Kind::Allgather {
                turn.random([1, rank, index]) as usize % (rows + 1)
            } else {
                rows
            };
            Shaped::new(turn.values(rank, index, rows * width), [rows, width])
        };
        self.tensors.iter().enumerate().map(tensor).collect()
    }

    fn reduce<T: Value, M: Memory>(&self, turn: &Turn<'_>, memory: &M) -> Check {
        let Self { kind, arithmetic, compression, divisor, .. } = *self;
        let (comm, name, rank, size) = (turn.comm, &turn.name, turn.comm.rank(), turn.comm.size());
        let Arithmetic { op, prescale, postscale } = arithmetic;
        let options = ReduceOptions::new(op)
            .prescale(prescale)
            .postscale(postscale)
            .compression(compression)
            .divisor(divisor);
        let mut own = memory.store_all(&self.inputs::<T>(turn, rank));
        let waiting = match kind {
            Kind::Allreduce => call!(
                turn,
                comm.grouped_allreduce(name, &mut own, options).map(|()| own),
                comm.grouped_allreduce_async(name, own, options)
            ),
            _ => call!(
                turn,
                comm.grouped_reducescatter(name, &own, options),
                comm.grouped_reducescatter_async(name, own, options)
            ),
        };
        let all: Vec<Tensors<T>> =
            turn.contributors().map(|rank| self.inputs(turn, rank)).collect();
        let divisor = if divisor == Divisor::Size { size } else { all.len() };
        Box::new(move || {
            let results = M::load_all::<T>(waiting().unwrap());
            assert_eq!(results.len(), all[0].len());
            for (index, result) in results.iter().enumerate() {
                let &[rows, width] = all[0][index].shape() else { unreachable!() };
                let share = |rank: usize| rows / size + usize::from(rank < rows % size);
                let (first, rows) = if kind == Kind::Allreduce {
                    (0, rows)
                } else {
                    ((0..rank).map(share).sum(), share(rank))
                };
                assert_eq!(
                    (result.shape(), result.as_slice().len()),
                    (&[rows, width][..], rows * width)
                );
                for (at, &value) in (first * width..).zip(result.as_slice()) {
                    let values: Vec<T> =
                        all.iter().map(|tensors| tensors[index].as_slice()[at]).collect();
                    let is_right = value.is_reduction(
                        &values,
                        arithmetic,
                        divisor,
                        compression != Compression::None,
                    );
                    assert!(
                        is_right,
                        "element {at} of tensor {index} is {value:?}, from {values:?}"
                    );
                }
            }
        })
    }

    fn broadcast<T: Value, M: Memory>(&self, turn: &Turn<'_>, memory: &M) -> Check {
        let (comm, name, root) =
            (turn.comm, &turn.name, turn.random([2, 0, 0]) as usize % turn.comm.size());
        let mut own = memory.store_all(&self.inputs::<T>(turn, comm.rank()));
        let waiting = call!(
            turn,
            comm.grouped_broadcast(name, &mut own, root).map(|()| own),
            comm.grouped_broadcast_async(name, own, root)
        );
        let expected = if turn.active[root] {
            Ok(self.inputs::<T>(turn, root))
        } else {
            Err(ErrorKind::Joined)
        };
        Box::new(move || {
            assert!(waiting().map(M::load_all::<T>).map_err(|error| error.kind()) == expected)
        })
    }

    fn allgather<T: Value, M: Memory>(&self, turn: &Turn<'_>, memory: &M) -> Check {
        let (comm, name) = (turn.comm, &turn.name);
        let own = memory.store_all(&self.inputs::<T>(turn, comm.rank()));
        let waiting = call!(
            turn,
            comm.grouped_allgather(name, &own),
            comm.grouped_allgather_async(name, own)
        );
        let all: Vec<_> = (0..comm.size())
            .map(|rank| turn.active[rank].then(|| self.inputs::<T>(turn, rank)))
            .collect();
        let tensors = self.tensors.clone();
        Box::new(move || {
            let results = waiting().unwrap();
            assert_eq!(results.len(), tensors.len());
            for (index, (result, (_, width))) in results.iter().zip(tensors).enumerate() {
                let parts = all.iter().map(|tensors| {
                    tensors.as_ref().map_or(vec![], |tensors| tensors[index].as_slice().to_vec())
                });
                assert_gathered::<T, M>(result, parts.collect(), width);
            }
        })
    }

    fn alltoall<T: Value, M: Memory>(&self, turn: &Turn<'_>, memory: &M) -> Check {
        let (comm, name, (most_rows, width)) = (turn.comm, &turn.name, self.tensors[0]);
        let part = |from: usize, to: usize| {
            let rows = if turn.active[from] && turn.active[to] {
                turn.random([3, from, to]) as usize % (most_rows + 1)
            } else {
                0
            };
            turn.values::<T>(from, to, rows * width)
        };
        let outgoing: Vec<Vec<T>> = (0..comm.size()).map(|to| part(comm.rank(), to)).collect();
        let splits: Vec<usize> = outgoing.iter().map(|part| part.len() / width).collect();
        let own = Shaped::new(memory.store(&outgoing.concat()), [splits.iter().sum(), width]);
        let waiting = call!(
            turn,
            comm.alltoall(name, &own, Some(&splits)),
            comm.alltoall_async(name, own, Some(&splits))
        );
        let incoming = (0..comm.size()).map(|from| part(from, comm.rank())).collect();
        Box::new(move || assert_gathered::<T, M>(&waiting().unwrap(), incoming, width))
    }
}

fn assert_gathered<T: Value, M: Memory>(
    result: &Gathered<M::Of<T>>,
    parts: Vec<Vec<T>>,
    width: usize,
) {
    let counts: Vec<usize> = parts.iter().map(|part| part.len() / width).collect();
    assert_eq!((result.counts(), result.shape()), (&counts[..], &[counts.iter().sum(), width][..]));
    assert!(M::load(result.get_ref()) == parts.concat());
}
