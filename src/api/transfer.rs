//! Send and receive.

use proto::Kind;

use super::call::{Call, UNNAMED};
use super::submit::{read, write};
use super::{Communicator, Pending};
use crate::buffer::{Buffer, BufferMut, Output};
use crate::error::Result;

/// # Send and receive
///
/// These concern only two ranks. A receive takes the oldest tensor that its source has sent to this rank
/// on this communicator with the same `tag`, so tensors with one tag arrive in the order in which they
/// were sent. If several receives could take a tensor, the oldest does. Any number of sends and receives
/// may be in flight, and they are independent of the order of the collectives. A rank may send to
/// itself, as it does at a periodic boundary in a job of one rank.
///
/// **Waiting.** A send or receive may be started any time before its match. It stalls only while a thread
/// or a task waits for it and no operation of any rank is matched. The job then fails at the
/// [stall timeout](crate::Config::stall_timeout). If all ranks are waiting, a warning soon says who waits for
/// whom. [`close`](Self::close) waits until each send and receive of this rank has been matched, or its
/// peer has closed too.
///
/// **Ranks that have left.** A receive fails with [`PeerExited`](crate::ErrorKind::PeerExited) once its
/// source has closed, but what the source sent before can still be received. A send to a rank that has
/// closed fails in the same way. If a rank closes after a send to it has already ended, the tensor is lost,
/// and the sender's `close` fails.
///
/// **Ranks that have joined.** A receive fails with [`Joined`](crate::ErrorKind::Joined) once its source
/// has [joined](Self::join) without sending. A receive from any rank fails once every other rank has
/// joined or closed, so start a send to this rank itself before such a receive. A send to a joined rank
/// goes to a receive that the rank started before it joined, or else to one that it starts after the join.
/// If such a send has no room for its copy and can get none before the join ends, waiting for it makes it
/// fail with `Joined` too.
impl Communicator {
    /// Sends `buffer` to the rank `to`.
    ///
    /// This does not wait for the receive, so two ranks may both send first. If the receive has not been
    /// started, ringfuse copies the tensor and sends the copy later. Each rank keeps at most
    /// [1 GiB](crate::Config::send_buffer) of such copies, in which a small tensor counts as 1 KiB. A send
    /// that would exceed the limit, and every later one, waits for its receive or for room. The copy
    /// of a tensor on a GPU is made on that GPU.
    ///
    /// ```
    /// ringfuse::launch(3, |comm| {
    ///     let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
    ///     let mut activations = vec![comm.rank() as f32; 1000];
    ///     comm.send(&activations, next, 0)?;
    ///     comm.receive(&mut activations, previous, 0)?;
    ///     assert_eq!(activations, [previous as f32; 1000]);
    ///     Ok::<_, ringfuse::Error>(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "MPI_Send", alias = "MPI_Bsend")]
    pub fn send<B: Buffer + ?Sized>(&self, buffer: &B, to: usize, tag: u64) -> Result<()> {
        self.run(Call::new(UNNAMED, Kind::Send { to, tag }), [buffer.locate()]).map(drop)
    }

    /// Starts a [`send`](Self::send). The handle gives the buffer back.
    #[doc(alias = "isend", alias = "MPI_Isend")]
    pub fn send_async<B: Buffer + Send + 'static>(
        &self,
        buffer: B,
        to: usize,
        tag: u64,
    ) -> Pending<B> {
        self.start(Call::new(UNNAMED, Kind::Send { to, tag }), buffer, read, |_, buffer| buffer)
    }

    /// Fills `buffer` with a tensor from the rank `from`, or from any rank if that is `None`. Returns the
    /// rank that sent the tensor.
    ///
    /// The two buffers must have the same element type and number of elements, and both be in host memory
    /// or both on GPUs. Otherwise the receive fails with [`Mismatch`](crate::ErrorKind::Mismatch) and its
    /// tensor is dropped, so that later receives still match their sends. The send does not fail.
    ///
    /// ```
    /// ringfuse::launch(3, |comm| {
    ///     if comm.rank() > 0 {
    ///         return comm.send(&(10 * comm.rank()), 0, 7);
    ///     }
    ///     for _worker in 1..3 {
    ///         let mut result = 0_usize;
    ///         let source = comm.receive(&mut result, None, 7)?;
    ///         assert_eq!(result, 10 * source);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<_, ringfuse::Error>(())
    /// ```
    #[doc(alias = "recv", alias = "MPI_Recv", alias = "MPI_ANY_SOURCE")]
    pub fn receive<B: BufferMut + ?Sized>(
        &self,
        buffer: &mut B,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<usize> {
        let call = Call::new(UNNAMED, Kind::Receive { from: from.into(), tag });
        self.run(call, [buffer.locate_mut()]).map(source)
    }

    /// Starts a [`receive`](Self::receive). The handle gives back the buffer, and the rank that sent its
    /// elements.
    #[doc(alias = "irecv", alias = "MPI_Irecv")]
    pub fn receive_async<B: BufferMut + Send + 'static>(
        &self,
        buffer: B,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Pending<(B, usize), B> {
        let call = Call::new(UNNAMED, Kind::Receive { from: from.into(), tag });
        self.start(call, buffer, write, |outputs, buffer| (buffer, source(outputs)))
    }
}

fn source(outputs: Vec<Output>) -> usize {
    outputs[0].source.expect("a receive has a source")
}
