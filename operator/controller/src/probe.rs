//! The `probe` subcommand, which the kubelet executes in a sidecar's container.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use nsq_client::{HttpClient, TcpDialer};
use serde::de::IgnoredAny;
use tokio::time::{sleep, timeout};

/// A broker binds its ports within a few of these, and the pod's start waits for it.
const RETRY_DELAY: Duration = Duration::from_millis(5);

/// The flags of `nsq-operator probe`.
#[derive(clap::Args)]
pub struct Options {
    /// HTTP port of the broker, on loopback
    #[arg(long = "port")]
    port: u16,
    /// How long to wait for a successful response
    #[arg(long = "timeout", value_parser = nsq_flags::parse_duration)]
    timeout: Duration,
}

/// Requests the broker's `/info` until that succeeds. Fails with the last error at the timeout.
pub async fn wait_for_broker(options: Options) -> anyhow::Result<()> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, options.port)).to_string();
    let http = HttpClient::new(Arc::new(TcpDialer), options.timeout, options.timeout);
    let mut last_error = anyhow!("no response");
    let retry_loop = async {
        while let Err(error) = http.get::<IgnoredAny>(&address, "/info").await {
            last_error = error;
            sleep(RETRY_DELAY).await;
        }
    };
    let result = timeout(options.timeout, retry_loop).await;
    result.map_err(|_| last_error).with_context(|| {
        format!("the broker at {address} did not serve /info within {:?}", options.timeout)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use axum::http::StatusCode;
    use axum::routing::get;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn probe_retries_until_the_broker_responds() {
        static REQUEST_COUNT: AtomicU32 = AtomicU32::new(0);
        let handle_info = async || match REQUEST_COUNT.fetch_add(1, Ordering::Relaxed) {
            ..2 => (StatusCode::SERVICE_UNAVAILABLE, "{}"),
            _ => (StatusCode::OK, "{}"),
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let router = axum::Router::new().route("/info", get(handle_info));
        let memory = Arc::new(nsq_memory::MemoryBudget::new(usize::MAX, || 0));
        tokio::spawn(nsq_http::serve(listener, router, memory));

        wait_for_broker(Options { port, timeout: Duration::from_mins(1) }).await.unwrap();
        assert_eq!(REQUEST_COUNT.load(Ordering::Relaxed), 3);
    }

    #[tokio::test]
    async fn probe_fails_if_the_port_is_open_but_not_served() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let result = wait_for_broker(Options { port, timeout: Duration::from_millis(50) }).await;
        let expected = format!("the broker at 127.0.0.1:{port} did not serve /info within 50ms");
        assert_eq!(result.unwrap_err().to_string(), expected);
    }
}
