//! Processor affinity: the processors on which a thread may run.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Returns the processors on which the calling thread may run, or none if the kernel does not say.
pub(crate) fn allowed() -> Vec<u16> {
    let Ok(mask) = sched_getaffinity(None) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).map(|cpu| cpu as u16).collect()
}

/// How many cores this process can keep busy, given its affinity and its cgroup's quota. The hardware
/// threads of a core count once.
#[cfg(feature = "cli")]
pub(crate) fn cores() -> usize {
    let core_of = |cpu: u16| {
        let siblings = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        std::fs::read_to_string(siblings).unwrap_or_else(|_| cpu.to_string())
    };
    let cores: std::collections::HashSet<_> = allowed().into_iter().map(core_of).collect();
    let most = std::thread::available_parallelism().map_or(1, usize::from);
    if cores.is_empty() { most } else { cores.len().min(most) }
}

/// Lets the calling thread run anywhere. The kernel still keeps it within its cgroup's processors.
pub(crate) fn unpin() {
    let mut all = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
    // A failure is ignored. Where this call is forbidden, the job is slower but still correct.
    let _ = sched_setaffinity(None, &all);
}

pub(crate) fn current() -> usize {
    rustix::thread::sched_getcpu()
}

/// Moves the calling thread to an allowed processor that `is_free`, if there is one. Afterwards
/// the thread has the same affinity as before.
pub(crate) fn move_to(is_free: impl Fn(usize) -> bool) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut free = CpuSet::new();
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| allowed.is_set(cpu) && is_free(cpu))
        .for_each(|cpu| free.set(cpu));
    if free.count() > 0 && sched_setaffinity(None, &free).is_ok() {
        let _ = sched_setaffinity(None, &allowed);
    }
}
