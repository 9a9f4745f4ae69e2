//! Where and how a thread is scheduled.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The processors on which the calling thread may run; none if the kernel does not say.
pub(crate) fn allowed() -> Vec<u16> {
    let Ok(mask) = sched_getaffinity(None) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).map(|cpu| cpu as u16).collect()
}

/// Lets the calling thread run anywhere. The kernel still keeps it within its cgroup's processors.
pub(crate) fn unpin() {
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    // Where this is forbidden the job is slower, and no less correct.
    let _ = sched_setaffinity(None, &all);
}
