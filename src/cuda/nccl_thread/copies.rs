//! Copies the tensor of a send that has no receive yet, so that its caller need not wait.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use proto::Rank;

use super::state::NcclThread;
use crate::cuda::device::Allocation;
use crate::cuda::device::kernel_args::{Conversion, Format, Pass};
use crate::cuda::stream_sync::StreamSync;
use crate::engine::DeviceOperands;
use crate::error::Result;

impl NcclThread {
    /// Returns when the device has made the copy. If the device has no memory for it, `copy` stays empty.
    /// So it does for a captured send, whose values do not exist yet.
    #[allow(unsafe_code)]
    pub fn copy_send(
        &mut self,
        rank: Rank,
        send: Arc<StreamSync>,
        copy: Arc<StreamSync>,
    ) -> Result<()> {
        if send.is_captured {
            return Ok(());
        }
        self.gpus.copies.push(copy.clone());
        self.wait_until_idle()?;
        self.free_unused_memory();
        let device = self.device(rank, send.device() as u16)?;
        let Ok(memory) = Allocation::new(&device.stream, send.input_bytes()) else { return Ok(()) };
        let memory = copy.copy.get_or_init(|| memory);
        let mut pass = Pass::new(Conversion::copy(Format::U8));
        pass.add(send.addresses()[0].input, memory.address(), memory.bytes);

        // As in `launch`, an engine that fails the job either stops this at the wait, or sees the flag.
        self.shared.launches.is_launching.store(true, SeqCst);
        self.wait_until(|_| Ok(true))?;
        StreamSync::wait_for_inputs(std::slice::from_ref(&send), &device.stream)?;
        // SAFETY: both ranges are on this device. This thread frees the copy only when the device is
        // idle. The engine keeps the caller's buffer alive until this task has ended, or until the
        // caller's streams wait for this one.
        unsafe { device.launch(&pass, &device.stream) }?;
        let done = device.stream.record_event()?;
        self.shared.launches.is_launching.store(false, SeqCst);
        self.wait_until(|_| done.is_done())
    }
}
