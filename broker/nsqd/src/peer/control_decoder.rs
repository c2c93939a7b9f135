//! Decodes discovery's frames. A large one, which is a desired state, would stall the broker.

use std::io;
use std::sync::{LazyLock, mpsc};

use bytes::Bytes;
use nsq_link::Link;
use nsq_peer::ToBroker;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;

/// A longer frame is decoded on the thread of [`REQUESTS`].
const MAX_INLINE_FRAME_LEN: usize = 64 << 10;

type DecodeResult = serde_json::Result<ToBroker>;

/// One thread, because glibc keeps freed memory in the arena of the thread that allocated it. In the
/// blocking pool, each thread would come to hold the memory of a desired state.
static REQUESTS: LazyLock<mpsc::Sender<(Bytes, oneshot::Sender<DecodeResult>)>> =
    LazyLock::new(|| {
        let (sender, receiver) = mpsc::channel::<(Bytes, oneshot::Sender<_>)>();
        std::thread::spawn(move || {
            for (bytes, result_sender) in receiver {
                _ = result_sender.send(serde_json::from_slice(&bytes));
            }
        });
        sender
    });

/// Holds the frame of one link that is being decoded.
#[derive(Default)]
pub struct ControlDecoder(Option<oneshot::Receiver<DecodeResult>>);

impl ControlDecoder {
    /// Receives the next frame from `link`. It is cancel safe.
    pub async fn receive_frame<S: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        link: &mut Link<S>,
    ) -> io::Result<ToBroker> {
        if self.0.is_none() {
            let bytes = link.receive_bytes().await?;
            if bytes.len() <= MAX_INLINE_FRAME_LEN {
                return Ok(serde_json::from_slice(&bytes)?);
            }
            let (sender, receiver) = oneshot::channel();
            // If the thread has ended, `receiver` fails.
            _ = REQUESTS.send((bytes, sender));
            self.0 = Some(receiver);
        }
        let result = self.0.as_mut().expect("a frame is being decoded").await;
        self.0 = None;
        Ok(result.map_err(io::Error::other)??)
    }
}
