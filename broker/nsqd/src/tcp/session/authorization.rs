//! Access checks for a TCP client: the IP allowlist, required TLS, AUTH and its rights.

use std::fmt::Display;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::future::OptionFuture;
use nsq_auth::{ClientAction, Grant, Principal};
use nsq_protocol::{Error, ErrorCode, frame};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Session;
use crate::config::TlsRequired;
use crate::services::{AccessDenied, AuthRequest, MAX_SECRET_BYTES};

/// A client's credentials, and the grant that an auth server last returned for them.
pub(super) struct Login {
    auth_request: AuthRequest,
    grant: Arc<Grant>,
    /// The last topic that the grant allowed publishing to, which saves matching its patterns
    /// again.
    allowed_topic: Option<String>,
}

impl Session {
    /// Checks a new connection against the IP allowlist, which identifies its client.
    pub async fn check_address(&mut self) -> Result<(), Error> {
        if !self.is_tunneled {
            let result =
                self.broker.access().allowlist().check_address(&self.client.addresses).await;
            self.client.principal = result.map_err(to_unauthorized_error)?;
            self.watch_access();
        }
        Ok(())
    }

    /// Starts to watch that the client's address belongs to its pod, and that it has the right to
    /// its subscription.
    pub(super) fn watch_access(&mut self) {
        let is_listed = !self.is_tunneled
            && !self.broker.access().allowlist().is_exempt(&self.client.addresses);
        let channel = (self.subscription.as_ref())
            .filter(|_| *self.client.principal != Principal::Administrator)
            .map(|subscription| {
                (subscription.topic().name().to_owned(), subscription.channel_name().to_owned())
            });
        if !is_listed && channel.is_none() {
            return;
        }
        let (broker, client) = (self.broker.clone(), self.client.clone());
        let task = async move {
            let exclusion = is_listed.then(|| {
                broker.access().allowlist().wait_for_exclusion(&client.addresses, &client.principal)
            });
            let revocation = (channel.as_ref())
                .map(|(topic, channel)| broker.wait_for_revocation(&client, topic, channel));
            tokio::select! {
                biased;
                Some(denial) = OptionFuture::from(exclusion) => AccessDenied::Address(denial),
                Some(denial) = OptionFuture::from(revocation) => denial,
            }
        };
        self.revocation = Some(AbortOnDropHandle::new(tokio::spawn(task)));
    }

    /// Is ready once the address or the subscription is denied, and the error is reported. The caller
    /// then closes the connection.
    #[inline]
    pub fn poll_revocation(&mut self, cx: &mut Context) -> Poll<()> {
        let Some(revocation) = &mut self.revocation else { return Poll::Pending };
        if let Ok(denial) = ready!(Pin::new(revocation).poll(cx)) {
            self.is_denied = !matches!(denial, AccessDenied::Address(_));
            self.report_unsolicited_error(&to_unauthorized_error(denial));
        }
        self.unsubscribe();
        Poll::Ready(())
    }

    /// Fails if TLS is required and the connection does not use it.
    pub(super) fn check_tls(&self) -> Result<(), Error> {
        if self.has_tls
            || self.is_tunneled
            || self.broker.options().get_tls_requirement(&self.client.addresses)
                == TlsRequired::Nowhere
        {
            return Ok(());
        }
        Err(ErrorCode::Invalid.with_cause("TLS required: request tls_v1 in IDENTIFY first"))
    }

    /// Executes AUTH.
    pub(super) async fn authenticate(&mut self, secret: &[u8]) -> Result<(), Error> {
        if self.login.is_some() {
            return Err(ErrorCode::Invalid.with_cause("the connection is already authenticated"));
        }
        if secret.len() > MAX_SECRET_BYTES {
            return Err(ErrorCode::BadBody.with_cause(format!(
                "AUTH secret of {} bytes exceeds the maximum of {MAX_SECRET_BYTES}",
                secret.len()
            )));
        }
        let auth_request = AuthRequest::new(
            secret,
            &self.client.addresses,
            self.registration.lock_info().tls.as_deref(),
        );
        let grant = self.log_in(auth_request).await?;
        if grant.permission_count() == 0 {
            return Err(ErrorCode::Unauthorized.with_cause("the secret has no authorizations"));
        }
        let response = serde_json::json!({
            "identity": grant.identity(),
            "identity_url": grant.identity_url(),
            "permission_count": grant.permission_count(),
        });
        frame::encode_response(&mut self.responses, response.to_string().as_bytes());
        Ok(())
    }

    /// Requests a grant from the auth servers, and stores it.
    async fn log_in(&mut self, auth_request: AuthRequest) -> Result<Arc<Grant>, Error> {
        let auth_client = (self.broker.access().auth_client())
            .ok_or_else(|| ErrorCode::AuthDisabled.with_cause("no auth server is configured"))?;
        let grant = auth_client.fetch_grant(&auth_request).await;
        let grant = grant.map_err(|error| ErrorCode::AuthFailed.with_cause(error.to_string()))?;
        self.registration.lock_info().grant = Some(grant.clone());
        self.login =
            Some(Box::new(Login { auth_request, grant: grant.clone(), allowed_topic: None }));
        Ok(grant)
    }

    /// The fast path of [`Self::authorize`]: whether publishing to `topic` is known to be allowed.
    #[inline]
    pub(super) fn is_publish_authorized(&self, topic: &str) -> bool {
        let has_right = *self.client.principal == Principal::Administrator
            || self.publish_cache.contains(topic);
        has_right
            && match &self.login {
                Some(login) => {
                    login.allowed_topic.as_deref() == Some(topic)
                        && login.grant.is_valid_at(Instant::now().into_std())
                }
                None => self.broker.access().auth_client().is_none() && self.check_tls().is_ok(),
            }
    }

    /// Checks that both AUTH and the catalog allow the client to perform `action` on `topic`.
    pub(super) async fn authorize(
        &mut self,
        topic: &str,
        action: ClientAction<'_>,
    ) -> Result<(), Error> {
        self.check_grant(topic, action).await?;
        let is_publish = action == ClientAction::Publish;
        if is_publish && self.publish_cache.contains(topic) {
            return Ok(());
        }
        self.publish_cache.take_if_stale();
        let was_anonymous = *self.client.principal == Principal::Anonymous;
        let result = self.broker.authorize_client(&mut self.client, topic, action).await;
        if was_anonymous && *self.client.principal != Principal::Anonymous {
            self.watch_access();
        }
        self.is_denied = result.is_err();
        result.map_err(to_unauthorized_error)?;
        if is_publish {
            self.publish_cache.insert(topic);
        }
        Ok(())
    }

    /// Checks the grant of AUTH, and renews it if it has expired.
    async fn check_grant(&mut self, topic: &str, action: ClientAction<'_>) -> Result<(), Error> {
        self.check_tls()?;
        if let Some(expired) =
            self.login.take_if(|login| !login.grant.is_valid_at(Instant::now().into_std()))
        {
            self.log_in(expired.auth_request).await?;
        }
        match &mut self.login {
            None if self.broker.access().auth_client().is_none() => Ok(()),
            None => Err(ErrorCode::AuthFirst.with_cause("AUTH is required before this command")),
            Some(login) if login.grant.allows(topic, action) => {
                if action == ClientAction::Publish {
                    topic.clone_into(login.allowed_topic.get_or_insert_default());
                }
                Ok(())
            }
            Some(_) => Err(ErrorCode::Unauthorized.with_cause(match action {
                ClientAction::Publish => format!("the secret does not allow publishing to {topic}"),
                ClientAction::Subscribe { channel } => {
                    format!("the secret does not allow subscribing to {topic} {channel}")
                }
            })),
        }
    }
}

pub(super) fn to_unauthorized_error(error: impl Display) -> Error {
    ErrorCode::Unauthorized.with_cause(error.to_string())
}
