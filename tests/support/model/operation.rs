//! One operation of a random program: how a rank submits it, and which result the rank must get.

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
    Reduce,
    Gather,
    Scatter,
    /// Sends and receives between random pairs of ranks.
    Transfer,
}

#[derive(Clone, Debug)]
pub struct Operation {
    kind: Kind,
    /// The element type, as an index into the list in `submit`. The first four are floats.
    dtype: usize,
    /// For each tensor, its number of rows and the length of a row. Several tensors make a group.
    tensors: Vec<(usize, usize)>,
    arithmetic: Arithmetic,
    compression: Compression,
    divisor: Divisor,
    /// Whether it runs on the program's process set and not on all ranks.
    pub on_set: bool,
}

#[inline]
pub fn any() -> impl Strategy<Value = Operation> {
    use Kind::*;
    let kind = select(
        &[
            Allreduce,
            Allreduce,
            Allreduce,
            Reducescatter,
            Allgather,
            Broadcast,
            Alltoall,
            Barrier,
            Reduce,
            Gather,
            Scatter,
            Transfer,
            Transfer,
        ][..],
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
    let bitwise = select(&[ReduceOp::BitAnd, ReduceOp::BitOr, ReduceOp::BitXor][..])
        .prop_map(|op| Arithmetic { op, prescale: 1.0, postscale: 1.0 });
    let typed = prop_oneof![4 => (0..12_usize, arithmetic), 1 => (4..12_usize, bitwise)];
    let compression =
        select(&[Compression::None, Compression::None, Compression::F16, Compression::Bf16][..]);
    let divisor = select(&[Divisor::Size, Divisor::Active][..]);
    (kind, typed, tensors, compression, divisor, prop::bool::weighted(0.3)).prop_map(
        |(kind, (dtype, arithmetic), tensors, compression, divisor, on_set)| Operation {
            kind,
            dtype,
            tensors,
            arithmetic,
            compression,
            divisor,
            on_set,
        },
    )
}

/// One rank's call of an operation in one step.
pub struct Call<'a> {
    pub comm: &'a Communicator,
    pub name: String,
    /// Whether each rank of `comm` takes part. A rank that does not take part has joined.
    pub active: Vec<bool>,
    pub seed: u64,
    /// For the operations that have one.
    pub root: usize,
    pub blocking: bool,
    /// Whether a blocking call blocks only until its launch.
    pub on_stream: bool,
}

/// A closure that waits for the result of a call, and compares it with the model's result.
pub type Check = Box<dyn FnOnce()>;
type Tensors<T> = Vec<Shaped<Vec<T>>>;
type Waiting<T> = Box<dyn FnOnce() -> Result<T>>;

/// Makes either the blocking or the asynchronous call, and gives a closure that returns the result.
macro_rules! start {
    ($call:expr, $blocking:expr, $asynchronous:expr) => {
        if $call.blocking {
            let result =
                if $call.on_stream { M::wait_for_launch($asynchronous) } else { $blocking };
            Box::new(move || result) as Waiting<_>
        } else {
            let pending = $asynchronous;
            Box::new(move || pending.wait())
        }
    };
}

impl Call<'_> {
    /// A random number that depends only on the seed and on `key`, and so is the same on all ranks.
    pub fn random(&self, key: [usize; 3]) -> u64 {
        let seed = key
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
    /// False for the operations that may end without a collective that has moved data.
    pub fn always_runs(&self) -> bool {
        matches!(
            self.kind,
            Kind::Allreduce | Kind::Reducescatter | Kind::Allgather | Kind::Alltoall
        )
    }

    pub fn has_root(&self) -> bool {
        matches!(self.kind, Kind::Broadcast | Kind::Reduce | Kind::Gather | Kind::Scatter)
    }

    /// Submits the operation with its tensors in `memory`.
    pub fn submit<M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        macro_rules! typed {
            ($($type:ty),+) => { [$(Self::submit_as::<$type, M>),+][self.dtype](self, call, memory) };
        }
        typed!(f16, bf16, f32, f64, i8, i16, i32, i64, u8, u16, u32, u64)
    }

    fn submit_as<T: Value, M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        match self.kind {
            Kind::Allreduce | Kind::Reducescatter | Kind::Reduce => {
                self.reduce::<T, M>(call, memory)
            }
            Kind::Gather => self.gather::<T, M>(call, memory),
            Kind::Scatter => self.scatter::<T, M>(call, memory),
            Kind::Transfer => self.transfer::<T, M>(call, memory),
            Kind::Allgather => self.allgather::<T, M>(call, memory),
            Kind::Broadcast => self.broadcast::<T, M>(call, memory),
            Kind::Alltoall => self.alltoall::<T, M>(call, memory),
            Kind::Barrier => {
                let waiting = start!(call, call.comm.barrier(), call.comm.barrier_async());
                Box::new(|| waiting().unwrap())
            }
        }
    }

    fn inputs<T: Value>(&self, call: &Call<'_>, rank: usize) -> Tensors<T> {
        let tensor = |(index, &(rows, width)): (usize, &(usize, usize))| {
            let rows = if matches!(self.kind, Kind::Allgather | Kind::Gather) {
                call.random([1, rank, index]) as usize % (rows + 1)
            } else {
                rows
            };
            Shaped::new(call.values(rank, index, rows * width), [rows, width])
        };
        self.tensors.iter().enumerate().map(tensor).collect()
    }

    fn reduce<T: Value, M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        let Self { kind, arithmetic, compression, divisor, .. } = *self;
        let (comm, name, rank, size) = (call.comm, &call.name, call.comm.rank(), call.comm.size());
        let Arithmetic { op, prescale, postscale } = arithmetic;
        let options = ReduceOptions::new(op)
            .prescale(prescale)
            .postscale(postscale)
            .compression(compression)
            .divisor(divisor);
        let (root, own) = (call.root, self.inputs::<T>(call, rank));
        let mut buffers = memory.store_all(&own);
        let waiting = match kind {
            Kind::Allreduce => start!(
                call,
                comm.grouped_allreduce(name, &mut buffers, options).map(|()| buffers),
                comm.grouped_allreduce_async(name, buffers, options)
            ),
            Kind::Reduce => start!(
                call,
                comm.grouped_reduce(name, &mut buffers, options, root).map(|()| buffers),
                comm.grouped_reduce_async(name, buffers, options, root)
            ),
            _ => start!(
                call,
                comm.grouped_reducescatter(name, &buffers, options),
                comm.grouped_reducescatter_async(name, buffers, options)
            ),
        };
        if kind == Kind::Reduce && !call.active[root] {
            return fails_for_a_join(waiting);
        } else if kind == Kind::Reduce && rank != root {
            return Box::new(move || assert!(M::load_all::<T>(waiting().unwrap()) == own));
        }
        let all: Vec<Tensors<T>> =
            call.contributors().map(|rank| self.inputs(call, rank)).collect();
        let divisor = if divisor == Divisor::Size { size } else { all.len() };
        Box::new(move || {
            let results = M::load_all::<T>(waiting().unwrap());
            assert_eq!(results.len(), all[0].len());
            for (index, result) in results.iter().enumerate() {
                let &[rows, width] = all[0][index].shape() else { unreachable!() };
                let share = |rank: usize| rows / size + usize::from(rank < rows % size);
                let (first, rows) = if kind != Kind::Reducescatter {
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

    fn broadcast<T: Value, M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        let (comm, name, root) = (call.comm, &call.name, call.root);
        let mut buffers = memory.store_all(&self.inputs::<T>(call, comm.rank()));
        let waiting = start!(
            call,
            comm.grouped_broadcast(name, &mut buffers, root).map(|()| buffers),
            comm.grouped_broadcast_async(name, buffers, root)
        );
        let expected = if call.active[root] {
            Ok(self.inputs::<T>(call, root))
        } else {
            Err(ErrorKind::Joined)
        };
        Box::new(move || {
            assert!(waiting().map(M::load_all::<T>).map_err(|error| error.kind()) == expected)
        })
    }

    fn allgather<T: Value, M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        let (comm, name) = (call.comm, &call.name);
        let buffers = memory.store_all(&self.inputs::<T>(call, comm.rank()));
        let waiting = start!(
            call,
            comm.grouped_allgather(name, &buffers),
            comm.grouped_allgather_async(name, buffers)
        );
        let all: Vec<_> = (0..comm.size())
            .map(|rank| call.active[rank].then(|| self.inputs::<T>(call, rank)))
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

    fn gather<T: Value, M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        let (comm, name, root, width) = (call.comm, &call.name, call.root, self.tensors[0].1);
        let buffer = memory.store_all(&self.inputs::<T>(call, comm.rank())).swap_remove(0);
        let waiting =
            start!(call, comm.gather(name, &buffer, root), comm.gather_async(name, buffer, root));
        if !call.active[root] {
            return fails_for_a_join(waiting);
        } else if comm.rank() != root {
            return Box::new(|| assert!(waiting().unwrap().is_none()));
        }
        let part = |rank: usize| match call.active[rank] {
            true => self.inputs::<T>(call, rank).swap_remove(0).into_inner(),
            false => Vec::new(),
        };
        let parts = (0..comm.size()).map(part).collect();
        Box::new(move || assert_gathered::<T, M>(&waiting().unwrap().unwrap(), parts, width))
    }

    fn scatter<T: Value, M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        let (comm, name, root, (rows, width)) = (call.comm, &call.name, call.root, self.tensors[0]);
        let part = |to: usize| call.values::<T>(root, to, rows * width);
        let parts = (0..comm.size()).filter(|_| comm.rank() == root).flat_map(part);
        let input = memory.store(&parts.collect::<Vec<_>>());
        let mut output = Shaped::new(memory.store(&part(comm.size())), [rows, width]);
        let waiting = start!(
            call,
            comm.scatter(name, &input, &mut output, root).map(|()| (input, output)),
            comm.scatter_async(name, input, output, root)
        );
        if !call.active[root] {
            return fails_for_a_join(waiting);
        }
        let expected = part(comm.rank());
        Box::new(move || assert!(M::load(waiting().unwrap().1.get_ref()) == expected))
    }

    /// Each rank sends a few tensors with one tag to each of some ranks, itself too. Blocking ranks
    /// all send before they receive. Some ranks receive from any rank, and the others also from joined
    /// ranks.
    fn transfer<T: Value, M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        let (comm, rank, tag, (rows, width)) =
            (call.comm, call.comm.rank(), call.seed, self.tensors[0]);
        let tensors = |from: usize, to: usize| {
            let is_sent = call.active[from] && call.active[to];
            let count = if is_sent { call.random([6, from, to]) as usize % 3 } else { 0 };
            (0..count).map(move |index| call.values::<T>(from, 3 * to + index, rows * width))
        };
        let send_all = || {
            let all = (0..comm.size()).flat_map(|to| tensors(rank, to).map(move |it| (to, it)));
            let send = |(to, values): (usize, Vec<T>)| {
                let buffer = memory.store(&values);
                start!(
                    call,
                    comm.send(&buffer, to, tag).map(|()| buffer),
                    comm.send_async(buffer, to, tag)
                )
            };
            all.map(send).collect::<Vec<_>>()
        };
        let receive = |from: Option<usize>| {
            let mut buffer = memory.store(&call.values::<T>(comm.size(), 0, rows * width));
            start!(
                call,
                comm.receive(&mut buffer, from, tag).map(|source| (buffer, source)),
                comm.receive_async(buffer, from, tag)
            )
        };
        let choice = call.random([7, rank, 0]);
        // Once the others have joined, a receive from any rank does not wait for its own rank.
        let must_send_first = call.blocking || (choice & 2 != 0 && tensors(rank, rank).len() > 0);
        let early_sends = (must_send_first || choice & 1 == 0).then(send_all);
        let expected: Vec<_> = (0..comm.size())
            .flat_map(|from| tensors(from, rank).map(move |it| (it, from)))
            .collect();
        let receives: Vec<_> =
            expected.iter().map(|&(_, from)| receive((choice & 2 == 0).then_some(from))).collect();
        let sends = early_sends.unwrap_or_else(send_all);
        let joined = call.active.iter().position(|&is_active| !is_active);
        let hopeless =
            joined.filter(|_| choice & 2 == 0).map(|it| fails_for_a_join(receive(Some(it))));
        Box::new(move || {
            sends.into_iter().for_each(|waiting| drop(waiting().unwrap()));
            let received = receives.into_iter().map(|waiting| waiting().unwrap());
            let mut received: Vec<_> = received.map(|(it, from)| (M::load(&it), from)).collect();
            received.sort_by_key(|(_, from)| *from);
            assert!(received == expected);
            hopeless.into_iter().for_each(|check| check());
        })
    }

    fn alltoall<T: Value, M: Memory>(&self, call: &Call<'_>, memory: &M) -> Check {
        let (comm, name, (most_rows, width)) = (call.comm, &call.name, self.tensors[0]);
        let part = |from: usize, to: usize| {
            let rows = if call.active[from] && call.active[to] {
                call.random([3, from, to]) as usize % (most_rows + 1)
            } else {
                0
            };
            call.values::<T>(from, to, rows * width)
        };
        let outgoing: Vec<Vec<T>> = (0..comm.size()).map(|to| part(comm.rank(), to)).collect();
        let splits: Vec<usize> = outgoing.iter().map(|part| part.len() / width).collect();
        let buffers = Shaped::new(memory.store(&outgoing.concat()), [splits.iter().sum(), width]);
        let waiting = start!(
            call,
            comm.alltoall(name, &buffers, Some(&splits)),
            comm.alltoall_async(name, buffers, Some(&splits))
        );
        let incoming = (0..comm.size()).map(|from| part(from, comm.rank())).collect();
        Box::new(move || assert_gathered::<T, M>(&waiting().unwrap(), incoming, width))
    }
}

fn fails_for_a_join<T: 'static>(waiting: Waiting<T>) -> Check {
    Box::new(|| assert_eq!(waiting().err().map(|error| error.kind()), Some(ErrorKind::Joined)))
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
