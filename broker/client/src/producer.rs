//! Publishes messages over TCP.

use std::time::Duration;

use anyhow::bail;
use futures::FutureExt;
use nsq_protocol::{Bodies, frame};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::connection::check_name;
use crate::frame_reader::{FrameReader, OwnedFrame};
use crate::{Client, Stream};

/// Publishes to one broker at a time. Connects on demand, and moves to the next address after a
/// failure.
pub struct Producer {
    client: Client,
    /// Interchangeable brokers. The first is the current one.
    addresses: Vec<String>,
    stream: Option<Stream>,
    frames: FrameReader,
    commands: Vec<u8>,
    delay: Option<Duration>,
}

/// A batch that was not fully acknowledged. Unacknowledged bodies may or may not have been
/// published.
#[derive(Debug)]
pub struct PartialPublishError {
    /// The number of leading bodies that the broker acknowledged.
    pub acknowledged: usize,
    pub cause: anyhow::Error,
    /// Whether the broker rejected the next body, as opposed to a connection failure.
    pub is_rejection: bool,
}

impl Producer {
    /// Creates a producer for any one of `addresses`, without connecting.
    pub fn new(client: Client, addresses: Vec<String>) -> Self {
        Self {
            client,
            addresses,
            stream: None,
            frames: FrameReader::default(),
            commands: Vec::new(),
            delay: None,
        }
    }

    /// Makes [`Self::publish`] send DPUB with `delay`, if that is set.
    pub fn set_delay(&mut self, delay: Option<Duration>) {
        self.delay = delay;
    }

    /// The number of brokers that it can publish to.
    pub fn broker_count(&self) -> usize {
        self.addresses.len()
    }

    /// Connects now instead of at the first publish.
    pub async fn connect(&mut self) -> anyhow::Result<()> {
        self.stream = Some(self.take_or_open_stream().await?);
        Ok(())
    }

    /// Pipelines one PUB per body, and waits for every OK. Unlike MPUB, a rejected body does not
    /// fail the bodies before it.
    pub async fn publish(
        &mut self,
        topic: &str,
        bodies: &[impl AsRef<[u8]>],
    ) -> Result<(), PartialPublishError> {
        let make_unsent_error =
            |cause| PartialPublishError { acknowledged: 0, cause, is_rejection: false };
        check_name(topic).map_err(make_unsent_error)?;
        let mut stream = self.take_or_open_stream().await.map_err(make_unsent_error)?;

        let line = match self.delay {
            Some(delay) => format!("DPUB {topic} {}\n", delay.as_millis()),
            None => format!("PUB {topic}\n"),
        };
        self.commands.clear();
        for body in bodies {
            self.commands.extend_from_slice(line.as_bytes());
            Bodies::push(&mut self.commands, body.as_ref());
        }
        let mut acknowledged = 0;
        if let Err(cause) = self.send_commands(&mut stream, bodies.len(), &mut acknowledged).await {
            let is_rejection = cause.is::<crate::BrokerError>();
            let cause = cause.context(format!("cannot publish to {}", self.addresses[0]));
            self.addresses.rotate_left(1);
            return Err(PartialPublishError { acknowledged, cause, is_rejection });
        }
        self.stream = Some(stream);
        Ok(())
    }

    async fn take_or_open_stream(&mut self) -> anyhow::Result<Stream> {
        // The broker sends nothing unsolicited, so a readable stream has been closed.
        if let Some(mut stream) = self.stream.take()
            && stream.read_u8().now_or_never().is_none()
        {
            return Ok(stream);
        }
        self.frames = FrameReader::default();
        let mut failure = anyhow::anyhow!("there is no broker to publish to");
        for _ in 0..self.addresses.len() {
            match self.client.connect(&self.addresses[0]).await {
                Ok(connection) => return Ok(connection.stream),
                Err(error) => failure = error,
            }
            self.addresses.rotate_left(1);
        }
        Err(failure)
    }

    async fn send_commands(
        &mut self,
        stream: &mut Stream,
        count: usize,
        acknowledged: &mut usize,
    ) -> anyhow::Result<()> {
        let (mut input, mut output) = tokio::io::split(stream);
        // If a write fails, the reader reports the broker's error frame or the closed connection.
        let write = async {
            if output.write_all(&self.commands).await.is_ok() {
                let _ = output.flush().await;
            }
            std::future::pending().await
        };
        let read = async {
            while *acknowledged < count {
                match self.frames.next_frame()? {
                    None => {
                        self.frames.fill_buffer(&mut input, self.client.config.read_timeout).await?
                    }
                    Some(OwnedFrame::Response(text)) if text == frame::OK => *acknowledged += 1,
                    Some(OwnedFrame::Error(error)) => bail!(error),
                    Some(_) => bail!("expected OK or an error in response to PUB"),
                }
            }
            Ok(())
        };
        tokio::select! {
            biased;
            never = write => never,
            result = read => result,
        }
    }
}
