//! How a front such as the Python package tells the engine where the program stands.

/// The stacks of a process's threads at one moment.
pub struct Stacks {
    /// The line on which the training loop stands, such as `train.py:42 in load`.
    pub line: Option<String>,
    /// The stacks of all threads, for people to read.
    pub text: String,
}

/// Takes the stacks. The engine calls this on a thread of its own, so it may block for a moment.
pub type StackSource = fn() -> Option<Stacks>;
