//! The timeline's file, in the Trace Event Format, and the thread that writes it.
//!
//! Each rank is a process of the trace, with a track for its batches and one for each name. The
//! format allows the closing bracket to be missing, so the file of a killed job opens too.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam::channel::{Receiver, Sender, bounded};
use foldhash::HashMap;
use serde_json::{Value, json};

use crate::error::{Error, Result, error};
use crate::protocol::{Key, Layout, Name, Negotiation, Rank, SetId, Signature, Trace};

/// A slow disk must not hold up the engine, so traces beyond this many are dropped.
const BACKLOG: usize = 1 << 16;
/// Beyond this many tracks, a name that comes again may get a second one.
const TRACKS: usize = 1 << 20;

pub(crate) struct Timeline {
    traces: Sender<Trace>,
    thread: JoinHandle<io::Result<()>>,
    path: String,
    dropped: usize,
}

impl Timeline {
    /// Leaves what the file holds until the timeline starts.
    pub fn open(path: &Path) -> Result<File> {
        File::options().append(true).create(true).open(path).map_err(|why| uncreatable(path, &why))
    }

    pub fn start(path: &Path, file: File, layout: Arc<Layout>) -> Result<Self> {
        let (traces, inbox) = bounded(BACKLOG);
        let thread = file.set_len(0).and_then(|()| {
            let (out, tracks) = (BufWriter::new(file), HashMap::default());
            let writer = Writer { out, layout, tracks, newest_track: 0, is_empty: true };
            std::thread::Builder::new().name("ringfuse-trace".into()).spawn(|| writer.run(inbox))
        });
        let thread = thread.map_err(|why| uncreatable(path, &why))?;
        Ok(Self { traces, thread, path: path.display().to_string(), dropped: 0 })
    }

    pub fn add(&mut self, trace: Trace) {
        self.dropped += usize::from(self.traces.try_send(trace).is_err());
    }

    /// Blocks until the file is complete.
    pub fn finish(self) -> Result<()> {
        let Self { traces, thread, path, dropped } = self;
        drop(traces);
        let why = match thread.join() {
            Ok(Ok(())) if dropped == 0 => return Ok(()),
            Ok(Ok(())) => format!("{dropped} batches came faster than they could be written"),
            Ok(Err(why)) => why.to_string(),
            Err(_) => "its thread panicked".to_owned(),
        };
        Err(error!(Config, "the timeline {path:?} is incomplete: {why}"))
    }
}

fn uncreatable(path: &Path, why: &io::Error) -> Error {
    error!(Config, "cannot create the timeline {path:?}: {why}")
}

#[derive(Clone, Copy)]
struct Track {
    pid: usize,
    tid: usize,
    /// When its last span ends. The spans of a track must not overlap.
    free_from: u64,
}

struct Writer {
    out: BufWriter<File>,
    layout: Arc<Layout>,
    /// A rank's batches have no key.
    tracks: HashMap<(Rank, Option<Key>), Track>,
    newest_track: usize,
    is_empty: bool,
}

impl Writer {
    fn run(mut self, inbox: Receiver<Trace>) -> io::Result<()> {
        self.out.write_all(b"[")?;
        for rank in 0..self.layout.size() {
            let (pid, name) = (rank + 1, self.layout.describe_rank(rank));
            self.event(
                &json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}),
            )?;
        }
        self.newest_track = self.layout.size();
        loop {
            if inbox.is_empty() {
                self.out.flush()?;
            }
            let Ok(trace) = inbox.recv() else { break };
            self.trace(&trace)?;
        }
        self.out.write_all(b"\n]\n")?;
        self.out.flush()
    }

    fn trace(&mut self, trace: &Trace) -> io::Result<()> {
        let &Trace { rank, bytes, decided, started, ended, ref operations } = trace;
        if let (Some(bytes), Some(first)) = (bytes, operations.first())
            && let Signature::Tensors { kind, .. } = &first.descriptor.signature
        {
            let args = json!({"operations": operations.len(), "bytes": bytes});
            self.span(rank, None, "batch", &kind.to_string(), [started, ended], args)?;
        }
        for Negotiation { descriptor, submitted, last } in operations {
            let key = Some(&descriptor.key);
            let title = match *last {
                last if last == rank => "came last".to_owned(),
                last => format!("waiting for rank {last}"),
            };
            let args = json!({"last_rank": last});
            self.span(rank, key, "negotiation", &title, [*submitted, decided], args)?;
            if started > decided {
                self.span(rank, key, "queue", "queued", [decided, started], json!({}))?;
            }
            if let (Some(bytes), Signature::Tensors { kind, dtype, shapes, .. }) =
                (bytes, &descriptor.signature)
            {
                let args = json!({
                    "type": dtype.to_string(),
                    "shape": format!("{:?}", shapes.first().map_or(&[][..], |shape| shape)),
                    "tensors": shapes.len(),
                    "batch_bytes": bytes,
                });
                self.span(rank, key, "transfer", &kind.to_string(), [started, ended], args)?;
            }
        }
        Ok(())
    }

    fn span(
        &mut self,
        rank: Rank,
        key: Option<&Key>,
        category: &str,
        title: &str,
        [start, end]: [u64; 2],
        args: Value,
    ) -> io::Result<()> {
        let id = (rank, key.cloned());
        let Track { pid, tid, free_from } = match self.tracks.get(&id) {
            Some(track) => *track,
            None => self.new_track(rank, key)?,
        };
        let start = start.max(free_from);
        let end = end.max(start);
        self.tracks.insert(id, Track { pid, tid, free_from: end });
        let [ts, dur] = [start, end - start].map(|nanoseconds| nanoseconds as f64 / 1e3);
        self.event(&json!({
            "ph": "X", "cat": category, "name": title, "pid": pid, "tid": tid,
            "ts": ts, "dur": dur, "args": args,
        }))
    }

    fn new_track(&mut self, rank: Rank, key: Option<&Key>) -> io::Result<Track> {
        if self.tracks.len() == TRACKS {
            self.tracks.clear();
        }
        let mut name = match key.map(|key| &key.name) {
            None => "(batches)".to_owned(),
            Some(Name::Tensor(name)) => name.to_string(),
            Some(Name::Barrier) => "(barrier)".to_owned(),
            Some(Name::Join) => "(join)".to_owned(),
            Some(Name::Set(ranks)) => format!("(process set of {ranks})"),
        };
        if let Some(Key { set: SetId(set @ 1..), .. }) = key {
            name += &format!(" (in process set {set})");
        }
        self.newest_track += 1;
        let (pid, tid) = (rank + 1, self.newest_track);
        self.event(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}))?;
        Ok(Track { pid, tid, free_from: 0 })
    }

    fn event(&mut self, event: &Value) -> io::Result<()> {
        self.out.write_all(if std::mem::take(&mut self.is_empty) { b"\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut self.out, event)?)
    }
}
