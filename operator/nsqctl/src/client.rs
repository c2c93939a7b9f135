//! Builds the configuration and the dialer of an NSQ client from the command line.

use std::sync::Arc;

use nsq_client::{Config, Dialer, TcpDialer};

use crate::context::Context;
use crate::error::make_usage_error;
use crate::kubernetes::Cluster;

/// Builds a client configuration from go-nsq style `NAME,VALUE` options.
pub fn build_config(context: &Context, options: &[String]) -> anyhow::Result<Config> {
    let mut config = Config::default();
    config.user_agent = format!("{}/{}", context.program(), env!("CARGO_PKG_VERSION"));
    options.iter().try_for_each(|option| config.set(option)).map_err(make_usage_error)?;
    Ok(config)
}

/// Returns a dialer that forwards ports to `cluster`, or a plain TCP dialer if there is none.
pub fn create_dialer(cluster: Option<&Arc<Cluster>>) -> Arc<dyn Dialer> {
    cluster.map_or(Arc::new(TcpDialer), |cluster| cluster.clone() as Arc<dyn Dialer>)
}
