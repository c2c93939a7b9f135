//! The errors that a broker sends in error frames.

/// An error code. Clients close the connection on unknown codes, so only NSQ's own are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    Invalid,
    BadProtocol,
    BadTopic,
    BadChannel,
    BadBody,
    BadMessage,
    IdentifyFailed,
    AuthDisabled,
    AuthFirst,
    AuthFailed,
    Unauthorized,
    SubFailed,
    PubFailed,
    MpubFailed,
    DpubFailed,
    FinFailed,
    ReqFailed,
    TouchFailed,
}

impl ErrorCode {
    /// Returns the code as it is sent, such as `E_INVALID`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Invalid => "E_INVALID",
            Self::BadProtocol => "E_BAD_PROTOCOL",
            Self::BadTopic => "E_BAD_TOPIC",
            Self::BadChannel => "E_BAD_CHANNEL",
            Self::BadBody => "E_BAD_BODY",
            Self::BadMessage => "E_BAD_MESSAGE",
            Self::IdentifyFailed => "E_IDENTIFY_FAILED",
            Self::AuthDisabled => "E_AUTH_DISABLED",
            Self::AuthFirst => "E_AUTH_FIRST",
            Self::AuthFailed => "E_AUTH_FAILED",
            Self::Unauthorized => "E_UNAUTHORIZED",
            Self::SubFailed => "E_SUB_FAILED",
            Self::PubFailed => "E_PUB_FAILED",
            Self::MpubFailed => "E_MPUB_FAILED",
            Self::DpubFailed => "E_DPUB_FAILED",
            Self::FinFailed => "E_FIN_FAILED",
            Self::ReqFailed => "E_REQ_FAILED",
            Self::TouchFailed => "E_TOUCH_FAILED",
        }
    }

    /// Creates an error with this code and the description `cause`.
    pub fn with_cause(self, cause: impl Into<String>) -> Error {
        let cause = cause.into();
        Error { code: self, summary_len: cause.len(), cause }
    }
}

/// The content of an error frame: a machine-readable code and a description.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} {cause}", code.as_str())]
pub struct Error {
    pub code: ErrorCode,
    pub cause: String,
    /// The length of the prefix of `cause` that contains no client input.
    summary_len: usize,
}

impl Error {
    /// Appends a space and `detail` to the cause. Use this for text that quotes client input,
    /// which may be part of a message body or of a secret.
    pub fn with_sensitive_detail(mut self, detail: impl std::fmt::Display) -> Self {
        self.cause = format!("{} {detail}", self.cause);
        self
    }

    /// Formats the error without its sensitive detail, for a log line.
    pub fn format_redacted(&self) -> String {
        format!("{} {}", self.code.as_str(), self.cause.get(..self.summary_len).unwrap_or_default())
    }
}
