//! Checkpoints: saves that are killed, damaged files, older and newer formats, and memory use.

use std::path::{Path, PathBuf};
use std::time::Duration;

use ringfuse::training::*;
use ringfuse::{Communicator, ErrorKind, Result};
use rustix::process::Signal;
use support::assert_mentions;
use support::program::{Running, rank_program};

use crate::{embeddings, job, same_on_all_ranks, share, steps};

pub fn save(comm: &Communicator, folder: &Path, number: u32) -> Result<PathBuf> {
    let (replicated, own) = ([number], vec![number; 100_000]);
    Checkpoint::new()
        .replicated("number", &replicated, &[])
        .part(comm.rank().to_string(), &own, &[own.len()])
        .save(comm, folder)
}

pub fn open(folder: &Path) -> Result<Option<StoredCheckpoint>> {
    let folder = folder.to_owned();
    job(2, move |comm| Result::<_>::Ok(StoredCheckpoint::open(comm, &folder))).remove(1)
}

/// The names in `folder`, apart from those of claims.
pub fn listing(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .filter(|name| !name.starts_with(".claim"))
        .collect();
    names.sort();
    names
}

#[test]
fn a_kill_at_any_moment_of_a_save_leaves_the_last_complete_checkpoint() {
    let program = rank_program(|| {
        let (comm, folder) = (ringfuse::init()?, PathBuf::from(std::env::var("FOLDER").unwrap()));
        let stored = StoredCheckpoint::open(&comm, &folder)?;
        let last = stored
            .map_or(Ok(0), |stored| stored.read("number").map(|number| number.as_slice()[0]))?;
        println!("started");
        (last + 1..)
            .try_for_each(|number| save(&comm, &folder, number).map(|_| println!("saved {number}")))
    });
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let (mut newest, mut interrupted) = (0, 0);
    for attempt in 0..100 {
        let job = format!("checkpoint test {} {attempt}", std::process::id());
        let settings = [("RINGFUSE_JOB", &job[..]), ("FOLDER", folder.path().to_str().unwrap())];
        let mut ranks = [0, 1, 2].map(|rank| Running::rank(&program, rank, 3, &settings));
        let killed = rng.usize(..3);
        ranks[killed].expect(if attempt % 10 == 0 { "saved" } else { "started" });
        std::thread::sleep(Duration::from_micros(rng.u64(..20_000)));
        ranks[killed].signal(Signal::KILL);
        for rank in &mut ranks {
            rank.finish();
            let saved =
                rank.seen.iter().filter_map(|(_, line)| line.strip_prefix("saved ")?.parse().ok());
            newest = saved.fold(newest, u32::max);
        }
        interrupted += usize::from(listing(folder.path())[0].starts_with(".partial"));
        let stored = open(folder.path()).unwrap().unwrap();
        let number = stored.read::<u32>("number").unwrap().as_slice()[0];
        assert!(number == newest || number == newest + 1, "{number} after {newest}");
        assert!(
            ["0", "1", "2"]
                .iter()
                .all(|part| stored.read::<u32>(part).unwrap().as_slice() == [number; 100_000])
        );
        newest = number;
    }
    println!("{interrupted} of 100 kills left a partial folder");
    assert!(interrupted > 0);
}

#[test]
fn damage_is_refused_with_the_file_and_the_reason_and_the_previous_one_is_whole() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage, &str); 7] = [
        ("rank-00001.safetensors", |bytes| bytes[5000] ^= 1, "\"1\" does not match its checksum"),
        ("rank-00001.safetensors", |bytes| bytes[12] ^= 1, "its header does not match"),
        ("rank-00000.safetensors", |bytes| bytes[7] = 0xff, "its header does not match"),
        (
            "rank-00000.safetensors",
            |bytes| bytes.truncate(100),
            "it has 100 bytes, but was saved with",
        ),
        ("rank-00001.safetensors", Vec::clear, "No such file"),
        ("manifest.json", |bytes| bytes.truncate(90), "it is damaged"),
        (
            "manifest.json",
            |bytes| *bytes = br#"{"format": "ringfuse checkpoint", "version": 3}"#.into(),
            "format version 3",
        ),
    ];
    for (file, damage, reason) in cases {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().to_owned();
        let save = move |numbers: std::ops::Range<u32>| {
            let root = root.clone();
            same_on_all_ranks(job(2, move |comm| {
                numbers.clone().map(|number| save(comm, &root, number)).collect::<Result<Vec<_>>>()
            }))
        };
        let paths = save(1..4);
        assert_eq!(listing(folder.path()), ["checkpoint-000002", "checkpoint-000003"]);
        let path = paths[2].join(file);
        let mut bytes = std::fs::read(&path).unwrap();
        damage(&mut bytes);
        if bytes.is_empty() { std::fs::remove_file(&path) } else { std::fs::write(&path, bytes) }
            .unwrap();

        let error = open(folder.path()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Checkpoint);
        assert_mentions(error, &[path.to_str().unwrap(), reason]);
        assert_eq!(
            open(&paths[1]).unwrap().unwrap().read::<u32>("number").unwrap().as_slice(),
            [2]
        );
        save(4..7);
        assert_eq!(paths[2].exists(), file == "manifest.json", "what cannot be read is kept");
    }
}

#[test]
fn a_save_that_cannot_be_right_fails_on_all_ranks_and_leaves_nothing() {
    let folder = std::sync::Arc::new(tempfile::tempdir().unwrap());
    assert!(open(&folder.path().join("new")).unwrap().is_none());
    job(2, move |comm| {
        let (rank, root) = ([comm.rank() as u8], folder.path());
        let mut model = steps::model(comm, "model", steps::ADAM, Strategy::new().accumulate(2))?;
        let mut checkpoint = Checkpoint::new();
        model.save(&mut checkpoint)?;
        checkpoint.save(comm, root)?;
        drop(checkpoint);
        for (result, expected) in [
            (
                Checkpoint::new().replicated("x", &rank, &[1]).save(comm, root),
                "\"x\" is saved as replicated, but differs",
            ),
            (Checkpoint::new().part("x", &rank, &[1]).save(comm, root), "ranks 0 and 1 both have"),
            (
                Checkpoint::new().part(rank[0].to_string(), &rank, &[comm.rank()]).save(comm, root),
                "do not fill the shape [0]",
            ),
            (Checkpoint::new().save(comm, "/dev/null/x"), "/dev/null/x"),
            (
                Checkpoint::new()
                    .save(comm, if rank == [0] { root } else { Path::new("/no/such") }),
                "must see the same folder",
            ),
        ] {
            assert_mentions(result.unwrap_err(), &[expected]);
        }
        comm.barrier()?;
        assert_eq!(listing(root), ["checkpoint-000001"]);

        let stored = StoredCheckpoint::open(comm, root)?.unwrap();
        let error = steps::model(comm, "model", Optimizer::sgd(1.0), Strategy::new())?
            .load(&stored)
            .unwrap_err();
        assert_mentions(error, &["\"model/state/table\" has the shape [180], but [0] is needed"]);
        assert_mentions(
            stored.read::<f64>("model/steps").unwrap_err(),
            &["is U64, but F64 is needed"],
        );
        let only_table = [("table", stored.read::<f32>("model/weights/table")?)];
        let mut smaller = Replica::new(comm, "model", only_table, steps::ADAM, Strategy::new())?;
        assert_mentions(smaller.load(&stored).unwrap_err(), &["which it now lacks"]);
        model.step(comm, Gradients::new())?;
        assert_mentions(
            model.save(&mut Checkpoint::new()).unwrap_err(),
            &["middle of an accumulation"],
        );
        Result::<_>::Ok(())
    });
}

/// The fixture has the first 8 steps on 2 ranks. Nothing can write this version any more.
#[test]
fn training_goes_on_from_a_checkpoint_of_version_1() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training/fixtures/version-1");
    let strategy = Strategy::new().local_sgd(2).outer_momentum(0.9);
    let run = move |comm: &Communicator,
                    stored: Option<StoredCheckpoint>,
                    steps: std::ops::Range<usize>| {
        let mut table = Embedding::new(comm, "table", embeddings::TABLE)?;
        let mut model = steps::model(comm, "model", Optimizer::sgd(0.1), strategy)?;
        stored.map(|stored| table.load(&stored).and(model.load(&stored))).transpose()?;
        for samples in steps.map(|step| share(step, comm.rank(), comm.size())) {
            embeddings::train(comm, &mut table, &samples)?;
            model.step(comm, steps::gradients(&model, &samples))?;
        }
        Result::<_>::Ok((table, model))
    };
    job(2, move |comm| {
        let stored = StoredCheckpoint::open(comm, &fixture)?;
        assert!(stored.is_some());
        let [resumed, uninterrupted] =
            [run(comm, stored, 8..12)?, run(comm, None, 0..12)?].map(|(mut table, model)| {
                [
                    embeddings::all_rows(comm, &mut table).unwrap(),
                    steps::flat(&model),
                    vec![model.steps() as f32],
                ]
                .concat()
            });
        crate::assert_close(&resumed, &uninterrupted);
        Result::<_>::Ok(())
    });
}

#[test]
fn saving_and_loading_need_little_memory_beyond_a_ranks_own_share() {
    let program = rank_program(|| {
        let mebibytes = |field| {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let line = status.lines().find(|line| line.starts_with(field)).unwrap();
            line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 10
        };
        let (comm, folder) = (ringfuse::init()?, std::env::var("FOLDER").unwrap());
        let mut table = Embedding::new(
            &comm,
            "table",
            EmbeddingOptions::new(1024, Optimizer::sgd(1.0)).parts(2),
        )?;
        (0..100).try_for_each(|batch| {
            table.lookup(&comm, &(batch * 600..(batch + 1) * 600).collect::<Vec<_>>()).map(drop)
        })?;
        let dense = [("w", ringfuse::Shaped::new(vec![1.0; 25 << 20], [25 << 20]))];
        let mut model = Replica::new(&comm, "model", dense, Optimizer::sgd(1.0), Strategy::new())?;
        // This sets the peak back to what is in use.
        std::fs::write("/proc/self/clear_refs", "5").unwrap();
        let (share, mut checkpoint) = (mebibytes("VmRSS"), Checkpoint::new());
        table.save(&mut checkpoint);
        model.save(&mut checkpoint).and(checkpoint.save(&comm, &folder))?;
        drop(checkpoint);
        let stored = StoredCheckpoint::open(&comm, &folder)?.unwrap();
        table.load(&stored).and(model.load(&stored))?;
        let extra = mebibytes("VmHWM") - share;
        println!("{extra} MiB beyond a share of {share} MiB");
        assert!(share > 200 && extra < 64);
        Ok(())
    });
    let (folder, job) =
        (tempfile::tempdir().unwrap(), format!("memory test {}", std::process::id()));
    let settings = [("RINGFUSE_JOB", &job[..]), ("FOLDER", folder.path().to_str().unwrap())];
    for mut rank in [0, 1].map(|rank| Running::rank(&program, rank, 2, &settings)) {
        println!("{}", rank.expect("beyond"));
        assert_eq!(rank.finish(), Some(0), "{}", rank.output());
    }
}

#[test]
fn saving_into_a_single_checkpoint_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().to_owned();
    for error in
        job(2, move |comm| Result::<_>::Ok(save(comm, &save(comm, &root, 1)?, 2).unwrap_err()))
    {
        assert_mentions(error, &["is a single checkpoint"]);
    }
}

#[test]
fn an_empty_path_is_refused_before_anything_is_written() {
    let (comm, before) = (ringfuse::init().unwrap(), listing(Path::new(".")));
    assert_mentions(save(&comm, Path::new(""), 1).unwrap_err(), &["is empty"]);
    assert_mentions(open(Path::new("")).unwrap_err(), &["is empty"]);
    assert!(
        listing(Path::new("."))
            .iter()
            .all(|name| !name.contains("checkpoint") || before.contains(name))
    );
}
