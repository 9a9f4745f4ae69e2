//! The folder of checkpoints: which job may save to it, who may read it meanwhile, and what `open` makes
//! of a path that leads to no whole checkpoint.

// `rank_program` finds the test by the name of its closure.
#![allow(clippy::redundant_closure)]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};

use ringfuse::training::{Checkpoint, StoredCheckpoint};
use ringfuse::{Communicator, ErrorKind, Result};
use rustix::process::Signal;
use support::program::{Running, rank_program};
use support::{assert_mentions, within_deadline};

use crate::checkpoints::{listing, open, save};
use crate::{job, same_on_all_ranks};

/// A job of one rank, beside any others in this process.
fn new_job() -> Communicator {
    ringfuse::init().unwrap()
}

/// Tries a save in a new job of two ranks, which must both be refused.
fn refusal(root: &Path) -> String {
    let (root, before) = (root.to_owned(), listing(root));
    same_on_all_ranks(job(2, move |comm| -> Result<_> {
        let error = save(comm, &root, 99).unwrap_err();
        assert_eq!((error.kind(), &listing(&root)), (ErrorKind::Checkpoint, &before));
        Ok(error.to_string())
    }))
}

fn number_in(stored: &StoredCheckpoint) -> u32 {
    stored.read("number").unwrap().as_slice()[0]
}

#[test]
fn a_folder_belongs_to_one_job_from_its_first_save_until_it_closes() {
    let (folder, first) = (tempfile::tempdir().unwrap(), new_job());
    for number in 1..3 {
        save(&first, folder.path(), number).unwrap();
        assert_mentions(refusal(folder.path()), &[&format!("pid {}", std::process::id())]);
        assert_eq!(number_in(&open(folder.path()).unwrap().unwrap()), number);
    }
    first.close().unwrap();
    save(&new_job(), folder.path(), 3).unwrap();
    assert_eq!(listing(folder.path()), ["checkpoint-000002", "checkpoint-000003"]);
}

#[test]
fn a_copy_of_a_running_jobs_folder_is_free() {
    let ([folder, copy], first) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), new_job());
    save(&first, folder.path(), 1).unwrap();
    let mut command = std::process::Command::new("cp");
    assert!(command.arg("-rT").arg(folder.path()).arg(copy.path()).status().unwrap().success());
    save(&new_job(), copy.path(), 2).unwrap();
    save(&first, folder.path(), 3).unwrap();
}

#[test]
fn of_jobs_that_start_together_exactly_one_saves() {
    for _ in 0..10 {
        let (folder, together) = (tempfile::tempdir().unwrap(), Barrier::new(4));
        let saves = within_deadline(move || {
            let run = |number| {
                let comm = new_job();
                together.wait();
                let paths = [(); 2].map(|()| save(&comm, folder.path(), number).ok());
                together.wait();
                let stored = |path| StoredCheckpoint::open(&comm, path).unwrap().unwrap();
                paths.iter().flatten().filter(|path| number_in(&stored(*path)) == number).count()
            };
            let mut saves = std::thread::scope(|scope| {
                [0, 1, 2, 3].map(|job| scope.spawn(move || run(job))).map(|it| it.join().unwrap())
            });
            saves.sort();
            saves
        });
        assert_eq!(saves, [0, 0, 0, 2]);
    }
}

#[test]
fn process_sets_with_no_rank_in_common_cannot_share_a_folder() {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    job(2, move |comm| -> Result<_> {
        let alone = comm.process_set([comm.rank()])?;
        if comm.rank() == 1 {
            save(&alone, folder.path(), 1)?;
        }
        save(comm, folder.path(), 2)?;
        if comm.rank() == 0 {
            assert_mentions(save(&alone, folder.path(), 3).unwrap_err(), &["another process set"]);
        }
        comm.barrier()
    });
}

#[test]
fn a_job_cannot_save_over_work_that_it_has_not_seen() {
    let (folder, late) = (tempfile::tempdir().unwrap(), new_job());
    assert!(StoredCheckpoint::open(&late, &folder).unwrap().is_none());
    save(&new_job(), folder.path(), 1).unwrap();
    assert_mentions(save(&late, folder.path(), 2).unwrap_err(), &["has saved checkpoint-000001"]);
    StoredCheckpoint::open(&late, &folder).unwrap();
    save(&late, folder.path(), 2).unwrap();
}

/// Saves once, and again whenever it has been frozen and resumed. Its forked child outlives it.
#[allow(unsafe_code)]
fn save_and_wait() -> Result<()> {
    let (comm, folder) = (ringfuse::init()?, PathBuf::from(std::env::var("FOLDER").unwrap()));
    save(&comm, &folder, 1)?;
    let ended = std::ffi::CString::new(folder.to_str().unwrap()).unwrap();
    // SAFETY: the child makes only system calls, until the test removes the folder.
    unsafe {
        if libc::fork() == 0 {
            libc::close(1);
            libc::close(2);
            while libc::access(ended.as_ptr(), libc::F_OK) == 0 {
                libc::usleep(50_000);
            }
            libc::_exit(0);
        }
    }
    println!("saved");
    while !folder.join("again").exists() {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    save(&comm, &folder, 2).map(drop)
}

fn start_saver(program: &[String], folder: &Path) -> Running {
    let folder = folder.to_str().unwrap();
    let mut saver = Running::rank(program, 0, 1, &[("RINGFUSE_JOB", folder), ("FOLDER", folder)]);
    saver.expect("saved");
    saver
}

/// Makes the first claim on `folder` look like that of a job on another host.
fn move_claim_to_another_host(folder: &Path, lease_seconds: u64) {
    let path = folder.join(".claim-000001");
    let mut claim: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    claim["host"] = "another".into();
    claim["lease_seconds"] = lease_seconds.into();
    fs::write(path, claim.to_string()).unwrap();
}

#[test]
fn a_frozen_job_keeps_its_folder_and_a_killed_one_does_not_even_if_its_child_lives() {
    let program = rank_program(|| save_and_wait());
    let folder = tempfile::tempdir().unwrap();
    let mut first = start_saver(&program, folder.path());
    first.stop();
    assert_mentions(refusal(folder.path()), &[&format!("pid {}", first.pid())]);
    first.signal(Signal::KILL);
    first.finish();
    save(&new_job(), folder.path(), 2).unwrap();
}

#[test]
fn a_job_on_another_host_keeps_its_folder_until_it_falls_silent_and_then_saves_no_more() {
    let program = rank_program(|| save_and_wait());
    let folder = tempfile::tempdir().unwrap();
    let mut first = start_saver(&program, folder.path());
    move_claim_to_another_host(folder.path(), 100);
    assert_mentions(refusal(folder.path()), &[&format!("pid {}", first.pid())]);

    first.stop();
    move_claim_to_another_host(folder.path(), 1);
    let root = folder.path().to_owned();
    job(2, move |comm| save(comm, &root, 7));
    fs::write(folder.path().join("again"), "").unwrap();
    first.signal(Signal::CONT);
    let second = format!("pid {}", std::process::id());
    assert_mentions(first.expect("error: "), &["has saved checkpoint-000002", &second]);
    assert_eq!(number_in(&open(folder.path()).unwrap().unwrap()), 7);
}

#[test]
fn a_checkpoint_stays_while_it_is_open() {
    let (folder, writer) = (tempfile::tempdir().unwrap(), new_job());
    let save = |number| save(&writer, folder.path(), number).unwrap();
    save(1);
    let stored = open(folder.path()).unwrap().unwrap();
    (2..5).for_each(|number| drop(save(number)));
    assert_eq!(number_in(&stored), 1);
    assert_eq!(listing(folder.path()).len(), 3);
}

#[test]
fn a_reader_always_gets_a_whole_checkpoint_while_their_job_replaces_them() {
    let (folder, is_done) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
    let (writer, root, stops) = (new_job(), folder.path().to_owned(), is_done.clone());
    let save = move |root: &Path, number: u32| {
        let number = [number];
        Checkpoint::new().replicated("number", &number, &[]).keep(1).save(&writer, root).unwrap();
    };
    save(&root, 0);
    let writing = std::thread::spawn(move || {
        (1..).take_while(|_| !stops.load(Relaxed)).for_each(|number| save(&root, number));
    });
    let root = folder.path().to_owned();
    same_on_all_ranks(job(2, move |comm| -> Result<_> {
        let mut numbers = vec![0];
        while numbers[numbers.len() - 1] < 100 {
            numbers.push(number_in(&StoredCheckpoint::open(comm, &root)?.unwrap()));
        }
        assert!(numbers.is_sorted());
        Ok(numbers)
    }));
    is_done.store(true, Relaxed);
    writing.join().unwrap();
}

#[test]
fn a_damaged_or_mistyped_path_is_an_error_and_never_a_fresh_start() {
    const NEWEST: &str = "checkpoint-000002";
    fn remove(root: &Path, files: &[&str]) {
        files.iter().for_each(|file| fs::remove_file(root.join(NEWEST).join(file)).unwrap());
    }
    fn rename(root: &Path, name: &str) {
        fs::rename(root.join(NEWEST), root.join(name)).unwrap();
    }
    const FILES: [&str; 3] = ["manifest.json", "rank-00000.safetensors", "rank-00001.safetensors"];
    type Damage = fn(&Path);
    let cases: [(Damage, &str, &str); 11] = [
        (|root| remove(root, &FILES[..2]), NEWEST, "manifest.json: No such file"),
        (|root| remove(root, &FILES), NEWEST, "manifest.json: No such file"),
        (|root| remove(root, &FILES), ".", "manifest.json: No such file"),
        (
            |root| {
                remove(root, &FILES[..2]);
                rename(root, "best");
            },
            "best",
            "manifest.json: No such file",
        ),
        (|_| (), "checkpoint-2", "there is no such checkpoint"),
        (|_| (), "chekpoint-000002", "there is no such checkpoint"),
        (|_| (), "mistyped/checkpoint-000002", "there is no such checkpoint"),
        (
            |root| std::os::unix::fs::symlink("unmounted", root.join("link")).unwrap(),
            "link/run",
            "is a link to nothing",
        ),
        (|root| rename(root, "checkpoint-000002.tmp"), ".", "checkpoint-000002.tmp may be newer"),
        (|root| rename(root, "checkpoint-1"), ".", "checkpoint-1 may be newer"),
        (
            |root| {
                let older = root.join("checkpoint-000001");
                FILES.iter().for_each(|it| fs::rename(older.join(it), root.join(it)).unwrap());
            },
            ".",
            "is a checkpoint, but also holds",
        ),
    ];
    for (damage, path, reason) in cases {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().to_owned();
        job(2, move |comm| save(comm, &root, 1).and(save(comm, &root, 2)));
        damage(folder.path());
        assert_mentions(open(&folder.path().join(path)).expect_err(path), &[reason]);
    }
}

#[test]
fn ranks_that_see_different_folders_are_refused() {
    // The numbers that are saved into each rank's folder.
    let cases: [([&[u32]; 2], &str); 3] = [
        ([&[], &[1]], "rank 1 sees checkpoint-000001"),
        ([&[1], &[1, 2]], "rank 1 sees checkpoint-000002"),
        ([&[1], &[2]], "has other contents on rank 1"),
    ];
    for (numbers, reason) in cases {
        job(2, move |comm| -> Result<_> {
            let (folder, alone) = (tempfile::tempdir().unwrap(), comm.process_set([comm.rank()])?);
            for &number in numbers[comm.rank()] {
                save(&alone, folder.path(), number)?;
            }
            assert_mentions(StoredCheckpoint::open(comm, &folder).unwrap_err(), &[reason]);
            comm.barrier()
        });
    }
}
