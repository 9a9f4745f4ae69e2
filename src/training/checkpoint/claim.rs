//! Lets only one job save to a folder, from its first save until it ends.
//!
//! A *claim* is a numbered file in the folder, which names a job and one of its processes, the *holder*.
//! Only the newest claim counts. A job takes the folder over by creating the file with the next number,
//! which only one job can do. It may try that once the holder has ended, or if it is a later generation
//! of the holder's own job.
//!
//! A file lock would not do. A frozen rank that its job has dropped would keep it, a dead host keeps it on
//! NFS 3, and many cluster file systems are mounted with locks that other hosts do not see.
//!
//! A holder on another host counts as ended once it has been silent for its *lease*, so it may in truth
//! be frozen. That does no harm, because [`folder`] lets no save finish under a claim that has been
//! replaced.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::holder::{self, Claim, Holder};
use super::{allgather_results, folder, on_rank_zero, with_path};
use crate::engine::JobScope;
use crate::{Communicator, Result};

/// Claims `root` for the job of `comm`, unless it has that folder already, and returns the number of
/// the claim. All ranks must call this.
pub(super) fn acquire(comm: &Communicator, root: &Path) -> Result<u64> {
    let job = comm.engine().job();
    let holder = Holder::of(&job);
    let all = allgather_results(comm, Ok((holder.id, holder.newest_seen(root))))?;
    let seen = all.iter().filter_map(|&(_, seen)| seen).max();
    let is_ours = |claim: &Claim| {
        claim.generation == job.generation && all.iter().any(|&(id, _)| id == claim.holder)
    };
    on_rank_zero(comm, || {
        folder::create(root)?;
        loop {
            let newest = folder::claims(root)?.pop();
            let number = newest.as_ref().map_or(0, |(number, _)| *number);
            let claim = newest.as_ref().and_then(|(_, path)| Claim::read(path));
            match claim.filter(|claim| claim.job == job.id) {
                Some(claim) if claim.generation < job.generation => {}
                Some(claim) if is_ours(&claim) => return Ok(number),
                _ => check_is_free(root, newest.map(|(_, path)| path), &job, seen)?,
            }
            // The next round finds out whose claim has won.
            try_claim(root, number + 1, &job)?;
        }
    })
}

/// Passes the claim on `root` to this generation of an elastic job, if an earlier one has it. Its
/// holder may be gone, and the folder would then be free until the next save. All ranks must call this.
pub(super) fn renew(comm: &Communicator, root: &Path) -> Result<()> {
    let job = comm.engine().job();
    let is_earlier = |claim: Claim| claim.job == job.id && claim.generation < job.generation;
    on_rank_zero(comm, || match folder::claims(root)?.pop() {
        Some((number, path)) if Claim::read(&path).is_some_and(is_earlier) => {
            try_claim(root, number + 1, &job)
        }
        _ => Ok(()),
    })
}

/// Fails if the holder of the claim at `path` is running, or if the folder has a checkpoint that is newer
/// than the newest that this job has `seen` there.
fn check_is_free(
    root: &Path,
    path: Option<PathBuf>,
    job: &JobScope,
    seen: Option<u64>,
) -> Result<(), String> {
    let is_running = path.as_deref().map(|path| is_running(root, path)).transpose()?;
    let other = match path.as_deref().and_then(Claim::read) {
        Some(claim) if claim.job == job.id => format!("another process set ({})", claim.process),
        Some(claim) => format!("job {} ({})", claim.job, claim.process),
        None => "another job".to_owned(),
    };
    let why = match folder::checkpoints(root)?.pop() {
        _ if is_running == Some(true) => {
            format!("{other} saves to this folder, and is still running. End it first")
        }
        Some((number, _)) if seen.is_some_and(|seen| number > seen) => format!(
            "{other} has saved {} here since this job last used the folder. Open that checkpoint first",
            folder::name_of(number)
        ),
        _ => return Ok(()),
    };
    Err(with_path(root)(format!("{why}, or give this job a folder of its own")))
}

/// Whether the holder of the claim at `path` is running. For a holder on another host, this waits for its
/// next heartbeat. It compares no clocks, because those of two hosts may differ.
fn is_running(root: &Path, path: &Path) -> Result<bool, String> {
    let (start, mut previous) = (Instant::now(), None);
    loop {
        // Opening the file makes a network file system fetch its current times.
        let beat = match File::open(path).and_then(|file| file.metadata()?.modified()) {
            // A newer claim has replaced it.
            Err(why) if why.kind() == ErrorKind::NotFound && !path.is_symlink() => {
                return Ok(false);
            }
            beat => beat.map_err(with_path(path))?,
        };
        if beat == holder::ENDED {
            return Ok(false);
        }
        // A claim is empty until its holder has written it, which also changes its time.
        let claim = Claim::read(path);
        if let Some(is_running) = claim.as_ref().and_then(|it| it.is_running_on_this_host(root)) {
            return Ok(is_running);
        } else if previous.replace(beat).is_some_and(|previous| previous != beat) {
            return Ok(true);
        } else if start.elapsed() > claim.map_or(holder::LEASE, |claim| claim.lease()) {
            return Ok(false);
        }
        std::thread::sleep(holder::HEARTBEAT / 10);
    }
}

/// Makes the claim with this number, unless another job has just made it.
fn try_claim(root: &Path, number: u64, job: &JobScope) -> Result<(), String> {
    let (path, holder) = (folder::claim_path(root, number), Holder::of(job));
    // This comes first, or a job that reads the claim at once would take its holder for dead.
    let heartbeat = holder.heartbeat().map_err(with_path(&path))?;
    let text = serde_json::to_vec(&holder.claim(job, root)).map_err(with_path(&path))?;
    let mut file = match File::create_new(&path) {
        Err(why) if why.kind() == ErrorKind::AlreadyExists => return Ok(()),
        file => file.map_err(with_path(&path))?,
    };
    if let Err(why) = file.write_all(&text).and_then(|()| file.sync_all()) {
        let _ = fs::remove_file(&path);
        return Err(with_path(&path)(why));
    }
    let _ = heartbeat.send(std::path::absolute(&path).unwrap_or(path));
    folder::remove_leftovers(root, number)
}
