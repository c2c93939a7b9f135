use std::sync::Arc;

use axum::Router;
use nsq_net::Credentials;
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinSet};

use crate::config::{Address, Options};
use crate::host::Host;
use crate::listener::{Listener, bind_tcp};
use crate::{http, peer, tcp};

/// The broker's listening sockets. A field is `None` if its port is disabled.
pub(super) struct Listeners {
    tcp: Option<Listener>,
    http: Option<Listener>,
    https: Option<Listener>,
    lookup: Option<TcpListener>,
    ui: Option<TcpListener>,
    link: Option<(TcpListener, Credentials)>,
}

impl Listeners {
    /// Binds every enabled port, and replaces each address in `options` with the bound one.
    pub fn bind(options: &mut Options) -> anyhow::Result<Self> {
        let credentials =
            options.cluster.link_credentials.clone().map(Credentials::open).transpose()?;
        if options.tls.tls_cert.is_none() {
            options.https_address = Address::Off;
        }
        let bind_if = |is_enabled: bool, flag, address: &mut _| {
            is_enabled.then(|| bind_tcp(flag, address)).transpose()
        };
        let link_address = &mut options.cluster.link_address;
        Ok(Self {
            tcp: Listener::bind("--tcp-address", &mut options.tcp_address)?,
            http: Listener::bind("--http-address", &mut options.http_address)?,
            https: Listener::bind("--https-address", &mut options.https_address)?,
            lookup: bind_if(options.standalone, "--lookup-address", &mut options.lookup_address)?,
            ui: bind_if(options.standalone, "--ui-address", &mut options.ui_address)?,
            link: bind_if(credentials.is_some(), "--link-address", link_address)?.zip(credentials),
        })
    }

    /// The credentials of links, in a cluster.
    pub fn link_credentials(&self) -> Option<&Credentials> {
        self.link.as_ref().map(|(_, credentials)| credentials)
    }

    /// Adds a task for each port to `tasks`, and returns the handle of the TCP port's task.
    pub fn spawn_accept_loops(
        self,
        host: &Arc<Host>,
        tasks: &mut JoinSet<()>,
    ) -> Option<AbortHandle> {
        let (options, access) = (&host.shared().options, &host.shared().access);
        if let Some((listener, credentials)) = self.link {
            tasks.spawn(peer::run_accept_loop(host.clone(), listener, credentials));
            tracing::info!("LINK: listening on {}", options.cluster.link_address);
        }
        if let Some(listener) = self.lookup {
            let router = nsq_lookup::create_router(host.clone(), access.admin_access());
            tasks.spawn(serve_http(Listener::Tcp(listener), host.clone(), router));
            tracing::info!("LOOKUP: listening on {}", options.lookup_address);
        }
        if let Some(listener) = self.ui {
            let router = nsq_ui::create_router(host.clone(), access.admin_access(), "standalone");
            tasks.spawn(serve_http(Listener::Tcp(listener), host.clone(), router));
            tracing::info!("UI: listening on {}", options.ui_address);
        }
        if let Some(listener) = self.https {
            tasks.spawn(serve_https(listener, host.clone()));
            tracing::info!("HTTPS: listening on {}", options.https_address);
        }
        if let Some(listener) = self.http {
            let router = http::create_plaintext_router(host.clone());
            tasks.spawn(serve_http(listener, host.clone(), router));
            tracing::info!("HTTP: listening on {}", options.http_address);
        }
        let tcp_task = self.tcp.map(|listener| tasks.spawn(serve_tcp(listener, host.clone())));
        // Logged last, since it tells a parent process that every port is open.
        tracing::info!("TCP: listening on {}", options.tcp_address);
        tcp_task
    }
}

async fn serve_tcp(listener: Listener, host: Arc<Host>) {
    let memory = host.shared().memory.clone();
    let serve = move |stream, addresses| tcp::serve_front(&host, stream, addresses);
    listener.serve(memory, tcp::encode_rejection, serve).await;
}

async fn serve_http(listener: Listener, host: Arc<Host>, router: Router) {
    let memory = host.shared().memory.clone();
    let serve = move |stream, addresses| {
        http::serve(host.local().clone(), stream, addresses, router.clone())
    };
    listener.serve(memory, http::encode_rejection, serve).await;
}

async fn serve_https(listener: Listener, host: Arc<Host>) {
    let (memory, router) = (host.shared().memory.clone(), http::create_router(host.clone()));
    let serve = move |stream, addresses| {
        http::serve_tls(host.local().clone(), stream, addresses, router.clone())
    };
    // A rejection cannot be sent before the TLS handshake.
    listener.serve(memory, |_| Vec::new(), serve).await;
}
