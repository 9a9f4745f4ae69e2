//! The constants on which both ends of a link must agree.

/// It starts each message of the handshake, and names the version of this protocol.
pub(crate) const MAGIC: &[u8] = b"ringfuse link 1\n";
/// How much longer a sealed message is than its text.
pub const TAG_BYTES: usize = 16;
/// The longest body of a record. It divides the chunks of the algorithms, so that a body can usually be
/// decrypted straight into its destination.
pub(crate) const BODY_BYTES: usize = 32 << 10;
/// The window with which a stream starts.
pub const MIN_WINDOW: usize = 4 << 20;
pub const MAX_WINDOW: usize = 64 << 20;
