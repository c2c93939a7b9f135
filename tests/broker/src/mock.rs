//! Mock servers for a broker to connect to. They run until the test process exits.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::Stream;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

/// Listens on loopback, and runs `handle_connection` on a new thread for each connection.
pub fn serve(
    handle_connection: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static,
) -> SocketAddr {
    serve_at(LOOPBACK, handle_connection)
}

fn serve_at(
    ip: IpAddr,
    handle_connection: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind((ip, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let handle_connection = handle_connection.clone();
            thread::spawn(move || handle_connection(socket));
        }
    });
    address
}

/// An HTTP server that records its requests and responds through a callback.
pub struct HttpServer {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl HttpServer {
    /// Listens on loopback. `respond` maps the full text of a request to a status and a body.
    pub fn start(
        tls: Option<Arc<ServerConfig>>,
        respond: impl Fn(&str) -> (u16, String) + Clone + Send + 'static,
    ) -> Self {
        Self::start_at(LOOPBACK, tls, respond)
    }

    /// Like [`Self::start`], but listens on `ip`.
    pub fn start_at(
        ip: IpAddr,
        tls: Option<Arc<ServerConfig>>,
        respond: impl Fn(&str) -> (u16, String) + Clone + Send + 'static,
    ) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let request_log = requests.clone();
        let address = serve_at(ip, move |socket| {
            let mut stream = match tls.clone().map(|tls| ServerConnection::new(tls).unwrap()) {
                Some(connection) => Stream::new(StreamOwned::new(connection, socket)),
                None => Stream::new(socket),
            };
            let request = read_request(BufReader::new(stream.clone()))?;
            request_log.lock().unwrap().push(request.clone());
            let (status, body) = respond(&request);
            write!(stream, "HTTP/1.1 {status} \r\nConnection: close\r\n")?;
            write!(stream, "Content-Length: {}\r\n\r\n{body}", body.len())?;
            stream.flush()
        });
        Self { address, requests }
    }

    /// The full text of each request received so far.
    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(mut input: impl BufRead) -> io::Result<String> {
    let mut request = String::new();
    while input.read_line(&mut request)? > "\r\n".len() {}
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: "));
    input.take(length.map_or(0, |length| length.parse().unwrap())).read_to_string(&mut request)?;
    Ok(request)
}
