//! Turns traces into the events of the Trace Event Format.
//!
//! Each rank is a process of the trace. It has one track for its batches, one for each name, and one for
//! the unnamed calls of each communicator.

use std::io::{self, Write};
use std::sync::Arc;

use foldhash::HashMap;
use proto::{
    Key, Kind, Layout, Name, Negotiation, Rank, SetId, Signature, Trace, WaitingOperation,
};
use serde_json::{Value, json};

/// Beyond this many tracks, a name that comes again may get a second one.
const TRACKS: usize = 1 << 20;
/// At most this many waits are added when the job fails.
const FAILED_WAITS: usize = 1 << 14;

/// A batch knows a transfer only by its receive, also on the rank that sends.
fn title_of(kind: &Kind) -> String {
    if kind.is_transfer() { "send/receive".to_owned() } else { kind.to_string() }
}

#[derive(Clone, Copy)]
struct Track {
    pid: usize,
    tid: usize,
    /// When the track's last span ends. The spans of a track must not overlap.
    free_from: u64,
}

pub(super) struct Events {
    /// The text that has not been taken yet. It always ends with a whole event.
    pub out: Vec<u8>,
    layout: Arc<Layout>,
    /// The track of a rank's batches has no key.
    tracks: HashMap<(Rank, Option<Key>), Track>,
    newest_track: usize,
    is_empty: bool,
}

impl Events {
    pub fn new(layout: Arc<Layout>) -> io::Result<Self> {
        let tracks = HashMap::default();
        let newest_track = layout.size();
        let mut events = Self { out: b"[".into(), layout, tracks, newest_track, is_empty: true };
        for rank in 0..newest_track {
            let pid = rank + 1;
            let name = events.layout.describe_rank(rank);
            events.event(
                &json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}),
            )?;
        }
        Ok(events)
    }

    /// Marks the time `at` at which the job has failed, and adds a span for each rank that was waiting.
    pub fn failure(&mut self, cause: &str, open: &[WaitingOperation], at: u64) -> io::Result<()> {
        let waits = open.iter().flat_map(|it| it.waiting.iter().map(move |rank| (rank, it)));
        for (rank, WaitingOperation { key, missing, waited, .. }) in waits.take(FAILED_WAITS) {
            let title = format!("waiting for {missing}");
            let start = at.saturating_sub(waited.as_nanos() as u64);
            self.span(
                rank,
                Some(key),
                "negotiation",
                &title,
                [start, at],
                json!({"failed": true}),
            )?;
        }
        let ts = at as f64 / 1e3;
        let args = json!({"error": cause});
        self.event(&json!({"ph": "i", "s": "g", "name": "the job has failed", "pid": 1, "ts": ts, "args": args}))
    }

    pub fn trace(&mut self, trace: &Trace) -> io::Result<()> {
        let &Trace { rank, bytes, is_planned, decided, started, ended, ref operations } = trace;
        if let Some(bytes) = bytes
            && let Some(first) = operations.first()
            && let Signature::Tensors { kind, .. } = &first.descriptor.signature
        {
            let args =
                json!({"operations": operations.len(), "bytes": bytes, "planned": is_planned});
            let title = if is_planned { format!("planned {kind}") } else { title_of(kind) };
            self.span(rank, None, "batch", &title, [started, ended], args)?;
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
            if let Some(bytes) = bytes
                && let Signature::Tensors { kind, tensors, .. } = &descriptor.signature
            {
                let args = json!({
                    "type": tensors.first().map(|first| first.dtype.to_string()),
                    "shape": format!("{:?}", tensors.first().map_or(&[][..], |first| &first.shape)),
                    "tensors": tensors.len(),
                    "batch_bytes": bytes,
                });
                self.span(rank, key, "transfer", &title_of(kind), [started, ended], args)?;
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
            Some(Name::Unnamed) => "(unnamed)".to_owned(),
            Some(Name::Barrier) => "(barrier)".to_owned(),
            Some(Name::Join) => "(join)".to_owned(),
            Some(Name::Close) => "(close)".to_owned(),
            Some(Name::Bucket) => "(buckets)".to_owned(),
            Some(Name::Recall) => "(recall)".to_owned(),
            Some(Name::Set(ranks)) => format!("(process set of {ranks})"),
            Some(Name::Send(envelope) | Name::Receive(envelope)) => format!("({envelope})"),
        };
        if let Some(Key { set: SetId(set @ 1..), .. }) = key {
            name += &format!(" (in process set {set})");
        }
        self.newest_track += 1;
        let pid = rank + 1;
        let tid = self.newest_track;
        self.event(&json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}))?;
        Ok(Track { pid, tid, free_from: 0 })
    }

    fn event(&mut self, event: &Value) -> io::Result<()> {
        self.out.write_all(if std::mem::take(&mut self.is_empty) { b"\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut self.out, event)?)
    }
}
