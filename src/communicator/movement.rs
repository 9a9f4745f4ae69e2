//! Broadcast, allgather and alltoall.

use super::Communicator;
use super::call::Call;
use super::loan::Loan;
use crate::backend::Output;
use crate::buffer::{Buffer, BufferMut, Gathered, Shaped};
use crate::error::Result;
use crate::pending::Pending;
use crate::protocol::Kind;

/// # Moving data
impl Communicator {
    /// Replaces `buffer` with that of the rank `root`, which must not have joined.
    ///
    /// ```
    /// ringfuse::launch(3, |comm| {
    ///     let mut weights = vec![comm.rank() as f32; 4];
    ///     comm.broadcast("weights", &mut weights, 2)?;
    ///     assert_eq!(weights, [2.0; 4]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn broadcast<B: BufferMut + ?Sized>(
        &self,
        name: &str,
        buffer: &mut B,
        root: usize,
    ) -> Result<()> {
        self.run(Call::new(name, Kind::Broadcast { root }), Loan::write([buffer])).map(drop)
    }

    /// Starts a [`broadcast`](Self::broadcast), which ends in the same buffer with the root's values.
    pub fn broadcast_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        root: usize,
    ) -> Pending<B> {
        self.start(
            Call::new(name, Kind::Broadcast { root }),
            buffer,
            |buffer| Loan::write([buffer]),
            |_, buffer| buffer,
        )
    }

    /// A [`broadcast`](Self::broadcast) of several tensors, which are negotiated once and complete
    /// together.
    pub fn grouped_broadcast<B: BufferMut>(
        &self,
        name: &str,
        buffers: &mut [B],
        root: usize,
    ) -> Result<()> {
        self.run(Call::new(name, Kind::Broadcast { root }), Loan::write(buffers)).map(drop)
    }

    /// Starts a [`grouped_broadcast`](Self::grouped_broadcast).
    pub fn grouped_broadcast_async<B: BufferMut + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
        root: usize,
    ) -> Pending<Vec<B>> {
        self.start(
            Call::new(name, Kind::Broadcast { root }),
            buffers,
            |buffers| Loan::write(buffers),
            |_, buffers| buffers,
        )
    }

    /// Concatenates all ranks' buffers on dimension 0, in rank order. Ranks may differ in their
    /// number of rows, and one that has joined has none.
    ///
    /// ```
    /// ringfuse::launch(3, |comm| {
    ///     let ids = comm.allgather("ids", &vec![comm.rank() as u64; comm.rank()])?;
    ///     assert_eq!(ids.as_slice(), [1, 2, 2]);
    ///     assert_eq!(ids.counts(), [0, 1, 2]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn allgather<B: Buffer + ?Sized>(
        &self,
        name: &str,
        buffer: &B,
    ) -> Result<Gathered<B::Owned>> {
        let mut outputs = self.run(Call::new(name, Kind::Allgather), Loan::read([buffer]))?;
        Ok(gathered((outputs.remove(0), buffer)))
    }

    /// Starts an [`allgather`](Self::allgather).
    pub fn allgather_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
    ) -> Pending<Gathered<B::Owned>, B> {
        let call = Call::new(name, Kind::Allgather);
        self.start(
            call,
            buffer,
            |buffer| Loan::read([&*buffer]),
            |mut outputs, buffer| gathered((outputs.remove(0), &buffer)),
        )
    }

    /// An [`allgather`](Self::allgather) of several tensors, which are negotiated once and complete
    /// together.
    pub fn grouped_allgather<B: Buffer>(
        &self,
        name: &str,
        buffers: &[B],
    ) -> Result<Vec<Gathered<B::Owned>>> {
        let outputs = self.run(Call::new(name, Kind::Allgather), Loan::read(buffers))?;
        Ok(outputs.into_iter().zip(buffers).map(gathered).collect())
    }

    /// Starts a [`grouped_allgather`](Self::grouped_allgather).
    pub fn grouped_allgather_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffers: Vec<B>,
    ) -> Pending<Vec<Gathered<B::Owned>>, Vec<B>> {
        let call = Call::new(name, Kind::Allgather);
        self.start(
            call,
            buffers,
            |buffers| Loan::read(&*buffers),
            |outputs, buffers| outputs.into_iter().zip(&buffers).map(gathered).collect(),
        )
    }

    /// Sends the first `splits[0]` rows to rank 0, the next `splits[1]` to rank 1, and so on, and
    /// returns the rows that came, in rank order. With no `splits` the rows must divide evenly.
    ///
    /// A rank that has joined sends nothing, and its split must be 0.
    ///
    /// ```
    /// let received = ringfuse::launch(2, |comm| match comm.rank() {
    ///     0 => comm.alltoall("tokens", &[1, 2, 3], Some(&[1, 2])),
    ///     _ => comm.alltoall("tokens", &[4, 5], None),
    /// })?;
    /// assert_eq!(received[0].as_slice(), [1, 4]);
    /// assert_eq!(received[1].as_slice(), [2, 3, 5]);
    /// assert_eq!(received[1].counts(), [2, 1]);
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    pub fn alltoall<B: Buffer + ?Sized>(
        &self,
        name: &str,
        buffer: &B,
        splits: Option<&[usize]>,
    ) -> Result<Gathered<B::Owned>> {
        let mut outputs =
            self.run(Call { name, kind: Kind::Alltoall, splits }, Loan::read([buffer]))?;
        Ok(gathered((outputs.remove(0), buffer)))
    }

    /// Starts an [`alltoall`](Self::alltoall).
    pub fn alltoall_async<B: Buffer + Send + 'static>(
        &self,
        name: &str,
        buffer: B,
        splits: Option<&[usize]>,
    ) -> Pending<Gathered<B::Owned>, B> {
        let call = Call { name, kind: Kind::Alltoall, splits };
        self.start(
            call,
            buffer,
            |buffer| Loan::read([&*buffer]),
            |mut outputs, buffer| gathered((outputs.remove(0), &buffer)),
        )
    }
}

fn gathered<B: Buffer + ?Sized>((output, input): (Output, &B)) -> Gathered<B::Owned> {
    Gathered::new(Shaped::new(input.adopt(output.storage), output.shape), output.counts)
}
