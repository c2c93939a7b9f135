//! Adapts a client stream to the plain sockets that the generator polls.

use std::any::Any;
use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;

use nsq_client::Stream;
use tokio::net::UnixStream;

/// Converts `stream` to a plain socket. A TLS, compressed or forwarded stream is proxied through a
/// socket pair by a background task.
pub fn into_plain_socket(mut stream: Stream) -> io::Result<TcpStream> {
    if (&*stream as &dyn Any).is::<tokio::net::TcpStream>() {
        let plain = (stream as Box<dyn Any>).downcast::<tokio::net::TcpStream>();
        return plain.expect("its type was checked").into_std();
    }
    let (generator_end, mut proxy_end) = UnixStream::pair()?;
    tokio::spawn(async move {
        tokio::io::copy_bidirectional_with_sizes(&mut proxy_end, &mut stream, 64 << 10, 64 << 10)
            .await
    });
    Ok(OwnedFd::from(generator_end.into_std()?).into())
}
