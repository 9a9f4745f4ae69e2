//! CUDA graphs. A graph is the work of its streams in the order of its capture, which keeps every dependency.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use crate::controls::require;
use crate::stream::Stream;

const GLOBAL: u32 = 0;
const UNJOINED: u32 = 904;

/// How many captures are open in the mode that restricts other threads too.
static GLOBAL_CAPTURES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

/// Queues one piece of work on the stream that replays the graph.
pub type Node = Arc<dyn Fn(&Stream) + Send + Sync>;

pub struct Capture {
    is_global: bool,
    nodes: Mutex<Vec<Node>>,
    /// The stream that has begun the capture comes first.
    streams: Mutex<Vec<Arc<Stream>>>,
}

/// A stream's part in a capture.
#[derive(Clone)]
pub struct Branch {
    capture: Arc<Capture>,
    /// The nodes for which the stream's next work waits, by their places in the capture.
    after: Vec<usize>,
}

impl Branch {
    pub fn add(&mut self, node: Node) {
        let mut nodes = self.capture.nodes.lock().unwrap();
        self.after.push(nodes.len());
        nodes.push(node);
    }

    /// Makes a stream wait for an event that was recorded at this point.
    pub fn lead(&self, stream: &Arc<Stream>) {
        let mut streams = self.capture.streams.lock().unwrap();
        require(!streams.is_empty(), "a stream waits for an event of a capture that has ended");
        match &mut *stream.branch.lock().unwrap() {
            Some(own) => {
                require(Arc::ptr_eq(&own.capture, &self.capture), "two captures are merged");
                own.after.extend(&self.after);
                own.after.sort_unstable();
                own.after.dedup();
            }
            none => {
                *none = Some(self.clone());
                streams.push(stream.clone());
            }
        }
    }
}

/// For a call that CUDA forbids on every thread while any of them captures, unless the thread has opted out.
pub fn check_unsafe_call(call: &str) {
    let breaks = MODE.get() == GLOBAL && GLOBAL_CAPTURES.load(SeqCst) > 0;
    require(!breaks, &format!("{call} breaks the capture of a graph"));
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> u32 {
    *mode = MODE.replace(*mode);
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: usize, status: &mut u32) -> u32 {
    *status = Stream::of(stream).is_capturing().into();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: usize, mode: u32) -> u32 {
    let (stream, is_global) = (Stream::of(stream), mode == GLOBAL);
    GLOBAL_CAPTURES.fetch_add(is_global.into(), SeqCst);
    let capture =
        Capture { is_global, nodes: Mutex::default(), streams: vec![stream.clone()].into() };
    *stream.branch.lock().unwrap() = Some(Branch { capture: capture.into(), after: Vec::new() });
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: usize, graph: &mut *mut Vec<Node>) -> u32 {
    let Branch { capture, after } = Stream::of(stream).branch.lock().unwrap().take().unwrap();
    GLOBAL_CAPTURES.fetch_sub(capture.is_global.into(), SeqCst);
    capture.streams.lock().unwrap().drain(..).for_each(|it| *it.branch.lock().unwrap() = None);
    let nodes = std::mem::take(&mut *capture.nodes.lock().unwrap());
    if after.len() < nodes.len() {
        return UNJOINED;
    }
    *graph = Box::into_raw(Box::new(nodes));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    instance: &mut *mut Vec<Node>,
    graph: &Vec<Node>,
    _flags: u64,
) -> u32 {
    *instance = Box::into_raw(Box::new(graph.clone()));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(instance: &Vec<Node>, stream: usize) -> u32 {
    instance.iter().for_each(|node| node(&Stream::of(stream)));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphDestroy(graph: *mut Vec<Node>) -> u32 {
    drop(unsafe { Box::from_raw(graph) });
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGraphExecDestroy(instance: *mut Vec<Node>) -> u32 {
    unsafe { cuGraphDestroy(instance) }
}
