//! The application in the tests' pods. It publishes numbered messages to its sidecar and reports
//! each response to the test's verifier immediately, so that the record survives the pod and its
//! node.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::{self, sleep};
use std::time::Duration;

use clap::Parser;
use nsq_broker_tests::wire;
use nsq_cluster_tests::Body;
use parking_lot::Mutex;
use tokio::signal::unix::{SignalKind, signal};

/// Held from a publish until its report, so that SIGTERM leaves no message with an unknown outcome.
static PUBLISH_LOCK: Mutex<()> = Mutex::new(());

#[derive(Parser)]
struct Options {
    #[arg(long)]
    verifier: SocketAddr,
    #[arg(long, env = "HOSTNAME")]
    name: String,
    #[arg(long, default_value = "orders")]
    topic: String,
    /// The number of publishes to attempt.
    #[arg(long, default_value_t = u64::MAX)]
    count: u64,
    #[arg(long, default_value = "0s")]
    interval: humantime::Duration,
    #[arg(long)]
    defer: Option<humantime::Duration>,
    #[arg(long, default_value_t = 0)]
    padding: usize,
    /// Publish JSON, for topics whose settings read message fields.
    #[arg(long)]
    json: bool,
    /// Keep running after the last publish.
    #[arg(long)]
    keep_running: bool,
    #[arg(long)]
    ignore_sigterm: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let options = Options::parse();
    let mut terminate = signal(SignalKind::terminate())?;
    let ignore_sigterm = options.ignore_sigterm;
    thread::spawn(move || {
        produce(&options).expect("the connection to the verifier failed");
        if !options.keep_running {
            std::process::exit(0);
        }
    });
    while terminate.recv().await.is_some() && ignore_sigterm {}
    let _guard = PUBLISH_LOCK.lock();
    std::process::exit(0)
}

fn produce(options: &Options) -> io::Result<()> {
    let mut verifier = TcpStream::connect(options.verifier)?;
    verifier.set_nodelay(true)?;
    let line = match options.defer {
        Some(delay) => format!("DPUB {} {}", options.topic, delay.as_millis()),
        None => format!("PUB {}", options.topic),
    };
    let mut sidecar = None;
    for number in 0..options.count {
        let body = Body::new(&options.name, number);
        let text = if options.json { body.to_json() } else { body.to_string() };
        let command =
            wire::encode_command(&line, format!("{text} {}", "x".repeat(options.padding)));
        let guard = PUBLISH_LOCK.lock();
        let response =
            publish(&mut sidecar, &command).unwrap_or_else(|error| format!("{:?}", error.kind()));
        verifier.write_all(format!("{response} {body}\n").as_bytes())?;
        drop(guard);
        if response != "OK" {
            sidecar = None;
            sleep(Duration::from_millis(20));
        }
        if number == 0 {
            // The verifier sends one byte when the producer may continue.
            verifier.read_exact(&mut [0])?;
        }
        sleep(*options.interval);
    }
    Ok(())
}

/// Sends `command`, connecting first if necessary, and returns the first word of the response.
fn publish(sidecar: &mut Option<TcpStream>, command: &[u8]) -> io::Result<String> {
    let socket = match sidecar {
        Some(socket) => socket,
        None => {
            let socket = sidecar.insert(TcpStream::connect("127.0.0.1:4150")?);
            socket.set_nodelay(true)?;
            socket.write_all(wire::MAGIC)?;
            socket
        }
    };
    socket.write_all(command)?;
    loop {
        let mut size = [0; 4];
        socket.read_exact(&mut size)?;
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        socket.read_exact(&mut frame)?;
        match String::from_utf8_lossy(&frame[4..]).split(' ').next().unwrap_or_default() {
            wire::HEARTBEAT => socket.write_all(b"NOP\n")?,
            response => return Ok(response.to_owned()),
        }
    }
}
