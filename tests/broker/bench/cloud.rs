//! Adds a cloud's network and disk latency to any server, without its cooperation.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// The latency of a link in each direction.
const LINK_DELAY: Duration = Duration::from_millis(1);
const FSYNC_DELAY: Duration = Duration::from_millis(3);

const CHUNK_LEN: usize = 256 << 10;
/// Far more than one `LINK_DELAY` holds, so that only a slow receiver blocks the sender.
const MAX_QUEUED_CHUNKS: usize = 256;

/// Where the servers of a load run.
#[derive(Clone, Copy, PartialEq)]
pub enum Environment {
    Loopback,
    Cloud,
}

impl Environment {
    /// Returns the command that must precede a server's own. It keeps the server's process id.
    pub fn build_wrapper(self) -> Vec<String> {
        let (script, delay) = (include_str!("delay_fsync.py"), FSYNC_DELAY.as_secs_f64());
        match self {
            Self::Loopback => Vec::new(),
            Self::Cloud => vec!["python3".into(), "-c".into(), script.into(), delay.to_string()],
        }
    }

    /// Returns the address at which other nodes reach `listen_address`. In the cloud, that is a
    /// proxy which runs until this process exits.
    pub fn expose_address(self, listen_address: SocketAddr) -> SocketAddr {
        if self == Self::Loopback {
            return listen_address;
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let proxy_address = listener.local_addr().unwrap();
        thread::spawn(move || {
            // If the server is down, the client sees its connection close.
            listener.incoming().for_each(|client| _ = relay_connection(client, listen_address));
        });
        proxy_address
    }
}

fn relay_connection(client: io::Result<TcpStream>, server_address: SocketAddr) -> io::Result<()> {
    let (client, server) = (client?, TcpStream::connect(server_address)?);
    forward_with_delay(client.try_clone()?, server.try_clone()?)?;
    forward_with_delay(server, client)
}

/// Reads and writes on separate threads, so that the delay does not limit the bandwidth.
fn forward_with_delay(mut source: TcpStream, mut destination: TcpStream) -> io::Result<()> {
    destination.set_nodelay(true)?;
    let (sender, chunks) = mpsc::sync_channel(MAX_QUEUED_CHUNKS);
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_LEN];
        while let Ok(len @ 1..) = source.read(&mut buffer)
            && sender.send((Instant::now() + LINK_DELAY, buffer[..len].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let result = chunks.into_iter().try_for_each(|(due_time, chunk): (Instant, Vec<u8>)| {
            thread::sleep(due_time.saturating_duration_since(Instant::now()));
            destination.write_all(&chunk)
        });
        destination.shutdown(if result.is_ok() { Shutdown::Write } else { Shutdown::Both })
    });
    Ok(())
}
