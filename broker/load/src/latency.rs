//! Measures publish-to-delivery latency.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nsq_protocol::frame::FrameHeader;

use crate::{Frame, Nsq, PublishMethod, STALL_TIMEOUT, WireProtocol};

const INTERVAL: Duration = Duration::from_millis(1);

/// Publishes 1,000 messages a second for `duration`. Returns each message's latency in
/// microseconds, from just before its PUB until `consumer` has read it.
pub fn measure_latencies(
    (producer, consumer): (TcpStream, TcpStream),
    topic: &str,
    body_len: usize,
    duration: Duration,
) -> anyhow::Result<Vec<f64>> {
    let count = duration.div_duration_f64(INTERVAL).ceil() as u32;
    let (mut producer, mut consumer) =
        (BlockingConnection::new(producer)?, BlockingConnection::new(consumer)?);
    let start = Instant::now();
    let publish = move || {
        let mut body = vec![0; body_len];
        for index in 0..count {
            thread::sleep((INTERVAL * index).saturating_sub(start.elapsed()));
            body[..8].copy_from_slice(&start.elapsed().as_secs_f64().to_le_bytes());
            producer.send(&Nsq.encode_publish(topic, PublishMethod::Pub, &body))?;
            producer.read_frame()?;
        }
        anyhow::Ok(())
    };
    let receive = |_| {
        let data = consumer.read_frame()?;
        let Some(Frame::Message { id, body, .. }) = Nsq.decode_frame(&mut &data[..])? else {
            bail!("expected a message on the consumer's connection, received OK")
        };
        let send_time = f64::from_le_bytes(
            *body.first_chunk().context("a body is too short for its timestamp")?,
        );
        let latency = start.elapsed().as_secs_f64() - send_time;
        consumer.send(&[b"FIN ", id, b"\n"].concat())?;
        Ok(latency * 1e6)
    };
    thread::scope(|scope| {
        let publisher = scope.spawn(publish);
        let latencies = (0..count).map(receive).collect();
        publisher.join().expect("the publisher thread does not panic").and(latencies)
    })
}

/// Returns the given percentile of `values`, reordering them. Panics if `values` is empty.
pub fn compute_percentile(values: &mut [f64], percent: usize) -> f64 {
    *values.select_nth_unstable_by(values.len() * percent / 100, f64::total_cmp).1
}

struct BlockingConnection(BufReader<TcpStream>);

impl BlockingConnection {
    fn new(socket: TcpStream) -> anyhow::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(STALL_TIMEOUT))?;
        Ok(Self(BufReader::new(socket)))
    }

    fn send(&mut self, command: &[u8]) -> std::io::Result<()> {
        self.0.get_mut().write_all(command)
    }

    /// Returns the bytes of the next OK or message frame, and responds to heartbeats before it.
    fn read_frame(&mut self) -> anyhow::Result<Vec<u8>> {
        loop {
            let mut header = [0; FrameHeader::LEN];
            self.0.read_exact(&mut header).context("cannot read a frame from the broker")?;
            let mut bytes = vec![0; FrameHeader::parse(&header)?.frame_len()];
            bytes[..FrameHeader::LEN].copy_from_slice(&header);
            self.0.read_exact(&mut bytes[FrameHeader::LEN..])?;
            if !matches!(Nsq.decode_frame(&mut &bytes[..])?, Some(Frame::Heartbeat)) {
                return Ok(bytes);
            }
            self.send(Nsq::HEARTBEAT_RESPONSE)?;
        }
    }
}
