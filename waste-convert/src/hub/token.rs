//! The access token, and what to tell the user when the hub does not accept it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::HubOptions;

/// The user's access token, which may be absent.
pub(super) struct Token {
    secret: Option<String>,
    /// The words that name the token in a message.
    description: String,
    is_rejected: AtomicBool,
}

impl Token {
    /// Fails with a reason if the token cannot be sent in a header.
    pub fn new(options: &HubOptions) -> Result<Self, String> {
        let secret = options.token.as_deref().map(str::trim).filter(|secret| !secret.is_empty());
        let description = match &options.token_source {
            Some(source) => format!("the access token from {source}"),
            None => "the access token".to_owned(),
        };
        if secret.is_some_and(|secret| !secret.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(format!("{description} holds characters that no token has"));
        }
        Ok(Self { secret: secret.map(str::to_owned), description, is_rejected: false.into() })
    }

    /// The token to send, unless there is none or the hub has rejected it.
    pub fn secret(&self) -> Option<&str> {
        self.secret.as_deref().filter(|_| !self.is_rejected.load(Relaxed))
    }

    /// Stops sending a token that the hub has rejected, and says so once.
    pub fn mark_rejected(&self) {
        if !self.is_rejected.swap(true, Relaxed) {
            tracing::warn!(
                "the hub rejects {}, which may have expired; going on without it",
                self.description
            );
        }
    }

    /// What to do about the token after the hub has refused a request with `status`.
    pub fn advice(&self, status: u16) -> String {
        let token = &self.description;
        match self.secret {
            None => "give an access token (HF_TOKEN)".to_owned(),
            Some(_) if status == 401 || self.is_rejected.load(Relaxed) => format!(
                "replace {token}, which the hub rejects. A token from a browser login expires: \
                 run `hf auth login` again, or set HF_TOKEN to a valid one"
            ),
            Some(_) => format!("check that {token} may read it"),
        }
    }
}
