//! Closes connections without losing the last response.

use std::time::Duration;

use tokio::io::{self, AsyncWriteExt};

use tokio::time::timeout;

use super::Stream;

/// How long a client has to read the last response and close its side.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);

/// Encodes the cause of a rejection as an error response in a port's protocol.
pub type RejectionEncoder = fn(String) -> Vec<u8>;

/// Logs `cause`, sends it to the client, and closes the connection.
pub async fn reject_connection(stream: Stream, cause: String, encode_rejection: RejectionEncoder) {
    tracing::warn!("rejecting a connection: {cause}");
    close_gracefully(stream, &encode_rejection(cause)).await;
}

/// Sends `last_response`, shuts down the write side and discards the remaining input. Closing with
/// unread input would reset the connection, which can discard the response.
pub async fn close_gracefully(mut stream: Stream, last_response: &[u8]) {
    let close = async {
        stream.write_all(last_response).await?;
        stream.shutdown().await?;
        io::copy_buf(&mut io::BufReader::with_capacity(1024, stream), &mut io::sink()).await
    };
    let _ = timeout(LINGER_TIMEOUT, close).await;
}
